//! Key shuffle files, which hold keys grouped by hash partition.

use std::ops::Range;

use bytes::Bytes;
use cupel_common::Result;
use cupel_dedup::key_shuffle::{HashPartition, KeyEntry, KeyShuffleWriter, PartitionOffsets};
use cupel_dedup::{Keys, RowId, Versions};
use cupel_storage::ObjectWriter;
use serde::{Deserialize, Serialize};

use super::store::{StagedFile, Staging};

const MAX_KEY_BUFFER_BYTES: u64 = 128 << 20;
/// A growing buffer allocates up to twice its length, and a task may fill two key buffers at once. With this divisor
/// they take at most two thirds of the task's memory.
const KEY_BUFFER_MEMORY_DIVISOR: u64 = 6;
/// A buffer that holds only hashes is spilled at this fraction of the size of one that holds entries.
const HASH_BUFFER_DIVISOR: usize = 4;

/// Returns the size above which a task with `memory_limit_bytes` spills its buffered keys.
pub(super) fn compute_max_key_buffer_bytes(memory_limit_bytes: u64) -> usize {
    (memory_limit_bytes / KEY_BUFFER_MEMORY_DIVISOR).min(MAX_KEY_BUFFER_BYTES) as usize
}

/// The key, hash and version of each row of a record batch.
pub struct BatchKeys {
    pub keys: Keys,
    pub hashes: Vec<u64>,
    pub versions: Versions,
}

impl BatchKeys {
    #[inline]
    pub fn get_entry(&self, row: usize, row_id: RowId) -> KeyEntry<'_> {
        KeyEntry { hash: self.hashes[row], row_id, key: self.keys.get(row), version: self.versions.get(row) }
    }
}

/// Locates consecutive hash partitions in a staged file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeyShuffleFile {
    file: StagedFile,
    /// The byte position in the file to which `offsets` are relative.
    base_offset: u64,
    pub offsets: PartitionOffsets,
    /// Added to the file index of each row id on reading, because a scan task does not know the indexes of its chunks
    /// in the batch.
    file_index: u32,
}

impl KeyShuffleFile {
    /// Appends the keys in `buffer` to `writer`, which writes the staged file `file`, and empties `buffer`.
    pub(super) fn write(buffer: &mut KeyShuffleWriter, file: StagedFile, writer: &mut ObjectWriter) -> Result<Self> {
        let base_offset = writer.position();
        let offsets = buffer.write(writer)?;
        Ok(Self { file, base_offset, offsets, file_index: 0 })
    }

    pub fn with_file_index(self, file_index: u32) -> Self {
        Self { file_index, ..self }
    }

    /// Restricts each of `files` to the hash partitions in `partitions`, and omits those that have no key there.
    pub fn select_partitions(files: &[Self], partitions: Range<usize>) -> Vec<Self> {
        let restrict =
            |file: &Self| Self { file: file.file.clone(), offsets: file.offsets.slice(partitions.clone()), ..*file };
        files.iter().map(restrict).filter(|file| file.offsets.key_count() > 0).collect()
    }
}

/// A task over the same `partition_count` consecutive hash partitions of the batch's keys and the table's.
#[derive(Serialize, Deserialize)]
pub struct HashRange {
    pub partition_count: usize,
    pub batch: Vec<KeyShuffleFile>,
    pub history: Vec<KeyShuffleFile>,
}

/// The contents of key shuffle files that cover the same hash partitions.
pub struct LoadedKeys(Vec<LoadedFile>);

struct LoadedFile {
    file: KeyShuffleFile,
    hashes: Bytes,
    /// Empty if only the hashes were loaded.
    entries: Bytes,
}

impl LoadedKeys {
    /// Returns one hash partition of each file. `index` counts from the first loaded partition.
    pub fn get_partition(&self, index: usize) -> Result<Vec<HashPartition<'_>>> {
        let mut partitions = Vec::with_capacity(self.0.len());
        for LoadedFile { file, hashes, entries } in &self.0 {
            partitions.push(file.offsets.get_partition(index, hashes, entries, file.file_index)?);
        }
        Ok(partitions)
    }
}

impl Staging {
    /// Loads the hashes of `files`, and their row ids, keys and versions too if `with_entries` is true.
    pub fn load_keys(&self, files: &[KeyShuffleFile], with_entries: bool) -> Result<LoadedKeys> {
        let load_file = |file: &KeyShuffleFile| {
            let entry_range = if with_entries { file.offsets.entry_range() } else { 0..0 };
            let byte_ranges = [file.offsets.hash_range(), entry_range]
                .map(|range| file.base_offset + range.start..file.base_offset + range.end);
            let buffers = self.read_ranges(&file.file, &byte_ranges)?;
            Ok(LoadedFile { file: file.clone(), hashes: buffers[0].clone(), entries: buffers[1].clone() })
        };
        self.read_each(files, load_file).map(LoadedKeys)
    }
}

/// Buffers keys, and spills them to a new key shuffle file whenever they exceed their share of the task's memory.
pub struct KeySpiller<'a> {
    staging: &'a Staging,
    max_buffer_bytes: usize,
    buffer: KeyShuffleWriter,
    files: Vec<KeyShuffleFile>,
}

impl<'a> KeySpiller<'a> {
    pub fn new(staging: &'a Staging, memory_limit_bytes: u64) -> Self {
        Self {
            staging,
            max_buffer_bytes: compute_max_key_buffer_bytes(memory_limit_bytes),
            buffer: KeyShuffleWriter::default(),
            files: Vec::new(),
        }
    }

    #[inline]
    pub fn push(&mut self, entry: KeyEntry<'_>) -> Result<()> {
        self.buffer.push(entry);
        if self.buffer.buffered_bytes() > self.max_buffer_bytes {
            self.spill()?;
        }
        Ok(())
    }

    /// Adds `hash` without an entry, for readers that need only hashes. It must not be mixed with [`Self::push`].
    #[inline]
    pub fn push_hash(&mut self, hash: u64) -> Result<()> {
        self.buffer.push_hash(hash);
        if self.buffer.buffered_bytes() > self.max_buffer_bytes / HASH_BUFFER_DIVISOR {
            self.spill()?;
        }
        Ok(())
    }

    fn spill(&mut self) -> Result<()> {
        let (file, mut writer) = self.staging.create_file()?;
        self.files.push(KeyShuffleFile::write(&mut self.buffer, file, &mut writer)?);
        writer.finish()?;
        Ok(())
    }

    pub fn finish(mut self) -> Result<Vec<KeyShuffleFile>> {
        if self.buffer.buffered_bytes() > 0 {
            self.spill()?;
        }
        Ok(self.files)
    }
}
