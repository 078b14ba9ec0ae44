//! The `dedup` section.

use serde::{Deserialize, Serialize};

use super::byte_count::ByteCount;

/// As the only entry of `dedup.key`, this selects every column.
pub const WHOLE_ROW: &str = "*";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct DedupConfig {
    /// The columns that identify a row, or "*" for the whole row.
    pub key: Vec<String>,
    /// Among rows with equal keys, the row with the greatest value in this column, or in these columns, is kept.
    #[serde(default)]
    #[cfg_attr(test, schemars(with = "serde_json::Value", extend("type" = ["string", "array"])))]
    pub latest_by: Vec<String>,
    /// A SQL predicate that is true for a record which deletes its key.
    pub delete_when: Option<String>,
    /// The number of days for which a deleted key's version is kept. By default it is kept forever.
    pub tombstone_retention_days: Option<u16>,
    #[serde(default)]
    pub mode: DedupMode,
    /// Limits the history that `mode: insert` searches. A key that is stored outside this window can be inserted again.
    pub lookback: Option<Lookback>,
    /// The path of a table for the dropped duplicates.
    pub audit_path: Option<String>,
    /// The Bloom filter settings. They affect only the speed, never the result.
    #[serde(default)]
    pub bloom: BloomConfig,
}

impl DedupConfig {
    /// Returns `None` in upsert mode, because an upsert has to find the row that it replaces at any age.
    pub fn get_effective_lookback(&self) -> Option<&Lookback> {
        self.lookback.as_ref().filter(|_| self.mode == DedupMode::Insert)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub enum DedupMode {
    #[default]
    Insert,
    Upsert,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Lookback {
    pub column: String,
    pub days: u16,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct BloomConfig {
    pub enabled: bool,
    /// The target false-positive probability.
    pub fpp: f64,
    /// The maximum size of the filter, such as 512MiB.
    #[cfg_attr(test, schemars(with = "String"))]
    pub max_bytes: ByteCount,
}

impl Default for BloomConfig {
    fn default() -> Self {
        Self { enabled: true, fpp: 0.001, max_bytes: ByteCount(512 << 20) }
    }
}
