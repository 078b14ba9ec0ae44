//! Rewrites data files with rows dropped, changed or reordered. Upserts, DLQ edits, type widening, backfills and
//! compaction all use this stage.

use std::collections::BTreeMap;
use std::iter;
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch, StringArray};
use arrow::compute::{filter_record_batch, not};
use cupel_common::Result;
use cupel_common::arrival::ArrivalFilter;
use cupel_common::dlq::{DlqEdit, DlqMutation, DlqPredicate};
use cupel_common::schema::{ARRIVAL_ORDER, FieldNaming, build_arrow_schema};
use cupel_storage::Storage;
use cupel_table::parquet::{DataFileReader, ScanRange, TableWriter};
use cupel_table::{DataFile, TableDescriptor};
use serde::{Deserialize, Serialize};

pub use super::repartition::RangeRepartitionStage;
use crate::backfill::CompiledBackfill;
pub use crate::backfill::{Backfill, Fill, FillRows};
use crate::stage::{Stage, TaskContext};
use crate::staging::FileRows;
use crate::staging::RowBlock;
use crate::validation::{set_replay_status, undo_dlq_changes};
use crate::write_target::{SinkKind, WriteTarget};
use crate::zorder::ZOrderSorter;

#[derive(Serialize, Deserialize)]
pub struct RewriteStage {
    pub target: WriteTarget,
    pub operation: RewriteOperation,
    /// The descriptor with which the old files are read, if that of `target` does not match their columns.
    pub source_descriptor: Option<TableDescriptor>,
}

#[derive(Serialize, Deserialize)]
pub enum RewriteOperation {
    /// Writes the same rows with the target's types and file size, and in Z-order if it has clustering columns.
    Copy,
    /// Writes the same rows in the same order. Large row groups are appended without being decoded.
    Concatenate,
    /// Drops the rows in [`FileRows::row_ids`].
    DropRows,
    /// Filters a bronze table. A file in which the filter keeps every row is not rewritten.
    Filter(ArrivalFilter),
    EditDlq(Box<DlqEdit>),
    Backfill {
        backfill: Box<Backfill>,
        /// Gets each changed row, as it was and as it is.
        change_feed: Option<Box<WriteTarget>>,
    },
}

/// Rows that are written to data files of their own.
#[derive(Default, Serialize, Deserialize)]
pub struct RewriteInput {
    /// The files to rewrite, and the rows to drop from them.
    pub file_rows: FileRows,
    /// The rows that a [`RangeRepartitionStage`] assigned to this input.
    pub shuffle_blocks: Vec<RowBlock>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct RewriteOutput {
    pub replaced_file_indexes: Vec<u32>,
    pub written_files: Vec<DataFile>,
    pub change_files: Vec<DataFile>,
    /// The number of rows that a backfill changed.
    pub filled_row_count: u64,
    /// By column name, the first error from casting a rescued value.
    pub cast_failures: BTreeMap<String, String>,
}

impl Stage for RewriteStage {
    const NAME: &str = "rewrite";
    type Task = Vec<RewriteInput>;
    /// One for each input.
    type Output = Vec<RewriteOutput>;

    fn run(&self, inputs: Self::Task, context: &TaskContext<'_>) -> Result<Self::Output> {
        let outputs = inputs.iter().map(|input| self.rewrite_input(input, context)).collect::<Result<Vec<_>>>()?;
        // The disk has written most of the files while the later ones were encoded.
        self.target.options.sync_files(context.storage, outputs.iter().flat_map(|output| &output.written_files))?;
        Ok(outputs)
    }
}

impl RewriteStage {
    fn rewrite_input(&self, input: &RewriteInput, context: &TaskContext<'_>) -> Result<RewriteOutput> {
        let RewriteOperation::Backfill { change_feed: Some(change_feed), .. } = &self.operation else {
            return self.rewrite_files(input, None, context);
        };
        // The two writers share the task's memory.
        let memory_limit_bytes = context.memory_limit_bytes / 2;
        let context = TaskContext { staging: context.staging.clone(), memory_limit_bytes, ..*context };
        let mut output = RewriteOutput::default();
        let change_files = change_feed.write_files(&context, |feed_writer| {
            output = self.rewrite_files(input, Some((change_feed, feed_writer)), &context)?;
            Ok(())
        })?;
        Ok(RewriteOutput { change_files, ..output })
    }

    fn rewrite_files(
        &self,
        input: &RewriteInput,
        mut change_feed: Option<(&WriteTarget, &mut TableWriter<'_>)>,
        context: &TaskContext<'_>,
    ) -> Result<RewriteOutput> {
        let descriptor = self.get_source_descriptor();
        let staging = &context.staging;
        let keeps_dictionaries = matches!(self.operation, RewriteOperation::Copy | RewriteOperation::Concatenate)
            && matches!(self.target.sink, SinkKind::Rows(_));
        let reader = DataFileReader::new(context.storage, descriptor, descriptor.list_column_indexes())
            .with_dictionaries(keeps_dictionaries);
        let dropped_row_ids = staging.read_row_ids(&input.file_rows.row_ids)?;
        let mut backfill = match &self.operation {
            RewriteOperation::Backfill { backfill: spec, .. } => Some(spec.compile(&descriptor.fields)?),
            _ => None,
        };
        let mut sorter = ZOrderSorter::new(&self.target.options.clustering_columns, context.memory_limit_bytes);
        let mut output = RewriteOutput::default();
        output.written_files = self.target.write_unsynced_files(context, |writer| {
            // These operations leave most files unread.
            let reads_all = !matches!(self.operation, RewriteOperation::EditDlq(_) | RewriteOperation::Filter(_));
            let files = &input.file_rows.files;
            for entry in reader.read_ahead_ranges(files, |(_, file)| reads_all.then_some((file, ScanRange::ALL.bytes)))
            {
                let (file_index, file) = entry?;
                if self.needs_rewrite(file, &reader, backfill.as_mut(), context.storage)? {
                    output.replaced_file_indexes.push(*file_index);
                    writer.set_source_file(file)?;
                    if let Some((_, feed_writer)) = &mut change_feed {
                        feed_writer.set_source_file(file)?;
                    }
                    if matches!(self.operation, RewriteOperation::Concatenate) && writer.try_copy_file(file)? {
                        context.services.report_progress(file.size, file.row_count().unwrap_or(0));
                        continue;
                    }
                    reader.read_live_rows(file, &dropped_row_ids.list_rows(*file_index), |batch| {
                        context.services.report_progress(0, batch.num_rows() as u64);
                        let Some(backfill) = &mut backfill else {
                            return sorter.write(self.transform_batch(batch)?, writer);
                        };
                        let (filled_batch, is_changed) = backfill.fill_batch(batch.clone())?;
                        output.filled_row_count += is_changed.count_set_bits() as u64;
                        if let Some((target, feed_writer)) = &mut change_feed {
                            write_updates(target, feed_writer, [&batch, &filled_batch], &is_changed.into())?;
                        }
                        sorter.write(filled_batch, writer)
                    })?;
                }
                context.services.report_progress(file.size, 0);
            }
            for block in &input.shuffle_blocks {
                for batch in block.read_batches(staging)? {
                    sorter.write(batch?, writer)?;
                }
            }
            sorter.flush(writer)
        })?;
        if let Some(backfill) = backfill {
            output.cast_failures = backfill.into_cast_failures().collect();
        }
        Ok(output)
    }

    fn get_source_descriptor(&self) -> &TableDescriptor {
        self.source_descriptor.as_ref().unwrap_or(&self.target.descriptor)
    }

    /// Returns whether `file` has to be rewritten. DLQ edits and filters read only their few narrow columns to decide
    /// that, and a backfill reads all columns with `reader`.
    fn needs_rewrite(
        &self,
        file: &DataFile,
        reader: &DataFileReader<'_>,
        backfill: Option<&mut CompiledBackfill<'_>>,
        storage: &Storage,
    ) -> Result<bool> {
        match (&self.operation, backfill) {
            (RewriteOperation::EditDlq(edit), _) if matches!(edit.mutation, DlqMutation::Undo { .. }) => {
                reader.has_matching_batch(file, |dlq_records| Ok(apply_dlq_edit(edit, &dlq_records)? != dlq_records))
            }
            (RewriteOperation::EditDlq(edit), _) => {
                let descriptor = &self.target.descriptor;
                let reader = DataFileReader::new(storage, descriptor, descriptor.find_columns(DlqPredicate::COLUMNS)?);
                reader
                    .has_matching_batch(file, |dlq_records| Ok(edit.predicate.evaluate(&dlq_records).true_count() > 0))
            }
            (RewriteOperation::Filter(filter), _) => {
                let descriptor = self.get_source_descriptor();
                let reader = DataFileReader::new(storage, descriptor, descriptor.find_columns([ARRIVAL_ORDER])?);
                reader.has_matching_batch(file, |batch| Ok(batch.num_rows() > filter.apply(batch)?.num_rows()))
            }
            (RewriteOperation::Backfill { backfill: spec, .. }, Some(backfill)) if !spec.rewrites_all => reader
                .has_matching_batch(file, |batch| {
                    let (_, is_changed) = backfill.fill_batch(batch)?;
                    Ok(is_changed.count_set_bits() > 0)
                }),
            _ => Ok(true),
        }
    }

    fn transform_batch(&self, batch: RecordBatch) -> Result<RecordBatch> {
        match &self.operation {
            RewriteOperation::EditDlq(edit) => apply_dlq_edit(edit, &batch),
            RewriteOperation::Filter(filter) => filter.apply(batch),
            _ => Ok(batch),
        }
    }
}

/// Writes the rows that are set in `is_changed` to the change feed `target`. `images` are the old and the new rows.
fn write_updates(
    target: &WriteTarget,
    writer: &mut TableWriter<'_>,
    images: [&RecordBatch; 2],
    is_changed: &BooleanArray,
) -> Result<()> {
    let row_count = is_changed.true_count();
    if row_count == 0 {
        return Ok(());
    }
    let schema = build_arrow_schema(&target.descriptor.fields, FieldNaming::Logical);
    for (batch, change_type) in images.into_iter().zip(["update_preimage", "update_postimage"]) {
        let mut columns = filter_record_batch(batch, is_changed)?.columns().to_vec();
        columns.push(Arc::new(StringArray::from_iter_values(iter::repeat_n(change_type, row_count))));
        writer.write(&RecordBatch::try_new(schema.clone(), columns)?)?;
    }
    Ok(())
}

fn apply_dlq_edit(edit: &DlqEdit, dlq_records: &RecordBatch) -> Result<RecordBatch> {
    let is_selected = edit.predicate.evaluate(dlq_records);
    match &edit.mutation {
        DlqMutation::SetStatus(status, now) => set_replay_status(dlq_records, &is_selected, status, *now),
        DlqMutation::Undo { undo_since } => undo_dlq_changes(dlq_records, &is_selected, *undo_since),
        DlqMutation::Delete => Ok(filter_record_batch(dlq_records, &not(&is_selected)?)?),
    }
}
