//! Validates decoded rows: computes derived columns, then checks required values and rules.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int16Array, RecordBatch, StringArray};
use arrow::datatypes::{SchemaRef, TimestampMicrosecondType};
use cupel_common::Result;
use cupel_common::config::{OnNewColumns, RuleAction};
use cupel_common::schema::{FieldNaming, build_arrow_schema};
use cupel_common::text::truncate;
use cupel_decode::decoder::{DecodeError, DecodeErrorKind, DecodedBatch, Decoder, RawRecords, TruncatedTimestamp};
use cupel_dedup::changes::{DELETE_FLAG, get_unavailable_flag};
use hashbrown::HashSet;

use super::compiler::{AssignmentKind, CompiledSpec};
use super::distinct_values::DistinctValueCache;
use super::lookup::{KeySets, load_key_sets};
use super::reasons::{Reasons, Violation};
use super::rules::RuleResult;
use super::spec::ValidationSpec;
use crate::stage::TaskContext;

/// The length to which `_rescued_data` is truncated in the details of schema drift.
const MAX_DISPLAYED_RESCUED_CHARS: usize = 200;

pub struct ValidatedBatch {
    /// All rows, including the invalid ones.
    pub rows: RecordBatch,
    /// The violations of the invalid rows, sorted by row and then by reason.
    pub violations: Vec<Violation>,
    /// The sorted rows that a rule with `action: drop` excludes. They have no violations.
    pub dropped_rows: Vec<usize>,
    /// The nanoseconds that were truncated from the `latest_by` column, if any row has some.
    pub latest_by_nanos: Option<Int16Array>,
    /// The [change flags](cupel_dedup::changes) of each row. It is empty unless records can be deletes.
    pub change_flags: Vec<u64>,
}

pub struct Validator<'a> {
    spec: &'a ValidationSpec,
    compiled: &'a CompiledSpec,
    /// The set of each probe of `compiled.checks`, in order.
    key_sets: KeySets,
    distinct_values: DistinctValueCache,
    /// Casts the results of expressions to the types of their columns.
    caster: Decoder,
    /// The schema that assignments read, which starts with the fields of `output_schema`.
    input_schema: SchemaRef,
    output_schema: SchemaRef,
    pub reasons: Reasons,
    /// See [`ValidationSpec::list_fillable_columns`].
    pub fillable_columns: Vec<usize>,
    /// For each rule with `action: warn`, the number of records that violated it. It is 0 for the other rules.
    pub warning_counts: Vec<u64>,
}

impl<'a> Validator<'a> {
    pub fn new(spec: &'a ValidationSpec, compiled: &'a CompiledSpec, context: &TaskContext<'_>) -> Result<Self> {
        let probes = compiled.checks.iter().flat_map(|check| &check.probes);
        Ok(Self {
            spec,
            compiled,
            key_sets: load_key_sets(probes, &spec.lookups, spec.now, context)?,
            distinct_values: DistinctValueCache::default(),
            caster: spec.create_decoder(compiled)?,
            input_schema: build_arrow_schema(&spec.list_input_fields(compiled), FieldNaming::Logical),
            output_schema: build_arrow_schema(&spec.list_fields(), FieldNaming::Logical),
            reasons: Reasons::new(&spec.columns, &spec.rules),
            fillable_columns: spec.list_fillable_columns(compiled),
            warning_counts: vec![0; spec.rules.len()],
        })
    }

    /// `change_flags` are those that the source has given.
    pub fn validate(
        &mut self,
        decoded: DecodedBatch,
        raw_records: &dyn RawRecords,
        mut change_flags: Vec<u64>,
    ) -> Result<ValidatedBatch> {
        let DecodedBatch { mut columns, rescued, mut errors, mut truncated_timestamps, raw_values } = decoded;
        let row_count = rescued.len();
        columns.push(rescued);
        let has_raw_inputs = self.input_schema.fields().len() > columns.len();
        if has_raw_inputs {
            let payloads = (0..row_count).map(|row| String::from_utf8_lossy(&raw_records.bytes(row)).into_owned());
            columns.push(Arc::new(StringArray::from_iter_values(payloads)));
            columns.extend(raw_values);
        }
        self.evaluate_assignments(&mut columns, &mut errors, &mut truncated_timestamps)?;
        columns.truncate(self.output_schema.fields().len());
        self.normalize_strings(&mut columns);
        let rows = RecordBatch::try_new(self.output_schema.clone(), columns)?;

        errors.extend(self.find_unstorable_values(&rows));
        self.mark_deletes(&rows, &mut change_flags, &mut errors)?;
        let (violations, dropped_rows) = self.collect_violations(&rows, &change_flags, errors)?;
        let latest_by_nanos = self.collect_latest_by_nanos(&rows, &truncated_timestamps);
        Ok(ValidatedBatch { rows, violations, dropped_rows, latest_by_nanos, change_flags })
    }

    fn mark_deletes(&self, rows: &RecordBatch, change_flags: &mut [u64], errors: &mut Vec<DecodeError>) -> Result<()> {
        let Some(condition) = &self.compiled.delete_condition else { return Ok(()) };
        let column = condition.input_columns.first().copied().filter(|&column| column < self.spec.columns.len());
        let kind = DecodeErrorKind::Cast(column.unwrap_or(0));
        let is_delete = condition.evaluate(rows, &mut |row, cause| {
            errors.push(DecodeError { row, kind, detail: format!("delete_when can't be computed: {cause}") });
        })?;
        for (flags, _) in change_flags.iter_mut().zip(is_delete.as_boolean()).filter(|(_, value)| *value == Some(true))
        {
            *flags = DELETE_FLAG;
        }
        Ok(())
    }

    /// Returns whether the rule `index` can't be decided for a row with `change_flags`, which lacks some of its inputs.
    fn is_rule_skipped(&self, index: usize, change_flags: Option<&u64>) -> bool {
        let Some(&flags) = change_flags.filter(|&&flags| flags != 0) else { return false };
        let mut inputs = self.compiled.checks[index].input_columns.iter();
        flags == DELETE_FLAG || inputs.any(|&column| self.is_unavailable(column, flags))
    }

    /// A value that an event leaves out is null until it is filled, and so is one that is derived from it.
    pub fn is_unavailable(&self, column: usize, change_flags: u64) -> bool {
        let has_flag = |ordinal| change_flags & get_unavailable_flag(ordinal) != 0;
        self.compiled
            .list_dependencies(column)
            .iter()
            .any(|input| self.fillable_columns.binary_search(input).is_ok_and(has_flag))
    }

    /// Computes the derived columns and applies the fixes. A fix removes its column's cast errors from `errors`, except
    /// in the rows for which it returns null.
    fn evaluate_assignments(
        &mut self,
        columns: &mut [ArrayRef],
        errors: &mut Vec<DecodeError>,
        truncated_timestamps: &mut Vec<TruncatedTimestamp>,
    ) -> Result<()> {
        for assignment in &self.compiled.assignments {
            let kind = DecodeErrorKind::Cast(assignment.column);
            let name = &self.spec.columns[assignment.column].name;
            let is_fix = assignment.kind != AssignmentKind::Derived;
            let removed_errors = Vec::from_iter(errors.extract_if(.., |error| is_fix && error.kind == kind));
            let inputs = RecordBatch::try_new(self.input_schema.clone(), columns.to_vec())?;
            let values = assignment.expression.evaluate(&inputs, &mut |row, cause| {
                errors.push(DecodeError { row, kind, detail: format!("{name} can't be computed: {cause}") });
            })?;
            let values = self.caster.cast_array(&values, assignment.column, errors, truncated_timestamps)?;
            if assignment.kind == AssignmentKind::Fix {
                for error in removed_errors.into_iter().filter(|error| values.is_null(error.row)) {
                    let advice =
                        format!("--fix gave NULL; raw_value('{name}') has the text, and `{name} = NULL` gives it up");
                    errors.push(DecodeError { detail: format!("{}; {advice}", error.detail), ..error });
                }
            }
            columns[assignment.column] = values;
        }
        Ok(())
    }

    /// Converts strings to the values that the table will hold. Key columns are trimmed. An empty string becomes null
    /// in those, and in partition columns because a table cannot store an empty partition value.
    fn normalize_strings(&self, columns: &mut [ArrayRef]) {
        if !self.spec.is_whole_row {
            for &column in &self.spec.key {
                normalize_string_column(&mut columns[column], true);
            }
        }
        for &column in &self.spec.partition_by {
            normalize_string_column(&mut columns[column], false);
        }
    }

    /// Finds strings that exceed their column's length limit, and binary partition values that are not UTF-8, which
    /// the table's metadata cannot represent.
    fn find_unstorable_values(&self, batch: &RecordBatch) -> Vec<DecodeError> {
        let mut errors = Vec::new();
        for (column, limits) in &self.spec.length_limits {
            for (row, detail) in limits.find_violations(batch.column(*column)) {
                errors.push(DecodeError { row, kind: DecodeErrorKind::Cast(*column), detail });
            }
        }
        for &column in &self.spec.partition_by {
            let Some(values) = batch.column(column).as_binary_opt::<i32>() else { continue };
            let name = &self.spec.columns[column].name;
            for (row, value) in values.iter().enumerate() {
                if value.is_some_and(|bytes| str::from_utf8(bytes).is_err()) {
                    let detail = format!("{name} partitions silver, so its bytes must be UTF-8");
                    errors.push(DecodeError { row, kind: DecodeErrorKind::Cast(column), detail });
                }
            }
        }
        errors
    }

    /// Returns the violations of `batch`, including `errors`, sorted by row and then by reason. A record that could not
    /// be parsed has only its parse error. Also returns the dropped rows.
    fn collect_violations(
        &mut self,
        batch: &RecordBatch,
        change_flags: &[u64],
        mut errors: Vec<DecodeError>,
    ) -> Result<(Vec<Violation>, Vec<usize>)> {
        let is_cast_error = |error: &DecodeError| matches!(error.kind, DecodeErrorKind::Cast(_));
        let mut has_parse_error = vec![false; batch.num_rows()];
        for error in errors.iter().filter(|error| !is_cast_error(error)) {
            has_parse_error[error.row] = true;
        }
        errors.retain(|error| !(has_parse_error[error.row] && is_cast_error(error)));

        self.distinct_values.clear();
        let mut violations = Vec::new();
        let dropped_rows = self.find_dropped_rows(batch, change_flags, &errors, &mut violations)?;
        errors.retain(|error| dropped_rows.binary_search(&error.row).is_err());
        let mut is_exempt = has_parse_error;
        for &row in &dropped_rows {
            is_exempt[row] = true;
        }
        self.check_required_values(batch, &errors, &mut violations);
        self.check_schema_drift(batch, &mut violations);
        self.check_rules(batch, change_flags, &is_exempt, &mut violations)?;
        violations.retain(|violation| !is_exempt[violation.row]);

        for DecodeError { row, kind, detail } in errors {
            let reason_index = self.reasons.get_decode_error_index(kind);
            violations.push(Violation { row, reason_index, detail: detail.into() });
        }
        violations.sort_by_key(|violation| (violation.row, violation.reason_index));
        self.remove_duplicate_reasons(&mut violations);
        Ok((violations, dropped_rows))
    }

    fn evaluate_rule<'b>(&mut self, index: usize, batch: &'b RecordBatch) -> Result<RuleResult<'b>>
    where
        'a: 'b,
    {
        let checks = &self.compiled.checks;
        let first_probe: usize = checks[..index].iter().map(|check| check.probes.len()).sum();
        RuleResult::evaluate(
            &self.spec.rules[index],
            &checks[index],
            &self.key_sets.0[first_probe..],
            batch,
            &mut self.distinct_values,
        )
    }

    /// Returns the sorted rows for which a rule with `action: drop` is false. A record is kept for the DLQ instead if
    /// the rule fails on it, or reads a value that it has an error for.
    fn find_dropped_rows(
        &mut self,
        batch: &RecordBatch,
        change_flags: &[u64],
        errors: &[DecodeError],
        violations: &mut Vec<Violation>,
    ) -> Result<Vec<usize>> {
        let mut dropped_rows = Vec::new();
        for (index, _) in self.spec.rules.iter().enumerate().filter(|(_, rule)| rule.action == RuleAction::Drop) {
            let inputs = self.compiled.checks[index].input_columns.iter();
            let dependencies = Vec::from_iter(inputs.flat_map(|&column| self.compiled.list_dependencies(column)));
            let affects_rule = |error: &&DecodeError| match error.kind {
                DecodeErrorKind::Cast(column) => dependencies.contains(&column),
                _ => true,
            };
            let undecidable_rows =
                HashSet::<usize>::from_iter(errors.iter().filter(affects_rule).map(|error| error.row));
            let mut result = self.evaluate_rule(index, batch)?;
            let is_decided =
                |row: &usize| !undecidable_rows.contains(row) && !self.is_rule_skipped(index, change_flags.get(*row));
            dropped_rows.extend(result.take_false_rows().into_iter().filter(is_decided));
            result.append_violations(self.reasons.get_rule_index(index), violations)?;
        }
        dropped_rows.sort_unstable();
        dropped_rows.dedup();
        Ok(dropped_rows)
    }

    fn check_required_values(&self, batch: &RecordBatch, errors: &[DecodeError], violations: &mut Vec<Violation>) {
        for (index, column) in self.spec.columns.iter().enumerate() {
            let is_key = !self.spec.is_whole_row && self.spec.key.contains(&index);
            if !is_key && !column.required {
                continue;
            }
            let Some(nulls) = batch.column(index).nulls() else { continue };
            // A value that failed its cast is null but was not missing, and neither is a value derived from it.
            let dependencies = self.compiled.list_dependencies(index);
            let mut has_cast_error = vec![false; batch.num_rows()];
            for error in errors {
                if matches!(error.kind, DecodeErrorKind::Cast(column) if dependencies.contains(&column)) {
                    has_cast_error[error.row] = true;
                }
            }
            let detail = if is_key {
                format!("{} is part of the key, but is missing, null or empty", column.name)
            } else {
                format!("{} is required, but is missing or null", column.name)
            };
            let reason_index = self.reasons.get_null_index(index, is_key);
            let is_null = !nulls.inner();
            for row in is_null.set_indices().filter(|&row| !has_cast_error[row]) {
                violations.push(Violation { row, reason_index, detail: detail.clone().into() });
            }
        }
    }

    /// Adds a violation for each row with `_rescued_data`, if `on_new_columns` rejects new fields.
    fn check_schema_drift(&self, batch: &RecordBatch, violations: &mut Vec<Violation>) {
        if !matches!(self.spec.on_new_columns, OnNewColumns::Quarantine | OnNewColumns::Fail) {
            return;
        }
        let reason_index = self.reasons.get_schema_drift_index();
        let rescued_data = batch.column(batch.num_columns() - 1).as_string::<i32>();
        for (row, json) in rescued_data.iter().enumerate() {
            let Some(json) = json else { continue };
            let detail = format!("no column takes {}", truncate(json, MAX_DISPLAYED_RESCUED_CHARS));
            violations.push(Violation { row, reason_index, detail: detail.into() });
        }
    }

    fn check_rules(
        &mut self,
        batch: &RecordBatch,
        change_flags: &[u64],
        is_exempt: &[bool],
        violations: &mut Vec<Violation>,
    ) -> Result<()> {
        for (index, rule) in self.spec.rules.iter().enumerate().filter(|(_, rule)| rule.action != RuleAction::Drop) {
            let result = self.evaluate_rule(index, batch)?;
            let applies = |row: usize| !is_exempt[row] && !self.is_rule_skipped(index, change_flags.get(row));
            if rule.action == RuleAction::Warn {
                let warning_count = result.iter_violating_rows().filter(|&row| applies(row)).count();
                self.warning_counts[index] += warning_count as u64;
            } else {
                let mut rule_violations = Vec::new();
                result.append_violations(self.reasons.get_rule_index(index), &mut rule_violations)?;
                violations.extend(rule_violations.into_iter().filter(|violation| applies(violation.row)));
            }
        }
        Ok(())
    }

    /// Keeps the first violation with each reason name in each row. A rule may have the name of a built-in reason.
    fn remove_duplicate_reasons(&self, violations: &mut Vec<Violation>) {
        let mut current_row = None;
        let mut seen_names = HashSet::new();
        violations.retain(|violation| {
            if current_row != Some(violation.row) {
                current_row = Some(violation.row);
                seen_names.clear();
            }
            seen_names.insert(self.reasons[violation.reason_index].name.as_str())
        });
    }

    /// Returns the nanoseconds of `latest_by`. If that column is derived, a row has those of the input timestamp that
    /// equals its value.
    fn collect_latest_by_nanos(&self, batch: &RecordBatch, timestamps: &[TruncatedTimestamp]) -> Option<Int16Array> {
        if timestamps.is_empty() {
            return None;
        }
        let values = batch.column(self.spec.latest_by?).as_primitive_opt::<TimestampMicrosecondType>()?;
        let mut nanos = vec![None; batch.num_rows()];
        for timestamp in timestamps.iter().filter(|timestamp| values.value(timestamp.row) == timestamp.micros) {
            nanos[timestamp.row] = Some(timestamp.nanos);
        }
        Some(nanos.into())
    }
}

/// Applies [`normalize_string`] to a string `column`. The array is copied only if a value changes.
fn normalize_string_column(column: &mut ArrayRef, trims: bool) {
    let Some(strings) = column.as_string_opt::<i32>() else { return };
    let is_changed = |text: &str| normalize_string(text, trims).is_none_or(|normalized| normalized.len() != text.len());
    if strings.iter().flatten().any(is_changed) {
        let normalized: StringArray = strings.iter().map(|text| normalize_string(text?, trims)).collect();
        *column = Arc::new(normalized);
    }
}

/// Returns `text`, trimmed if `trims` is true, or `None` if the result is empty.
#[inline]
fn normalize_string(text: &str, trims: bool) -> Option<&str> {
    let has_graphic_ends = matches!(text.as_bytes(), [b'!'..=b'~', .., b'!'..=b'~']);
    let normalized = if trims && !has_graphic_ends { text.trim() } else { text };
    (!normalized.is_empty()).then_some(normalized)
}
