//! Late materialization: reads a file's key columns first, and its other columns only for the rows that match.

use std::ops::ControlFlow;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use cupel_common::Result;

use super::table_reader::{DataFileReader, ScanRange, slice_sorted_rows};
use crate::data_file::DataFile;

/// If more than one row in this many matches, it is cheaper to read all rows.
const MIN_ROWS_PER_MATCH: usize = 8;
/// Bounds the memory of the buffered keys.
const MAX_MATCHED_ROWS: usize = 1 << 18;

pub struct RowFilter {
    /// Indexes into the reader's schema. They may repeat.
    pub key_columns: Vec<usize>,
    pub predicate: Box<KeyPredicate>,
}

/// Returns the ascending indexes of the matching rows in a batch of keys.
type KeyPredicate = dyn Fn(&RecordBatch) -> Result<Vec<usize>> + Send + Sync;

/// The live rows that match a [`RowFilter`].
#[derive(Default)]
struct MatchedRows {
    key_batches: Vec<RecordBatch>,
    row_numbers: Vec<u64>,
    /// Includes the rows that do not match.
    live_row_count: usize,
}

impl DataFileReader<'_> {
    /// Like [`Self::read_range`], but it may omit rows that `filter` rejects. Returns the count of omitted rows.
    pub fn read_with_row_filter(
        &self,
        file: &DataFile,
        range: ScanRange<'_>,
        filter: &RowFilter,
        mut emit: impl FnMut(RecordBatch) -> Result<ControlFlow<()>>,
    ) -> Result<u64> {
        let other_columns =
            Vec::from_iter((0..self.schema().fields().len()).filter(|index| !filter.key_columns.contains(index)));
        let key_reader = self.project(&filter.key_columns);
        let matched =
            if other_columns.is_empty() { None } else { key_reader.match_keys(file, range.clone(), filter)? };
        let Some(matched) = matched else {
            return self.read_range(file, range, &[], |batch, _| emit(batch)).map(|_| 0);
        };

        let keys = concat_batches(key_reader.schema(), &matched.key_batches)?;
        let mut key_offset = 0;
        let emit_with_keys = |batch: RecordBatch, _| {
            let batch_keys = keys.slice(key_offset, batch.num_rows());
            key_offset += batch.num_rows();
            let mut columns = Vec::from_iter(filter.key_columns.iter().zip(batch_keys.columns()));
            columns.extend(other_columns.iter().zip(batch.columns()));
            columns.sort_by_key(|(index, _)| **index);
            columns.dedup_by_key(|(index, _)| **index);
            let arrays = columns.into_iter().map(|(_, array)| array.clone()).collect();
            emit(RecordBatch::try_new(self.schema().clone(), arrays)?)
        };
        if !matched.row_numbers.is_empty() {
            let reader = self.project(&other_columns);
            let _ = reader.read_row_groups(file, ScanRange::ALL, Some(&matched.row_numbers), emit_with_keys)?;
        }
        Ok((matched.live_row_count - matched.row_numbers.len()) as u64)
    }

    /// Applies `filter` to this reader's columns. Returns `None` as soon as too many rows match.
    fn match_keys(&self, file: &DataFile, range: ScanRange<'_>, filter: &RowFilter) -> Result<Option<MatchedRows>> {
        let deleted_rows = self.read_deleted_rows(file)?;
        let mut matched = MatchedRows::default();
        let flow = self.read_row_groups(file, range, None, |keys, first_row| {
            let deleted_in_batch = slice_sorted_rows(&deleted_rows, first_row..first_row + keys.num_rows() as u64);
            let mut indexes = (filter.predicate)(&keys)?;
            indexes.retain(|&index| deleted_in_batch.binary_search(&(first_row + index as u64)).is_err());
            matched.live_row_count += keys.num_rows() - deleted_in_batch.len();
            matched.row_numbers.extend(indexes.iter().map(|&index| first_row + index as u64));
            let indexes = UInt32Array::from_iter_values(indexes.iter().map(|&index| index as u32));
            matched.key_batches.push(take_record_batch(&keys, &indexes)?);
            if matched.row_numbers.len() > MAX_MATCHED_ROWS.min(matched.live_row_count / MIN_ROWS_PER_MATCH) {
                return Ok(ControlFlow::Break(()));
            }
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(flow.is_continue().then_some(matched))
    }
}
