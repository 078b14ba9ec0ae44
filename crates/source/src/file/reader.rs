//! Decodes one split of a text or Parquet file.

use std::io;
use std::io::Read;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use cupel_common::config::{SourceConfig, SourceFormat};
use cupel_common::{Error, ErrorKind, Result};
use cupel_decode::checksum::{Checksum, MAX_FINGERPRINT_BYTES, compute_prefix_fingerprints};
use cupel_decode::decoder::{
    AppendDetector, Decoder, Reader, RecordSink, RowDigest, SplitCoverage, SplitRange, TextFile, TypedRows,
};
use cupel_storage::{ObjectReader, ObjectVersion, Storage};
use cupel_table::parquet::ParquetFile;
use serde::{Deserialize, Serialize};
use url::Url;

use super::avro::read_avro_file;
use super::read_ahead::ReadAhead;
use crate::reader::{SplitReader, load_modification_time};
use crate::split::{Opaque, SplitStatus};

/// A smaller compressed file is not worth a thread.
const MIN_READ_AHEAD_BYTES: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
pub struct FileReader {
    pub config: SourceConfig,
    pub computes_row_digest: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct FileSplit {
    pub url: Url,
    /// As listed. Later bytes are not read.
    pub size: u64,
    pub version: String,
    /// Whether a later version may be read instead, because the file is known to grow.
    pub is_unpinned: bool,
    pub range: SplitRange,
}

/// The result of reading one split, or consecutive splits of one file.
#[derive(Serialize, Deserialize)]
pub struct FileRead {
    pub coverage: SplitCoverage,
    /// If so, the coordinator has to compare the checksum with the file.
    pub may_have_changed: bool,
    pub row_digest: Option<RowDigest>,
}

impl FileRead {
    pub fn append(&mut self, next: Self) {
        let coverage = &mut self.coverage;
        coverage.bytes.end = next.coverage.bytes.end;
        coverage.end_offset = coverage.end_offset.max(next.coverage.end_offset);
        coverage.checksum = coverage.checksum.concat(next.coverage.checksum);
        coverage.provisional_offset = coverage.provisional_offset.or(next.coverage.provisional_offset);
        if next.coverage.checksum.length > 0 {
            coverage.last_record = next.coverage.last_record;
        }
        self.may_have_changed |= next.may_have_changed;
        if let Some((digest, next_digest)) = self.row_digest.as_mut().zip(next.row_digest) {
            digest.add(next_digest);
        }
    }
}

/// A file's content, as the bytes that its checksum and fingerprint cover.
pub struct FileContent {
    pub reader: Box<dyn Read>,
    /// Whether reading can resume in the middle of the file.
    pub is_splittable: bool,
}

impl SplitReader for FileReader {
    fn read_records(
        &self,
        records: &Opaque,
        storage: &Storage,
        decoder: &mut Decoder,
        sink: &mut dyn RecordSink,
    ) -> Result<SplitStatus> {
        match self.read_file(&records.parse()?, storage, decoder, sink) {
            Ok(read) => Ok(SplitStatus::Complete(Opaque::new(&read)?)),
            Err(Error { kind: ErrorKind::NotFound, .. }) => Ok(SplitStatus::Changed),
            Err(Error { kind: ErrorKind::Corrupt, message }) => Ok(SplitStatus::Unreadable(message)),
            Err(error) => Err(error),
        }
    }

    fn find_whole_object(&self, records: &Opaque) -> Result<Option<ObjectVersion>> {
        let FileSplit { url, size, version, is_unpinned, range } = records.parse()?;
        Ok((range.bytes == (0..size) && !is_unpinned).then_some(ObjectVersion { url, version: Some(version), size }))
    }

    fn has_byte_offsets(&self) -> bool {
        !self.config.format.is_typed()
    }
}

impl FileReader {
    /// Fails with [`ErrorKind::NotFound`] if the file is gone or was replaced.
    pub fn read_file(
        &self,
        split: &FileSplit,
        storage: &Storage,
        decoder: &mut Decoder,
        sink: &mut dyn RecordSink,
    ) -> Result<FileRead> {
        let object = storage.open(&split.url, (!split.is_unpinned).then_some(&split.version))?;
        load_modification_time(storage, &split.url, decoder)?;
        let mut detector = self.computes_row_digest.then(AppendDetector::default);
        let result = if self.config.format == SourceFormat::Avro {
            let stream = open_stored_bytes(&object, split.size);
            read_avro_file(stream, split.range.skip_until, &self.config, decoder, detector.as_mut(), sink)
        } else if self.config.format.is_typed() {
            self.read_parquet(&object, split, decoder, detector.as_mut(), sink)
        } else {
            with_text_file(&object, split, |file| decoder.read_text(file, &split.range, sink))
        };
        let may_have_changed = split.is_unpinned || !object.has_version(&split.version)?;
        match result {
            Ok(coverage) => Ok(FileRead { coverage, may_have_changed, row_digest: detector.map(|rows| rows.digest()) }),
            Err(error) if may_have_changed && error.kind == ErrorKind::Corrupt => Err(Error::not_found(error)),
            Err(error) => Err(error),
        }
    }

    /// Opens whichever version the file has now, up to the split's size. About `prefetch_bytes` will be read.
    pub fn open_content(
        &self,
        split: &FileSplit,
        storage: &Storage,
        decoder: &Decoder,
        prefetch_bytes: u64,
    ) -> Result<FileContent> {
        let object = storage.open(&split.url, None)?;
        if self.config.format.is_typed() {
            return Ok(FileContent { reader: open_stored_bytes(&object, split.size), is_splittable: false });
        }
        with_text_file(&object, split, |file| {
            let text = decoder.open_text(file, prefetch_bytes.min(split.size))?;
            Ok(FileContent { is_splittable: decoder.is_splittable(&text), reader: Box::new(text.into_reader()) })
        })
    }

    /// Offsets are row numbers here, and the checksum is that of the file's bytes.
    fn read_parquet(
        &self,
        object: &ObjectReader,
        split: &FileSplit,
        decoder: &mut Decoder,
        mut detector: Option<&mut AppendDetector>,
        sink: &mut dyn RecordSink,
    ) -> Result<SplitCoverage> {
        let SplitRange { bytes, skip_until, .. } = &split.range;
        let mut parquet = ParquetFile::open(object.clone(), split.size, false)?;
        let coverage = compute_coverage(&mut parquet, bytes.clone())?;
        let columns = Vec::from_iter(0..parquet.schema().fields().len());
        let is_text = |&column: &usize| !decoder.is_binary_field(parquet.schema().field(column).name());
        let uuid_columns = Vec::from_iter(parquet.list_uuid_columns().filter(is_text));
        for (row_group, (rows, offset)) in parquet.list_row_groups().enumerate() {
            if !bytes.contains(&offset) || rows.end <= *skip_until {
                continue;
            }
            let mut next_row = rows.start;
            let flow = parquet.read_row_group(row_group, &columns, None, |batch| {
                let skipped_count = skip_until.saturating_sub(next_row).min(batch.num_rows() as u64) as usize;
                let first_row = next_row + skipped_count as u64;
                next_row += batch.num_rows() as u64;
                let batch = batch.slice(skipped_count, batch.num_rows() - skipped_count);
                let batch = convert_uuids_to_text(batch, &uuid_columns)?;
                for (start, batch) in decoder.split_typed_batch(batch) {
                    let records = TypedRows { batch: &batch, first_row: first_row + start as u64 };
                    if let Some(detector) = &mut detector {
                        detector.observe(&records, batch.num_rows(), &self.config, None)?;
                    }
                    if sink.write_batch(decoder.read_typed(&batch).map_err(Error::corrupt)?, &records)?.is_break() {
                        return Ok(ControlFlow::Break(()));
                    }
                }
                Ok(ControlFlow::Continue(()))
            })?;
            if flow.is_break() {
                break;
            }
        }
        Ok(coverage)
    }
}

fn open_stored_bytes(object: &ObjectReader, size: u64) -> Box<dyn Read> {
    // Object stores reject every range of an empty object.
    if size == 0 { Box::new(io::empty()) } else { Box::new(object.create_stream(0..size).take(size)) }
}

fn with_text_file<T>(
    object: &ObjectReader,
    split: &FileSplit,
    read: impl FnOnce(&TextFile<'_>) -> Result<T>,
) -> Result<T> {
    let wrap_decompressor: fn(Reader) -> Reader =
        if split.size > MIN_READ_AHEAD_BYTES { |reader| Box::new(ReadAhead::new(reader)) } else { |reader| reader };
    read(&TextFile { open: &|range| Ok(object.create_stream(range)), size: split.size, wrap_decompressor })
}

fn compute_coverage(parquet: &mut ParquetFile, bytes: Range<u64>) -> Result<SplitCoverage> {
    let mut checksum = Checksum::default();
    let mut head = Vec::new();
    parquet.prefetch_range(bytes.clone(), |piece| {
        checksum.update(piece);
        head.extend_from_slice(&piece[..piece.len().min(MAX_FINGERPRINT_BYTES - head.len())]);
    })?;
    let fingerprint = compute_prefix_fingerprints(&head).pop();
    Ok(SplitCoverage { end_offset: bytes.end, bytes, checksum, fingerprint, ..SplitCoverage::default() })
}

/// A UUID has to equal its text in JSON and CSV input.
fn convert_uuids_to_text(batch: RecordBatch, uuid_columns: &[usize]) -> Result<RecordBatch> {
    if uuid_columns.is_empty() {
        return Ok(batch);
    }
    let convert_column = |(index, field): (usize, &arrow::datatypes::FieldRef)| {
        let to_text = |bytes: Option<&[u8]>| Some(uuid::Uuid::from_slice(bytes?).ok()?.to_string());
        let uuids = batch.column(index).as_fixed_size_binary_opt().filter(|_| uuid_columns.contains(&index));
        let values: ArrayRef = match uuids {
            Some(uuids) => Arc::new(StringArray::from_iter(uuids.iter().map(to_text))),
            None => batch.column(index).clone(),
        };
        (field.name().clone(), values, true)
    };
    Ok(RecordBatch::try_from_iter_with_nullable(batch.schema_ref().fields().iter().enumerate().map(convert_column))?)
}
