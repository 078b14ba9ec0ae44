//! Copies the encoded row groups of a data file into another, with their page indexes and Bloom filters.

use cupel_common::Result;
use cupel_storage::{ObjectReader, ObjectWriter};
use parquet::bloom_filter::Sbbf;
use parquet::column::writer::ColumnCloseResult;
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetMetaDataReader};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::SchemaDescriptor;

use super::chunk_reader::ObjectChunkReader;
use super::error::map_parquet_error;

/// Row groups that are smaller on average, in both rows and bytes, are worth encoding again as larger ones.
pub const MIN_COPIED_ROWS: u64 = 1 << 15;
pub const MIN_COPIED_BYTES: u64 = 4 << 20;

pub struct EncodedFile {
    reader: ObjectChunkReader,
    size: u64,
    metadata: ParquetMetaData,
}

impl EncodedFile {
    pub fn open(object: ObjectReader, size: u64) -> Result<Self> {
        let reader = ObjectChunkReader::new(object, size);
        let metadata_reader = ParquetMetaDataReader::new().with_page_index_policy(PageIndexPolicy::Optional);
        let metadata = reader.run_decoder(|| metadata_reader.parse_and_finish(&reader).map_err(map_parquet_error))?;
        Ok(Self { reader, size, metadata })
    }

    /// Returns whether a copy is as good as what a writer with `schema` and `properties` would encode.
    pub fn is_copyable(&self, schema: &SchemaDescriptor, properties: &WriterProperties) -> bool {
        let file_metadata = self.metadata.file_metadata();
        let row_group_count = self.metadata.num_row_groups() as u64;
        let has_large_row_groups = file_metadata.num_rows() as u64 >= row_group_count * MIN_COPIED_ROWS
            || self.size >= row_group_count * MIN_COPIED_BYTES;
        let has_bloom_filters = self.metadata.row_groups().iter().flat_map(|group| group.columns()).all(|chunk| {
            chunk.bloom_filter_offset().is_some() || properties.bloom_filter_properties(chunk.column_path()).is_none()
        });
        // Another release of the Parquet library may give its statistics another sort order.
        file_metadata.created_by() == Some(properties.created_by())
            && has_large_row_groups
            && has_bloom_filters
            && file_metadata.schema().get_fields() == schema.root_schema().get_fields()
    }

    pub fn copy_row_groups(&self, writer: &mut SerializedFileWriter<ObjectWriter>) -> Result<()> {
        for (index, row_group) in self.metadata.row_groups().iter().enumerate() {
            // The clone releases its buffers when the row group has been copied.
            let mut reader = self.reader.clone();
            let mut copy_row_group = || {
                let ranges = row_group.columns().iter().map(|chunk| chunk.byte_range());
                reader.prefetch_ranges(&Vec::from_iter(ranges.map(|(start, length)| start..start + length)))?;
                self.copy_column_chunks(index, &reader, writer).map_err(map_parquet_error)
            };
            self.reader.run_decoder(&mut copy_row_group)?;
            writer.inner().start_sync();
        }
        Ok(())
    }

    fn copy_column_chunks(
        &self,
        row_group_index: usize,
        reader: &ObjectChunkReader,
        writer: &mut SerializedFileWriter<ObjectWriter>,
    ) -> parquet::errors::Result<()> {
        let row_group = self.metadata.row_group(row_group_index);
        let page_index = self.metadata.page_index_for_row_group(row_group_index);
        let mut row_group_writer = writer.next_row_group()?;
        for (leaf_index, chunk) in row_group.columns().iter().enumerate() {
            let encoded_chunk = ColumnCloseResult {
                bytes_written: chunk.compressed_size() as u64,
                rows_written: row_group.num_rows() as u64,
                metadata: chunk.clone(),
                bloom_filter: Sbbf::read_from_column_chunk(chunk, reader)?,
                column_index: page_index.column_index(leaf_index).cloned(),
                offset_index: page_index.offset_index(leaf_index).cloned(),
            };
            row_group_writer.append_column(reader, encoded_chunk)?;
        }
        row_group_writer.close().map(drop)
    }
}
