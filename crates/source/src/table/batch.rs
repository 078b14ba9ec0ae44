//! One batch of a source table's data files.

use cupel_storage::is_local;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;

use cupel_common::Result;
use cupel_common::arrival::{Arrival, ArrivalFilter};
use cupel_common::schema::PIPELINE_RUN_ID;
use cupel_storage::display_url;
use cupel_table::{ChangedFile, DataFile, Table, TableChanges, TableDescriptor, TableVersion};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::reader::TableReader;
use crate::checkpoint::SourceCheckpoint;
use crate::range_planner::{COMPRESSED_EXPANSION, InputRange, PlannedRange, plan_sample_ranges, plan_task_ranges};
use crate::scan_tasks::ScanTasks;
use crate::source::{BatchProperties, MicroBatch, ReadOptions, Retraction, ScanReport, ScanRunner};
use crate::split::{ReaderSpec, SourceKind, SourceSplit, SplitStatus};

/// The checkpoint key for the version that was last read, by table id.
pub const VERSIONS_KEY: &str = "source_versions";
/// The checkpoint key for a [`PartialRead`].
pub const PARTIAL_READ_KEY: &str = "partial_table_read";

/// How many files of a range of commits have been read.
#[derive(Clone, Serialize, Deserialize)]
pub struct PartialRead {
    pub table_id: String,
    /// The range starts after this version. `None` stands for all of the table's files.
    pub start_version: Option<TableVersion>,
    pub end_version: TableVersion,
    /// If a vacuum changes the list of files, `file_count` no longer applies.
    pub paths_hash: u64,
    pub file_count: usize,
}

impl PartialRead {
    pub fn new(table_id: String, start_version: Option<TableVersion>, table: &Table, changes: &TableChanges) -> Self {
        let hash_path = |hash, input: &ChangedFile| xxh3_64_with_seed(input.file.path.as_bytes(), hash);
        let paths_hash = changes.files.iter().fold(0, hash_path);
        Self { table_id, start_version, end_version: table.version().unwrap_or(0), paths_hash, file_count: 0 }
    }
}

/// Returns whether the table was written by `cupel land`, so that its rows carry their own arrival order.
fn is_bronze(descriptor: &TableDescriptor) -> bool {
    descriptor.find_column(PIPELINE_RUN_ID).is_ok()
}

pub fn list_files_in_order(table: &Table) -> Result<Vec<DataFile>> {
    if !is_bronze(&table.require_descriptor()?) {
        return table.list_files_by_commit();
    }
    let mut files = table.list_files()?;
    files.sort_by(|left, right| (left.modification_time, &left.path).cmp(&(right.modification_time, &right.path)));
    Ok(files)
}

pub struct TableBatch {
    pub properties: BatchProperties,
    table: Table,
    reader: TableReader,
    changes: TableChanges,
    /// The indexes of the batch's own files in `changes`.
    file_indexes: Range<usize>,
    /// Includes the batch's files.
    progress: PartialRead,
    batch_time: i64,
    tasks: Option<ScanTasks<PlannedRange>>,
    /// The cause, by index among the batch's own files.
    unreadable: BTreeMap<usize, String>,
}

impl TableBatch {
    /// `progress` tells how many files of `changes` earlier batches have read.
    pub fn new(
        table: Table,
        changes: TableChanges,
        progress: PartialRead,
        options: &ReadOptions<'_>,
        reads_deletes: bool,
    ) -> Result<Self> {
        let unread_files = &changes.files[progress.file_count..];
        let mut total_bytes = 0;
        // A row that only moves between files would be missing from silver between two batches.
        let max_bytes = options.max_bytes.filter(|_| !changes.files.iter().any(|input| input.is_removed));
        let fits = |input: &&ChangedFile| {
            total_bytes += input.file.size;
            max_bytes.is_none_or(|max_bytes| total_bytes <= max_bytes)
        };
        let file_count = unread_files.iter().take_while(fits).count().max(1).min(unread_files.len());
        let file_indexes = progress.file_count..progress.file_count + file_count;

        let retracted_ranges = Vec::from_iter(changes.retractions.iter().flat_map(|rows| rows.ranges.clone()));
        let row_filter =
            if retracted_ranges.is_empty() { ArrivalFilter::All } else { ArrivalFilter::Except(retracted_ranges) };
        let descriptor = table.require_descriptor()?;
        let stored_bytes: u64 = unread_files[..file_count].iter().map(|input| input.file.size).sum();
        let properties = BatchProperties {
            is_empty: file_count == 0,
            decoded_bytes: stored_bytes * COMPRESSED_EXPANSION,
            has_reread_input: changes.repeats_rows,
            has_own_arrival_order: is_bronze(&descriptor),
            ..BatchProperties::default()
        };
        Ok(Self {
            properties,
            table,
            reader: TableReader { descriptor, row_filter, reads_deletes },
            changes,
            progress: PartialRead { file_count: file_indexes.end, ..progress },
            file_indexes,
            batch_time: options.batch_time,
            tasks: None,
            unreadable: BTreeMap::new(),
        })
    }

    /// Whether no row up to `version` is unread after this batch.
    pub fn reaches_version(&self, version: TableVersion) -> bool {
        self.file_indexes.end == self.changes.files.len() && self.progress.end_version >= version
    }

    fn inputs(&self) -> &[ChangedFile] {
        &self.changes.files[self.file_indexes.clone()]
    }

    fn list_input_ranges(&self) -> Vec<InputRange> {
        let to_range = |input: &ChangedFile| InputRange {
            bytes: 0..input.file.size,
            expansion: COMPRESSED_EXPANSION,
            is_splittable: true,
            is_local: is_local(self.table.url()),
        };
        self.inputs().iter().map(to_range).collect()
    }

    fn create_split(&self, range: &PlannedRange) -> Result<SourceSplit> {
        let arrival = Arrival { batch_time: self.batch_time, file_index: range.input_index as u32 };
        let split = self.reader.create_split(&self.inputs()[range.input_index], range.bytes.clone(), arrival)?;
        Ok(SourceSplit { is_reread: self.properties.has_reread_input, ..split })
    }

    fn get_location(&self, input_index: usize) -> Result<String> {
        Ok(display_url(&self.inputs()[input_index].file.resolve_url(self.table.url())?))
    }

    /// Returns the dead letter for an unreadable file, if `range` is the first of that file.
    fn create_dead_letter(&self, range: &PlannedRange, quarantined: &BTreeSet<String>) -> Result<Option<SourceSplit>> {
        let location = self.get_location(range.input_index)?;
        if range.bytes.start > 0 || quarantined.contains(&location) {
            return Ok(None);
        }
        let file = &self.inputs()[range.input_index].file;
        let split = SourceSplit { location, ..self.create_split(range)? };
        Ok(Some(split.into_unreadable(file.size, file.modification_time, &self.unreadable[&range.input_index])))
    }

    /// Returns a reader with `row_filter`, and one split for each of `files`.
    fn plan_whole_files(
        &self,
        files: &[DataFile],
        row_filter: ArrivalFilter,
    ) -> Result<(ReaderSpec, Vec<SourceSplit>)> {
        let reader = TableReader { row_filter, ..self.reader.clone() };
        let create_split =
            |file: &DataFile| reader.create_split(&file.clone().into(), 0..file.size, Arrival::default());
        Ok((ReaderSpec::new(SourceKind::Table, &reader)?, files.iter().map(create_split).collect::<Result<_>>()?))
    }
}

impl MicroBatch for TableBatch {
    fn properties(&self) -> &BatchProperties {
        &self.properties
    }

    fn get_reader_spec(&self) -> Result<ReaderSpec> {
        ReaderSpec::new(SourceKind::Table, &self.reader)
    }

    fn sample_splits(&self, max_count: usize) -> Result<Vec<SourceSplit>> {
        plan_sample_ranges(&self.list_input_ranges(), max_count).iter().map(|range| self.create_split(range)).collect()
    }

    fn mark_as_reread(&mut self) {
        self.properties.has_reread_input = true;
    }

    fn scan(&mut self, runner: &mut dyn ScanRunner, quarantined: &BTreeSet<String>) -> Result<ScanReport> {
        let mut tasks = match self.tasks.take() {
            Some(tasks) => tasks,
            None => ScanTasks::new(plan_task_ranges(&self.list_input_ranges(), &runner.get_resource_limits()?)),
        };
        tasks.invalidate_missing_outputs(runner);
        while tasks.has_pending_tasks() {
            tasks.run_pending_tasks(runner, |range| self.create_split(range))?;
            for (range, status) in tasks.iter_statuses() {
                if let SplitStatus::Unreadable(cause) = status {
                    self.unreadable.entry(range.input_index).or_insert_with(|| cause.clone());
                }
            }
            let is_unreadable = |range: &PlannedRange| self.unreadable.contains_key(&range.input_index);
            tasks.exclude_splits(is_unreadable, |range| self.create_dead_letter(range, quarantined))?;
        }
        self.tasks = Some(tasks);

        let mut report = ScanReport::default();
        for input_index in 0..self.file_indexes.len() {
            let location = self.get_location(input_index)?;
            match self.unreadable.get(&input_index) {
                Some(cause) => report.add_unreadable(location, cause),
                None => report.read_locations.push(location),
            }
        }
        Ok(report)
    }

    fn update_checkpoint(&self, checkpoint: &mut SourceCheckpoint, _: i64) -> Result<Vec<String>> {
        let is_complete = self.reaches_version(self.progress.end_version);
        if is_complete {
            let mut versions: BTreeMap<String, TableVersion> = checkpoint.get(VERSIONS_KEY)?;
            versions.insert(self.progress.table_id.clone(), self.progress.end_version);
            checkpoint.set(VERSIONS_KEY, versions);
        }
        checkpoint.set(PARTIAL_READ_KEY, (!is_complete).then_some(&self.progress));
        Ok(Vec::new())
    }

    /// The last batch of a range of commits retracts, since it is the first that is sure to have every correction.
    fn get_retraction(&self) -> Result<Option<Retraction>> {
        let since = self.changes.retractions.iter().map(|retraction| retraction.since).min();
        let (Some(since), ArrivalFilter::Except(ranges)) = (since, &self.reader.row_filter) else { return Ok(None) };
        if !self.reaches_version(self.progress.end_version) {
            return Ok(None);
        }
        let (reader, splits) =
            self.plan_whole_files(&self.changes.retracted_from, ArrivalFilter::Only(ranges.clone()))?;
        Ok(Some(Retraction { ranges: ranges.clone(), since, reader, splits }))
    }

    fn list_earlier_splits(&self, _: i64) -> Result<(ReaderSpec, Vec<SourceSplit>)> {
        let batch_paths: HashSet<&str> = self.inputs().iter().map(|input| input.file.path.as_str()).collect();
        let mut files = list_files_in_order(&self.table)?;
        files.retain(|file| !batch_paths.contains(file.path.as_str()));
        self.plan_whole_files(&files, ArrivalFilter::All)
    }
}
