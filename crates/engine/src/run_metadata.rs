//! The values that are constant across all rows and DLQ records of one run.

use std::sync::Arc;

use arrow::array::{ArrayRef, Date32Array, StringArray, TimestampMicrosecondArray};
use chrono::{DateTime, NaiveDate, Utc};
use cupel_common::schema::UTC;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunMetadata {
    pub pipeline: String,
    pub version: Option<String>,
    pub system: Option<String>,
    pub run_id: String,
    pub date: NaiveDate,
    pub now: DateTime<Utc>,
}

/// Returns an array of `row_count` copies of `value`, or of nulls if it is `None`.
pub fn repeat_string(value: Option<&str>, row_count: usize) -> ArrayRef {
    Arc::new(match value {
        Some(value) => StringArray::new_repeated(value, row_count),
        None => StringArray::new_null(row_count),
    })
}

pub fn repeat_timestamp(timestamp: DateTime<Utc>, row_count: usize) -> ArrayRef {
    Arc::new(TimestampMicrosecondArray::from_value(timestamp.timestamp_micros(), row_count).with_timezone(UTC))
}

pub fn repeat_date(date: NaiveDate, row_count: usize) -> ArrayRef {
    Arc::new(Date32Array::from_value(date.to_epoch_days(), row_count))
}
