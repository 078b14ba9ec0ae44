//! Matches the columns of a batch to another schema by name, in time that is linear in the column count.

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::Schema;
use hashbrown::HashMap;

/// Returns the column of `batch` with the exact name of each field of `schema`.
pub fn match_columns<'a>(batch: &'a RecordBatch, schema: &Schema) -> Vec<Option<&'a ArrayRef>> {
    let names = batch.schema_ref().fields().iter().map(|field| field.name());
    // In reverse order, the first of equal names is inserted last.
    let columns: HashMap<_, _> = names.zip(batch.columns()).rev().collect();
    schema.fields().iter().map(|field| columns.get(field.name()).copied()).collect()
}
