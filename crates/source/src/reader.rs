//! An executor's interface to a source.

use std::ops::{ControlFlow, Range};

use chrono::DateTime;
use cupel_common::{Error, Result};
use cupel_decode::decoder::{DecodedBatch, Decoder, RawRecords, RecordSink};
use cupel_storage::{ObjectVersion, Storage};
use url::Url;

use crate::split::{Opaque, SourceSplit, SplitContent, SplitStatus};

pub trait SplitReader: Sync {
    /// Decodes the records that `records` describes into `sink`, until the sink breaks.
    fn read_records(
        &self,
        records: &Opaque,
        storage: &Storage,
        decoder: &mut Decoder,
        sink: &mut dyn RecordSink,
    ) -> Result<SplitStatus>;

    /// Returns the file that [`Self::read_records`] opens for `records`, if it reads all of that file.
    fn find_whole_object(&self, _records: &Opaque) -> Result<Option<ObjectVersion>> {
        Ok(None)
    }

    /// Whether [`RawRecords::offset`] is a position in [`SourceSplit::bytes`].
    fn has_byte_offsets(&self) -> bool {
        false
    }
}

/// Reads `split` into `sink`. `report_progress` gets the counts of bytes and records read since its last call.
pub fn read_split(
    reader: &dyn SplitReader,
    split: &SourceSplit,
    storage: &Storage,
    decoder: &mut Decoder,
    report_progress: &dyn Fn(u64, u64),
    sink: &mut dyn RecordSink,
) -> Result<SplitStatus> {
    let records = match &split.content {
        SplitContent::Records(records) => records,
        SplitContent::Unreadable { cause, .. } => return Ok(SplitStatus::Unreadable(cause.clone())),
    };
    decoder.set_partition_values(&split.location);
    let mut sink = ProgressSink {
        inner: sink,
        report_progress,
        unreported_bytes: split.bytes.clone(),
        has_byte_offsets: reader.has_byte_offsets(),
        sink_error: None,
    };
    let result = reader.read_records(records, storage, decoder, &mut sink);
    report_progress(sink.unreported_bytes.end - sink.unreported_bytes.start, 0);
    // After a failure, the decoder may hold rows.
    drop(decoder.finish());
    sink.sink_error.map_or(result, Err)
}

/// Gives `decoder` the modification time of the file at `url`, if a column reads it and the file exists.
pub(crate) fn load_modification_time(storage: &Storage, url: &Url, decoder: &mut Decoder) -> Result<()> {
    if decoder.reads_modification_time()
        && let Some(time) = storage.head(url)?.and_then(|file| DateTime::from_timestamp_millis(file.modified))
    {
        decoder.set_modification_time(time);
    }
    Ok(())
}

/// Reports progress, and keeps the inner sink's error, which a reader must not take for corrupt input.
struct ProgressSink<'a> {
    inner: &'a mut dyn RecordSink,
    report_progress: &'a dyn Fn(u64, u64),
    unreported_bytes: Range<u64>,
    has_byte_offsets: bool,
    sink_error: Option<Error>,
}

impl ProgressSink<'_> {
    fn record_error<T>(&mut self, result: Result<T>) -> Result<T> {
        self.sink_error = result.as_ref().err().cloned();
        result
    }
}

impl RecordSink for ProgressSink<'_> {
    fn write_batch(&mut self, decoded: DecodedBatch, records: &dyn RawRecords) -> Result<ControlFlow<()>> {
        let offset = if self.has_byte_offsets { records.offset(0) } else { 0 };
        let position = offset.clamp(self.unreported_bytes.start, self.unreported_bytes.end);
        (self.report_progress)(position - self.unreported_bytes.start, decoded.rescued.len() as u64);
        self.unreported_bytes.start = position;
        let result = self.inner.write_batch(decoded, records);
        self.record_error(result)
    }

    fn write_oversized_piece(&mut self, piece: &[u8]) -> Result<()> {
        let result = self.inner.write_oversized_piece(piece);
        self.record_error(result)
    }

    fn finish_oversized_record(&mut self) -> Result<Option<String>> {
        let result = self.inner.finish_oversized_record();
        self.record_error(result)
    }
}
