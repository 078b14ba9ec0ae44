//! Chooses the encoding of each column of a new data file, from a sample of the file's first rows.

use std::collections::HashMap;
use std::slice;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::datatypes::DataType;
use cupel_common::Result;
use cupel_common::dictionary::concat_decoded;
use cupel_common::schema::{Field, Type};
use cupel_dedup::Keys;
use parquet::basic::{Compression, Encoding};
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};
use parquet::schema::types::{ColumnPath, SchemaDescriptor};

use super::write_options::WriteOptions;
use crate::descriptor::TableDescriptor;

const WRITE_BATCH_ROWS: usize = 4096;
pub const MAX_DICTIONARY_PAGE_BYTES: usize = 2 << 20;
/// Small pages keep the lookup of one row cheap.
const MAX_KEY_PAGE_BYTES: usize = 64 << 10;
const BLOOM_FALSE_POSITIVE_RATE: f64 = 0.01;

/// A smaller sample is not representative, and so few rows are cheap to write in any encoding.
const STRING_SAMPLE_ROWS: usize = 500;
const MIN_COMPRESSION_SAMPLE_BYTES: usize = 4096;
const MAX_COMPRESSION_SAMPLE_BYTES: usize = 64 << 10;
/// A column whose sample compresses to more than this percentage of its size is stored uncompressed.
const MAX_COMPRESSED_PERCENT: usize = 90;
const CARDINALITY_SAMPLE_ROWS: usize = 4096;
/// A column whose sample has more than this percentage of distinct values gets no dictionary.
const MAX_DISTINCT_PERCENT: usize = 97;

/// `first_batches` are the file's first row group. `max_row_group_rows` sizes the Bloom filters.
pub fn choose_writer_properties(
    descriptor: &TableDescriptor,
    options: &WriteOptions,
    file_schema: &SchemaDescriptor,
    first_batches: &[RecordBatch],
    max_row_group_rows: u64,
) -> Result<WriterProperties> {
    let mut builder = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_write_batch_size(WRITE_BATCH_ROWS)
        .set_dictionary_page_size_limit(MAX_DICTIONARY_PAGE_BYTES);
    let leaf_groups = file_schema.columns().chunk_by(|left, right| left.path().parts()[0] == right.path().parts()[0]);
    let leaves_by_root =
        HashMap::<_, _>::from_iter(leaf_groups.map(|leaves| (leaves[0].path().parts()[0].as_str(), leaves)));
    for (column, field) in descriptor.fields.iter().enumerate() {
        let path = ColumnPath::new(vec![descriptor.get_stored_name(field).to_owned()]);
        let sample = sample_column(first_batches, column)?;
        if field.ty.is_nested() {
            let leaves = leaves_by_root.get(descriptor.get_stored_name(field)).copied().unwrap_or_default();
            for (leaf, leaf_sample) in leaves.iter().zip(sample_leaves(&sample)) {
                if has_high_cardinality(&leaf_sample) {
                    builder = disable_dictionary(builder, leaf.path().clone());
                }
            }
        } else {
            builder = configure_column(builder, options, column, field, &path, &sample);
        }
        let table_fpp = descriptor.write_properties.bloom_columns.get(&column);
        if options.bloom_columns.contains(&column) || table_fpp.is_some() {
            let fpp = table_fpp.copied().flatten().unwrap_or(BLOOM_FALSE_POSITIVE_RATE);
            builder = builder
                .set_column_bloom_filter_fpp(path.clone(), fpp)
                .set_column_bloom_filter_max_ndv(path, max_row_group_rows);
        }
    }
    Ok(builder.build())
}

/// Sets the encoding, page size, compression and statistics of `field`, which is at the index `column`.
fn configure_column(
    mut builder: WriterPropertiesBuilder,
    options: &WriteOptions,
    column: usize,
    field: &Field,
    path: &ColumnPath,
    sample: &ArrayRef,
) -> WriterPropertiesBuilder {
    let is_only_key_column = options.key_columns == [column];
    let is_declared_high_cardinality = options.high_cardinality_columns.contains(&column);
    if is_only_key_column || is_declared_high_cardinality || field.ty == Type::Timestamp || has_high_cardinality(sample)
    {
        builder = disable_dictionary(builder, path.clone());
    }
    if is_only_key_column {
        builder = builder.set_column_data_page_size_limit(path.clone(), MAX_KEY_PAGE_BYTES);
    }

    let string_sample = sample
        .as_string_opt::<i32>()
        .filter(|strings| strings.len() >= STRING_SAMPLE_ROWS)
        .map(|strings| strings.slice(0, STRING_SAMPLE_ROWS));
    if string_sample.as_ref().is_some_and(is_incompressible) {
        builder = builder.set_column_compression(path.clone(), Compression::UNCOMPRESSED);
    }
    // The bounds of unsorted strings prune nothing, and take a third of the time to write the column.
    let skips_string_statistics =
        string_sample.is_some_and(|strings| !options.has_string_stats || !strings.iter().flatten().is_sorted());
    let requires_statistics = options.key_columns.contains(&column) || options.clustering_columns.contains(&column);
    if is_declared_high_cardinality || (skips_string_statistics && !requires_statistics) {
        builder = builder.set_column_statistics_enabled(path.clone(), EnabledStatistics::None);
    }
    builder
}

fn disable_dictionary(builder: WriterPropertiesBuilder, path: ColumnPath) -> WriterPropertiesBuilder {
    builder.set_column_dictionary_enabled(path.clone(), false).set_column_encoding(path, Encoding::PLAIN)
}

/// Returns the first [`CARDINALITY_SAMPLE_ROWS`] values of `column`.
fn sample_column(batches: &[RecordBatch], column: usize) -> Result<ArrayRef> {
    let mut remaining_rows = CARDINALITY_SAMPLE_ROWS;
    let mut slices = Vec::new();
    for batch in batches {
        let row_count = batch.num_rows().min(remaining_rows);
        slices.push(batch.column(column).slice(0, row_count));
        remaining_rows -= row_count;
        if remaining_rows == 0 {
            break;
        }
    }
    concat_decoded(&slices)
}

/// Returns the first [`CARDINALITY_SAMPLE_ROWS`] values of each leaf of `array`, in the order of Parquet's columns.
fn sample_leaves(array: &ArrayRef) -> Vec<ArrayRef> {
    match array.data_type() {
        DataType::Struct(_) => array.as_struct().columns().iter().flat_map(sample_leaves).collect(),
        DataType::List(_) => sample_leaves(array.as_list::<i32>().values()),
        DataType::Map(..) => array.as_map().entries().columns().iter().flat_map(sample_leaves).collect(),
        _ => vec![array.slice(0, array.len().min(CARDINALITY_SAMPLE_ROWS))],
    }
}

fn has_high_cardinality(sample: &ArrayRef) -> bool {
    if sample.len() < CARDINALITY_SAMPLE_ROWS {
        return false;
    }
    let mut hashes = Keys::new(slice::from_ref(sample), true).compute_hashes(u64::MAX);
    hashes.sort_unstable();
    hashes.dedup();
    hashes.len() * 100 > sample.len() * MAX_DISTINCT_PERCENT
}

/// Random ids shrink by only a few percent, and every later lookup would have to decompress them.
fn is_incompressible(strings: &StringArray) -> bool {
    let offsets = strings.value_offsets();
    let bytes = &strings.value_data()[offsets[0] as usize..offsets[strings.len()] as usize];
    let sample = &bytes[..bytes.len().min(MAX_COMPRESSION_SAMPLE_BYTES)];
    if sample.len() < MIN_COMPRESSION_SAMPLE_BYTES {
        return false;
    }
    let compressed = snap::raw::Encoder::new().compress_vec(sample);
    compressed.is_ok_and(|compressed| compressed.len() * 100 > sample.len() * MAX_COMPRESSED_PERCENT)
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;

    #[test]
    fn random_ids_are_incompressible_but_leading_nulls_are_not() {
        let ids = (0..STRING_SAMPLE_ROWS).map(|_| Some(Uuid::new_v4().simple().to_string()));
        assert!(is_incompressible(&ids.collect()));
        assert!(!is_incompressible(&StringArray::new_null(STRING_SAMPLE_ROWS)));
    }
}
