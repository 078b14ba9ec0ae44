//! Builds DLQ records, and updates them after a replay or a discard.

use std::borrow::Cow;
use std::fmt::Write;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, BinaryBuilder, BooleanArray, Decimal128Array, Int32Array, Int64Array, ListBuilder, RecordBatch,
    StringArray, StringBuilder, new_null_array,
};
use arrow::buffer::BooleanBuffer;
use arrow::compute::kernels::zip::zip;
use arrow::compute::{filter_record_batch, interleave, nullif};
use arrow::datatypes::{DataType, Field, Int32Type, TimestampMicrosecondType};
use chrono::{DateTime, Utc};
use cupel_common::Result;
use cupel_common::arrival::build_order_array;
use cupel_common::dlq::{PENDING, REPLAYED, get_dlq_schema, get_string_column};
use cupel_common::schema::{FieldNaming, Type};
use cupel_common::text::format_hex;
use cupel_decode::decoder::{RawRecords, get_undecodable_bytes};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::reasons::{Reasons, Violation};
use crate::run_metadata::{RunMetadata, repeat_date, repeat_string, repeat_timestamp};

/// The length of a `dlq_id`, which is a 128-bit hash in hexadecimal.
const DLQ_ID_LENGTH: usize = 32;
const ERROR_COLUMNS: [&str; 3] = ["error_reasons", "error_category", "error_details"];
/// The indexes of the two arrays that are passed to `interleave`.
const OLD_ERRORS: usize = 0;
const NEW_ERRORS: usize = 1;

/// Builds the [`ERROR_COLUMNS`].
struct ErrorColumnsBuilder {
    reasons: ListBuilder<StringBuilder>,
    categories: StringBuilder,
    details: StringBuilder,
}

impl ErrorColumnsBuilder {
    fn new() -> Self {
        let element = Field::new("element", DataType::Utf8, true);
        Self {
            reasons: ListBuilder::new(StringBuilder::new()).with_field(element),
            categories: StringBuilder::new(),
            details: StringBuilder::new(),
        }
    }

    /// Appends one row for `violations`, which all belong to one record and must not be empty.
    fn append_row(&mut self, violations: &[Violation], reasons: &Reasons) {
        self.reasons.append_value(violations.iter().map(|violation| Some(&reasons[violation.reason_index].name)));
        self.categories.append_value(&reasons[violations[0].reason_index].category);
        for (index, violation) in violations.iter().enumerate() {
            let separator = if index > 0 { "; " } else { "" };
            write!(self.details, "{separator}{}", violation.detail).expect("writing to a StringBuilder cannot fail");
        }
        // This ends the value that `write!` has started.
        self.details.append_value("");
    }

    fn finish(mut self) -> [ArrayRef; 3] {
        [Arc::new(self.reasons.finish()), Arc::new(self.categories.finish()), Arc::new(self.details.finish())]
    }
}

/// The columns of DLQ records that come from the raw records.
struct PayloadColumns {
    dlq_ids: ArrayRef,
    raw_payloads: ArrayRef,
    raw_bytes: ArrayRef,
    offsets: ArrayRef,
}

impl PayloadColumns {
    /// Builds the columns for `rows` of `raw_records`. `origin_hash` identifies the pipeline and the input.
    fn build(raw_records: &dyn RawRecords, rows: &[usize], origin_hash: u64) -> Self {
        let payloads = Vec::from_iter(rows.iter().map(|&row| raw_records.bytes(row)));
        let total_bytes = payloads.iter().map(|payload| payload.len()).sum();
        let mut dlq_ids = StringBuilder::with_capacity(rows.len(), rows.len() * DLQ_ID_LENGTH);
        let mut raw_payloads = StringBuilder::with_capacity(rows.len(), total_bytes);
        let mut raw_bytes = BinaryBuilder::new();
        let mut offsets = Vec::with_capacity(rows.len());
        for (&row, payload) in rows.iter().zip(payloads) {
            let offset = raw_records.offset(row);
            dlq_ids.append_value(format_hex(compute_dlq_id(&payload, origin_hash, offset), &mut [0; DLQ_ID_LENGTH]));
            raw_payloads.append_value(decode_utf8_lossy(&payload));
            raw_bytes.append_option(get_undecodable_bytes(raw_records, row, &payload));
            offsets.push(offset as i64);
        }
        Self {
            dlq_ids: Arc::new(dlq_ids.finish()),
            raw_payloads: Arc::new(raw_payloads.finish()),
            raw_bytes: Arc::new(raw_bytes.finish()),
            offsets: Arc::new(Int64Array::from(offsets)),
        }
    }
}

/// Returns the hash that identifies a DLQ record. It is stored in users' tables, so its inputs must not change.
fn compute_dlq_id(payload: &[u8], origin_hash: u64, offset: u64) -> u128 {
    let position = u128::from(origin_hash) << 64 | u128::from(offset);
    xxh3_128(bytemuck::cast_slice(&[xxh3_128(payload), position]))
}

/// Like [`String::from_utf8_lossy`], but faster for valid UTF-8.
fn decode_utf8_lossy(bytes: &[u8]) -> Cow<'_, str> {
    simdutf8::basic::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed)
}

fn group_by_row(violations: &[Violation]) -> impl Iterator<Item = &[Violation]> {
    violations.chunk_by(|left, right| left.row == right.row)
}

/// Returns one DLQ record for each row that has `violations`, which must be sorted by row and then by reason.
/// `arrival_orders` has a value for each of `raw_records`.
pub fn build_dlq_records(
    violations: &[Violation],
    reasons: &Reasons,
    raw_records: &dyn RawRecords,
    arrival_orders: &Decimal128Array,
    location: &str,
    run: &RunMetadata,
) -> Result<RecordBatch> {
    let mut invalid_rows = Vec::new();
    let mut errors = ErrorColumnsBuilder::new();
    for row_violations in group_by_row(violations) {
        invalid_rows.push(row_violations[0].row);
        errors.append_row(row_violations, reasons);
    }
    let [error_reasons, error_categories, error_details] = errors.finish();
    let origin_hash = xxh3_64(format!("{}\0{location}\0{}", run.pipeline, raw_records.origin()).as_bytes());
    let payload_columns = PayloadColumns::build(raw_records, &invalid_rows, origin_hash);
    let row_count = invalid_rows.len();
    let replay_attempts = Arc::new(Int32Array::from_value(0, row_count));
    let settled_at = new_null_array(&Type::Timestamp.to_arrow(FieldNaming::Logical), row_count);
    let columns: Vec<ArrayRef> = vec![
        payload_columns.dlq_ids,
        payload_columns.raw_payloads,
        payload_columns.raw_bytes,
        error_reasons,
        error_categories,
        error_details,
        repeat_string(Some(location), row_count),
        payload_columns.offsets,
        Arc::new(StringArray::from_iter(invalid_rows.iter().map(|&row| raw_records.format_source_header(row)))),
        repeat_string(Some(&run.pipeline), row_count),
        repeat_string(run.version.as_deref(), row_count),
        repeat_string(run.system.as_deref(), row_count),
        repeat_string(Some(&run.run_id), row_count),
        repeat_timestamp(run.now, row_count),
        repeat_date(run.date, row_count),
        repeat_string(Some(PENDING), row_count),
        replay_attempts,
        settled_at,
        build_order_array(invalid_rows.iter().map(|&row| arrival_orders.value(row))),
    ];
    Ok(RecordBatch::try_new(get_dlq_schema(), columns)?)
}

/// Returns `dlq_records` after a replay attempt. A record without `violations` gets the status `replayed`, and any
/// other gets its current reasons.
pub fn update_after_replay(
    dlq_records: &RecordBatch,
    violations: &[Violation],
    reasons: &Reasons,
    now: DateTime<Utc>,
) -> Result<RecordBatch> {
    let mut new_errors = ErrorColumnsBuilder::new();
    let mut indexes = Vec::from_iter((0..dlq_records.num_rows()).map(|row| (OLD_ERRORS, row)));
    for (new_row, row_violations) in group_by_row(violations).enumerate() {
        new_errors.append_row(row_violations, reasons);
        indexes[row_violations[0].row] = (NEW_ERRORS, new_row);
    }
    let is_recovered = BooleanArray::from_iter(indexes.iter().map(|(array, _)| Some(*array == OLD_ERRORS)));
    let mut columns = set_replay_status(dlq_records, &is_recovered, REPLAYED, now)?.columns().to_vec();
    let schema = get_dlq_schema();
    if !violations.is_empty() {
        for (name, new_values) in ERROR_COLUMNS.into_iter().zip(new_errors.finish()) {
            columns[schema.index_of(name)?] = interleave(&[&dlq_records[name], &new_values], &indexes)?;
        }
    }
    let old_attempts = dlq_records["replay_attempts"].as_primitive::<Int32Type>();
    let new_attempts = old_attempts.iter().map(|count| count.unwrap_or(0).saturating_add(1));
    columns[schema.index_of("replay_attempts")?] = Arc::new(Int32Array::from_iter_values(new_attempts));
    Ok(RecordBatch::try_new(dlq_records.schema(), columns)?)
}

/// Applies [`cupel_common::dlq::DlqMutation::Undo`] to the records that are set in `is_selected`.
pub fn undo_dlq_changes(dlq_records: &RecordBatch, is_selected: &BooleanArray, since: i64) -> Result<RecordBatch> {
    let select_since = |name: &str| {
        let times = dlq_records[name].as_primitive::<TimestampMicrosecondType>();
        &BooleanBuffer::from_iter(times.iter().map(|time| time >= Some(since))) & is_selected.values()
    };
    let statuses = get_string_column(dlq_records, "replay_status");
    let is_replayed = BooleanBuffer::from_iter(statuses.iter().map(|status| status == Some(REPLAYED)));
    let is_reopened = BooleanArray::from(&select_since("settled_at") & &is_replayed);
    let mut columns = dlq_records.columns().to_vec();
    let find_index = |name| dlq_records.schema_ref().index_of(name);
    let pending_statuses = repeat_string(Some(PENDING), dlq_records.num_rows());
    columns[find_index("replay_status")?] = zip(&is_reopened, &pending_statuses, statuses)?;
    columns[find_index("settled_at")?] = nullif(&dlq_records["settled_at"], &is_reopened)?;
    let updated_records = RecordBatch::try_new(dlq_records.schema(), columns)?;
    Ok(filter_record_batch(&updated_records, &BooleanArray::from(!&select_since("quarantined_at")))?)
}

/// Returns `dlq_records` with `replay_status` set to `status` and `settled_at` to `now` where `is_selected` is true.
pub fn set_replay_status(
    dlq_records: &RecordBatch,
    is_selected: &BooleanArray,
    status: &str,
    now: DateTime<Utc>,
) -> Result<RecordBatch> {
    let row_count = is_selected.len();
    let updates =
        [("replay_status", repeat_string(Some(status), row_count)), ("settled_at", repeat_timestamp(now, row_count))];
    let selects_all = is_selected.false_count() == 0;
    let mut columns = dlq_records.columns().to_vec();
    for (name, new_values) in updates {
        let index = dlq_records.schema_ref().index_of(name)?;
        columns[index] = if selects_all { new_values } else { zip(is_selected, &new_values, &dlq_records[name])? };
    }
    Ok(RecordBatch::try_new(dlq_records.schema(), columns)?)
}
