//! Reads records from across a batch, without a schema.

use std::ops::ControlFlow;

use arrow::array::AsArray;
use cupel_common::Result;
use cupel_common::config::SourceConfig;
use cupel_decode::decoder::{DecodeErrorKind, DecodedBatch, Decoder, RawRecords, RecordSink};
use cupel_decode::draft::Sample;
use cupel_storage::{Storage, try_par_map};

use crate::reader::{SplitReader, read_split};
use crate::registry::create_reader;
use crate::source::MicroBatch;
use crate::split::{SourceSplit, SplitStatus};

/// What an unreadable record counts for in the size of a sample.
const UNREADABLE_RECORD_BYTES: usize = 256;

#[derive(Default)]
pub struct SourceSample {
    pub sample: Sample,
    /// The number of records and inputs that could not be read.
    pub unreadable_count: u64,
    /// The position and cause of the first of those.
    pub first_error: Option<String>,
}

/// Reads about `max_bytes` of records, from up to `max_split_count` positions.
pub fn sample_batch(
    batch: &dyn MicroBatch,
    storage: &Storage,
    config: &SourceConfig,
    max_split_count: usize,
    max_bytes: usize,
) -> Result<SourceSample> {
    let reader = create_reader(&batch.get_reader_spec()?)?;
    let splits = batch.sample_splits(max_split_count)?;
    let parts = try_par_map(&splits, |split| sample_split(&*reader, split, storage, config, max_bytes / splits.len()))?;
    let mut total = SourceSample::default();
    total.sample.file_count = splits.chunk_by(|left, right| left.arrival == right.arrival).count() as u64;
    for part in parts {
        total.sample.records.extend(part.sample.records);
        total.sample.oversized_excerpts.extend(part.sample.oversized_excerpts);
        total.sample.dialect.merge(part.sample.dialect);
        total.sample.typed_schema.merge(part.sample.typed_schema);
        total.sample.has_comma_delimiter |= part.sample.has_comma_delimiter;
        total.unreadable_count += part.unreadable_count;
        total.first_error = total.first_error.or(part.first_error);
    }
    Ok(total)
}

fn sample_split(
    reader: &dyn SplitReader,
    split: &SourceSplit,
    storage: &Storage,
    config: &SourceConfig,
    max_bytes: usize,
) -> Result<SourceSample> {
    let mut decoder = Decoder::for_landing(&[], config)?;
    let mut sink = SampleSink { location: &split.location, max_bytes, byte_count: 0, output: SourceSample::default() };
    let status = read_split(reader, split, storage, &mut decoder, &|_, _| (), &mut sink)?;
    let mut output = sink.output;
    if let SplitStatus::Unreadable(cause) = status {
        output.unreadable_count += 1;
        output.first_error = Some(format!("{}: {cause}", split.location));
    }
    output.sample.typed_schema = decoder.typed_schema().clone();
    output.sample.dialect = decoder.detected_dialect().clone();
    Ok(output)
}

struct SampleSink<'a> {
    location: &'a str,
    max_bytes: usize,
    byte_count: usize,
    output: SourceSample,
}

impl RecordSink for SampleSink<'_> {
    fn write_batch(&mut self, decoded: DecodedBatch, records: &dyn RawRecords) -> Result<ControlFlow<()>> {
        self.output.unreadable_count += decoded.errors.len() as u64;
        if let Some(error) = decoded.errors.first() {
            let describe = || format!("{} at {}: {}", self.location, records.offset(error.row), error.detail);
            self.output.first_error.get_or_insert_with(describe);
            if error.kind == DecodeErrorKind::TooLarge && self.output.sample.oversized_excerpts.is_empty() {
                self.output
                    .sample
                    .oversized_excerpts
                    .push(String::from_utf8_lossy(&records.bytes(error.row)).into_owned());
            }
        }
        self.output.sample.has_comma_delimiter =
            records.header().is_some_and(|header| header.contains(',') && !header.contains([';', '\t', '|']));
        for record in decoded.rescued.as_string::<i32>().iter().flatten() {
            self.output.sample.records.push(record.to_owned());
            self.byte_count += record.len();
            if self.byte_count > self.max_bytes {
                break;
            }
        }
        self.byte_count += decoded.errors.len() * UNREADABLE_RECORD_BYTES;
        Ok(if self.byte_count > self.max_bytes { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    }
}
