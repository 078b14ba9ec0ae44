//! Chooses how many rows of a row group to decode at once. Dictionaries and runs of nulls make the decoded values far
//! larger than the stored ones.

use std::sync::Arc;

use cupel_common::BATCH_ROWS;
use parquet::basic::{Encoding, Type as PhysicalType};
use parquet::column::page::{Page, PageReader};
use parquet::errors::Result;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::ChunkReader;
use parquet::file::serialized_reader::SerializedPageReader;

/// The size of a batch of average rows.
const TARGET_BATCH_BYTES: u64 = 8 << 20;
/// The size of a batch in which every value is the longest of its dictionary.
const MAX_SKEWED_BATCH_BYTES: u64 = 64 << 20;

/// Returns the row count of a batch of `chunks`, which are the projected columns of a row group with `row_count` rows.
pub fn compute_batch_size(
    reader: &(impl ChunkReader + Clone),
    chunks: &[&ColumnChunkMetaData],
    row_count: u64,
) -> Result<usize> {
    let decoded_bytes = chunks.iter().map(|chunk| estimate_decoded_bytes(chunk)).fold(0, u64::saturating_add);
    let mut skewed_bytes = 0u64;
    for chunk in chunks.iter().filter(|chunk| has_byte_array_dictionary(chunk)) {
        // No batch can be larger than its row group, so the dictionary of a small one is not read twice.
        if decoded_bytes > MAX_SKEWED_BATCH_BYTES || chunk.unencoded_byte_array_data_bytes().is_none() {
            let max_length = find_max_dictionary_length(reader, chunk, row_count)?;
            skewed_bytes = skewed_bytes.saturating_add(max_length.saturating_mul(chunk.num_values() as u64));
        }
    }
    let count_rows = |batch_bytes: u64, total_bytes: u64| batch_bytes / (total_bytes / row_count.max(1)).max(1);
    let batch_rows =
        count_rows(TARGET_BATCH_BYTES, decoded_bytes).min(count_rows(MAX_SKEWED_BATCH_BYTES, skewed_bytes));
    Ok(batch_rows.clamp(1, BATCH_ROWS as u64) as usize)
}

fn estimate_decoded_bytes(chunk: &ColumnChunkMetaData) -> u64 {
    let value_bytes = match chunk.column_type() {
        PhysicalType::BOOLEAN => 1,
        PhysicalType::INT32 | PhysicalType::FLOAT | PhysicalType::BYTE_ARRAY => 4,
        PhysicalType::INT64 | PhysicalType::DOUBLE => 8,
        PhysicalType::INT96 => 12,
        PhysicalType::FIXED_LEN_BYTE_ARRAY => chunk.column_descr().type_length() as u64,
    };
    let fixed_bytes = (chunk.num_values() as u64).saturating_mul(value_bytes);
    let variable_bytes = chunk.unencoded_byte_array_data_bytes().unwrap_or(0) as u64;
    fixed_bytes.saturating_add(variable_bytes).max(chunk.uncompressed_size() as u64)
}

fn has_byte_array_dictionary(chunk: &ColumnChunkMetaData) -> bool {
    chunk.column_type() == PhysicalType::BYTE_ARRAY
        && chunk.encodings().any(|encoding| matches!(encoding, Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY))
}

/// Returns the length of the longest value in the dictionary of `chunk`.
fn find_max_dictionary_length(
    reader: &(impl ChunkReader + Clone),
    chunk: &ColumnChunkMetaData,
    row_count: u64,
) -> Result<u64> {
    let mut pages = SerializedPageReader::new(Arc::new(reader.clone()), chunk, row_count as usize, None)?;
    let Some(Page::DictionaryPage { buf: buffer, .. }) = pages.get_next_page()? else { return Ok(0) };
    let mut max_length = 0;
    let mut remaining = &buffer[..];
    while let Some((prefix, rest)) = remaining.split_first_chunk() {
        let length = rest.len().min(u32::from_le_bytes(*prefix) as usize);
        max_length = max_length.max(length);
        remaining = &rest[length..];
    }
    Ok(max_length as u64)
}

#[cfg(test)]
mod tests {
    use arrow::array::{ArrayRef, DictionaryArray, Int32Array, Int64Array, RecordBatch, StringArray};
    use bytes::Bytes;
    use parquet::arrow::ArrowWriter;

    use super::*;

    fn compute_for_columns(columns: Vec<ArrayRef>) -> usize {
        let named_columns = columns.into_iter().enumerate().map(|(index, array)| (format!("c{index}"), array));
        let batch = RecordBatch::try_from_iter(named_columns).unwrap();
        let mut file = Vec::new();
        let mut writer = ArrowWriter::try_new(&mut file, batch.schema(), None).unwrap();
        writer.write(&batch).unwrap();
        let metadata = writer.close().unwrap();
        let chunks = Vec::from_iter(metadata.row_group(0).columns());
        compute_batch_size(&Bytes::from(file), &chunks, batch.num_rows() as u64).unwrap()
    }

    #[test]
    fn batch_size_follows_the_decoded_bytes() {
        assert_eq!(compute_for_columns(vec![Arc::new(StringArray::from(vec!["short"; 100]))]), BATCH_ROWS);
        assert_eq!(compute_for_columns(vec![Arc::new(Int64Array::new_null(100)) as ArrayRef; 512]), 2048);

        let keys = Int32Array::from_iter_values((0..50_000).map(|row| i32::from(row < 600)));
        let values = StringArray::from(vec![String::new(), "x".repeat(128 << 10)]);
        assert_eq!(compute_for_columns(vec![Arc::new(DictionaryArray::new(keys, Arc::new(values)))]), 512);
    }
}
