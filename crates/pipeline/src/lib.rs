//! What the coordinator runs. It reaches the cluster only through [`StageRunner`].
//!
//! Each module depends only on those below it:
//!
//! - [`commands`]: one function for each request of a client.
//! - `merge`: from a batch of input to data files, for runs and replays.
//! - `transaction`: commits to all of a pipeline's tables exactly once.
//! - `dlq` and `reporting`: the dead-letter queue, the runs table and alerts.
//! - The other modules: what all of those build on.

pub mod commands;
mod context;
mod dlq;
mod job_staging;
mod key_index;
mod key_shuffle;
mod merge;
mod reporting;
mod rewrite;
mod runner;
mod scan_cache;
mod scratch;
mod state;
mod tables;
mod transaction;

pub use context::{CoordinatorState, JobContext, JobSettings};
pub use reporting::mask_error;
pub use runner::{
    BroadcastFilter, ClusterCapacity, JobListener, StageOutput, StageRunner, TaskDefinition, TaskProgress,
};
