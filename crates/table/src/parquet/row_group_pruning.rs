//! Exposes a row group's statistics and Bloom filters, so that a scan can skip the row group.

use arrow::datatypes::{DataType, TimeUnit};
use cupel_common::Result;
use cupel_common::schema::Type;
use parquet::basic::Type as PhysicalType;
use parquet::bloom_filter::Sbbf;
use parquet::file::metadata::ColumnChunkMetaData;
use twox_hash::XxHash64;

use super::file_reader::ParquetFile;
use super::footer_statistics::get_value_range;
use super::schema_adapter::SchemaAdapter;
use crate::calendar::is_changed_by_rebase;
use crate::descriptor::TableDescriptor;
use crate::statistics::{ColumnStatistics, StatValue};

const BLOOM_BLOCK_BYTES: u64 = 32;

pub trait RowGroupFilter {
    /// Returns `false` only if no row of `row_group` can match.
    fn may_match(&self, row_group: &RowGroupStatistics<'_>) -> Result<bool>;
}

/// What is known about a row group before it is decoded. Each `column` is an index into the table's fields.
pub struct RowGroupStatistics<'a> {
    pub(super) parquet: &'a ParquetFile,
    pub(super) descriptor: &'a TableDescriptor,
    pub(super) index: usize,
}

impl RowGroupStatistics<'_> {
    pub fn row_count(&self) -> u64 {
        self.parquet.get_row_group(self.index).num_rows() as u64
    }

    pub fn get_column_statistics(&self, column: usize) -> ColumnStatistics {
        let Some(statistics) = self.find_comparable_chunk(column).and_then(ColumnChunkMetaData::statistics) else {
            return ColumnStatistics::default();
        };
        // The oldest writers compared strings as signed bytes.
        let has_valid_order = self.descriptor.fields[column].ty != Type::String || !statistics.is_min_max_deprecated();
        let range = get_value_range(statistics).filter(|_| has_valid_order);
        ColumnStatistics { range, null_count: statistics.null_count_opt() }
    }

    /// Returns `false` if the Bloom filter of `column` excludes `value`. Reads only the block that `value` hashes to.
    pub fn may_contain(&self, column: usize, value: &StatValue) -> Result<bool> {
        let Some(chunk) = self.find_comparable_chunk(column) else { return Ok(true) };
        let plain_value = match (value, chunk.column_type()) {
            (StatValue::Text(text), PhysicalType::BYTE_ARRAY) => text.as_bytes().to_vec(),
            (&StatValue::Number(number), PhysicalType::INT32) => (number as i32).to_le_bytes().to_vec(),
            (&StatValue::Number(number), PhysicalType::INT64) => number.to_le_bytes().to_vec(),
            _ => return Ok(true),
        };
        let Some(offset) = find_bloom_block_offset(chunk, &plain_value) else { return Ok(true) };
        let block = self.parquet.read_bytes(offset..offset + BLOOM_BLOCK_BYTES)?;
        Ok(Sbbf::new(&block).check(plain_value.as_slice()))
    }

    /// Returns the chunk of `column`, if its stored numbers or bytes have the same meaning as a [`StatValue`].
    fn find_comparable_chunk(&self, column: usize) -> Option<&ColumnChunkMetaData> {
        if self.descriptor.partition_by.contains(&column) {
            return None;
        }
        let field = &self.descriptor.fields[column];
        let file_fields = self.parquet.schema().fields();
        let root_index = SchemaAdapter { descriptor: self.descriptor }.find_file_columns(file_fields, [field])[0]?;
        if !is_comparable(file_fields[root_index].data_type(), &field.ty) {
            return None;
        }
        let schema = self.parquet.metadata.parquet_schema();
        let leaf_index = (0..schema.num_columns()).find(|&index| schema.get_column_root_idx(index) == root_index)?;
        let chunk = self.parquet.get_row_group(self.index).column(leaf_index);
        // Statistics and Bloom filters describe the stored numbers, not the rebased ones.
        if self.parquet.converter.calendar.rebases_datetime && field.ty.is_temporal() {
            let (min, _) = get_value_range(chunk.statistics()?)?;
            if !matches!(min, StatValue::Number(min) if !is_changed_by_rebase(&field.ty, min)) {
                return None;
            }
        }
        Some(chunk)
    }
}

fn is_comparable(file_type: &DataType, table_type: &Type) -> bool {
    match (file_type, table_type) {
        (DataType::Utf8, Type::String) | (DataType::Date32, Type::Date) => true,
        (DataType::Timestamp(TimeUnit::Microsecond, _), Type::Timestamp | Type::TimestampNtz) => true,
        (_, Type::TinyInt | Type::SmallInt | Type::Int | Type::BigInt) => file_type.is_signed_integer(),
        _ => false,
    }
}

/// Returns the file offset of the block for `plain_value` in the split-block Bloom filter of `chunk`.
fn find_bloom_block_offset(chunk: &ColumnChunkMetaData, plain_value: &[u8]) -> Option<u64> {
    let filter_offset = u64::try_from(chunk.bloom_filter_offset()?).ok()?;
    let filter_bytes = u64::try_from(chunk.bloom_filter_length()?).ok()?;
    let block_count = filter_bytes / BLOOM_BLOCK_BYTES;
    // The header is shorter than a block.
    let header_bytes = filter_bytes % BLOOM_BLOCK_BYTES;
    if block_count == 0 || header_bytes == 0 {
        return None;
    }
    let block_index = ((XxHash64::oneshot(0, plain_value) >> 32) * block_count) >> 32;
    Some(filter_offset + header_bytes + block_index * BLOOM_BLOCK_BYTES)
}
