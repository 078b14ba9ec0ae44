//! The output of a decoder.

use arrow::array::ArrayRef;
use serde::{Deserialize, Serialize};

/// The variant names are stored in bronze tables, as `_corrupt_problem`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DecodeErrorKind {
    MalformedJson,
    MalformedCsv,
    Encoding,
    TooLarge,
    MalformedAvro,
    MalformedProtobuf,
    /// The value for the column at this index cannot be cast to the column's type.
    Cast(usize),
}

#[derive(Debug)]
pub struct DecodeError {
    pub row: usize,
    pub kind: DecodeErrorKind,
    pub detail: String,
}

impl DecodeError {
    pub(super) fn from_failed_cast(row: usize, column_index: usize, detail: String) -> Self {
        Self { row, kind: DecodeErrorKind::Cast(column_index), detail }
    }
}

pub struct DecodedBatch {
    pub columns: Vec<ArrayRef>,
    /// Each row's unmatched fields as a JSON object, or null if it has none.
    pub rescued: ArrayRef,
    pub errors: Vec<DecodeError>,
    pub truncated_timestamps: Vec<TruncatedTimestamp>,
    /// One array for each call to [`Decoder::capture_raw_value`](super::Decoder::capture_raw_value).
    pub raw_values: Vec<ArrayRef>,
}

/// A timestamp that had more precision than a microsecond.
#[derive(Clone, Copy, Debug)]
pub struct TruncatedTimestamp {
    pub row: usize,
    /// The value that the column holds.
    pub micros: i64,
    /// The truncated nanoseconds, from 1 to 999.
    pub nanos: i16,
}
