//! Reads a Parquet file from any writer.

use std::ops::{ControlFlow, Range};
use std::slice;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Schema, SchemaRef};
use bytes::Bytes;
use cupel_common::{Error, Result};
use cupel_storage::{MAX_COALESCED_GAP_BYTES, ObjectReader};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder, RowSelection,
    RowSelectionPolicy,
};
use parquet::basic::{Encoding, EncodingMask, LogicalType};
use parquet::file::metadata::{ColumnChunkMetaData, PageIndexPolicy, RowGroupMetaData};
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::statistics::Statistics;

use super::batch_sizing::compute_batch_size;
use super::chunk_reader::ObjectChunkReader;
use super::error::map_parquet_error;
use super::temporal::{TemporalConverter, declare_int96_as_bytes};

/// One request for this many bytes at the end of a file returns the footer, and all of a small file.
const FOOTER_PREFETCH_BYTES: u64 = 256 << 10;
/// About the size of a split.
const MAX_PREFETCH_BYTES: u64 = 24 << 20;
const LOCAL_READ_BYTES: u64 = 256 << 10;
const REMOTE_READ_BYTES: u64 = 8 << 20;

pub struct ParquetFile {
    pub(super) chunk_reader: ObjectChunkReader,
    pub(super) metadata: ArrowReaderMetadata,
    pub(super) converter: TemporalConverter,
}

impl ParquetFile {
    /// With `loads_offset_index`, single rows are read without a scan of the page headers.
    pub fn open(object: ObjectReader, size: u64, loads_offset_index: bool) -> Result<Self> {
        Self::from_chunk_reader(ObjectChunkReader::new(object, size), loads_offset_index)
    }

    pub(super) fn from_chunk_reader(mut chunk_reader: ObjectChunkReader, loads_offset_index: bool) -> Result<Self> {
        let size = chunk_reader.len();
        chunk_reader.prefetch_ranges(slice::from_ref(&(size.saturating_sub(FOOTER_PREFETCH_BYTES)..size)))?;
        let (metadata, converter) = chunk_reader.run_decoder(|| load_metadata(&chunk_reader, loads_offset_index))?;
        Ok(Self { chunk_reader, metadata, converter })
    }

    /// From now on, a top-level string column is read as a dictionary if all of its pages are stored as one.
    pub(super) fn keep_dictionaries(&mut self) -> Result<()> {
        let metadata = self.metadata.metadata();
        let parquet_schema = self.metadata.parquet_schema();
        let has_only_keys = |chunk: &ColumnChunkMetaData| {
            let is_dictionary = |mask: &EncodingMask| {
                mask.is_only(Encoding::RLE_DICTIONARY) || mask.is_only(Encoding::PLAIN_DICTIONARY)
            };
            // The decoder would build a dictionary for each batch of a chunk that has only nulls.
            let null_count = chunk.statistics().and_then(Statistics::null_count_opt);
            chunk.page_encoding_stats_mask().is_some_and(is_dictionary) && null_count != Some(chunk.num_values() as u64)
        };
        let mut fields = self.metadata.schema().fields().to_vec();
        for leaf_index in 0..parquet_schema.num_columns() {
            let field = &mut fields[parquet_schema.get_column_root_idx(leaf_index)];
            if *field.data_type() == DataType::Utf8
                && metadata.row_groups().iter().all(|row_group| has_only_keys(row_group.column(leaf_index)))
            {
                Arc::make_mut(field)
                    .set_data_type(DataType::Dictionary(DataType::UInt32.into(), DataType::Utf8.into()));
            }
        }
        let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
        self.metadata = ArrowReaderMetadata::try_new(metadata.clone(), options).map_err(map_parquet_error)?;
        Ok(())
    }

    pub(super) fn read_bytes(&self, range: Range<u64>) -> Result<Bytes> {
        self.chunk_reader.get_bytes(range.start, (range.end - range.start) as usize).map_err(map_parquet_error)
    }

    /// Passes the bytes of `range` to `inspect`, in consecutive slices. Those from an object store stay buffered, up
    /// to [`MAX_PREFETCH_BYTES`], so that reading the row groups in them needs no second download.
    pub fn prefetch_range(&mut self, range: Range<u64>, mut inspect: impl FnMut(&[u8])) -> Result<()> {
        let buffered_range = range.start..range.end.min(range.start + MAX_PREFETCH_BYTES);
        self.chunk_reader.prefetch_ranges(slice::from_ref(&buffered_range))?;
        let slice_bytes = if self.chunk_reader.is_local() { LOCAL_READ_BYTES } else { REMOTE_READ_BYTES };
        for start in range.clone().step_by(slice_bytes as usize) {
            inspect(&self.read_bytes(start..range.end.min(start + slice_bytes))?);
        }
        Ok(())
    }

    /// Downloads `columns` of the first of `row_group_indexes` that fit in `max_bytes`, with concurrent requests, and
    /// releases the earlier row groups. Returns how many row groups now need no download.
    pub(super) fn prefetch_row_groups(
        &mut self,
        row_group_indexes: impl IntoIterator<Item = usize>,
        columns: &[usize],
        max_bytes: u64,
    ) -> Result<usize> {
        if self.chunk_reader.is_local() {
            return Ok(row_group_indexes.into_iter().count());
        }
        let projection = ProjectionMask::roots(self.metadata.parquet_schema(), columns.iter().copied());
        let mut ranges = Vec::new();
        let mut row_group_count = 0;
        for index in row_group_indexes {
            let coalesced_ranges = self.chunk_reader.run_decoder(|| {
                let chunk_ranges = self.list_chunks(index, &projection).map(get_byte_range);
                Ok(coalesce_ranges(ranges.iter().cloned().chain(chunk_ranges)))
            })?;
            if coalesced_ranges.iter().map(|range| range.end - range.start).fold(0, u64::saturating_add) > max_bytes {
                break;
            }
            ranges = coalesced_ranges;
            row_group_count += 1;
        }
        if let Some(first_range) = ranges.first() {
            self.chunk_reader.release_buffers(first_range.start);
        }
        self.chunk_reader.prefetch_ranges(&ranges)?;
        Ok(row_group_count)
    }

    fn list_chunks(
        &self,
        row_group_index: usize,
        projection: &ProjectionMask,
    ) -> impl Iterator<Item = &ColumnChunkMetaData> {
        let chunks = self.get_row_group(row_group_index).columns().iter().enumerate();
        chunks.filter(|(leaf_index, _)| projection.leaf_included(*leaf_index)).map(|(_, chunk)| chunk)
    }

    pub fn schema(&self) -> &SchemaRef {
        &self.converter.schema
    }

    /// Returns the indexes of the top-level columns that hold UUIDs, as 16 bytes each.
    pub fn list_uuid_columns(&self) -> impl Iterator<Item = usize> {
        let columns = self.metadata.parquet_schema().root_schema().get_fields().iter().enumerate();
        columns
            .filter(|(_, column)| column.get_basic_info().logical_type_ref() == Some(&LogicalType::Uuid))
            .map(|(index, _)| index)
    }

    /// Returns each row group's range of row numbers, and the byte offset that assigns it to exactly one split.
    pub fn list_row_groups(&self) -> impl Iterator<Item = (Range<u64>, u64)> {
        let row_groups = self.metadata.metadata().row_groups();
        let file_size = self.chunk_reader.len();
        let row_count = row_groups.iter().fold(0u64, |sum, row_group| sum.saturating_add(row_group.num_rows() as u64));
        row_groups.iter().scan(0u64, move |first_row, row_group| {
            let rows = *first_row..first_row.saturating_add(row_group.num_rows() as u64);
            *first_row = rows.end;
            // Writers disagree about a row group's own offsets, so the offset is interpolated from its middle row.
            let middle_row = rows.start.midpoint(rows.end);
            let offset = u128::from(middle_row) * u128::from(file_size) / u128::from(row_count.max(1));
            Some((rows, (offset as u64).min(file_size - 1)))
        })
    }

    pub(super) fn get_row_group(&self, index: usize) -> &RowGroupMetaData {
        self.metadata.metadata().row_group(index)
    }

    /// Reads one row group. `columns` are indexes of the file's top-level columns, and batches have them in the file's
    /// order. `selected_rows` are sorted, and relative to the start of the row group.
    pub fn read_row_group(
        &self,
        row_group_index: usize,
        columns: &[usize],
        selected_rows: Option<&[u64]>,
        mut emit: impl FnMut(RecordBatch) -> Result<ControlFlow<()>>,
    ) -> Result<ControlFlow<()>> {
        let mut reader =
            self.chunk_reader.run_decoder(|| self.create_reader(row_group_index, columns, selected_rows))?;
        let mut decode_batch = || reader.next().transpose().map_err(|error| Error::from_reader(&error));
        let mut row_count = 0;
        while let Some(batch) = self.chunk_reader.run_decoder(&mut decode_batch)? {
            row_count += batch.num_rows();
            if emit(self.converter.convert_batch(batch, columns)?)?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        let expected = selected_rows.map_or(self.get_row_group(row_group_index).num_rows() as usize, <[u64]>::len);
        if row_count != expected {
            return Err(Error::corrupt(format!("a row group gave {row_count} rows instead of {expected}")));
        }
        Ok(ControlFlow::Continue(()))
    }

    fn create_reader(
        &self,
        row_group_index: usize,
        columns: &[usize],
        selected_rows: Option<&[u64]>,
    ) -> Result<ParquetRecordBatchReader> {
        let row_group = self.get_row_group(row_group_index);
        let projection = ProjectionMask::roots(self.metadata.parquet_schema(), columns.iter().copied());
        let chunks = Vec::from_iter(self.list_chunks(row_group_index, &projection));
        let byte_ranges = Vec::from_iter(chunks.iter().copied().map(get_byte_range));
        // The clone releases these buffers when the row group has been read.
        let mut chunk_reader = self.chunk_reader.clone();
        chunk_reader.prefetch_ranges(&byte_ranges)?;
        let batch_size =
            compute_batch_size(&chunk_reader, &chunks, row_group.num_rows() as u64).map_err(map_parquet_error)?;

        let mut builder = ParquetRecordBatchReaderBuilder::new_with_metadata(chunk_reader, self.metadata.clone())
            .with_row_groups(vec![row_group_index])
            .with_projection(projection)
            .with_batch_size(batch_size);
        if let Some(rows) = selected_rows {
            let ranges = rows.iter().map(|&row| row as usize..row as usize + 1);
            let end = rows.last().map_or(0, |&last_row| last_row as usize + 1);
            builder = builder
                .with_row_selection(RowSelection::from_consecutive_ranges(ranges, end))
                .with_row_selection_policy(RowSelectionPolicy::Selectors);
        }
        builder.build().map_err(map_parquet_error)
    }
}

/// Panics if the footer has a negative offset.
fn get_byte_range(chunk: &ColumnChunkMetaData) -> Range<u64> {
    let (start, length) = chunk.byte_range();
    start..start + length
}

/// Returns the range of each request that reading `ranges` takes.
fn coalesce_ranges(ranges: impl Iterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut ranges = Vec::from_iter(ranges);
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|later, earlier| {
        let is_close = later.start.saturating_sub(earlier.end) <= MAX_COALESCED_GAP_BYTES;
        if is_close {
            earlier.end = earlier.end.max(later.end);
        }
        is_close
    });
    ranges
}

fn load_metadata(
    chunk_reader: &ObjectChunkReader,
    loads_offset_index: bool,
) -> Result<(ArrowReaderMetadata, TemporalConverter)> {
    let index_policy = if loads_offset_index { PageIndexPolicy::Optional } else { PageIndexPolicy::Skip };
    // The Parquet types define the values. An embedded Arrow schema would only add more representations of them.
    let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true).with_offset_index_policy(index_policy);
    let mut metadata = ArrowReaderMetadata::load(chunk_reader, options.clone()).map_err(map_parquet_error)?;
    let converter = TemporalConverter::new(metadata.metadata().file_metadata(), metadata.schema());
    if converter.has_int96 {
        let redeclared = Arc::new(declare_int96_as_bytes(metadata.metadata()));
        metadata = ArrowReaderMetadata::try_new(redeclared, options).map_err(map_parquet_error)?;
    }
    Ok((metadata, converter))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_close_ranges_are_coalesced() {
        let distant_start = 51 + MAX_COALESCED_GAP_BYTES;
        let ranges = [distant_start..distant_start + 1, 20..30, 0..10, 15..50];
        assert_eq!(coalesce_ranges(ranges.into_iter()), [0..50, distant_start..distant_start + 1]);
    }
}
