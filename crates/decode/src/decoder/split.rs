//! The request, the result and the output interface of reading one split.

use std::ops::{ControlFlow, Range};

use cupel_common::Result;
use serde::{Deserialize, Serialize};

use super::decoded_batch::DecodedBatch;
use super::raw_records::RawRecords;
use crate::checksum::Checksum;

/// Selects the records of a text to read. Except for `bytes`, offsets are relative to the decoded text.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SplitRange {
    /// Selects the records that start in this range. If the text is not splittable, the range that starts at 0 selects
    /// all records.
    pub bytes: Range<u64>,
    /// Whether a record is known to start at `bytes.start`. Otherwise the first one is assumed to start after the next
    /// line terminator. That is wrong inside a quoted CSV cell, so the caller must check [`SplitCoverage::bytes`].
    pub is_aligned: bool,
    /// Records that start before this offset are framed and checksummed, but not decoded.
    pub skip_until: u64,
    /// Reading stops at the first record that starts at or after this offset.
    pub stop_at: Option<u64>,
    /// The text is read as if it ended at this offset.
    pub truncate_at: Option<u64>,
}

impl SplitRange {
    pub fn new(bytes: Range<u64>) -> Self {
        Self { is_aligned: bytes.start == 0, bytes, ..Self::default() }
    }
}

/// The part of a text that one split covered.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SplitCoverage {
    /// The stored bytes that the split's records span.
    pub bytes: Range<u64>,
    /// The offset in the decoded text at which reading stopped.
    pub end_offset: u64,
    /// The checksum of the decoded text, without a suffix that an append may change, such as the `]` of a JSON array.
    pub checksum: Checksum,
    /// The checksum of the same text from the start of its last record.
    pub last_record: Option<Checksum>,
    /// See [`crate::checksum::compute_prefix_fingerprints`].
    pub fingerprint: Option<u64>,
    /// The offset of the first record that only the end of the text terminated. Its writer may not have finished it.
    pub provisional_offset: Option<u64>,
}

/// Receives the records of a split.
pub trait RecordSink {
    /// Takes one batch. Returning `Break` stops the read.
    fn write_batch(&mut self, decoded: DecodedBatch, raw_records: &dyn RawRecords) -> Result<ControlFlow<()>>;

    /// Takes the next piece of a record that is larger than [`MAX_RECORD_BYTES`](super::MAX_RECORD_BYTES).
    fn write_oversized_piece(&mut self, _piece: &[u8]) -> Result<()> {
        Ok(())
    }

    /// Ends an oversized record, whose row is in the next batch. Returns its location, if the sink stored it.
    fn finish_oversized_record(&mut self) -> Result<Option<String>> {
        Ok(None)
    }
}

impl<F: FnMut(DecodedBatch, &dyn RawRecords) -> Result<()>> RecordSink for F {
    fn write_batch(&mut self, decoded: DecodedBatch, raw_records: &dyn RawRecords) -> Result<ControlFlow<()>> {
        self(decoded, raw_records).map(ControlFlow::Continue)
    }
}
