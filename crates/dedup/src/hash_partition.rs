//! The encoding of the keys in one hash partition.
//!
//! ```text
//! hashes   hash:u64…
//! entries  (row_id:u64  key_bytes:u32  version_bytes:u32  key  version)…
//! ```

use crate::prefetch::{CACHE_LINE_BYTES, prefetch};
use crate::row_id::RowId;

pub const HASH_PARTITION_COUNT: usize = 256;
pub(crate) const HASH_BYTES: usize = size_of::<u64>();
pub(crate) const ENTRY_HEADER_BYTES: usize = size_of::<u128>();
const KEY_LENGTH_SHIFT: u32 = 64;
const VERSION_LENGTH_SHIFT: u32 = 96;

#[inline]
pub fn get_hash_partition(hash: u64) -> usize {
    (hash >> (u64::BITS - HASH_PARTITION_COUNT.ilog2())) as usize
}

#[derive(Clone, Copy, Debug)]
pub struct KeyEntry<'a> {
    pub hash: u64,
    pub row_id: RowId,
    pub key: &'a [u8],
    /// The row's encoded `latest_by` value.
    pub version: &'a [u8],
}

#[derive(Clone, Default)]
pub(crate) struct PartitionBuffer {
    pub hashes: Vec<u64>,
    pub entries: Vec<u8>,
}

impl PartitionBuffer {
    #[inline]
    pub fn push(&mut self, entry: KeyEntry<'_>) {
        let header = u128::from(entry.row_id.0)
            | (entry.key.len() as u128) << KEY_LENGTH_SHIFT
            | (entry.version.len() as u128) << VERSION_LENGTH_SHIFT;
        self.hashes.push(entry.hash);
        self.entries.extend_from_slice(&header.to_le_bytes());
        self.entries.extend_from_slice(entry.key);
        self.entries.extend_from_slice(entry.version);
        prefetch_spare_capacity(&self.hashes, 1);
        prefetch_spare_capacity(&self.entries, 2);
    }

    pub fn as_partition(&self) -> HashPartition<'_> {
        HashPartition { hashes: bytemuck::cast_slice(&self.hashes), entries: &self.entries, row_id_offset: 0 }
    }

    pub fn clear(&mut self) {
        self.hashes.clear();
        self.entries.clear();
    }
}

/// Loads the `line_count` cache lines after the one in which `buffer` ends. The CPU's own prefetcher can't follow the
/// writes to hundreds of buffers.
#[inline(always)]
fn prefetch_spare_capacity<T>(buffer: &[T], line_count: usize) {
    for line in 1..=line_count {
        prefetch(buffer.as_ptr_range().end.wrapping_byte_add(line * CACHE_LINE_BYTES));
    }
}

/// One hash partition of one shuffle file. As an iterator, it yields the entries.
#[derive(Clone, Copy)]
pub struct HashPartition<'a> {
    pub(crate) hashes: &'a [u8],
    pub(crate) entries: &'a [u8],
    /// This is added to each stored row id.
    pub(crate) row_id_offset: u64,
}

impl HashPartition<'_> {
    pub fn hashes(&self) -> impl ExactSizeIterator<Item = u64> {
        self.hashes.as_chunks().0.iter().map(|bytes| u64::from_le_bytes(*bytes))
    }
}

impl<'a> Iterator for HashPartition<'a> {
    type Item = KeyEntry<'a>;

    #[inline]
    fn next(&mut self) -> Option<KeyEntry<'a>> {
        let (hash, remaining_hashes) = self.hashes.split_first_chunk()?;
        let (header, remaining_bytes) = self.entries.split_first_chunk::<ENTRY_HEADER_BYTES>()?;
        let header = u128::from_le_bytes(*header);
        let (key, remaining_bytes) = remaining_bytes.split_at_checked((header >> KEY_LENGTH_SHIFT) as u32 as usize)?;
        let (version, remaining_bytes) = remaining_bytes.split_at_checked((header >> VERSION_LENGTH_SHIFT) as usize)?;
        self.hashes = remaining_hashes;
        self.entries = remaining_bytes;
        Some(KeyEntry {
            hash: u64::from_le_bytes(*hash),
            row_id: RowId(header as u64 + self.row_id_offset),
            key,
            version,
        })
    }
}
