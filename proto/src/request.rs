//! The jobs that a client can submit to a coordinator.

use chrono::NaiveDate;
use cupel_common::config::{OffsetSpec, PipelineFile};
use cupel_common::dlq::DlqPredicate;
use cupel_common::options::{
    EraseOptions, ExecutionOptions, MaintainOptions, RollbackOptions, RunOptions, SchemaOptions, SqlOptions,
};
use cupel_datagen::Workload;
use serde::{Deserialize, Serialize};
use url::Url;

pub use crate::event::Event;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub job: Job,
    /// Lowers each executor's memory limit for this job.
    pub memory_limit_bytes: Option<u64>,
    pub execution_options: ExecutionOptions,
    /// If set, the scheduler replies at once with the job's id, and the job continues after the client disconnects.
    pub is_detached: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Job {
    Pipeline(Box<PipelineFile>, Command),
    /// Writes the workload to the directory at the URL.
    Generate(Url, Workload),
    /// Inspects or cancels the cluster's other jobs.
    Jobs(JobsCommand),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum JobsCommand {
    List,
    /// With `wait`, forwards the progress of the job `id` until it ends.
    Status {
        id: String,
        wait: bool,
    },
    Cancel(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    Check,
    Run(RunOptions),
    Index,
    DlqSummary(DlqPredicate),
    DlqShow {
        predicate: DlqPredicate,
        limit: usize,
        /// Whether the values of sensitive columns are included.
        #[serde(default)]
        reveals: bool,
    },
    Replay {
        predicate: DlqPredicate,
        fixes: Vec<String>,
        dry_run: bool,
    },
    Discard {
        predicate: DlqPredicate,
        dry_run: bool,
    },
    Cleanup {
        as_of: NaiveDate,
        dry_run: bool,
    },
    Report,
    Schema(SchemaOptions),
    SchemaHistory,
    /// Appends the source's records to the pipeline's target table, with this `ingestion_date`.
    Land(NaiveDate),
    /// With `detects_format`, the pipeline's `source.format` is ignored. With `adopts_silver`, the draft takes its
    /// columns from the existing target table.
    Init {
        detects_format: bool,
        adopts_silver: bool,
        date: NaiveDate,
    },
    Sql(SqlOptions),
    Maintain(MaintainOptions),
    Verify,
    ShowOffsets,
    ResetOffsets(OffsetSpec),
    Erase(EraseOptions),
    History,
    Rollback(RollbackOptions),
}
