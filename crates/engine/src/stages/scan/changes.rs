//! Applies what sets change events apart from other records, and excludes the records that hold an erased value.

use std::collections::BTreeSet;

use arrow::array::{BooleanArray, Int64Array, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::nullif;
use cupel_common::Result;
use cupel_decode::decoder::{DecodeErrorKind, RawRecords};
use cupel_dedup::DeleteTies;
use cupel_dedup::changes::{DELETE_FLAG, get_unavailable_flag};
use xxhash_rust::xxh3::xxh3_64;

use super::definition::ScanStage;
use super::envelope::RecordKind;
use crate::erasure::ErasureFilter;
use crate::validation::{CompiledSpec, Reasons, ValidatedBatch, Validator, Violation};

pub struct ChangeClassifier<'a> {
    stage: &'a ScanStage,
    compiled: &'a CompiledSpec,
    /// The indexes of the reasons that make a delete invalid.
    delete_reasons: BTreeSet<usize>,
}

impl<'a> ChangeClassifier<'a> {
    pub fn new(stage: &'a ScanStage, compiled: &'a CompiledSpec, reasons: &Reasons) -> Self {
        let spec = &stage.spec;
        let mut delete_reasons = BTreeSet::from_iter(reasons.list_parse_error_indexes());
        if !spec.is_whole_row {
            delete_reasons.extend(spec.key.iter().map(|&column| reasons.get_null_index(column, true)));
        }
        for column in spec.list_identifying_columns(compiled) {
            delete_reasons.insert(reasons.get_decode_error_index(DecodeErrorKind::Cast(column)));
        }
        Self { stage, compiled, delete_reasons }
    }

    /// Returns the change flags that the source gives each of `row_count` rows, if records can be deletes. `kinds` is
    /// empty without an envelope.
    pub fn list_source_flags(&self, kinds: &[RecordKind], raw_records: &dyn RawRecords, row_count: usize) -> Vec<u64> {
        let get_flags = |row| match kinds.get(row) {
            Some(RecordKind::Row(flags)) => *flags,
            _ if raw_records.is_delete(row) => DELETE_FLAG,
            _ => 0,
        };
        self.stage.key.version.change_flags.iter().flat_map(|_| 0..row_count).map(get_flags).collect()
    }

    /// Returns the staged column for `flags`.
    pub fn encode_flags(&self, flags: &[u64], raw_records: &dyn RawRecords) -> Int64Array {
        let hashes_values = self.stage.spec.get_delete_ties() == Some(DeleteTies::CancelEqualRows);
        let compute_hash = |row| if hashes_values { xxh3_64(&raw_records.bytes(row)) >> 1 & !DELETE_FLAG } else { 0 };
        flags.iter().enumerate().map(|(row, flags)| (flags | compute_hash(row)) as i64).collect()
    }

    /// A valid delete has to remove its key's row although it carries an erased value, unless that identifies the row.
    /// Takes such deletes out of `erased_rows`, and returns `staged` without their erased values.
    pub fn keep_erased_deletes(
        &self,
        staged: RecordBatch,
        validated: &ValidatedBatch,
        erased_rows: &mut BTreeSet<usize>,
    ) -> Result<RecordBatch> {
        let Some(filter) = self.stage.erasure_filter.as_ref().filter(|_| !erased_rows.is_empty()) else {
            return Ok(staged);
        };
        let identifying_columns = self.stage.spec.list_identifying_columns(self.compiled);
        let (identifying, others): (Vec<_>, Vec<_>) =
            filter.columns.iter().cloned().partition(|(column, _)| identifying_columns.contains(column));
        let is_identified = ErasureFilter { columns: identifying, ..filter.clone() }.find_erased_rows(&staged);
        let is_valid = |row: usize| validated.violations.binary_search_by_key(&row, |violation| violation.row).is_err();
        let is_kept = BooleanArray::from(BooleanBuffer::collect_bool(staged.num_rows(), |row| {
            validated.change_flags.get(row) == Some(&DELETE_FLAG)
                && !is_identified.value(row)
                && is_valid(row)
                && erased_rows.remove(&row)
        }));
        let mut columns = staged.columns().to_vec();
        for (column, _) in others {
            columns[column] = nullif(&columns[column], &is_kept)?;
        }
        Ok(RecordBatch::try_new(staged.schema(), columns)?)
    }

    /// Removes the violations that the change flags make irrelevant, and adds those that they cause. `staged` has the
    /// rows of `validated`, with their version columns.
    pub fn revise_violations(
        &self,
        validated: &mut ValidatedBatch,
        staged: &RecordBatch,
        validator: &Validator<'_>,
    ) -> Result<()> {
        let ValidatedBatch { violations, change_flags, .. } = validated;
        if change_flags.is_empty() {
            return Ok(());
        }
        violations.retain(|violation| !self.is_irrelevant(violation, change_flags[violation.row], validator));
        violations.extend(self.check_delete_versions(staged, change_flags, &validator.reasons));
        violations.extend(self.find_unfillable_values(staged, change_flags, validator)?);
        violations.sort_by_key(|violation| (violation.row, violation.reason_index));
        violations.dedup_by_key(|violation| (violation.row, violation.reason_index));
        Ok(())
    }

    fn is_irrelevant(&self, violation: &Violation, flags: u64, validator: &Validator<'_>) -> bool {
        if flags == DELETE_FLAG {
            return !self.delete_reasons.contains(&violation.reason_index);
        }
        let is_missing = |&column: &usize| validator.reasons.get_null_index(column, false) == violation.reason_index;
        flags != 0
            && (0..self.stage.spec.columns.len())
                .find(is_missing)
                .is_some_and(|column| validator.is_unavailable(column, flags))
    }

    /// A delete without a version would lose against its row, unnoticed. A row that a source table has lost keeps the
    /// version that it had.
    fn check_delete_versions(&self, rows: &RecordBatch, flags: &[u64], reasons: &Reasons) -> Vec<Violation> {
        let spec = &self.stage.spec;
        let Some(column) = spec.latest_by.filter(|_| !spec.source.apply_deletes) else { return Vec::new() };
        let create_violation = |row| {
            let detail =
                format!("{} orders the events, but is missing or null in this delete", spec.columns[column].name);
            Violation { row, reason_index: reasons.get_null_index(column, false), detail: detail.into() }
        };
        let lacks_version = |&row: &usize| flags[row] == DELETE_FLAG && rows.column(column).is_null(row);
        (0..flags.len()).filter(lacks_version).map(create_violation).collect()
    }

    /// Returns a violation for each value that a row of [`ScanStage::unfillable_versions`] leaves out.
    fn find_unfillable_values(
        &self,
        staged: &RecordBatch,
        flags: &[u64],
        validator: &Validator<'_>,
    ) -> Result<Vec<Violation>> {
        let mut violations = Vec::new();
        if self.stage.unfillable_versions.is_empty() {
            return Ok(violations);
        }
        let versions = self.stage.key.extract_keys(staged)?.versions;
        for row in (0..flags.len()).filter(|&row| self.stage.unfillable_versions.contains(versions.get(row))) {
            for (ordinal, &column) in validator.fillable_columns.iter().enumerate() {
                if flags[row] & get_unavailable_flag(ordinal) != 0 {
                    let name = &self.stage.spec.columns[column].name;
                    let detail =
                        format!("the event leaves out {name} as unchanged, but its key has no previous version");
                    let reason_index = validator.reasons.get_null_index(column, false);
                    violations.push(Violation { row, reason_index, detail: detail.into() });
                }
            }
        }
        Ok(violations)
    }

    /// Moves the records that become neither a row nor a dead letter to the dropped rows of `validated`.
    pub fn drop_rows(
        &self,
        validated: &mut ValidatedBatch,
        mut rows: BTreeSet<usize>,
        kinds: &[RecordKind],
        raw_records: &dyn RawRecords,
    ) {
        rows.extend((0..kinds.len()).filter(|&row| !matches!(kinds[row], RecordKind::Row(_))));
        // A source row with an invalid key never reached silver, and a replay would take its delete for a new row.
        if self.stage.spec.source.is_table() {
            rows.extend(
                validated.violations.iter().map(|violation| violation.row).filter(|&row| raw_records.is_delete(row)),
            );
        }
        if !rows.is_empty() {
            validated.violations.retain(|violation| !rows.contains(&violation.row));
            rows.extend(&validated.dropped_rows);
            validated.dropped_rows = rows.into_iter().collect();
        }
    }

    /// A record matches on its columns. Only if it does not parse does its payload count.
    pub fn find_erased_rows(
        &self,
        validated: &ValidatedBatch,
        raw_records: &dyn RawRecords,
        reasons: &Reasons,
    ) -> BTreeSet<usize> {
        let Some(filter) = &self.stage.erasure_filter else { return BTreeSet::new() };
        let mut rows = BTreeSet::from_iter(filter.find_erased_rows(&validated.rows).set_indices());
        let source = &self.stage.spec.source;
        for &Violation { row, reason_index, .. } in &validated.violations {
            let lacks_value = filter.columns.iter().any(|(column, _)| validated.rows.column(*column).is_null(row));
            // The value may still be in a change event's `before`, or in a message's key or headers.
            let searches_payload = reasons.list_parse_error_indexes().contains(&reason_index)
                || (lacks_value && source.envelope.is_some());
            let metadata = raw_records.format_source_header(row).filter(|_| lacks_value && source.is_kafka());
            if (searches_payload && filter.erasures.has_token(&raw_records.bytes(row)))
                || metadata.is_some_and(|text| filter.erasures.has_token(text.as_bytes()))
            {
                rows.insert(row);
            }
        }
        rows
    }
}
