//! The interface between a stage and the executor that runs its tasks.

use std::sync::Arc;

use cupel_common::Result;
use cupel_dedup::bloom_filter::BloomFilter;
use cupel_source::{SourceSplit, SplitStatus};
use cupel_storage::Storage;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::staging::{StagedFile, Staging};

/// A set of independent tasks with a common configuration.
///
/// A task may run more than once, so it must not modify existing files. It only creates new ones, and a file is used
/// only if the coordinator accepts the output that lists it.
pub trait Stage: Serialize + DeserializeOwned {
    /// Identifies the stage in task definitions, progress reports and metrics.
    const NAME: &str;
    type Task: TaskPayload;
    type Output: Serialize + DeserializeOwned;

    fn run(&self, task: Self::Task, context: &TaskContext<'_>) -> Result<Self::Output>;

    /// Returns the address of the executor that has most of the task's input. The task then waits for that executor.
    fn get_preferred_address(_task: &Self::Task) -> Option<Arc<str>> {
        None
    }
}

/// The bytes by which a task travels to its executor.
pub trait TaskPayload: Sized {
    fn encode_payload(&self) -> Result<Vec<u8>>;
    fn decode_payload(bytes: &[u8]) -> Result<Self>;
}

impl<T: Serialize + DeserializeOwned> TaskPayload for T {
    fn encode_payload(&self) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec(self)?)
    }

    fn decode_payload(bytes: &[u8]) -> Result<Self> {
        Ok(serde_json::from_slice(bytes)?)
    }
}

/// A stage whose tasks read the splits of a source.
pub trait SourceStage: Stage<Task: From<Vec<SourceSplit>>> {
    /// Whether a discarded output leaves orphan files in the target table's directory.
    const WRITES_DATA_FILES: bool;

    /// Removes from `output` and returns the status of each split that has records.
    fn take_statuses(output: &mut Self::Output) -> Vec<SplitStatus>;

    /// Returns any of the files that `output` has staged.
    fn find_staged_file(_output: &Self::Output) -> Option<&StagedFile> {
        None
    }
}

/// Identifies a broadcast Bloom filter, which the coordinator merges from partial filters and serves to executors.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FilterId {
    pub id: String,
    pub block_count: u64,
}

/// The services that an executor provides to its tasks.
pub trait ExecutorServices {
    /// Sends the `words` of a partial filter to the coordinator, which puts them at `word_offset` in the merged filter.
    fn publish_partial_filter(&self, filter_id: &str, word_offset: u64, words: &[u64]) -> Result<()>;
    /// Returns the merged filter. An executor fetches it once for all of its tasks.
    fn get_filter(&self, filter_id: &str, block_count: u64) -> Result<Arc<BloomFilter>>;
    /// Adds to the task's progress. `completed_weight` has the same unit as the task's weight.
    fn report_progress(&self, completed_weight: u64, row_count: u64);
}

pub struct TaskContext<'a> {
    pub storage: &'a Storage,
    pub staging: Arc<Staging>,
    pub services: &'a dyn ExecutorServices,
    pub memory_limit_bytes: u64,
}
