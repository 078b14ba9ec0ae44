//! The coordinator's interface to a source, modelled on Spark's `MicroBatchStream`. All methods block.

use std::collections::{BTreeMap, BTreeSet};

use chrono::NaiveDate;
use cupel_common::Result;
use cupel_common::arrival::{Arrival, ArrivalRange};
use cupel_common::config::PipelineFile;
use cupel_common::resources::ResourceLimits;
use cupel_storage::Storage;
use cupel_table::CatalogRegistry;
use url::Url;

use crate::checkpoint::SourceCheckpoint;
use crate::split::{ReaderSpec, SourceSplit, SplitStatus};

pub trait WarningSink: Sync {
    fn warn(&self, message: String);
}

#[derive(Clone, Copy)]
pub struct SourceContext<'a> {
    pub storage: &'a Storage,
    pub catalog: &'a CatalogRegistry,
    pub config: &'a PipelineFile,
    pub warnings: &'a dyn WarningSink,
    /// Where a source may keep state that is too large for its checkpoint.
    pub state_directory: &'a Url,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReadPurpose {
    /// The records are deduplicated, and an unreadable input becomes a dead letter.
    Merge,
    /// Nothing removes duplicates afterwards, and an unreadable input is tried again by the next batch.
    Land,
}

/// The input that the first batch of a run found and left for later batches: by location, the offset to read up to.
pub type Backlog = BTreeMap<String, u64>;

#[derive(Clone, Copy)]
pub struct ReadOptions<'a> {
    pub purpose: ReadPurpose,
    /// The processing date.
    pub date: NaiveDate,
    /// The pipeline's first processing date, if it has one.
    pub first_date: Option<NaiveDate>,
    /// Whether the pipeline has committed before.
    pub has_history: bool,
    /// See [`Arrival::batch_time`](cupel_common::arrival::Arrival::batch_time).
    pub batch_time: i64,
    /// Whether the input of `date` is read even if it was read before.
    pub reprocess: bool,
    /// The most input for the batch. An input that cannot be divided may exceed it.
    pub max_bytes: Option<u64>,
    /// From the previous batch of the run. Nothing else is read.
    pub backlog: Option<&'a Backlog>,
    /// Called if a state file that the checkpoint names is missing. After `Ok`, the source starts over.
    pub check_lost_state: &'a (dyn Fn() -> Result<()> + Sync),
}

impl ReadOptions<'_> {
    /// For a source that has no checkpoint.
    pub fn new(purpose: ReadPurpose, date: NaiveDate) -> Self {
        Self {
            purpose,
            date,
            first_date: None,
            has_history: false,
            batch_time: 0,
            reprocess: false,
            max_bytes: None,
            backlog: None,
            check_lost_state: &|| Ok(()),
        }
    }
}

pub trait Source: Sync {
    /// Returns the input after `checkpoint`, which may be empty.
    fn plan_batch(&self, checkpoint: &SourceCheckpoint, options: &ReadOptions<'_>) -> Result<Box<dyn MicroBatch + '_>>;
}

/// The input of one transaction.
pub trait MicroBatch: Send + Sync {
    fn properties(&self) -> &BatchProperties;

    fn get_reader_spec(&self) -> Result<ReaderSpec>;

    /// Returns up to `max_count` splits from across the batch.
    fn sample_splits(&self, max_count: usize) -> Result<Vec<SourceSplit>>;

    /// Declares that the DLQ may hold records of this batch although the checkpoint knows of no earlier read.
    fn mark_as_reread(&mut self);

    /// Runs tasks until each readable record is in exactly one task's latest output. It can be called again with a
    /// runner that lacks some outputs. The locations in `quarantined` have a dead letter for being unreadable already.
    fn scan(&mut self, runner: &mut dyn ScanRunner, quarantined: &BTreeSet<String>) -> Result<ScanReport>;

    /// Records in `checkpoint` what was scanned. A new state file is named `{transaction_id:016x}.EXTENSION`. Returns the
    /// names of the state files that can be deleted once the checkpoint is committed.
    fn update_checkpoint(&self, checkpoint: &mut SourceCheckpoint, transaction_id: i64) -> Result<Vec<String>>;

    /// Tells the source's system that the checkpoint was committed. It may never be called, so nothing relies on it.
    fn acknowledge_commit(&self) {}

    /// Returns the records of earlier batches that the scanned ones correct.
    fn get_retraction(&self) -> Result<Option<Retraction>> {
        Ok(None)
    }

    /// Returns splits over at least the records that earlier batches read from `since` on, in microseconds since 1970.
    /// It is called only for a batch with a retraction.
    fn list_earlier_splits(&self, _since: i64) -> Result<(ReaderSpec, Vec<SourceSplit>)> {
        Ok((self.get_reader_spec()?, Vec::new()))
    }
}

#[derive(Default)]
pub struct BatchProperties {
    pub is_empty: bool,
    /// An estimate of the size of its decoded records.
    pub decoded_bytes: u64,
    /// Whether the checkpoint knows of no earlier read.
    pub is_first_read: bool,
    /// Whether some of its input was read before.
    pub has_reread_input: bool,
    /// Whether its records have an order of arrival other than that of its splits.
    pub has_own_arrival_order: bool,
    /// Whether the checkpoint should be committed even if the batch is empty.
    pub has_checkpoint_update: bool,
    /// The number of unread inputs that are too old for any batch of this processing date.
    pub late_input_count: u64,
    /// The number of unread offsets, including the batch's own, if the source has offsets.
    pub lag: Option<u64>,
    /// Empty unless [`ReadOptions::max_bytes`] has limited the batch.
    pub backlog: Backlog,
}

/// Runs scan tasks on executors, and keeps the latest output of each.
pub trait ScanRunner {
    fn get_resource_limits(&self) -> Result<ResourceLimits>;

    fn has_output(&self, task_index: usize) -> bool;

    /// Takes each task's index and splits. Returns, for each task, the status of each split that has records.
    fn run_tasks(&mut self, tasks: Vec<(usize, Vec<SourceSplit>)>) -> Result<Vec<Vec<SplitStatus>>>;
}

#[derive(Default)]
pub struct ScanReport {
    /// The inputs that were read, in order.
    pub read_locations: Vec<String>,
    pub unreadable_locations: Vec<String>,
    /// The earlier reads that found one of `read_locations` unreadable.
    pub failed_reads: Vec<Arrival>,
    /// The number of records that carry no event, such as Kafka's tombstones. They are in no task's output.
    pub skipped_count: u64,
    /// The number of offsets after the batch at the end of the scan, if the source has offsets.
    pub lag: Option<u64>,
    pub warnings: Vec<String>,
}

impl ScanReport {
    pub(crate) fn add_unreadable(&mut self, location: String, cause: &str) {
        self.warnings.push(format!("{location} can't be read: {cause}"));
        self.unreadable_locations.push(location);
    }
}

/// Records that an earlier batch read while they were incomplete.
pub struct Retraction {
    pub ranges: Vec<ArrivalRange>,
    /// When the first incomplete version of any of them arrived, in microseconds since 1970.
    pub since: i64,
    /// With `splits`, reads the records as they were.
    pub reader: ReaderSpec,
    pub splits: Vec<SourceSplit>,
}
