//! What a job needs from the process that hosts it. All methods block.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use cupel_common::Result;
use cupel_common::summary::Progress;
use cupel_engine::stage_exec::StageDefinition;
use cupel_engine::stages::filter::FilterId;
use cupel_engine::staging::Staging;

/// Runs one job's stages on a cluster. Its methods fail once the job is cancelled.
pub trait StageRunner: Send + Sync {
    /// Waits for an executor if there is none.
    fn get_capacity(&self) -> Result<ClusterCapacity>;

    /// Returns exactly one output for each of `tasks`, although a task may run several times.
    fn run_tasks(
        &self,
        stage: StageDefinition,
        tasks: &[TaskDefinition],
        report_progress: &dyn Fn(&[TaskProgress]),
    ) -> Result<StageOutput>;

    fn create_broadcast_filter(&self, block_count: u64) -> Box<dyn BroadcastFilter>;

    /// Returns the coordinator's access to the files that executors have in the staging area `area_id`.
    fn open_staging_area(&self, area_id: String) -> Result<Staging>;

    /// Lets the executors delete their files in the staging area `area_id`.
    fn release_staging_area(&self, area_id: String);

    /// Returns the addresses of the executors that take new work, in order. An embedded cluster has none.
    fn list_executor_addresses(&self) -> Vec<Arc<str>>;

    /// Whether the executors share this process, and so its storage.
    fn is_embedded(&self) -> bool;
}

pub struct TaskDefinition {
    pub payload: Vec<u8>,
    /// See [`cupel_engine::Stage::get_preferred_address`].
    pub preferred_address: Option<Arc<str>>,
}

#[derive(Clone, Copy)]
pub struct ClusterCapacity {
    pub core_count: usize,
    pub min_executor_memory_bytes: u64,
    pub max_executor_core_count: u32,
    pub min_core_memory_bytes: u64,
}

#[derive(Clone, Copy)]
pub struct TaskProgress {
    pub is_finished: bool,
    /// In the unit of the task's weight.
    pub completed_weight: u64,
    pub row_count: u64,
}

pub struct StageOutput {
    /// In the order of the tasks.
    pub outputs: Vec<Vec<u8>>,
    pub executor_ids: BTreeSet<String>,
    /// Whether a task ran more than once, and so may have left files that no output names.
    pub has_repeated_task: bool,
}

/// A Bloom filter that tasks publish in parts. Executors can fetch the whole until this is dropped.
pub trait BroadcastFilter: Send + Sync {
    fn id(&self) -> &FilterId;

    /// Fails if a part is missing, since that would let duplicates through.
    fn check_complete(&self) -> Result<()>;
}

/// Receives what a job has to tell its client.
pub trait JobListener: Send + Sync {
    fn on_warning(&self, message: String);

    /// Does not wait for a slow client.
    fn on_progress(&self, progress: Progress);

    /// Takes the next rows of a query as an Arrow IPC stream. Waits for a slow client.
    fn on_rows(&self, ipc_stream: Bytes) -> Result<()>;
}
