//! A table's schema, partitioning and properties.

use std::collections::BTreeMap;

pub use cupel_common::config::TableFormat;
use cupel_common::evolution::SchemaRevision;
use cupel_common::schema::Field;
use cupel_common::{Context, Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;

const REVISION_KEY_PREFIX: &str = "cupel.schema.";
/// Followed by the table's version. As a property, a revision commits with its change and outlives the history.
const REVISION_V1_KEY_PREFIX: &str = "cupel.schema.v1.";
/// Every reader of the table loads all revisions.
const MAX_REVISIONS: usize = 200;

/// How the columns of a data file are matched to the table's fields.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ColumnMapping {
    /// By name, so a field cannot be renamed or dropped.
    None,
    PhysicalName,
    FieldId,
}

/// Changed through the `plan_` methods of a snapshot, and then committed.
#[derive(Clone, Debug, PartialEq)]
pub struct TableMetadata {
    pub format: TableFormat,
    pub id: String,
    pub fields: Vec<Field>,
    /// Column names. An Iceberg table also has transforms here, such as `days(ts)`.
    pub partition_columns: Vec<String>,
    pub column_mapping: ColumnMapping,
    pub properties: BTreeMap<String, String>,
}

impl TableMetadata {
    /// Whether this is a Delta table with column mapping, whose physical names no outbox can predict.
    pub fn has_delta_column_mapping(&self) -> bool {
        self.format == TableFormat::Delta && self.column_mapping != ColumnMapping::None
    }

    /// Returns the columns that data files omit, because the table's metadata holds their values as text.
    pub fn list_omitted_columns(&self) -> &[String] {
        match self.format {
            TableFormat::Delta => &self.partition_columns,
            TableFormat::Iceberg => &[],
        }
    }

    /// Returns the schema history, oldest first.
    pub fn list_revisions(&self) -> Result<Vec<SchemaRevision>> {
        let mut revisions = Vec::new();
        for (key, json) in self.properties.iter().filter(|(key, _)| key.starts_with(REVISION_KEY_PREFIX)) {
            if !key.starts_with(REVISION_V1_KEY_PREFIX) {
                return Err(Error::failed(format!(
                    "the table property {key} is from a newer release of Cupel; upgrade this one"
                )));
            }
            revisions.push(serde_json::from_str(json).context(key)?);
        }
        Ok(revisions)
    }

    pub fn record_revision(&mut self, revision: &SchemaRevision) {
        let key = format!("{REVISION_V1_KEY_PREFIX}{:012}", revision.silver_version);
        self.properties.insert(key, json!(revision).to_string());
        let keys = self.properties.keys().filter(|key| key.starts_with(REVISION_V1_KEY_PREFIX));
        for expired_key in Vec::from_iter(keys.rev().skip(MAX_REVISIONS).cloned()) {
            self.properties.remove(&expired_key);
        }
    }
}
