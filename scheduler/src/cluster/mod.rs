//! The state that a scheduler's jobs and services share. Each part has its own lock, and none refers to another.

mod distribution;
mod filters;
mod job_queue;
mod metrics;
mod state;
mod task_scheduler;
mod task_set;

use std::sync::Arc;

use cupel_pipeline::CoordinatorState;
use cupel_proto::shuffle::ShuffleClient;
use cupel_storage::Storage;

pub(crate) use self::distribution::FairLocalityPolicy;
pub(crate) use self::filters::{FilterRegistry, MergedFilter, PartialFilters};
pub(crate) use self::job_queue::JobQueue;
pub(crate) use self::metrics::{Metrics, count_jobs_in_state};
pub(crate) use self::state::SharedState;
pub(crate) use self::task_scheduler::{SubmitPlan, TaskScheduler};

#[derive(Clone, Default)]
pub struct SchedulerOptions {
    /// Fetches staged files from executors. It is `None` if they run in this process, and so share its storage.
    pub shuffle_client: Option<Arc<ShuffleClient>>,
    /// Whether the metrics are served. Only then are those updated that require reading a table.
    pub is_monitored: bool,
}

pub(crate) struct Cluster {
    pub options: SchedulerOptions,
    pub coordinator: Arc<CoordinatorState>,
    pub task_scheduler: TaskScheduler,
    pub filters: Arc<FilterRegistry>,
    pub job_queue: JobQueue,
    pub metrics: Metrics,
}

impl Cluster {
    pub fn new(storage: Storage, options: SchedulerOptions, task_scheduler: TaskScheduler) -> Self {
        Self {
            options,
            coordinator: Arc::new(CoordinatorState::new(storage)),
            task_scheduler,
            filters: Arc::default(),
            job_queue: JobQueue::default(),
            metrics: Metrics::new(),
        }
    }
}
