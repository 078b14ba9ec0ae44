//! The results of commands. These types are the `--json` output, so their serialized names must not change.

mod changes;
mod commands;
mod counts;
mod dlq;
mod job;
mod offsets;
mod run;

use serde::Serialize;
use serde_json::Value;

pub use changes::{EraseResult, HistoryEntry, RollbackResult};
pub use commands::{Anomaly, CheckResult, IndexResult, LandResult, MaintainResult, QueryResult, VerifyResult};
pub use counts::{BloomCounts, FileCounts, HistoryCounts, RowCounts, StageDurations, compute_ratio, top_by_count};
pub use dlq::{DlqGroup, DlqSummary, ReplayCounts, ReplayPreview, ReplayReport};
pub use job::{JobState, JobStatus, Progress};
pub use offsets::{OffsetReset, PartitionOffsets};
pub use run::{AlertLevel, DataAlert, DataAlertKind, RecordSample, RunReport, RunStatus, RunSummary, Trend};

/// Returns the serialized name of a unit variant, such as a [`RunStatus`], an [`AlertLevel`] or a [`Trend`].
pub fn get_serde_name(value: impl Serialize) -> String {
    match serde_json::to_value(value) {
        Ok(Value::String(name)) => name,
        _ => String::new(),
    }
}
