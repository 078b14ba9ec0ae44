//! Maps rows to positions on a Z-order curve.
//!
//! A position interleaves the bits of each value's rank in a sample of its column, so every column has the same weight
//! regardless of its type and skew.

use std::slice;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::take;
use arrow::row::{RowConverter, Rows, SortField};
use cupel_common::Result;
use serde::{Deserialize, Serialize};

const RANK_BITS: usize = 10;
const RANK_COUNT: usize = 1 << RANK_BITS;
/// The number of ranks that fit in a 64-bit position.
pub const MAX_COLUMNS: usize = u64::BITS as usize / RANK_BITS;
pub const SAMPLE_ROWS: usize = 16 * RANK_COUNT;
/// Sampled values are truncated to this length, because a prefix is enough to rank a long value.
const MAX_BOUNDARY_BYTES: usize = 96;

/// A value in Arrow's row format, whose bytes sort in the same order as the values.
type EncodedValue = Vec<u8>;

#[derive(Clone, Serialize, Deserialize)]
pub struct ZOrderCurve {
    /// For each column, the sorted values at which the rank increases by one.
    boundaries: Vec<Vec<EncodedValue>>,
}

impl ZOrderCurve {
    /// Builds a curve from a sample of `batches`, which hold only the clustering columns and have `row_count` rows in
    /// total.
    pub fn from_sample(batches: &[Vec<ArrayRef>], row_count: usize) -> Result<Self> {
        let column_count = batches.first().map_or(0, Vec::len);
        let stride = row_count / SAMPLE_ROWS + 1;
        let boundaries = (0..column_count).map(|column| compute_boundaries(batches, column, stride));
        Ok(Self { boundaries: boundaries.collect::<Result<_>>()? })
    }

    /// Returns the position on the curve of each row of `columns`.
    pub fn compute_positions(&self, columns: &[ArrayRef]) -> Result<Vec<u64>> {
        let row_count = columns.first().map_or(0, |column| column.len());
        let mut positions = vec![0; row_count];
        let spread_ranks = Vec::from_iter((0..RANK_COUNT as u64).map(|rank| spread_bits(rank, columns.len())));
        for (boundaries, column) in self.boundaries.iter().zip(columns) {
            let prefix = find_common_prefix(boundaries);
            let boundary_keys = Vec::from_iter(boundaries.iter().map(|boundary| compute_sort_key(boundary, prefix)));
            let rows = encode_values(column)?;
            let sort_keys = Vec::from_iter(rows.iter().map(|value| compute_sort_key(value.data(), prefix)));
            for (position, rank) in positions.iter_mut().zip(compute_ranks(&boundary_keys, &sort_keys)) {
                *position = *position << 1 | spread_ranks[rank];
            }
        }
        Ok(positions)
    }
}

/// Returns how many of the sorted `boundaries` are at most each of `sort_keys`. All binary searches take each step
/// together, so that their loads overlap.
fn compute_ranks(boundaries: &[u128], sort_keys: &[u128]) -> Vec<usize> {
    let mut ranks = vec![0; sort_keys.len()];
    for step in (0..RANK_BITS).rev().map(|bit| 1 << bit) {
        for (rank, sort_key) in ranks.iter_mut().zip(sort_keys) {
            *rank += step * usize::from(boundaries.get(*rank + step - 1).is_some_and(|boundary| boundary <= sort_key));
        }
    }
    ranks
}

pub fn select_columns(batch: &RecordBatch, indexes: &[usize]) -> Vec<ArrayRef> {
    indexes.iter().map(|&index| batch.column(index).clone()).collect()
}

fn encode_values(column: &ArrayRef) -> Result<Rows> {
    let converter = RowConverter::new(vec![SortField::new(column.data_type().clone())])?;
    Ok(converter.convert_columns(slice::from_ref(column))?)
}

/// Returns the quantiles of a sample that takes one in `stride` values of `column` from each of `batches`.
fn compute_boundaries(batches: &[Vec<ArrayRef>], column: usize, stride: usize) -> Result<Vec<EncodedValue>> {
    let mut sample = Vec::new();
    for batch in batches {
        let sampled_rows = UInt32Array::from_iter_values((0..batch[column].len() as u32).step_by(stride));
        for value in &encode_values(&take(&batch[column], &sampled_rows, None)?)? {
            let bytes = value.data();
            sample.push(bytes[..bytes.len().min(MAX_BOUNDARY_BYTES)].to_vec());
        }
    }
    sample.sort_unstable();
    Ok((1..RANK_COUNT).filter_map(|rank| sample.get(rank * sample.len() / RANK_COUNT).cloned()).collect())
}

/// Moves each bit `i` of `rank` to bit `i * column_count`, which leaves gaps for the bits of the other columns.
fn spread_bits(rank: u64, column_count: usize) -> u64 {
    (0..RANK_BITS).map(|bit| (rank >> bit & 1) << (bit * column_count)).sum()
}

fn find_common_prefix(sorted_values: &[EncodedValue]) -> &[u8] {
    let (Some(first), Some(last)) = (sorted_values.first(), sorted_values.last()) else { return &[] };
    let length = first.iter().zip(last).take_while(|(left, right)| left == right).count();
    &first[..length]
}

/// Returns the 16 bytes of `value` that follow `prefix` as an integer, which is enough to distinguish boundaries and
/// is fast to compare. A value that differs from `prefix` gets the minimum or the maximum.
#[inline]
fn compute_sort_key(value: &[u8], prefix: &[u8]) -> u128 {
    if let Some((value_byte, prefix_byte)) = value.iter().zip(prefix).find(|(left, right)| left != right) {
        return if value_byte < prefix_byte { 0 } else { u128::MAX };
    }
    let suffix = value.get(prefix.len()..).unwrap_or_default();
    let mut bytes = [0; size_of::<u128>()];
    let length = suffix.len().min(bytes.len());
    bytes[..length].copy_from_slice(&suffix[..length]);
    u128::from_be_bytes(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_equal_those_of_single_binary_searches() {
        let sort_keys = Vec::from_iter((0..1100).chain([u128::MAX]));
        for boundary_count in [0, 1, 700, RANK_COUNT as u128 - 1] {
            let boundaries = Vec::from_iter((1..=boundary_count).map(|index| index / 3 * 3));
            let expected = sort_keys.iter().map(|sort_key| boundaries.partition_point(|boundary| boundary <= sort_key));
            assert_eq!(compute_ranks(&boundaries, &sort_keys), Vec::from_iter(expected));
        }
    }
}
