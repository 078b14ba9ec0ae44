//! The encoding of one block.

use crc32fast::Hasher;
use cupel_common::options::HASH_MASK;

use super::layout::SegmentEntry;

pub const BLOCK_BYTES: usize = 1024;
const WORD_BYTES: usize = size_of::<u64>();
const BLOCK_WORDS: usize = BLOCK_BYTES / WORD_BYTES;
const HEADER_WORDS: usize = 2;
const MAX_ENTRIES: usize = BLOCK_WORDS - HEADER_WORDS;
const CHECKSUM_BYTES: usize = size_of::<u32>();
const COUNT_SHIFT: u32 = 32;
const CONTINUES_SHIFT: u32 = 48;
const ZERO_BITS: u32 = HASH_MASK.trailing_zeros();

fn compute_checksum(block: &[u8], seed: u32) -> u32 {
    let mut hasher = Hasher::new_with_initial(seed);
    hasher.update(&block[CHECKSUM_BYTES..]);
    hasher.finalize()
}

pub struct BlockBuilder {
    words: [u64; BLOCK_WORDS],
    entry_count: usize,
    ordinal_bits: u32,
}

impl BlockBuilder {
    pub fn new(ordinal_bits: u32) -> Self {
        Self { words: [0; BLOCK_WORDS], entry_count: 0, ordinal_bits }
    }

    /// Returns false if the block has no capacity for the entry. An empty block takes any.
    #[inline]
    pub fn try_push(&mut self, (hash, ordinal): SegmentEntry) -> bool {
        if self.entry_count == 0 {
            self.words[1] = hash;
        }
        let distance = (hash - self.words[1]) >> ZERO_BITS;
        if self.entry_count == MAX_ENTRIES || distance.leading_zeros() < self.ordinal_bits {
            return false;
        }
        self.words[HEADER_WORDS + self.entry_count] = distance << self.ordinal_bits | u64::from(ordinal);
        self.entry_count += 1;
        true
    }

    /// Returns the block, and starts an empty one.
    pub fn finish(&mut self, continues: bool, checksum_seed: u32) -> [u8; BLOCK_BYTES] {
        self.words[0] = (self.entry_count as u64) << COUNT_SHIFT | u64::from(continues) << CONTINUES_SHIFT;
        self.words[0] |= u64::from(compute_checksum(bytemuck::cast_slice(&self.words), checksum_seed));
        let block = bytemuck::cast(self.words);
        *self = Self::new(self.ordinal_bits);
        block
    }
}

pub struct Block<'a> {
    /// Whether the next block has entries whose home is this one or an earlier one.
    pub continues: bool,
    base_hash: u64,
    entries: &'a [[u8; WORD_BYTES]],
    ordinal_bits: u32,
}

impl<'a> Block<'a> {
    pub fn has_valid_checksum(bytes: &[u8], seed: u32) -> bool {
        bytes.first_chunk().is_some_and(|checksum| u32::from_le_bytes(*checksum) == compute_checksum(bytes, seed))
    }

    /// `bytes` has the length [`BLOCK_BYTES`].
    #[inline]
    pub fn parse(bytes: &'a [u8], ordinal_bits: u32) -> Self {
        let words = bytes.as_chunks().0;
        let header = u64::from_le_bytes(words[0]);
        let entry_count = usize::from((header >> COUNT_SHIFT) as u16).min(MAX_ENTRIES);
        Self {
            continues: header >> CONTINUES_SHIFT != 0,
            base_hash: u64::from_le_bytes(words[1]),
            entries: &words[HEADER_WORDS..HEADER_WORDS + entry_count],
            ordinal_bits,
        }
    }

    #[inline]
    fn decode_entry(&self, entry: &[u8; WORD_BYTES]) -> SegmentEntry {
        let entry = u64::from_le_bytes(*entry);
        let hash = self.base_hash.wrapping_add(entry >> self.ordinal_bits << ZERO_BITS);
        (hash, (entry & !(u64::MAX << self.ordinal_bits)) as u32)
    }

    pub fn list_entries(&self) -> impl Iterator<Item = SegmentEntry> {
        self.entries.iter().map(|entry| self.decode_entry(entry))
    }

    /// Passes the ordinal of each entry with `hash` to `on_match`. Returns whether the next block may have more.
    #[inline]
    pub fn find_entries(&self, hash: u64, on_match: &mut impl FnMut(u32)) -> bool {
        let start = self.entries.partition_point(|entry| self.decode_entry(entry).0 < hash);
        for entry in &self.entries[start..] {
            let (entry_hash, ordinal) = self.decode_entry(entry);
            if entry_hash != hash {
                return false;
            }
            on_match(ordinal);
        }
        self.continues
    }
}
