//! The stages of `cupel verify`. They read every stored key and every index segment, and find the hashes that occur twice.

use std::collections::BTreeMap;
use std::ops::Range;

use cupel_common::{ErrorKind, Result};
use cupel_dedup::mix_hash;
use cupel_storage::Storage;
use cupel_table::DataFile;
use cupel_table::parquet::DataFileReader;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use serde::{Deserialize, Serialize};

use crate::key_index::{KeyColumns, TableKey};
use crate::key_index_reader::open_indexes;
use crate::segment_store::{MappedSegment, SegmentStore, is_index_damaged};
use crate::stage::{Stage, TaskContext};
use crate::staging::{HashRange, KeyShuffleFile, KeySpiller};

const SEGMENT_BUFFER_BYTES: u64 = 4 << 20;

/// Stages the hash of each live row's key, and verifies each data file's key index against its rows.
#[derive(Serialize, Deserialize)]
pub struct AuditStage {
    pub key: TableKey,
    /// The mask for the staged hashes. It keeps more bits than the index does, so that collisions are very rare.
    pub hash_mask: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct AuditOutput {
    pub hashes: Vec<KeyShuffleFile>,
    /// The path of each data file without an index of its own, and the checksum that its entries in a segment must have.
    pub unindexed_files: Vec<(String, IndexChecksum)>,
    /// The paths of the data files whose index is corrupt or does not match their rows.
    pub invalid_index_paths: Vec<String>,
}

/// A checksum of pairs of a hash and a row number that does not depend on their order.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct IndexChecksum {
    row_count: u64,
    sum: u64,
}

impl IndexChecksum {
    const HASH_SEED: u64 = 0x9e37_79b9_7f4a_7c15;
    const ROW_SEED: u64 = 0xd6e8_feb8_6659_fd93;

    pub fn add_checksum(&mut self, other: Self) {
        self.row_count += other.row_count;
        self.sum = self.sum.wrapping_add(other.sum);
    }

    /// An entry counts as the folded product of `hash` and `row`.
    #[inline]
    fn add_entry(&mut self, hash: u64, row: u64) {
        let product = u128::from(hash ^ Self::HASH_SEED) * u128::from(row ^ Self::ROW_SEED);
        self.add_checksum(Self { row_count: 1, sum: (product >> 64) as u64 ^ product as u64 });
    }
}

impl Stage for AuditStage {
    const NAME: &str = "audit";
    type Task = Vec<DataFile>;
    type Output = AuditOutput;

    fn run(&self, files: Vec<DataFile>, context: &TaskContext<'_>) -> Result<AuditOutput> {
        let reader = DataFileReader::new(context.storage, &self.key.descriptor, self.key.columns.list_indexes());
        let mut hashes = KeySpiller::new(&context.staging, context.memory_limit_bytes);
        let mut output = AuditOutput::default();
        for (index_reader, file) in open_indexes(&self.key, &files, context, false).zip(reader.read_ahead(&files)) {
            let file = file?;
            let expected = self.scan_data_file(&reader, file, &mut hashes)?;
            let mut actual = IndexChecksum::default();
            match index_reader.read_entries(|hash, row| actual.add_entry(hash, row.into())) {
                Ok(_) if actual == expected => {}
                Err(error) if error.kind == ErrorKind::NotFound => {
                    output.unindexed_files.push((file.path.clone(), expected))
                }
                Err(error) if error.kind != ErrorKind::Corrupt => return Err(error),
                _ => output.invalid_index_paths.push(file.path.clone()),
            }
            context.services.report_progress(file.size, expected.row_count);
        }
        Ok(AuditOutput { hashes: hashes.finish()?, ..output })
    }
}

impl AuditStage {
    /// Adds the hash of each live row of `file` to `hashes`, and returns the checksum that its index must have.
    fn scan_data_file(
        &self,
        reader: &DataFileReader<'_>,
        file: &DataFile,
        hashes: &mut KeySpiller<'_>,
    ) -> Result<IndexChecksum> {
        let key_columns = KeyColumns { hash_mask: self.hash_mask, ..self.key.columns.project() };
        let deleted_rows = reader.read_deleted_rows(file)?;
        let mut checksum = IndexChecksum::default();
        reader.read_rows(file, None, |batch| {
            for hash in key_columns.extract_keys(&batch)?.hashes {
                let row = checksum.row_count;
                checksum.add_entry(hash & self.key.columns.hash_mask, row);
                if deleted_rows.binary_search(&row).is_err() {
                    hashes.push_hash(hash)?;
                }
            }
            Ok(())
        })?;
        Ok(checksum)
    }
}

/// Reads a range of a segment's shards in each task.
#[derive(Serialize, Deserialize)]
pub struct AuditSegmentStage {
    pub store: SegmentStore,
    pub segment: MappedSegment,
}

impl Stage for AuditSegmentStage {
    const NAME: &str = "audit_index";
    type Task = Range<u32>;
    /// The checksum of the entries of each mapped data file, or `None` if a shard is missing or corrupt.
    type Output = Option<BTreeMap<u32, IndexChecksum>>;

    fn run(&self, shards: Range<u32>, context: &TaskContext<'_>) -> Result<Self::Output> {
        match self.compute_checksums(shards, context.storage) {
            Err(error) if is_index_damaged(&error) => Ok(None),
            result => result.map(Some),
        }
    }
}

impl AuditSegmentStage {
    fn compute_checksums(&self, shards: Range<u32>, storage: &Storage) -> Result<BTreeMap<u32, IndexChecksum>> {
        let layout = self.segment.layout;
        let value_count = self.segment.list_values().max().map_or(0, |value| value as usize + 1);
        let mut checksums = vec![IndexChecksum::default(); value_count];
        for shard in shards {
            let reader = self.store.open_shard(storage, layout, shard, false, SEGMENT_BUFFER_BYTES)?;
            let mut scanner = reader.scan_range(layout.get_hash_range(shard));
            while let Some((hash, ordinal)) = scanner.read_entry()? {
                if let Some((value, row)) = self.segment.resolve_ordinal(ordinal) {
                    checksums[value as usize].add_entry(hash, row.into());
                }
            }
        }
        Ok(self.segment.list_values().map(|value| (value, checksums[value as usize])).collect())
    }
}

/// Stages each hash that occurs more than once.
#[derive(Serialize, Deserialize)]
pub struct FindDuplicateHashesStage;

impl Stage for FindDuplicateHashesStage {
    const NAME: &str = "repeats";
    type Task = HashRange;
    type Output = Vec<KeyShuffleFile>;

    fn run(&self, range: HashRange, context: &TaskContext<'_>) -> Result<Vec<KeyShuffleFile>> {
        let staging = &context.staging;
        let keys = staging.load_keys(&range.batch, false)?;
        let mut duplicate_hashes = KeySpiller::new(staging, context.memory_limit_bytes);
        let mut seen_hashes = HashTable::new();
        for partition_index in 0..range.partition_count {
            seen_hashes.clear();
            for hash in keys.get_partition(partition_index)?.iter().flat_map(|partition| partition.hashes()) {
                match seen_hashes.entry(mix_hash(hash), |seen| *seen == hash, |seen| mix_hash(*seen)) {
                    Entry::Occupied(_) => duplicate_hashes.push_hash(hash)?,
                    Entry::Vacant(entry) => {
                        entry.insert(hash);
                    }
                }
            }
        }
        duplicate_hashes.finish()
    }
}
