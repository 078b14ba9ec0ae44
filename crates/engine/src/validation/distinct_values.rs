//! The distinct values of a batch's string columns. A rule that reads only one such column is evaluated on those.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, new_null_array};
use arrow::compute::concat;
use arrow::datatypes::DataType;
use cupel_common::Result;
use cupel_common::dictionary::{DictionaryEncoder, MIN_DICTIONARY_ROWS};

/// A column that has a greater percentage of distinct values in one batch is not encoded again.
const MAX_DISTINCT_PERCENT: usize = 50;

pub struct DistinctValues {
    /// The last one is null.
    pub values: ArrayRef,
    /// For each row, an index into `values`.
    pub indexes: Vec<u32>,
}

#[derive(Default)]
pub struct DistinctValueCache {
    /// By column index, for the current batch.
    columns: BTreeMap<usize, DistinctValues>,
    high_cardinality_columns: BTreeSet<usize>,
}

impl DistinctValueCache {
    /// Has to be called before [`Self::get_values`] is called with another batch.
    pub fn clear(&mut self) {
        self.columns.clear();
    }

    /// Returns `None` unless the column at `index` has many strings, and repeats them.
    pub fn get_values(&mut self, batch: &RecordBatch, index: usize) -> Result<Option<&DistinctValues>> {
        let slot = match self.columns.entry(index) {
            Entry::Occupied(slot) => return Ok(Some(slot.into_mut())),
            Entry::Vacant(slot) => slot,
        };
        let strings = match batch.column(index).as_string_opt::<i32>() {
            Some(strings) if strings.len() >= MIN_DICTIONARY_ROWS => strings,
            _ => return Ok(None),
        };
        if self.high_cardinality_columns.contains(&index) {
            return Ok(None);
        }
        let mut encoder = DictionaryEncoder::default();
        let keys = encoder.encode(strings);
        let null_index = encoder.value_count();
        if null_index * 100 > strings.len() * MAX_DISTINCT_PERCENT {
            self.high_cardinality_columns.insert(index);
        }
        let mut indexes = keys.values().to_vec();
        if let Some(nulls) = keys.nulls() {
            for row in (!nulls.inner()).set_indices() {
                indexes[row] = null_index as u32;
            }
        }
        let values = concat(&[&encoder.finish(), &new_null_array(&DataType::Utf8, 1)])?;
        Ok(Some(slot.insert(DistinctValues { values, indexes })))
    }
}
