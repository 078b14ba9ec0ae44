//! Routes each decoded row to the staged rows or to the DLQ, and counts the rows.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int16Array, RecordBatch, new_null_array};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{SchemaRef, TimestampMicrosecondType};
use cupel_common::Result;
use cupel_common::arrival::{Arrival, build_order_array};
use cupel_common::dlq::get_string_column;
use cupel_common::schema::{FieldNaming, INGESTED_AT, build_arrow_schema};
use cupel_common::summary::{RecordSample, ReplayPreview};
use cupel_common::text::truncate;
use cupel_decode::decoder::{DecodedBatch, Decoder, RawRecords, render_row};
use cupel_dedup::DeleteTies;
use cupel_dedup::changes::DELETE_FLAG;
use cupel_source::SourceSplit;
use cupel_table::parquet::{TableWriter, estimate_batch_bytes};

use super::changes::ChangeClassifier;
use super::definition::ScanStage;
use super::envelope::{EnvelopeDecoder, RecordKind};
use super::output::{MAX_PREVIEWS, ScanOutput};
use super::statistics::BatchStatistics;
use crate::column_matching::match_columns;
use crate::stage::TaskContext;
use crate::staging::ChunkWriter;
use crate::validation::{CompiledSpec, ValidatedBatch, Validator, Violation, build_dlq_records, update_after_replay};

/// Staging lets many tasks with few DLQ records share data files. A task with more than this writes its own files.
const MAX_STAGED_DLQ_RECORDS: u64 = 1 << 14;
/// A task also writes its own files once its DLQ records take more memory than this.
const MAX_STAGED_DLQ_BYTES: usize = 64 << 20;
/// Invalid rows are staged too, unless more than one in this many rows of a record batch is invalid. Staging a few
/// costs less than the copy that removes them.
const ROWS_PER_STAGED_INVALID_ROW: usize = 4;
/// The length to which a record is truncated in a sample or a preview.
const MAX_DISPLAYED_RECORD_CHARS: usize = 400;

pub struct RowRouter<'a, 'w> {
    stage: &'a ScanStage,
    validator: Validator<'a>,
    classifier: ChangeClassifier<'a>,
    envelope: Option<EnvelopeDecoder>,
    staged_schema: SchemaRef,
    row_chunks: ChunkWriter<'a>,
    dlq_chunks: ChunkWriter<'a>,
    dlq_writer: &'a mut TableWriter<'w>,
    /// The total size of the DLQ records so far.
    dlq_bytes: usize,
    /// The counts for each reason of `validator`.
    reason_counts: Vec<ReasonCounts>,
    /// The number of valid records in which each column of the spec is null.
    null_counts: Vec<u64>,
    output: ScanOutput,
}

#[derive(Clone, Copy, Default)]
struct ReasonCounts {
    /// The number of records that have the reason.
    total: u64,
    /// The number of records whose first reason it is.
    primary: u64,
}

/// The single record that represents an unreadable split in the DLQ. Its payload describes the split.
struct UnreadableSplitRecord<'a> {
    description: &'a str,
}

impl RawRecords for UnreadableSplitRecord<'_> {
    fn offset(&self, _: usize) -> u64 {
        0
    }

    fn bytes(&self, _: usize) -> Cow<'_, [u8]> {
        self.description.as_bytes().into()
    }
}

impl<'a, 'w> RowRouter<'a, 'w> {
    pub fn new(
        stage: &'a ScanStage,
        compiled: &'a CompiledSpec,
        dlq_writer: &'a mut TableWriter<'w>,
        context: &'a TaskContext<'a>,
    ) -> Result<Self> {
        let validator = Validator::new(&stage.spec, compiled, context)?;
        // An event may take values from an earlier one with its key, or cancel it.
        let needs_all_events =
            stage.spec.source.envelope.is_some() || stage.spec.get_delete_ties() == Some(DeleteTies::CancelEqualRows);
        let staging = &context.staging;
        Ok(Self {
            stage,
            reason_counts: vec![ReasonCounts::default(); validator.reasons.len()],
            classifier: ChangeClassifier::new(stage, compiled, &validator.reasons),
            validator,
            envelope: stage.spec.source.envelope.map(|_| EnvelopeDecoder::new(&stage.spec, compiled)).transpose()?,
            null_counts: vec![0; stage.spec.columns.len()],
            staged_schema: build_arrow_schema(&stage.list_staged_fields(), FieldNaming::Logical),
            row_chunks: ChunkWriter::new(staging, context.memory_limit_bytes, !needs_all_events),
            dlq_chunks: ChunkWriter::new(staging, context.memory_limit_bytes, false),
            dlq_writer,
            dlq_bytes: 0,
            output: ScanOutput::default(),
        })
    }

    pub fn route_batch(
        &mut self,
        decoded: DecodedBatch,
        raw_records: &dyn RawRecords,
        split: &SourceSplit,
    ) -> Result<()> {
        if let Some(dlq_records) = raw_records.dlq_records() {
            return self.route_replayed_batch(decoded, raw_records, dlq_records);
        }
        let row_count = decoded.rescued.len();
        let violations = self.validate_and_stage(decoded, raw_records, Some(split), &|_| &split.location)?;
        self.quarantine_records(&violations, raw_records, row_count, split)
    }

    /// Stages the recovered rows, and rewrites `dlq_records`, each either as replayed or with its current reasons.
    fn route_replayed_batch(
        &mut self,
        decoded: DecodedBatch,
        raw_records: &dyn RawRecords,
        dlq_records: &RecordBatch,
    ) -> Result<()> {
        let locations = get_string_column(dlq_records, "source_file");
        let violations = self.validate_and_stage(decoded, raw_records, None, &|row| locations.value(row))?;
        if self.stage.dry_run {
            return Ok(());
        }
        let updated = update_after_replay(dlq_records, &violations, &self.validator.reasons, self.stage.run.now)?;
        self.dlq_writer.write(&updated)
    }

    /// Stages those of `rows`, which have the silver table's schema, that were ingested before `ingested_before` and
    /// have a key of the stage's restore filter.
    pub fn stage_replaced_rows(&mut self, rows: &RecordBatch, ingested_before: i64) -> Result<()> {
        let ingestion_times = rows[INGESTED_AT].as_primitive::<TimestampMicrosecondType>();
        let is_earlier =
            Vec::from_iter(ingestion_times.iter().map(|time| time.is_none_or(|time| time < ingested_before)));
        let earlier_rows = filter_record_batch(rows, &BooleanArray::from(is_earlier))?;
        let stored_columns = match_columns(&earlier_rows, &self.staged_schema);
        let columns = self.staged_schema.fields().iter().zip(stored_columns).map(|(field, stored)| match stored {
            Some(column) => column.clone(),
            None => new_null_array(field.data_type(), earlier_rows.num_rows()),
        });
        let batch = RecordBatch::try_new(self.staged_schema.clone(), columns.collect())?;
        self.stage_restored_rows(&batch, [])
    }

    pub fn quarantine_unreadable_split(&mut self, split: &SourceSplit, description: &str, cause: &str) -> Result<()> {
        let reason_index = self.validator.reasons.get_unreadable_split_index();
        let violation = Violation { row: 0, reason_index, detail: cause.to_owned().into() };
        self.quarantine_records(&[violation], &UnreadableSplitRecord { description }, 1, split)
    }

    /// Validates `decoded`, stages its rows, and returns the violations of the records that belong in the DLQ.
    /// `get_location` returns the source location of a row.
    fn validate_and_stage<'l>(
        &mut self,
        decoded: DecodedBatch,
        raw_records: &dyn RawRecords,
        split: Option<&SourceSplit>,
        get_location: &dyn Fn(usize) -> &'l str,
    ) -> Result<Vec<Violation>> {
        let (validated, batch) = self.validate_records(decoded, raw_records, split)?;
        if self.stage.restore.is_some() {
            let invalid_rows = validated.violations.iter().map(|violation| violation.row);
            self.stage_restored_rows(&batch, invalid_rows.chain(validated.dropped_rows))?;
            return Ok(Vec::new());
        }
        let mut excluded_rows = self.count_violations(&validated.violations, raw_records, get_location);
        self.output.read_count += batch.num_rows() as u64;
        self.output.quarantined_count += excluded_rows.len() as u64;
        self.output.filtered_count += validated.dropped_rows.len() as u64;
        excluded_rows.extend(&validated.dropped_rows);
        excluded_rows.sort();
        self.count_nulls(&batch, &excluded_rows, &validated.change_flags);
        if self.stage.dry_run && raw_records.dlq_records().is_some() {
            self.add_previews(&validated.rows, raw_records, &excluded_rows);
        }
        if excluded_rows.len() > batch.num_rows() / ROWS_PER_STAGED_INVALID_ROW {
            let mut is_valid = vec![true; batch.num_rows()];
            for row in excluded_rows {
                is_valid[row] = false;
            }
            self.stage_batch(&filter_record_batch(&batch, &is_valid.into())?, &[])?;
        } else {
            self.stage_batch(&batch, &excluded_rows)?;
        }
        Ok(validated.violations)
    }

    /// Also returns the rows with their version columns.
    fn validate_records(
        &mut self,
        decoded: DecodedBatch,
        raw_records: &dyn RawRecords,
        split: Option<&SourceSplit>,
    ) -> Result<(ValidatedBatch, RecordBatch)> {
        let (decoded, kinds) = match &mut self.envelope {
            Some(envelope) => envelope.unwrap_events(decoded, raw_records),
            None => (decoded, Vec::new()),
        };
        let change_flags = self.classifier.list_source_flags(&kinds, raw_records, decoded.rescued.len());
        let mut validated = self.validator.validate(decoded, raw_records, change_flags)?;
        let mut batch = self.append_version_columns(&validated, raw_records, split)?;
        self.classifier.revise_violations(&mut validated, &batch, &self.validator)?;
        let mut erased_rows = self.classifier.find_erased_rows(&validated, raw_records, &self.validator.reasons);
        if let Some(dlq_records) = raw_records.dlq_records().filter(|_| self.stage.lists_erased_dlq_ids) {
            let ids = get_string_column(dlq_records, "dlq_id");
            self.output.erased_dlq_ids.extend(erased_rows.iter().map(|&row| ids.value(row).to_owned()));
        }
        batch = self.classifier.keep_erased_deletes(batch, &validated, &mut erased_rows)?;
        self.classifier.drop_rows(&mut validated, erased_rows, &kinds, raw_records);
        self.output.truncate_count += kinds.iter().filter(|&&kind| kind == RecordKind::Truncate).count() as u64;
        self.output.has_unavailable_values |= validated.change_flags.iter().any(|&flags| flags > DELETE_FLAG);
        Ok((validated, batch))
    }

    /// The nulls of a row with `change_flags` stand for values that its event did not have to carry.
    fn count_nulls(&mut self, batch: &RecordBatch, excluded_rows: &[usize], change_flags: &[u64]) {
        let is_partial = |row: &usize| change_flags[*row] != 0 && excluded_rows.binary_search(row).is_err();
        let excluded_rows =
            Vec::from_iter((0..change_flags.len()).filter(is_partial).chain(excluded_rows.iter().copied()));
        for (null_count, column) in self.null_counts.iter_mut().zip(batch.columns()) {
            let Some(nulls) = column.nulls() else { continue };
            let excluded_count = excluded_rows.iter().filter(|&&row| nulls.is_null(row)).count();
            *null_count += (nulls.null_count() - excluded_count) as u64;
        }
    }

    /// Returns the rows of `validated` with the version columns that are not fields of the validation spec.
    fn append_version_columns(
        &mut self,
        validated: &ValidatedBatch,
        raw_records: &dyn RawRecords,
        split: Option<&SourceSplit>,
    ) -> Result<RecordBatch> {
        let row_count = validated.rows.num_rows();
        let mut columns = validated.rows.columns().to_vec();
        if self.stage.key.version.latest_by_nanos.is_some() {
            self.output.has_latest_by_nanos |= validated.latest_by_nanos.is_some();
            let nanos = validated.latest_by_nanos.clone().unwrap_or_else(|| Int16Array::new_null(row_count));
            columns.push(Arc::new(nanos));
        }
        if self.stage.key.version.arrival_order.is_some() {
            columns.push(compute_arrival_orders(raw_records, split, row_count));
        }
        if self.stage.key.version.change_flags.is_some() {
            columns.push(Arc::new(self.classifier.encode_flags(&validated.change_flags, raw_records)));
        }
        Ok(RecordBatch::try_new(self.staged_schema.clone(), columns)?)
    }

    /// Counts `violations` by reason, samples the first record of each reason, and returns the invalid rows in order.
    fn count_violations<'l>(
        &mut self,
        violations: &[Violation],
        raw_records: &dyn RawRecords,
        get_location: &dyn Fn(usize) -> &'l str,
    ) -> Vec<usize> {
        let mut invalid_rows = Vec::new();
        for &Violation { row, reason_index, ref detail } in violations {
            let counts = &mut self.reason_counts[reason_index];
            if invalid_rows.last() != Some(&row) {
                invalid_rows.push(row);
                counts.primary += 1;
            }
            counts.total += 1;
            if counts.total == 1 {
                let sample = RecordSample {
                    file: get_location(row).to_owned(),
                    offset: raw_records.offset(row),
                    payload: format_record(&raw_records.bytes(row)),
                    detail: detail.to_string(),
                };
                self.output.samples.insert(self.validator.reasons[reason_index].name.clone(), sample);
            }
        }
        invalid_rows
    }

    fn add_previews(&mut self, rows: &RecordBatch, raw_records: &dyn RawRecords, invalid_rows: &[usize]) {
        let valid_rows = (0..rows.num_rows()).filter(|row| invalid_rows.binary_search(row).is_err());
        for row in valid_rows.take(MAX_PREVIEWS - self.output.previews.len()) {
            let mut json = Vec::new();
            render_row(rows.schema_ref().fields(), rows.columns(), row, &mut json);
            let preview = ReplayPreview { before: format_record(&raw_records.bytes(row)), after: format_record(&json) };
            self.output.previews.push(preview);
        }
    }

    /// Stages the rows of `batch` that have a key of the stage's restore filter, except for `excluded_rows`.
    fn stage_restored_rows(
        &mut self,
        batch: &RecordBatch,
        excluded_rows: impl IntoIterator<Item = usize>,
    ) -> Result<()> {
        let keys = self.stage.key.extract_keys(batch)?.keys;
        let has_restored_key =
            |row| self.stage.restore.as_ref().is_some_and(|restore| restore.keys.contains(keys.get(row)));
        let mut is_selected = Vec::from_iter((0..batch.num_rows()).map(has_restored_key));
        for row in excluded_rows {
            is_selected[row] = false;
        }
        let selected_rows = filter_record_batch(batch, &is_selected.into())?;
        self.output.read_count += selected_rows.num_rows() as u64;
        self.stage_batch(&selected_rows, &[])
    }

    fn stage_batch(&mut self, batch: &RecordBatch, invalid_rows: &[usize]) -> Result<()> {
        if batch.num_rows() == 0 {
            return Ok(());
        }
        self.output.statistics.merge(BatchStatistics::compute(batch, invalid_rows, self.stage));
        let keys = self.stage.key.extract_keys(batch)?;
        self.row_chunks.push(batch, invalid_rows, Some(&keys))
    }

    /// Stages or writes a DLQ record for each of the `row_count` `raw_records` that has `violations`.
    fn quarantine_records(
        &mut self,
        violations: &[Violation],
        raw_records: &dyn RawRecords,
        row_count: usize,
        split: &SourceSplit,
    ) -> Result<()> {
        if violations.is_empty() || self.stage.dry_run {
            return Ok(());
        }
        let arrival_orders = compute_arrival_orders(raw_records, Some(split), row_count);
        let dlq_records = build_dlq_records(
            violations,
            &self.validator.reasons,
            raw_records,
            arrival_orders.as_primitive(),
            &split.location,
            &self.stage.run,
        )?;
        self.dlq_bytes += estimate_batch_bytes(&dlq_records);
        match &self.stage.dlq_key {
            // The DLQ may already hold the records of a split that is read again, so they are staged with their keys.
            Some(key) if split.is_reread => {
                self.dlq_chunks.push(&dlq_records, &[], Some(&key.extract_keys(&dlq_records)?))
            }
            _ if self.output.quarantined_count > MAX_STAGED_DLQ_RECORDS || self.dlq_bytes > MAX_STAGED_DLQ_BYTES => {
                self.dlq_writer.write(&dlq_records)
            }
            _ => self.dlq_chunks.push(&dlq_records, &[], None),
        }
    }

    /// `decoder` has decoded the routed batches.
    pub fn finish(self, decoder: &Decoder) -> Result<ScanOutput> {
        let decoder = self.envelope.as_ref().map_or(decoder, |envelope| &envelope.decoder);
        let mut output = self.output;
        output.field_names = decoder.field_names().map(str::to_owned).collect();
        output.new_fields = decoder.count_new_fields();
        output.inferred_schema = decoder.typed_schema().clone();
        output.chunks = self.row_chunks.finish()?;
        output.dlq_chunks = self.dlq_chunks.finish()?;
        for (reason, counts) in self.validator.reasons.iter().zip(self.reason_counts) {
            if counts.total > 0 {
                *output.counts_by_reason.entry(reason.name.clone()).or_default() += counts.total;
            }
            if counts.primary > 0 {
                *output.counts_by_category.entry(reason.category.clone()).or_default() += counts.primary;
            }
        }
        output.null_counts =
            self.stage.spec.columns.iter().map(|column| column.name.clone()).zip(self.null_counts).collect();
        for (rule, warning_count) in self.stage.spec.rules.iter().zip(self.validator.warning_counts) {
            if warning_count > 0 {
                output.warning_counts.insert(rule.name.clone(), warning_count);
            }
        }
        Ok(output)
    }
}

/// Returns the arrival orders that `raw_records` carry, or else computes them from `split` and the records' offsets.
fn compute_arrival_orders(raw_records: &dyn RawRecords, split: Option<&SourceSplit>, row_count: usize) -> ArrayRef {
    let compute_order = |row| match split {
        Some(split) => split.compute_order(raw_records.offset(row)),
        None => Arrival::default().compute_order(raw_records.offset(row)),
    };
    raw_records.arrival_orders().unwrap_or_else(|| build_order_array((0..row_count).map(compute_order)))
}

fn format_record(bytes: &[u8]) -> String {
    truncate(&String::from_utf8_lossy(bytes), MAX_DISPLAYED_RECORD_CHARS).into_owned()
}
