//! The code that executors run. A job is a sequence of [`Stage`]s. Each stage is one DataFusion plan, whose tasks share
//! only the staging directory and the broadcast filter.

mod backfill;
mod column_matching;
mod dictionaries;
mod dlq_stats_tag;
pub mod erasure;
pub mod key_index;
mod key_index_reader;
mod oversized;
pub mod query;
mod run_metadata;
pub mod segment_store;
mod shard_filters;
mod sql;
pub mod sql_text;
mod stage;
pub mod stage_exec;
pub mod stages;
pub mod staging;
pub mod validation;
mod value_versions;
mod write_target;
pub mod zorder;

pub use run_metadata::RunMetadata;
pub use sql::{Expression, STACK_BYTES};
pub use stage::{ExecutorServices, SourceStage, Stage, TaskContext, TaskPayload};
