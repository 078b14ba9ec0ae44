//! The status of a job on the scheduler.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::run::RunSummary;
use crate::error::Error;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    #[serde(rename = "step")]
    pub stage: String,
    /// The completed part of `total`, in a unit that the stage defines.
    pub done: u64,
    pub total: u64,
    pub rows: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobStatus {
    pub id: String,
    pub pipeline: String,
    pub command: String,
    pub state: JobState,
    pub submitted_at: DateTime<Utc>,
    pub seconds: f64,
    pub progress: Option<Progress>,
    pub warnings: Vec<String>,
    pub error: Option<Error>,
    /// The summary, if the job is a run that has ended.
    pub summary: Option<RunSummary>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    /// The job waits for an earlier job of its pipeline.
    Queued,
    Running,
    Done,
    Failed,
    Cancelled,
}

impl JobState {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }
}
