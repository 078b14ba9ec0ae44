//! The conditions that a record must meet to be written to the silver table: those of the pipeline file and the
//! table's own constraints.
//!
//! The spec is sent to executors as JSON. It excludes the pipeline's alert settings, and therefore has no secrets.

use chrono::{DateTime, Utc};
use cupel_common::config::{Column, Dialect, OnNewColumns, Rule, SourceConfig};
use cupel_common::schema::{Field, RESCUED_DATA, Type};
use cupel_table::LengthLimits;
use serde::{Deserialize, Serialize};

use super::lookup::LookupTable;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ValidationSpec {
    pub source: SourceConfig,
    /// The declared columns with the table's types, followed by the columns that only the table has.
    pub columns: Vec<Column>,
    /// The number of leading `columns` whose values come from the record: the declared ones, then the added ones.
    pub source_column_count: usize,
    pub rules: Vec<Rule>,
    /// The tables that `rules` can look up.
    pub lookups: Vec<LookupTable>,
    /// The dialect of the pipeline file and of `fixes`. The table's own expressions are always Spark SQL.
    pub dialect: Dialect,
    /// The number of leading `rules` that are the pipeline's. The others are the table's constraints.
    pub pipeline_rule_count: usize,
    /// The names of the `columns` whose `expr` is the table's generation expression.
    pub generated_columns: Vec<String>,
    /// The table's `CHAR(n)` and `VARCHAR(n)` limits, by index in `columns`.
    pub length_limits: Vec<(usize, LengthLimits)>,
    pub on_new_columns: OnNewColumns,
    /// Indexes in `columns`, as are `latest_by` and `partition_by`.
    pub key: Vec<usize>,
    pub latest_by: Option<usize>,
    /// The columns of `dedup.latest_by` after the first.
    pub tie_breakers: Vec<usize>,
    pub delete_when: Option<String>,
    pub partition_by: Vec<usize>,
    /// Whether the key is the whole row. Null is then a valid key value.
    pub is_whole_row: bool,
    /// The `--fix` arguments of a replay, each of the form `column = expression`.
    pub fixes: Vec<String>,
    pub now: DateTime<Utc>,
}

impl ValidationSpec {
    pub fn get_rule_dialect(&self, index: usize) -> Dialect {
        if index < self.pipeline_rule_count { self.dialect } else { Dialect::Spark }
    }

    pub fn get_column_dialect(&self, column: &Column) -> Dialect {
        if self.generated_columns.contains(&column.name) { Dialect::Spark } else { self.dialect }
    }

    /// Returns the fields of validated rows: `columns`, followed by `_rescued_data`.
    pub fn list_fields(&self) -> Vec<Field> {
        self.columns.iter().map(Column::to_field).chain([Field::new(RESCUED_DATA, Type::String)]).collect()
    }
}
