//! The key index of one data file: every row's key hash, in 8 bytes a row.
//!
//! ```text
//! file     "CUPELIX" version:u8  identity:u128  segment…  0:u32  rows:u64
//! segment  directory_bytes:u32  directory  entry…  crc32:u32
//! ```
//!
//! A segment covers the next 2^20 rows, or the remaining ones. Its entries are grouped into 1,024 buckets
//! by the top 10 bits of the hash, so a probe reads the filter sequentially. The directory gives each
//! bucket's size as a LEB128 number, and an entry holds the hash's other 44 bits above the row's 20.
//! The checksum covers the segment's number, directory and entries. Numbers are little-endian.

use std::io::{self, Read, Write};
use std::mem;

use crc32fast::Hasher;
use cupel_common::{Error, Result};

use crate::bloom_filter::BloomFilter;

const MAGIC: &[u8; 8] = b"CUPELIX\x01";
const BUCKET_BITS: u32 = 10;
const BUCKET_COUNT: usize = 1 << BUCKET_BITS;
const ROW_BITS: u32 = 20;
const SEGMENT_ROWS: usize = 1 << ROW_BITS;
/// Row indexes have 32 bits.
const MAX_SEGMENT_COUNT: u32 = 1 << (u32::BITS - ROW_BITS);
/// The longest LEB128 encoding of a bucket's size.
const MAX_LEB128_BYTES: usize = 3;
const LEB128_CONTINUATION_BIT: u8 = 0x80;
/// The number of entries in one read. They fit in the CPU cache.
const READ_BUFFER_ENTRIES: usize = 32 << 10;

const _: () = assert!(cfg!(target_endian = "little"), "stored words are read without byte swapping");

pub struct IndexWriter<W> {
    output: W,
    /// The hashes of the pending segment, in row order.
    hashes: Vec<u64>,
    entries: Vec<u64>,
    segment_count: u32,
}

impl<W: Write> IndexWriter<W> {
    /// `identity` identifies the data file and the key's definition.
    pub fn new(mut output: W, identity: u128) -> Result<Self> {
        output.write_all(MAGIC)?;
        output.write_all(&identity.to_le_bytes())?;
        Ok(Self { output, hashes: Vec::new(), entries: Vec::new(), segment_count: 0 })
    }

    /// Appends the `hashes` of the data file's next rows.
    pub fn push(&mut self, mut hashes: &[u64]) -> Result<()> {
        while !hashes.is_empty() {
            let (accepted, remaining) = hashes.split_at(hashes.len().min(SEGMENT_ROWS - self.hashes.len()));
            self.hashes.extend_from_slice(accepted);
            if self.hashes.len() == SEGMENT_ROWS {
                self.write_segment()?;
            }
            hashes = remaining;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<W> {
        let row_count = u64::from(self.segment_count) * SEGMENT_ROWS as u64 + self.hashes.len() as u64;
        if !self.hashes.is_empty() {
            self.write_segment()?;
        }
        self.output.write_all(&0u32.to_le_bytes())?;
        self.output.write_all(&row_count.to_le_bytes())?;
        Ok(self.output)
    }

    /// Groups the pending hashes by bucket with a counting sort, and writes them.
    fn write_segment(&mut self) -> Result<()> {
        let get_bucket = |hash: u64| (hash >> (u64::BITS - BUCKET_BITS)) as usize;
        // Each cursor is first its bucket's size, and then the index of the bucket's next entry.
        let mut cursors = [0u32; BUCKET_COUNT];
        for &hash in &self.hashes {
            cursors[get_bucket(hash)] += 1;
        }
        let mut directory = Vec::with_capacity(2 * BUCKET_COUNT);
        let mut bucket_start = 0;
        for cursor in &mut cursors {
            let bucket_size = mem::replace(cursor, bucket_start);
            bucket_start += bucket_size;
            encode_leb128(bucket_size, &mut directory);
        }
        self.entries.resize(self.hashes.len(), 0);
        for (row, hash) in (0..).zip(self.hashes.drain(..)) {
            let cursor = &mut cursors[get_bucket(hash)];
            self.entries[*cursor as usize] = hash << BUCKET_BITS | row;
            *cursor += 1;
        }
        let mut checksum = Hasher::new_with_initial(self.segment_count);
        self.output.write_all(&(directory.len() as u32).to_le_bytes())?;
        for bytes in [&directory[..], bytemuck::cast_slice(&self.entries)] {
            checksum.update(bytes);
            self.output.write_all(bytes)?;
        }
        self.segment_count += 1;
        Ok(self.output.write_all(&checksum.finalize().to_le_bytes())?)
    }
}

/// Probes `filter` with every hash of the index in `input`, and returns the index's row count.
///
/// `on_matches` is called once for each segment, after its checksum is verified, with the hash and the row index of
/// each entry that passed. A corrupt index, or one with another `identity`, gives an error of the kind `Corrupt`.
pub fn probe_index(
    mut input: impl Read,
    identity: u128,
    filter: &BloomFilter,
    mut on_matches: impl FnMut(&[(u64, u32)]) -> Result<()>,
) -> Result<u64> {
    if read_array(&mut input)? != *MAGIC || u128::from_le_bytes(read_array(&mut input)?) != identity {
        return Err(create_corrupt_error("its header belongs to another file, key or index version"));
    }
    let mut buffer = Vec::new();
    let mut matches = Vec::new();
    let mut row_count = 0;
    for segment_index in 0..MAX_SEGMENT_COUNT {
        let directory_bytes = u32::from_le_bytes(read_array(&mut input)?) as usize;
        if directory_bytes == 0 {
            let expected = u64::from_le_bytes(read_array(&mut input)?);
            if expected != row_count {
                return Err(create_corrupt_error(&format!("expected {expected} rows, found {row_count}")));
            }
            return Ok(row_count);
        }
        let segment = Segment::read_directory(&mut input, segment_index, directory_bytes)?;
        row_count += segment.entry_count as u64;
        segment.probe_entries(&mut input, filter, &mut buffer, &mut matches)?;
        on_matches(&matches)?;
        matches.clear();
    }
    Err(create_corrupt_error(&format!("it has no footer within {MAX_SEGMENT_COUNT} segments")))
}

/// A segment whose directory has been read.
struct Segment {
    index: u32,
    bucket_sizes: Vec<usize>,
    entry_count: usize,
    checksum: Hasher,
}

impl Segment {
    fn read_directory(input: &mut impl Read, index: u32, directory_bytes: usize) -> Result<Self> {
        let mut directory = vec![0; directory_bytes.min(MAX_LEB128_BYTES * BUCKET_COUNT)];
        input.read_exact(&mut directory)?;
        let mut checksum = Hasher::new_with_initial(index);
        checksum.update(&directory);
        let encoded_sizes = directory.split_inclusive(|byte| byte & LEB128_CONTINUATION_BIT == 0);
        let bucket_sizes = Vec::from_iter(encoded_sizes.map(decode_leb128));
        let entry_count = bucket_sizes.iter().sum();
        if bucket_sizes.len() != BUCKET_COUNT || entry_count > SEGMENT_ROWS {
            return Err(create_corrupt_error(&format!("the directory of segment {index} is invalid")));
        }
        Ok(Self { index, bucket_sizes, entry_count, checksum })
    }

    /// Reads the entries through `buffer`, appends those that pass `filter` to `matches`, and verifies the checksum.
    fn probe_entries(
        self,
        input: &mut impl Read,
        filter: &BloomFilter,
        buffer: &mut Vec<u64>,
        matches: &mut Vec<(u64, u32)>,
    ) -> Result<()> {
        let Self { index: segment_index, bucket_sizes, entry_count, mut checksum } = self;
        buffer.resize(READ_BUFFER_ENTRIES.min(entry_count).max(buffer.len()), 0);
        let get_row = |entry: u64| segment_index << ROW_BITS | entry as u32 & (SEGMENT_ROWS as u32 - 1);
        let mut unread_count = entry_count;
        let mut buffered = 0..0;
        for (bucket, mut remaining_count) in (0u64..).zip(bucket_sizes) {
            let get_hash =
                |entry: u64| bucket << (u64::BITS - BUCKET_BITS) | entry >> ROW_BITS << (ROW_BITS - BUCKET_BITS);
            while remaining_count > 0 {
                if buffered.is_empty() {
                    buffered = 0..unread_count.min(buffer.len());
                    unread_count -= buffered.len();
                    let bytes = bytemuck::cast_slice_mut(&mut buffer[buffered.clone()]);
                    input.read_exact(bytes)?;
                    checksum.update(bytes);
                }
                let entries = &buffer[buffered.start..buffered.end.min(buffered.start + remaining_count)];
                filter.probe(entries, get_hash, |index| {
                    matches.push((get_hash(entries[index]), get_row(entries[index])));
                });
                buffered.start += entries.len();
                remaining_count -= entries.len();
            }
        }
        if u32::from_le_bytes(read_array(input)?) != checksum.finalize() {
            return Err(create_corrupt_error(&format!("the checksum of segment {segment_index} does not match")));
        }
        Ok(())
    }
}

fn create_corrupt_error(cause: &str) -> Error {
    Error::corrupt(format!("the key index is invalid: {cause}"))
}

fn encode_leb128(mut value: u32, output: &mut Vec<u8>) {
    while value >= u32::from(LEB128_CONTINUATION_BIT) {
        output.push(value as u8 | LEB128_CONTINUATION_BIT);
        value >>= 7;
    }
    output.push(value as u8);
}

fn decode_leb128(bytes: &[u8]) -> usize {
    let groups = bytes.iter().take(MAX_LEB128_BYTES).rev();
    groups.fold(0, |value, byte| value << 7 | usize::from(byte & !LEB128_CONTINUATION_BIT))
}

fn read_array<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes)?;
    Ok(bytes)
}
