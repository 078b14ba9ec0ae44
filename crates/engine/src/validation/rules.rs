//! Evaluates one rule on a record batch, and describes its violations.

use std::fmt::Write;
use std::sync::Arc;

use arrow::array::{Array, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use cupel_common::Result;
use cupel_common::config::Rule;
use cupel_common::text::truncate;
use cupel_common::variant::is_variant_type;
use cupel_decode::decoder::render_value;

use super::check::{Check, find_false_values};
use super::distinct_values::DistinctValueCache;
use super::lookup::KeySet;
use super::reasons::Violation;

/// Limits on the parts of a violation's `error_details`.
const MAX_DISPLAYED_SQL_CHARS: usize = 200;
const MAX_DISPLAYED_COLUMNS: usize = 8;
const MAX_DISPLAYED_VALUE_BYTES: usize = 100;
/// The capacity that is reserved for the column names and values in `error_details`.
const ESTIMATED_VALUES_BYTES: usize = 64;
const FORMAT_OPTIONS: FormatOptions = FormatOptions::new().with_null("null");

/// The rows of a record batch that violate one rule. A row for which the check is null satisfies the rule.
pub struct RuleResult<'a> {
    batch: &'a RecordBatch,
    rule: &'a Rule,
    check: &'a Check,
    is_false: BooleanBuffer,
    /// Each row for which the check could not be evaluated, with the cause.
    errors: Vec<(usize, String)>,
}

impl<'a> RuleResult<'a> {
    /// Evaluates `check`, which is the compiled expression of `rule`, on `batch`.
    pub fn evaluate(
        rule: &'a Rule,
        check: &'a Check,
        key_sets: &[Arc<KeySet>],
        batch: &'a RecordBatch,
        distinct_values: &mut DistinctValueCache,
    ) -> Result<Self> {
        let mut errors = Vec::new();
        if let Some(is_false) = check.find_false_rows_by_value(batch, distinct_values)? {
            return Ok(Self { batch, rule, check, is_false, errors });
        }
        let results = check.evaluate(batch, key_sets, &mut |row, cause| errors.push((row, cause)))?;
        let mut is_false = find_false_values(&results);
        // A subquery whose key failed can still leave the check false.
        if !errors.is_empty() {
            errors.sort_by_key(|(row, _)| *row);
            errors.dedup_by_key(|(row, _)| *row);
            let is_evaluated = |row| errors.binary_search_by_key(&row, |(row, _)| *row).is_err();
            is_false = &is_false & &BooleanBuffer::collect_bool(is_false.len(), is_evaluated);
        }
        Ok(Self { batch, rule, check, is_false, errors })
    }

    pub fn iter_violating_rows(&self) -> impl Iterator<Item = usize> {
        self.is_false.set_indices().chain(self.errors.iter().map(|(row, _)| *row))
    }

    /// Returns the rows for which the check is false. The result keeps only the rows for which it failed.
    pub fn take_false_rows(&mut self) -> Vec<usize> {
        let false_rows = self.is_false.set_indices().collect();
        self.is_false = BooleanBuffer::new_unset(self.is_false.len());
        false_rows
    }

    /// Appends a violation with `reason_index` to `violations` for each violating row.
    pub fn append_violations(self, reason_index: usize, violations: &mut Vec<Violation>) -> Result<()> {
        let sql = truncate(&self.rule.check, MAX_DISPLAYED_SQL_CHARS);
        for (row, cause) in self.errors {
            violations.push(Violation { row, reason_index, detail: format!("`{sql}` failed: {cause}").into() });
        }
        if self.is_false.count_set_bits() > 0 {
            let formatter = ViolationFormatter::new(&sql, self.batch, &self.check.input_columns)?;
            for row in self.is_false.set_indices() {
                violations.push(Violation { row, reason_index, detail: formatter.format_row(row).into() });
            }
        }
        Ok(())
    }
}

/// Formats a false check with the values that it read, as in `expected a < b, but a is 2 and b is 1`.
struct ViolationFormatter<'a> {
    sql: &'a str,
    columns: Vec<(&'a str, &'a dyn Array, ArrayFormatter<'a>)>,
}

impl<'a> ViolationFormatter<'a> {
    fn new(sql: &'a str, batch: &'a RecordBatch, input_columns: &[usize]) -> Result<Self> {
        let mut indexes = input_columns.to_vec();
        indexes.sort_unstable();
        indexes.dedup();
        let mut columns = Vec::new();
        for index in indexes.into_iter().take(MAX_DISPLAYED_COLUMNS) {
            let name = batch.schema_ref().field(index).name().as_str();
            let array: &dyn Array = batch.column(index);
            columns.push((name, array, ArrayFormatter::try_new(array, &FORMAT_OPTIONS)?));
        }
        Ok(Self { sql, columns })
    }

    fn format_row(&self, row: usize) -> String {
        let mut detail = String::with_capacity(self.sql.len() + ESTIMATED_VALUES_BYTES);
        detail.extend(["expected ", self.sql]);
        for (index, (name, array, values)) in self.columns.iter().enumerate() {
            let conjunction = if index == 0 { ", but " } else { " and " };
            detail.extend([conjunction, name, " is "]);
            let value_start = detail.len();
            if is_variant_type(array.data_type()) {
                let mut json = Vec::new();
                render_value(*array, row, &mut json);
                detail += &String::from_utf8_lossy(&json);
            } else {
                // A value that cannot be formatted is left out, because the description must not fail the task.
                let _ = write!(detail, "{}", values.value(row));
            }
            detail.truncate(detail.floor_char_boundary(value_start + MAX_DISPLAYED_VALUE_BYTES));
        }
        detail
    }
}
