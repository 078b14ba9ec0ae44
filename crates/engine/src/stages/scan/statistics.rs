//! Statistics of a batch's keys and dates, which prune the data files that cannot contain a duplicate.

use std::collections::BTreeSet;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use cupel_common::schema::{MICROS_PER_DAY, Type};
use cupel_table::StatValue;
use serde::{Deserialize, Serialize};

use super::definition::ScanStage;

const MAX_DISTINCT_VALUES: usize = 20_000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BatchStatistics {
    /// The statistics of each key column. Empty if the key is the whole row.
    pub keys: Vec<KeyStatistics>,
    /// The dates in the `lookback` column, in days since the Unix epoch.
    pub days: BTreeSet<i64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeyStatistics {
    /// The minimum and maximum, or `None` if the type has no usable order.
    range: Option<(StatValue, StatValue)>,
    /// All values, if this is a partition column with at most [`MAX_DISTINCT_VALUES`] of them.
    distinct_values: Option<BTreeSet<StatValue>>,
}

impl BatchStatistics {
    /// Computes the statistics of `batch`, which has the staged fields of `stage`. `invalid_rows` must be sorted.
    pub(super) fn compute(batch: &RecordBatch, invalid_rows: &[usize], stage: &ScanStage) -> Self {
        let mut statistics = Self::default();
        if !stage.spec.is_whole_row {
            for column in &stage.key.indexes {
                let is_partition_column = stage.spec.partition_by.contains(column);
                statistics.keys.push(KeyStatistics::compute(batch.column(*column), is_partition_column));
            }
        }
        if let Some(column) = stage.lookback_column {
            statistics.days = collect_days(batch.column(column), &stage.spec.columns[column].ty, invalid_rows);
        }
        statistics
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.days.extend(other.days);
        if self.keys.is_empty() {
            self.keys = other.keys;
            return;
        }
        for (statistics, other_statistics) in self.keys.iter_mut().zip(other.keys) {
            statistics.merge(other_statistics);
        }
    }
}

/// Returns the dates of the valid rows of a date or timestamp `column`, in days since the Unix epoch.
fn collect_days(column: &ArrayRef, column_type: &Type, invalid_rows: &[usize]) -> BTreeSet<i64> {
    let mut days = BTreeSet::new();
    let Some(values) = StatValue::cast_to_numbers(column) else { return days };
    let units_per_day = if *column_type == Type::Date { 1 } else { MICROS_PER_DAY };
    let mut previous_day = None;
    for (row, value) in values.iter().enumerate() {
        let Some(value) = value else { continue };
        let day = value.div_euclid(units_per_day);
        if previous_day != Some(day) && invalid_rows.binary_search(&row).is_err() {
            days.insert(day);
            previous_day = Some(day);
        }
    }
    days
}

fn collect_distinct_values(column: &ArrayRef) -> Option<BTreeSet<StatValue>> {
    if let Some(strings) = column.as_string_opt::<i32>() {
        let distinct_strings = BTreeSet::from_iter(strings.iter().flatten());
        return Some(distinct_strings.into_iter().map(|text| StatValue::Text(text.to_owned())).collect());
    }
    Some(StatValue::cast_to_numbers(column)?.iter().flatten().map(StatValue::Number).collect())
}

impl KeyStatistics {
    fn compute(column: &ArrayRef, is_partition_column: bool) -> Self {
        let distinct_values = if is_partition_column { collect_distinct_values(column) } else { None };
        Self { range: StatValue::compute_range(column), distinct_values }
    }

    fn merge(&mut self, other: Self) {
        self.range = match (self.range.take(), other.range) {
            (Some((min, max)), Some((other_min, other_max))) => Some((min.min(other_min), max.max(other_max))),
            _ => None,
        };
        self.distinct_values = match (self.distinct_values.take(), other.distinct_values) {
            (Some(mut values), Some(other_values)) => {
                values.extend(other_values);
                (values.len() <= MAX_DISTINCT_VALUES).then_some(values)
            }
            _ => None,
        };
    }

    /// Returns whether a file with values from `file_min` to `file_max` can contain one of the batch's values.
    pub fn overlaps(&self, (file_min, file_max): &(StatValue, StatValue)) -> bool {
        let mut file_min = file_min.clone();
        // Keys are compared after trimming, but another writer's statistics describe the untrimmed strings.
        if let (StatValue::Text(min_text), StatValue::Text(max_text)) = (&mut file_min, file_max) {
            let starts_with_graphic = |text: &str| text.starts_with(|character: char| character.is_ascii_graphic());
            if !starts_with_graphic(min_text) || !starts_with_graphic(max_text) {
                return true;
            }
            if let Some(whitespace_index) = min_text.find(char::is_whitespace) {
                min_text.truncate(whitespace_index);
            }
        }
        let is_in_range = self.range.as_ref().is_none_or(|(min, max)| min <= file_max && *max >= file_min);
        let contains_value =
            |values: &BTreeSet<StatValue>| values.range(&file_min..).next().is_some_and(|value| value <= file_max);
        is_in_range && self.distinct_values.as_ref().is_none_or(contains_value)
    }
}
