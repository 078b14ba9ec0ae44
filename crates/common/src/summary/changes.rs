//! The results of `erase`, `history` and `rollback`.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::counts::RowCounts;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct EraseResult {
    /// From silver.
    pub rows_deleted: u64,
    pub dead_letters_deleted: u64,
    pub audit_rows_deleted: u64,
    /// The rows deleted from each `--table`, by its name.
    pub tables: BTreeMap<String, u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct HistoryEntry {
    pub version: u64,
    pub committed_at: DateTime<Utc>,
    pub operation: String,
    pub run_id: Option<String>,
    /// Only a run of this pipeline has them.
    pub rows: Option<RowCounts>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RollbackResult {
    pub runs_undone: Vec<String>,
    /// `None` if nothing was committed.
    pub silver_version: Option<u64>,
}
