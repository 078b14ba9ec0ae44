//! The options of commands.

use chrono::{DateTime, NaiveDate, Utc};
use serde::{Deserialize, Serialize};
use url::Url;

use crate::config::TableFormat;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SchemaOptions {
    pub drops: Vec<String>,
    /// Each entry is `column` or `column = expression`.
    pub backfills: Vec<String>,
    /// Derived columns to compute again in every row.
    pub recomputes: Vec<String>,
    pub message: Option<String>,
    pub dry_run: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SqlOptions {
    pub query: String,
    /// The names and URLs of tables to register in addition to the pipeline's tables.
    pub tables: Vec<(String, Url)>,
    pub output: SqlOutput,
    pub no_runtime_filter: bool,
    #[serde(default)]
    pub time_travel: Option<TimeTravel>,
}

/// Selects an earlier version of silver.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum TimeTravel {
    Version(u64),
    AsOf(DateTime<Utc>),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct EraseOptions {
    pub column: String,
    pub values: Vec<String>,
    /// The names and URLs of tables to erase from in addition to the pipeline's tables.
    pub tables: Vec<(String, Url)>,
    pub purge: bool,
    pub dry_run: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RollbackOptions {
    pub run_id: String,
    pub force: bool,
    pub dry_run: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum SqlOutput {
    /// The rows are streamed to the client.
    #[default]
    Rows,
    Plan,
    /// The query runs, and its rows are only counted.
    Analysis,
    Table {
        url: Url,
        partition_by: Vec<String>,
        /// The format of the table, if it has to be created.
        #[serde(default)]
        format: Option<TableFormat>,
    },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MaintainOptions {
    pub zorder: Vec<String>,
    pub rewrite: bool,
    /// The names and URLs of tables to maintain in addition to the pipeline's tables.
    pub tables: Vec<(String, Url)>,
    pub dry_run: bool,
    /// Only merges files of similar sizes and indexes, and trims the history, at a low priority. A watcher does that
    /// every few commits.
    #[serde(default)]
    pub is_incremental: bool,
    /// With `is_incremental`, also deletes each table's expired history, and the indexes of removed files.
    #[serde(default)]
    pub expires_history: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunOptions {
    pub date: NaiveDate,
    pub run_id: Option<String>,
    pub dry_run: bool,
    pub force: bool,
    pub reprocess: bool,
}

/// Selects the top 54 bits of a key's hash, which is all that the key index stores. With 25 million keys against a
/// billion, about one pair collides, and a collision costs one comparison of the actual keys.
pub const HASH_MASK: u64 = !0 << 10;

/// Settings that affect how a job executes, but never its result. Tests set them to extreme values.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ExecutionOptions {
    /// The significant bits of a key's hash.
    pub hash_mask: u64,
    /// The minimum input size that justifies an additional task.
    pub min_task_bytes: u64,
    /// The cost of reading the indexes of single data files, in bytes, above which a small run merges them.
    pub min_index_merge_bytes: u64,
    /// Whether many runs follow each other. They then keep filters of the index in memory, and leave its merging to an
    /// incremental maintenance job.
    pub is_watcher: bool,
}

impl Default for ExecutionOptions {
    fn default() -> Self {
        Self { hash_mask: HASH_MASK, min_task_bytes: 1 << 20, min_index_merge_bytes: 8 << 20, is_watcher: false }
    }
}
