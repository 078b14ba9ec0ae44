//! The row lineage of Iceberg's format version 3, which a row keeps when it is copied to another file.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array};
use arrow::datatypes::Int64Type;
use cupel_common::schema::{Field, Type};
use serde::{Deserialize, Serialize};

const ROW_ID_FIELD_ID: i64 = 2_147_483_540;
const LAST_UPDATED_FIELD_ID: i64 = 2_147_483_539;

/// What the rows of a data file inherit, unless the file stores their own values.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RowLineage {
    pub first_row_id: i64,
    pub sequence_number: i64,
}

pub fn build_row_lineage_fields() -> [Field; 2] {
    [("_row_id", ROW_ID_FIELD_ID), ("_last_updated_sequence_number", LAST_UPDATED_FIELD_ID)]
        .map(|(name, id)| Field { id: Some(id), ..Field::new(name, Type::BigInt) })
}

impl RowLineage {
    /// Replaces the nulls of `stored` if `field` is a lineage field. `stored` starts at the file's row `first_row`.
    pub fn fill_column(self, field: &Field, stored: ArrayRef, first_row: u64) -> ArrayRef {
        let (first_value, step) = match field.id {
            Some(ROW_ID_FIELD_ID) => (self.first_row_id.wrapping_add(first_row as i64), 1),
            Some(LAST_UPDATED_FIELD_ID) => (self.sequence_number, 0),
            _ => return stored,
        };
        let Some(values) = stored.as_primitive_opt::<Int64Type>() else { return stored };
        let fill_value = |(index, value): (i64, Option<i64>)| value.unwrap_or(first_value.wrapping_add(index * step));
        Arc::new(Int64Array::from_iter_values((0..).zip(values).map(fill_value)))
    }
}
