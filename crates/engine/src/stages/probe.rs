//! Probes the batch's Bloom filter with the keys of the table's data files.
//!
//! A data file with a valid key index is not opened: the indexed hashes that pass the filter become *candidates*. Any
//! other file is scanned, and may be indexed in the same pass. A scan has the keys themselves, so it stages those that
//! pass, and they need not be fetched later.

use std::sync::Arc;

use cupel_common::{Error, Result};
use cupel_dedup::RowId;
use cupel_dedup::bloom_filter::BloomFilter;
use cupel_dedup::key_shuffle::KeyEntry;
use cupel_table::DataFile;
use cupel_table::parquet::DataFileReader;
use serde::{Deserialize, Serialize};

use crate::key_index::TableKey;
use crate::key_index_reader::{KeyIndexReader, open_indexes};
use crate::stage::{FilterId, Stage, TaskContext};
use crate::staging::{KeyShuffleFile, KeySpiller};

#[derive(Serialize, Deserialize)]
pub struct ProbeStage {
    pub key: TableKey,
    pub filter: ProbeFilter,
    pub index_mode: IndexMode,
    /// The size of all the indexes to read. An executor caches them only if they fit.
    pub index_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub enum ProbeFilter {
    Broadcast(FilterId),
    PassAll,
    /// Used when the stage runs only to build indexes.
    PassNone,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum IndexMode {
    Disabled,
    Read,
    ReadAndBuild,
}

#[derive(Serialize, Deserialize)]
pub struct HistoryFile {
    /// The file index in the row ids of this file.
    pub file_index: u32,
    pub file: DataFile,
    /// The row count in the table's metadata. An index with a different count is ignored.
    pub row_count: Option<u64>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct ProbeOutput {
    /// The hashes and row ids from indexes that passed the filter.
    pub candidates: Vec<KeyShuffleFile>,
    /// The keys from scanned files that passed the filter.
    pub stored_keys: Vec<KeyShuffleFile>,
    pub probed_count: u64,
    pub passed_count: u64,
    pub scanned_file_indexes: Vec<u32>,
}

/// The number of keys of one file that were probed, and the number that passed the filter.
struct ProbeCounts {
    probed: u64,
    passed: u64,
}

impl Stage for ProbeStage {
    const NAME: &str = "probe";
    type Task = Vec<HistoryFile>;
    type Output = ProbeOutput;

    fn run(&self, files: Vec<HistoryFile>, context: &TaskContext<'_>) -> Result<ProbeOutput> {
        let filter = self.load_filter(context)?;
        let staging = &context.staging;
        let mut candidates = KeySpiller::new(staging, context.memory_limit_bytes);
        let mut stored_keys = KeySpiller::new(staging, context.memory_limit_bytes);
        let mut output = ProbeOutput::default();
        // A stage that only builds indexes has to check the stored ones.
        let uses_cache =
            matches!(self.filter, ProbeFilter::Broadcast(_)) && context.storage.can_cache(self.index_bytes);
        let data_files = files.iter().map(|history_file| &history_file.file);
        let mut index_readers =
            (self.index_mode != IndexMode::Disabled).then(|| open_indexes(&self.key, data_files, context, uses_cache));
        for history_file in &files {
            let index_counts = match index_readers.as_mut().and_then(Iterator::next) {
                Some(index_reader) => self.probe_index(history_file, index_reader, &filter, &mut candidates)?,
                None => None,
            };
            let counts = match index_counts {
                Some(counts) => counts,
                None => {
                    context.storage.evict_cached(self.key.compute_index_identity(&history_file.file));
                    output.scanned_file_indexes.push(history_file.file_index);
                    self.probe_data_file(history_file, &filter, &mut stored_keys, context)?
                }
            };
            output.probed_count += counts.probed;
            output.passed_count += counts.passed;
            context.services.report_progress(0, counts.probed);
        }
        Ok(ProbeOutput { candidates: candidates.finish()?, stored_keys: stored_keys.finish()?, ..output })
    }
}

impl ProbeStage {
    pub fn new(key: TableKey, filter: ProbeFilter, index_mode: IndexMode) -> Self {
        Self { key, filter, index_mode, index_bytes: u64::MAX }
    }

    fn load_filter(&self, context: &TaskContext<'_>) -> Result<Arc<BloomFilter>> {
        match &self.filter {
            ProbeFilter::Broadcast(filter) => context.services.get_filter(&filter.id, filter.block_count),
            ProbeFilter::PassAll => Ok(Arc::new(BloomFilter::new_saturated())),
            ProbeFilter::PassNone => Ok(Arc::new(BloomFilter::new(1))),
        }
    }

    /// Adds the indexed hashes that pass `filter` to `candidates`. Returns `None` if the index is unusable.
    ///
    /// Candidates from the valid segments of an unusable index may remain. That is harmless: they refer to real rows,
    /// and reading a stored key twice does not change the result.
    fn probe_index(
        &self,
        history_file: &HistoryFile,
        index_reader: KeyIndexReader,
        filter: &BloomFilter,
        candidates: &mut KeySpiller<'_>,
    ) -> Result<Option<ProbeCounts>> {
        let mut passed = 0;
        // A staging error fails the task, whereas an error from reading the index only makes the index unusable.
        let mut staging_error = None;
        let stage_matches = |matches: &[(u64, u32)]| {
            passed += matches.len() as u64;
            for &(hash, row) in matches {
                let entry = KeyEntry { hash, row_id: RowId::new(history_file.file_index, row), key: &[], version: &[] };
                if let Err(error) = candidates.push(entry) {
                    staging_error = Some(error.clone());
                    return Err(error);
                }
            }
            Ok(())
        };
        let result = index_reader.probe_filter(filter, stage_matches);
        if let Some(error) = staging_error {
            return Err(error);
        }
        let Ok(probed) = result else { return Ok(None) };
        let has_expected_count = history_file.row_count.is_none_or(|expected| expected == probed);
        Ok(has_expected_count.then_some(ProbeCounts { probed, passed }))
    }

    /// Scans the data file, adds the keys of its live rows that pass `filter` to `stored_keys`, and writes its index if
    /// the stage builds indexes.
    fn probe_data_file(
        &self,
        history_file: &HistoryFile,
        filter: &BloomFilter,
        stored_keys: &mut KeySpiller<'_>,
        context: &TaskContext<'_>,
    ) -> Result<ProbeCounts> {
        let file = &history_file.file;
        let reader = DataFileReader::new(context.storage, &self.key.descriptor, self.key.columns.list_indexes());
        let key_columns = self.key.columns.project();
        let deleted_rows = reader.read_deleted_rows(file)?;
        let mut index_writer = match self.index_mode {
            IndexMode::ReadAndBuild => Some(self.key.create_index_writer(context.storage, file)?),
            IndexMode::Disabled | IndexMode::Read => None,
        };
        let mut row_count = 0u32;
        let mut passed = 0;
        let mut matching_rows = Vec::new();
        reader.read_rows(file, None, |batch| {
            let keys = key_columns.extract_keys(&batch)?;
            let first_row = row_count;
            row_count = first_row.checked_add(batch.num_rows() as u32).ok_or_else(|| build_row_limit_error(file))?;
            filter.probe(&keys.hashes, |hash| hash, |row| matching_rows.push(row));
            passed += matching_rows.len() as u64;
            for row in matching_rows.drain(..) {
                let file_row = first_row + row as u32;
                if deleted_rows.binary_search(&file_row.into()).is_err() {
                    stored_keys.push(keys.get_entry(row, RowId::new(history_file.file_index, file_row)))?;
                }
            }
            if let Some(index_writer) = &mut index_writer {
                index_writer.push(&keys.hashes)?;
            }
            Ok(())
        })?;
        if let Some(index_writer) = index_writer {
            index_writer.finish()?.finish()?;
        }
        Ok(ProbeCounts { probed: row_count.into(), passed })
    }
}

fn build_row_limit_error(file: &DataFile) -> Error {
    Error::invalid(format!("data file {} has more than {} rows; rewrite it as smaller files", file.path, u32::MAX))
}
