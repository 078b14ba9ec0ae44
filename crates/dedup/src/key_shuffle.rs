//! The shuffle files that carry keys to the task that owns their hash range.
//!
//! A file is partitioned by the top bits of the hash, so a task reads only its own partitions, and processes one at a
//! time in the CPU cache. All hashes precede all entries, because building the filter needs only the hashes. A file
//! never outlives the transaction attempt that wrote it.

use std::io::Write;
use std::mem;
use std::ops::Range;

use cupel_common::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::hash_partition::{ENTRY_HEADER_BYTES, HASH_BYTES, PartitionBuffer};
pub use crate::hash_partition::{HASH_PARTITION_COUNT, HashPartition, KeyEntry, get_hash_partition};
use crate::latest_by_key::LatestByKey;
use crate::row_id::RowId;

pub struct KeyShuffleWriter {
    partitions: Vec<PartitionBuffer>,
    buffered_bytes: usize,
}

impl Default for KeyShuffleWriter {
    fn default() -> Self {
        Self { partitions: vec![PartitionBuffer::default(); HASH_PARTITION_COUNT], buffered_bytes: 0 }
    }
}

impl KeyShuffleWriter {
    #[inline]
    pub fn push(&mut self, entry: KeyEntry<'_>) {
        self.partitions[get_hash_partition(entry.hash)].push(entry);
        self.buffered_bytes += HASH_BYTES + ENTRY_HEADER_BYTES + entry.key.len() + entry.version.len();
    }

    /// Adds a `hash` without an entry, for a reader that needs only the hashes. One file can't mix this with
    /// [`Self::push`].
    #[inline]
    pub fn push_hash(&mut self, hash: u64) {
        self.partitions[get_hash_partition(hash)].hashes.push(hash);
        self.buffered_bytes += HASH_BYTES;
    }

    pub fn buffered_bytes(&self) -> usize {
        self.buffered_bytes
    }

    /// Keeps only the latest entry of each key, so that a hot key skews no partition. Returns the removed row ids.
    pub fn remove_duplicates(&mut self) -> Vec<RowId> {
        let mut duplicate_row_ids = Vec::new();
        let mut scratch_buffer = PartitionBuffer::default();
        for buffer in &mut self.partitions {
            let initial_count = duplicate_row_ids.len();
            let latest = LatestByKey::new([buffer.as_partition()], |row_id| duplicate_row_ids.push(row_id));
            if duplicate_row_ids.len() > initial_count {
                for &entry in &latest.entries {
                    scratch_buffer.push(entry);
                }
                mem::swap(buffer, &mut scratch_buffer);
                scratch_buffer.clear();
            }
        }
        duplicate_row_ids
    }

    /// Writes the buffered keys to `output` as one shuffle file, and clears the buffers.
    pub fn write(&mut self, output: &mut impl Write) -> Result<PartitionOffsets> {
        let mut offsets = PartitionOffsets { hashes: vec![0], entries: Vec::new() };
        let mut position = 0;
        for buffer in &self.partitions {
            let hash_bytes = buffer.as_partition().hashes;
            output.write_all(hash_bytes)?;
            position += hash_bytes.len() as u64;
            offsets.hashes.push(position);
        }
        offsets.entries.push(position);
        for buffer in &mut self.partitions {
            output.write_all(&buffer.entries)?;
            position += buffer.entries.len() as u64;
            offsets.entries.push(position);
            buffer.clear();
        }
        self.buffered_bytes = 0;
        Ok(offsets)
    }
}

/// The start offsets of consecutive partitions in a shuffle file, followed by the end offset of the last one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PartitionOffsets {
    hashes: Vec<u64>,
    entries: Vec<u64>,
}

impl PartitionOffsets {
    pub fn slice(&self, partitions: Range<usize>) -> Self {
        Self {
            hashes: self.hashes[partitions.start..=partitions.end].to_vec(),
            entries: self.entries[partitions.start..=partitions.end].to_vec(),
        }
    }

    pub fn hash_range(&self) -> Range<u64> {
        self.hashes[0]..self.hashes[self.hashes.len() - 1]
    }

    pub fn entry_range(&self) -> Range<u64> {
        self.entries[0]..self.entries[self.entries.len() - 1]
    }

    pub fn key_count(&self) -> u64 {
        (self.hash_range().end - self.hash_range().start) / HASH_BYTES as u64
    }

    pub fn total_bytes(&self) -> u64 {
        self.key_count() * HASH_BYTES as u64 + self.entry_range().end - self.entry_range().start
    }

    /// Returns the partition at `index`. `hashes` and `entries` are the bytes at [`Self::hash_range`] and
    /// [`Self::entry_range`], or are empty. `file_index_offset` is added to the file index of each row id.
    pub fn get_partition<'a>(
        &self,
        index: usize,
        hashes: &'a [u8],
        entries: &'a [u8],
        file_index_offset: u32,
    ) -> Result<HashPartition<'a>> {
        Ok(HashPartition {
            hashes: slice_partition(hashes, &self.hashes, index)?,
            entries: slice_partition(entries, &self.entries, index)?,
            row_id_offset: RowId::new(file_index_offset, 0).0,
        })
    }
}

/// Returns the part of `bytes` for the partition at `index`. `bytes` starts at `offsets[0]`, or is empty.
fn slice_partition<'a>(bytes: &'a [u8], offsets: &[u64], index: usize) -> Result<&'a [u8]> {
    if bytes.is_empty() {
        return Ok(bytes);
    }
    let start = (offsets[index] - offsets[0]) as usize;
    let end = (offsets[index + 1] - offsets[0]) as usize;
    bytes.get(start..end).ok_or_else(|| {
        Error::failed(format!("a key shuffle file is truncated: expected at least {end} bytes, found {}", bytes.len()))
    })
}
