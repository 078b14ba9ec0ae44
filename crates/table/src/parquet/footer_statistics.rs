//! Derives a data file's statistics from its Parquet footer.

use std::collections::BTreeMap;

use cupel_common::schema::Field;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::statistics::Statistics;

use crate::statistics::{ColumnStatistics, FileStatistics, StatValue};

/// The default of Spark's writers, which keeps the metadata of a wide table small.
const MAX_COLUMNS_WITH_STATISTICS: usize = 32;

/// `fields` are the file's columns. Those with a physical name in `key_names` always get statistics.
pub fn collect_statistics(metadata: &ParquetMetaData, fields: &[Field], key_names: &[&str]) -> FileStatistics {
    let schema = metadata.file_metadata().schema_descr();
    let mut columns = BTreeMap::new();
    for leaf_index in 0..schema.num_columns() {
        let root_index = schema.get_column_root_idx(leaf_index);
        let field = &fields[root_index];
        let is_selected = root_index < MAX_COLUMNS_WITH_STATISTICS || key_names.contains(&field.physical_name());
        if is_selected
            && !field.ty.is_nested()
            && let Some(statistics) = merge_row_groups(metadata, leaf_index)
        {
            columns.insert(field.physical_name().to_owned(), statistics);
        }
    }
    FileStatistics { row_count: Some(metadata.file_metadata().num_rows() as u64), columns, stored: None }
}

fn merge_row_groups(metadata: &ParquetMetaData, leaf_index: usize) -> Option<ColumnStatistics> {
    let mut null_count = Some(0);
    let mut ranges = Vec::new();
    for row_group in metadata.row_groups() {
        let statistics = row_group.column(leaf_index).statistics()?;
        null_count = null_count.zip(statistics.null_count_opt()).map(|(total, count)| total + count);
        if statistics.null_count_opt() != Some(row_group.num_rows() as u64) {
            ranges.push(get_value_range(statistics));
        }
    }
    let ranges: Option<Vec<_>> = ranges.into_iter().collect();
    let range = ranges.into_iter().flatten().reduce(|left, right| (left.0.min(right.0), left.1.max(right.1)));
    Some(ColumnStatistics { range, null_count })
}

pub(super) fn get_value_range(statistics: &Statistics) -> Option<(StatValue, StatValue)> {
    let parse_text = |bytes: Option<&[u8]>| Some(StatValue::Text(str::from_utf8(bytes?).ok()?.to_owned()));
    let (min, max) = match statistics {
        Statistics::Int32(values) => (i64::from(*values.min_opt()?), i64::from(*values.max_opt()?)),
        Statistics::Int64(values) => (*values.min_opt()?, *values.max_opt()?),
        Statistics::ByteArray(values) => {
            return parse_text(values.min_bytes_opt()).zip(parse_text(values.max_bytes_opt()));
        }
        // Engines order NaN differently, so the bounds of a float could make one of them skip rows.
        _ => return None,
    };
    Some((StatValue::Number(min), StatValue::Number(max)))
}
