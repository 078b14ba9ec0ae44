//! The distributed anti-join of a staged batch against a table's files.
//!
//! The batch's hashes are looked up in the index segments. For the files that those don't cover, a Bloom filter is built
//! from the batch and probed with the stored keys, so its size is proportional to the batch.
//! After a commit conflict, the join is executed again, and reads only the files that were added.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Instant;

use cupel_common::Result;
use cupel_common::config::BloomConfig;
use cupel_common::summary::BloomCounts;
use cupel_dedup::bloom_filter::{BLOCK_BYTES, compute_expected_fpr};
use cupel_dedup::{DedupPolicy, DeleteTies, RowId};
use cupel_engine::key_index::TableKey;
use cupel_engine::stages::confirm::ConfirmStage;
use cupel_engine::stages::fetch::FetchStage;
use cupel_engine::stages::probe::{IndexMode, ProbeFilter, ProbeStage};
use cupel_engine::stages::resolve::{DedupOutput, ResolveStage};
use cupel_engine::staging::{KeyShuffleFile, RowIdFile, StagedChunk};
use cupel_table::{DataFile, DeletedRows, Table};

use super::lookup::look_up_batch;
use super::row_removal::StoredRows;
use crate::context::JobContext;
use crate::key_index::{HASH_BYTES, IndexCatalog, copy_keys, is_worth_copying, merge_index_if_due, probe_files};
use crate::key_shuffle::{KeyShuffle, count_key_bytes, count_keys};
use crate::runner::BroadcastFilter;
use crate::transaction::Transaction;

const MAX_FETCH_TASK_BYTES: u64 = 1 << 30;
/// A fetch of one row in this many decompresses most pages of a file.
const ROWS_PER_PAGE: u64 = 16 << 10;

/// A row of silver that came from an incomplete record.
pub struct RetractedRow {
    pub file: DataFile,
    pub row_index: u32,
    pub hash: u64,
    pub key: Vec<u8>,
    pub version: Vec<u8>,
}

pub struct AntiJoin<'a> {
    context: &'a JobContext,
    key: TableKey,
    index_use: IndexMode,
    policy: DedupPolicy,
    bloom_config: &'a BloomConfig,
    batch_keys: Vec<KeyShuffleFile>,
    filter: Option<Box<dyn BroadcastFilter>>,
    /// Every file probed so far. A file's index here is its id, and the [`RowId::file_index`] of its rows.
    pub files: Vec<DataFile>,
    /// By [`DataFile::identity`].
    file_ids: HashMap<(String, Option<DeletedRows>), u32>,
    /// The key values of the stored rows that may be in the batch.
    stored_keys: Vec<KeyShuffleFile>,
    scanned_file_ids: BTreeSet<u32>,
    fetched_file_ids: BTreeSet<u32>,
    /// The files whose own index was read.
    unmerged_file_ids: Vec<u32>,
    /// The files of which so many keys were fetched that copying all of them costs little more.
    uncopied_file_ids: Vec<u32>,
    /// See [`ResolveStage::lists_replacements`].
    pub lists_replacements: bool,
    /// Set if the batch has change flags.
    pub delete_ties: Option<DeleteTies>,
    /// Files whose rows record deletes. They have to be set before the first execution.
    pub tombstone_files: Vec<DataFile>,
    pub bloom_counts: BloomCounts,
    pub shuffle_bytes: u64,
    pub filter_seconds: f64,
    pub join_seconds: f64,
}

impl<'a> AntiJoin<'a> {
    pub fn new(
        transaction: &Transaction<'a>,
        chunks: &[StagedChunk],
        key: TableKey,
        index_use: IndexMode,
        policy: DedupPolicy,
    ) -> Self {
        let batch_keys: Vec<KeyShuffleFile> = (0..)
            .zip(chunks)
            .filter_map(|(chunk_index, chunk)| Some(chunk.keys.clone()?.with_file_index(chunk_index)))
            .collect();
        Self {
            context: transaction.context,
            key,
            index_use,
            policy,
            bloom_config: &transaction.config.dedup.bloom,
            bloom_counts: BloomCounts { keys: count_keys(&batch_keys), ..BloomCounts::default() },
            shuffle_bytes: count_key_bytes(&batch_keys),
            batch_keys,
            filter: None,
            files: Vec::new(),
            file_ids: HashMap::new(),
            stored_keys: Vec::new(),
            scanned_file_ids: BTreeSet::new(),
            fetched_file_ids: BTreeSet::new(),
            unmerged_file_ids: Vec::new(),
            uncopied_file_ids: Vec::new(),
            lists_replacements: false,
            delete_ties: None,
            tombstone_files: Vec::new(),
            filter_seconds: 0.0,
            join_seconds: 0.0,
        }
    }

    /// Returns the sum of the distinct key counts of the batch's chunks.
    pub fn key_count(&self) -> u64 {
        self.bloom_counts.keys
    }

    /// Returns the number of data files that were opened, and how many of those were indexed.
    pub fn count_opened_files(&self) -> (u64, u64) {
        let opened_count = self.scanned_file_ids.union(&self.fetched_file_ids).count();
        let indexed_count = if self.index_use == IndexMode::ReadAndBuild { self.scanned_file_ids.len() } else { 0 };
        (opened_count as u64, indexed_count as u64)
    }

    /// Deduplicates the batch against exactly `files`. The `retracted_rows` are superseded whatever the batch holds.
    pub fn execute(&mut self, files: Vec<DataFile>, retracted_rows: &[RetractedRow]) -> Result<DedupOutput> {
        let first_new_index = self.files.len();
        let files = files.into_iter().chain(self.tombstone_files.clone());
        let mut live_file_ids: HashSet<u32> = files.map(|file| self.register_file(file)).collect();
        let mut retracted_ids = BTreeSet::new();
        for retracted_row in retracted_rows {
            let file_id = self.register_file(retracted_row.file.clone());
            live_file_ids.insert(file_id);
            retracted_ids.insert(RowId::new(file_id, retracted_row.row_index));
        }
        let mut dedup = DedupOutput::default();
        dedup.superseded_row_ids.extend(RowIdFile::create_inline(&retracted_ids));
        if self.batch_keys.is_empty() {
            return Ok(dedup);
        }

        let start_time = Instant::now();
        let earlier_filter_seconds = self.filter_seconds;
        if first_new_index < self.files.len() {
            self.find_stored_keys(first_new_index)?;
        }
        // A single chunk without deletes has already been reduced to one row for each key.
        if self.batch_keys.len() > 1 || self.delete_ties.is_some() || !self.stored_keys.is_empty() {
            for output in self.resolve_duplicates(&live_file_ids, retracted_ids)? {
                dedup.merge(output);
            }
        }
        self.join_seconds += start_time.elapsed().as_secs_f64() - (self.filter_seconds - earlier_filter_seconds);
        Ok(dedup)
    }

    /// Returns the id of `file`.
    fn register_file(&mut self, file: DataFile) -> u32 {
        *self.file_ids.entry(file.identity()).or_insert_with(|| {
            self.files.push(file);
            self.files.len() as u32 - 1
        })
    }

    fn get_batch_shuffle(&self) -> KeyShuffle<'_> {
        KeyShuffle { context: self.context, files: &self.batch_keys }
    }

    fn build_filter(&mut self) -> Result<()> {
        let start_time = Instant::now();
        let (filter, partial_count) = self.get_batch_shuffle().build_filter(self.bloom_config)?;
        let block_count = filter.id().block_count;
        self.bloom_counts.bytes = block_count * BLOCK_BYTES;
        self.bloom_counts.partials = partial_count;
        self.bloom_counts.expected_fpr = compute_expected_fpr(self.key_count(), block_count);
        self.filter = Some(filter);
        self.filter_seconds = start_time.elapsed().as_secs_f64();
        Ok(())
    }

    /// Adds the keys of `self.files`, from `first_new_index` on, that may be in the batch to `stored_keys`.
    fn find_stored_keys(&mut self, first_new_index: usize) -> Result<()> {
        let first_file_id = first_new_index as u32;
        let new_files = &self.files[first_new_index..];
        let mut row_ids = Vec::new();
        let mut uncovered_indexes = Vec::from_iter(0..new_files.len());
        if self.index_use != IndexMode::Disabled {
            let catalog = IndexCatalog::load(self.context, &self.key)?;
            let lookup = look_up_batch(&catalog, self.get_batch_shuffle(), new_files, first_file_id)?;
            if self.index_use == IndexMode::ReadAndBuild {
                lookup.damaged_segment_ids.into_iter().try_for_each(|id| catalog.delete_segment(id))?;
            }
            row_ids = lookup.row_ids;
            uncovered_indexes = lookup.uncovered_indexes;
        }
        if !uncovered_indexes.is_empty() {
            let file_ids = Vec::from_iter(uncovered_indexes.into_iter().map(|index| first_file_id + index as u32));
            row_ids.extend(self.probe_unmerged_files(file_ids)?);
        }
        self.fetch_keys(&row_ids)
    }

    /// Adds the keys that a scan finds to `stored_keys`. Returns the rows in indexes whose hash is in the batch.
    fn probe_unmerged_files(&mut self, mut file_ids: Vec<u32>) -> Result<Vec<RowIdFile>> {
        if self.bloom_config.enabled && self.filter.is_none() {
            self.build_filter()?;
        }
        let filter =
            self.filter.as_ref().map_or(ProbeFilter::PassAll, |filter| ProbeFilter::Broadcast(filter.id().clone()));
        let stage = ProbeStage::new(self.key.clone(), filter, self.index_use);
        let mut candidate_hashes = Vec::new();
        for output in probe_files(self.context, stage, file_ids.iter().map(|&id| (id, &self.files[id as usize])))? {
            self.shuffle_bytes += count_key_bytes(&output.candidates) + count_key_bytes(&output.stored_keys);
            candidate_hashes.extend(output.candidates);
            self.stored_keys.extend(output.stored_keys);
            self.scanned_file_ids.extend(output.scanned_file_indexes);
            self.bloom_counts.probed += output.probed_count;
            self.bloom_counts.passed += output.passed_count;
        }
        file_ids.retain(|id| !self.scanned_file_ids.contains(id));
        self.unmerged_file_ids.extend(file_ids);
        if candidate_hashes.is_empty() { Ok(Vec::new()) } else { self.confirm_candidates(&candidate_hashes) }
    }

    /// Returns the rows of those `candidate_hashes` that occur in the batch.
    fn confirm_candidates(&self, candidate_hashes: &[KeyShuffleFile]) -> Result<Vec<RowIdFile>> {
        let stage = ConfirmStage;
        let tasks = self.get_batch_shuffle().plan_range_tasks(self.key_count() * HASH_BYTES, candidate_hashes)?;
        Ok(self.context.run_stage(&stage, tasks)?.into_iter().flatten().collect())
    }

    /// Adds the key values of `row_ids` to `stored_keys`.
    fn fetch_keys(&mut self, row_ids: &[RowIdFile]) -> Result<()> {
        let rows = StoredRows { files: &self.files, row_ids };
        let tasks = rows.plan_tasks(self.context, &self.key.descriptor.url, MAX_FETCH_TASK_BYTES)?;
        self.fetched_file_ids.extend(tasks.iter().flat_map(|(_, task)| &task.files).map(|(id, _)| id));
        let stage = FetchStage {
            key: self.key.clone(),
            uses_key_copies: self.index_use != IndexMode::Disabled,
            needs_versions: self.policy != DedupPolicy::Insert,
        };
        for output in self.context.run_stage(&stage, tasks)? {
            self.shuffle_bytes += count_key_bytes(&output.stored_keys);
            self.stored_keys.extend(output.stored_keys);
            for (id, row_count) in output.uncopied_files {
                let file = &self.files[id as usize];
                if is_worth_copying(self.context, file) && row_count * ROWS_PER_PAGE >= file.row_count().unwrap_or(0) {
                    self.uncopied_file_ids.push(id);
                }
            }
        }
        Ok(())
    }

    /// Makes the index cheaper for the next batch like this one. `live_files` are those that the commit has left in `table`.
    pub fn optimize_index(&self, table: &Table, live_files: &[DataFile]) -> Result<()> {
        let live_paths: HashSet<&str> = live_files.iter().map(|file| file.path.as_str()).collect();
        let list_live_files = |ids: &[u32]| {
            let files = ids.iter().map(|&id| &self.files[id as usize]);
            Vec::from_iter(files.filter(|file| live_paths.contains(file.path.as_str())).cloned())
        };
        copy_keys(self.context, &self.key, &list_live_files(&self.uncopied_file_ids))?;
        let unmerged_files = list_live_files(&self.unmerged_file_ids);
        merge_index_if_due(self.context, &self.key, table, &unmerged_files, self.key_count())
    }

    /// Compares the batch's key values with each other, and with those of `stored_keys` from `live_file_ids`.
    fn resolve_duplicates(
        &self,
        live_file_ids: &HashSet<u32>,
        retracted_ids: BTreeSet<RowId>,
    ) -> Result<Vec<DedupOutput>> {
        let stage = ResolveStage {
            policy: self.policy,
            delete_ties: self.delete_ties,
            has_value_versions: self.key.columns.version.value_versions.is_some(),
            tombstone_file_indexes: self.tombstone_files.iter().map(|file| self.file_ids[&file.identity()]).collect(),
            removed_file_indexes: (0..self.files.len() as u32).filter(|id| !live_file_ids.contains(id)).collect(),
            retracted_row_ids: retracted_ids,
            lists_replacements: self.lists_replacements,
        };
        let tasks = self.get_batch_shuffle().plan_range_tasks(count_key_bytes(&self.batch_keys), &self.stored_keys)?;
        self.context.run_stage(&stage, tasks)
    }

    /// Returns the data files that have a row in `row_ids`, by id.
    pub fn list_files_with(&self, row_ids: &[RowIdFile]) -> BTreeMap<u32, DataFile> {
        let file_ids = row_ids.iter().flat_map(|file| &file.counts_by_file).map(|&(id, _)| id);
        file_ids.map(|id| (id, self.files[id as usize].without_statistics())).collect()
    }
}
