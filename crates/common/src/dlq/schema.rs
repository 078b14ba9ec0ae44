//! The DLQ's columns, and their special values.

use std::sync::LazyLock;

use arrow::array::{AsArray, ListArray, RecordBatch, StringArray};
use arrow::datatypes::SchemaRef;

use crate::schema::{ARRIVAL_ORDER_TYPE, Field, FieldNaming, Type, build_arrow_schema};

pub const PENDING: &str = "pending";
pub const REPLAYED: &str = "replayed";
pub const DISCARDED: &str = "discarded";
pub const FILE_ERROR: &str = "file_error";
pub const FILE_UNREADABLE: &str = "FILE_UNREADABLE";
pub const PARSE_ERROR_ENCODING: &str = "PARSE_ERROR_ENCODING";
pub const PARSE_ERROR_TOO_LARGE: &str = "PARSE_ERROR_TOO_LARGE";
/// See [`crate::arrival`]. It is null in the DLQ records of releases before 0.3.
pub const DLQ_ARRIVAL_ORDER: &str = "arrival_order";
pub const DLQ_PARTITION_COLUMNS: [&str; 2] = ["processing_date", "error_category"];
/// The DLQ stores a bad record once for each combination of these columns, regardless of its offset.
pub const DLQ_KEY_COLUMNS: [&str; 4] = ["pipeline_name", "source_file", "raw_payload", "raw_bytes"];

pub fn build_dlq_fields() -> Vec<Field> {
    [
        ("dlq_id", Type::String),
        ("raw_payload", Type::String),
        ("raw_bytes", Type::Binary),
        ("error_reasons", Type::array(Type::String)),
        ("error_category", Type::String),
        ("error_details", Type::String),
        ("source_file", Type::String),
        ("source_offset", Type::BigInt),
        ("source_header", Type::String),
        ("pipeline_name", Type::String),
        ("pipeline_version", Type::String),
        ("source_system", Type::String),
        ("run_id", Type::String),
        ("quarantined_at", Type::Timestamp),
        ("processing_date", Type::Date),
        ("replay_status", Type::String),
        ("replay_attempts", Type::Int),
        ("settled_at", Type::Timestamp),
        (DLQ_ARRIVAL_ORDER, ARRIVAL_ORDER_TYPE),
    ]
    .map(|(name, ty)| Field::new(name, ty))
    .into()
}

pub fn get_dlq_schema() -> SchemaRef {
    static SCHEMA: LazyLock<SchemaRef> =
        LazyLock::new(|| build_arrow_schema(&build_dlq_fields(), FieldNaming::Logical));
    SCHEMA.clone()
}

/// Returns the string column `name` of `dlq_records`.
pub fn get_string_column<'a>(dlq_records: &'a RecordBatch, name: &str) -> &'a StringArray {
    dlq_records[name].as_string()
}

/// Returns the reasons at `row` of an `error_reasons` column.
pub fn list_reasons(reason_lists: &ListArray, row: usize) -> impl Iterator<Item = &str> {
    let reasons = reason_lists.values().as_string::<i32>();
    let offsets = reason_lists.value_offsets();
    (offsets[row]..offsets[row + 1]).map(|index| reasons.value(index as usize))
}
