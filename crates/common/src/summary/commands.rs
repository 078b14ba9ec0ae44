//! The results of `index`, `land`, `sql`, `maintain`, `verify` and `check`.

use serde::{Deserialize, Serialize};

use super::counts::FileCounts;
use super::run::RunStatus;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct IndexResult {
    pub files: u64,
    pub files_indexed: u64,
    pub keys: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LandResult {
    pub run_id: String,
    pub status: RunStatus,
    pub files: FileCounts,
    pub rows: u64,
    /// The number of rows with a value in `_rescued_data`. It includes `rows_corrupt`.
    pub rows_rescued: u64,
    pub rows_corrupt: u64,
    pub columns_added: Vec<String>,
    pub table_version: Option<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct QueryResult {
    pub rows: u64,
    pub bytes_read: u64,
    pub shuffle_bytes: u64,
    /// The number of rows that runtime Bloom filters removed. In a scan, they are applied before any `WHERE`.
    pub rows_filtered: u64,
    pub seconds: f64,
    pub plan: String,
    /// The version that was committed to the `--into` table.
    pub table_version: Option<u64>,
    pub partitions_replaced: u64,
}

/// The result of `maintain` for one table.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MaintainResult {
    pub table: String,
    pub files_rewritten: u64,
    pub files_written: u64,
    pub files_indexed: u64,
    pub files_vacuumed: u64,
    pub bytes_vacuumed: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct VerifyResult {
    pub rows: u64,
    pub files: u64,
    /// The number of files without a usable index. The next run indexes them, so they are not anomalies.
    pub files_unindexed: u64,
    pub runs: u64,
    pub findings: Vec<Anomaly>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Anomaly {
    /// The check that failed: `keys_unique`, `run_counts` or `index`.
    pub check: String,
    pub count: u64,
    pub message: String,
    pub samples: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CheckResult {
    pub pipeline: String,
    pub columns: usize,
    pub rules: usize,
    pub silver_version: Option<u64>,
}
