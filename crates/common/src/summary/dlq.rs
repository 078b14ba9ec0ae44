//! The results of the DLQ commands.

use std::collections::BTreeMap;

use chrono::{DateTime, NaiveDate, Utc};
use serde::{Deserialize, Serialize};

use super::run::RecordSample;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DlqSummary {
    pub total: u64,
    pub pending: u64,
    /// The number of pending DLQ records that are older than `replay_sla_hours`.
    pub past_sla: u64,
    pub replay_sla_hours: u32,
    pub oldest_pending: Option<DateTime<Utc>>,
    pub by_status: BTreeMap<String, u64>,
    pub by_date: BTreeMap<NaiveDate, u64>,
    pub by_category: BTreeMap<String, u64>,
    pub by_reason: BTreeMap<String, u64>,
    pub groups: Vec<DlqGroup>,
}

/// The counts of the DLQ records with one date, category, set of reasons and status.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DlqGroup {
    pub processing_date: NaiveDate,
    pub error_category: String,
    pub error_reasons: Vec<String>,
    pub replay_status: String,
    pub count: u64,
    pub past_sla: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReplayCounts {
    pub found: u64,
    pub replayed: u64,
    pub still_invalid: u64,
    pub written: u64,
    pub updated: u64,
    /// The number of records, among `replayed`, that a rule with `action: drop` excluded.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub filtered: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub deleted: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ReplayReport {
    pub counts: ReplayCounts,
    /// The number of records that are still invalid, by reason.
    pub reasons: BTreeMap<String, u64>,
    pub samples: BTreeMap<String, RecordSample>,
    /// In a dry run, a sample of the records that would be recovered.
    pub previews: Vec<ReplayPreview>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReplayPreview {
    /// The DLQ record's payload.
    pub before: String,
    /// The row that a replay would write, as JSON.
    pub after: String,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}
