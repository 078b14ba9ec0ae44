//! The top level of the pipeline file, and its `silver`, `rules`, `dlq` and `runs` sections.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::alerts::AlertsConfig;
use super::byte_count::ByteCount;
use super::catalog::{CatalogConfig, StateConfig, TableFormat};
use super::column::Column;
use super::dedup::{DedupConfig, DedupMode};
use super::source::SourceConfig;
use crate::dialect::Dialect;
use crate::partitioning::resolve_partition_expressions;
use crate::schema::{NameIndex, SOURCE_POSITION, Type};
use crate::text::{normalize_name, suggest_name};

const DEFAULT_TARGET_FILE_BYTES: u64 = 256 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Pipeline {
    /// Identifies the pipeline's checkpoint, its DLQ records and its runs.
    pub name: String,
    /// A label that is stored with each DLQ record and each run.
    #[cfg_attr(test, schemars(with = "Option<serde_json::Value>"))]
    pub version: Option<String>,
    /// The SQL dialect of rules, `expr`, fixes, backfills and queries.
    #[serde(default, skip_serializing_if = "Dialect::is_default")]
    pub dialect: Dialect,
    pub source: SourceConfig,
    pub silver: SilverConfig,
    /// The Iceberg REST catalogs that paths such as iceberg://NAME/NAMESPACE.TABLE refer to.
    #[serde(default)]
    pub catalogs: BTreeMap<String, CatalogConfig>,
    #[serde(default)]
    pub state: StateConfig,
    /// The target schema. `cupel schema apply` migrates silver to it.
    pub columns: Vec<Column>,
    /// The action for a source field that matches no column.
    #[serde(default)]
    pub on_new_columns: OnNewColumns,
    pub dedup: DedupConfig,
    #[serde(default)]
    pub rules: Vec<Rule>,
    /// The name and path of each table that rules can use in `IN (SELECT ...)` and `EXISTS`.
    #[serde(default)]
    pub lookups: BTreeMap<String, String>,
    #[serde(default)]
    pub dlq: DlqConfig,
    #[serde(default)]
    pub runs: RunsConfig,
    /// Queries that a schema change must not break.
    #[serde(default)]
    pub consumers: Vec<String>,
    #[serde(default)]
    pub alerts: AlertsConfig,
}

impl Pipeline {
    pub fn find_column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| normalize_name(&column.name) == normalize_name(name))
    }

    /// Returns the canonical form of `silver.partition_by`, or the index of an invalid entry and a message.
    pub fn resolve_partitioning(&self) -> Result<Vec<String>, (usize, String)> {
        resolve_partition_expressions(self.silver.partition_by.as_deref().unwrap_or_default(), |name| {
            let Some(column) = self.find_column(name) else {
                let suggestion = suggest_name(name, self.columns.iter().map(|column| column.name.as_str()));
                return Err(format!("`{name}` is not one of `columns`; {suggestion}"));
            };
            Ok((column.name.as_str(), &column.ty))
        })
    }

    /// Adds the settings that `source.envelope` implies.
    pub(super) fn apply_envelope(&mut self) {
        if self.source.envelope.is_none() {
            return;
        }
        self.dedup.mode = DedupMode::Upsert;
        if self.dedup.latest_by.is_empty() {
            self.dedup.latest_by.push(SOURCE_POSITION.to_owned());
            if self.find_column(SOURCE_POSITION).is_none() {
                self.columns.push(Column::new(SOURCE_POSITION, Type::String));
            }
        }
    }

    pub fn index_column_names(&self) -> NameIndex {
        NameIndex::new(self.columns.iter().map(|column| &column.name))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct SilverConfig {
    /// The path of the target table. It is created if it doesn't exist.
    pub path: String,
    /// The format of a new table. That of an existing table is detected.
    pub format: Option<TableFormat>,
    /// Columns. An Iceberg table also takes transforms, such as "days(ts)" or "bucket(16, id)".
    pub partition_by: Option<Vec<String>>,
    /// Columns that get Parquet Bloom filters, in addition to the key columns.
    #[serde(default)]
    pub bloom_columns: Vec<String>,
    /// The size at which a data file is closed, such as 256MiB.
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    pub target_file_size: Option<ByteCount>,
    /// Table properties, which are set when the table is created and by `cupel schema apply`.
    #[serde(default)]
    #[cfg_attr(test, schemars(with = "BTreeMap<String, serde_json::Value>"))]
    pub properties: BTreeMap<String, String>,
}

impl SilverConfig {
    pub fn target_file_size(&self) -> u64 {
        self.target_file_size.map_or(DEFAULT_TARGET_FILE_BYTES, |size| size.0)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub enum OnNewColumns {
    #[default]
    Rescue,
    Add,
    Quarantine,
    Fail,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Rule {
    pub name: String,
    /// A SQL predicate that is false for a bad record.
    pub check: String,
    pub category: Option<String>,
    #[serde(default)]
    pub action: RuleAction,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub enum RuleAction {
    #[default]
    Quarantine,
    Warn,
    Drop,
    Fail,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct DlqConfig {
    pub path: Option<String>,
    pub retention_days: u16,
    pub replay_sla_hours: u32,
    pub owner: Option<String>,
    pub on_call: Option<String>,
}

impl Default for DlqConfig {
    fn default() -> Self {
        Self { path: None, retention_days: 90, replay_sla_hours: 24, owner: None, on_call: None }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct RunsConfig {
    pub path: Option<String>,
}
