//! Writes staged rows to a table's data files, omitting invalid rows and duplicates.

use arrow::array::{ArrayRef, BooleanArray, BooleanBufferBuilder, RecordBatch, StringArray, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::FilterBuilder;
use arrow::datatypes::{FieldRef, SchemaRef};
use cupel_common::Result;
use cupel_common::dictionary::{create_batch, decode_dictionaries};
use cupel_common::schema::{BATCH_ID, FieldNaming, INGESTED_AT, build_arrow_schema};
use cupel_dedup::RowId;
use cupel_table::DataFile;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

use super::carry::{CarryOver, CarryOverMerger};
use super::fill::{ValueFill, ValueFiller};
use super::identity::IdentityFill;
use super::scan::CHANGE_FLAGS;
use crate::column_matching::match_columns;
use crate::key_index::find_deletes;
use crate::run_metadata::{RunMetadata, repeat_string, repeat_timestamp};
use crate::stage::{Stage, TaskContext};
use crate::staging::{RowIdRange, SkippedRows, StagedChunk};
pub use crate::write_target::{SinkKind, WriteTarget};

/// Writes to all of a run's tables in one stage, so that no table waits for another.
#[derive(Serialize, Deserialize)]
pub struct WriteStage {
    pub run: RunMetadata,
    pub targets: Vec<WriteTarget>,
    /// Applies to the silver table and its change feed, as do `value_fill` and `identity_fill`.
    pub carry_over: Option<CarryOver>,
    pub value_fill: Option<ValueFill>,
    pub identity_fill: IdentityFill,
}

#[derive(Serialize, Deserialize)]
pub struct WriteTask {
    /// An index into [`WriteStage::targets`].
    pub target_index: usize,
    /// Each chunk with its index in the batch.
    pub chunks: Vec<(u32, StagedChunk)>,
    pub duplicate_row_ids: Vec<RowIdRange>,
    /// The pairs of a new row and the stored row that it replaces.
    pub replacements: Vec<RowIdRange>,
    /// For [`WriteStage::value_fill`].
    pub value_sources: Vec<RowIdRange>,
}

impl Stage for WriteStage {
    const NAME: &str = "write";
    type Task = WriteTask;
    type Output = Vec<DataFile>;

    fn get_preferred_address(task: &WriteTask) -> Option<Arc<str>> {
        task.chunks.first()?.1.file.address.clone()
    }

    fn run(&self, task: WriteTask, context: &TaskContext<'_>) -> Result<Vec<DataFile>> {
        let staging = &context.staging;
        let target = &self.targets[task.target_index];
        let schema = build_arrow_schema(&target.descriptor.fields, FieldNaming::Logical);
        let duplicate_row_ids = staging.read_row_ids(&task.duplicate_row_ids)?;
        let replacements = staging.read_row_id_tuples(&task.replacements)?;
        let carry_over = self.carry_over.as_ref().filter(|_| !replacements.is_empty());
        let create_merger = |spec| CarryOverMerger::new(spec, context.storage, &target.descriptor, &replacements);
        let mut merger = carry_over.map(create_merger).transpose()?;
        let value_fill = self.value_fill.as_ref().filter(|_| !task.value_sources.is_empty());
        let create_filler =
            |spec| ValueFiller::new(spec, &target.descriptor, staging.read_row_id_tuples(&task.value_sources)?);
        let mut filler = value_fill.map(create_filler).transpose()?;
        target.write_files(context, |writer| {
            for (chunk_index, chunk) in &task.chunks {
                let skipped_rows = staging.read_skipped_rows(chunk)?;
                let duplicate_rows = duplicate_row_ids.list_rows(*chunk_index);
                let chunk_selection = select_rows(chunk, skipped_rows, duplicate_rows, &target.sink);
                if chunk_selection.count_set_bits() == 0 {
                    continue;
                }
                let carried_values = merger.as_ref().map(|merger| merger.load_values(*chunk_index)).transpose()?;
                filler.as_mut().map(|filler| filler.load_chunk(*chunk_index, context)).transpose()?;
                staging.read_encoded_rows(chunk, |staged_batch, first_row| {
                    let selection = chunk_selection.slice(first_row, staged_batch.num_rows());
                    let selection = select_change_kind(selection, &staged_batch, &target.sink);
                    let iter_chunk_rows = || selection.set_indices().map(|row| first_row + row);
                    let mut batch = self.build_output_batch(&staged_batch, &selection, &schema, &target.sink)?;
                    context.services.report_progress(staged_batch.num_rows() as u64, batch.num_rows() as u64);
                    if batch.num_rows() == 0 {
                        return Ok(());
                    }
                    if !matches!(target.sink, SinkKind::Rows(_)) || filler.is_some() || merger.is_some() {
                        batch = decode_dictionaries(&batch)?;
                    }
                    if matches!(target.sink, SinkKind::Rows(_) | SinkKind::ChangeFeed) {
                        batch = self.identity_fill.fill_batch(batch, *chunk_index, iter_chunk_rows())?;
                    }
                    if let Some(filler) = &mut filler {
                        batch = filler.fill_batch(batch, &Vec::from_iter(iter_chunk_rows()))?;
                    }
                    if let (Some(merger), Some(carried_values)) = (&mut merger, &carried_values) {
                        batch = merger.merge_values(batch, iter_chunk_rows(), carried_values)?;
                    }
                    if matches!(target.sink, SinkKind::ChangeFeed) {
                        let row_ids = iter_chunk_rows().map(|row| RowId::new(*chunk_index, row as u32));
                        batch = set_change_types(&batch, row_ids, &replacements)?;
                    }
                    writer.write(&batch)
                })?;
                writer.release_dictionaries()?;
            }
            Ok(())
        })
    }
}

impl WriteStage {
    /// Returns the rows of `staged_batch` that are set in `selection`, with the table's `schema`. A column that was not
    /// staged is either a lineage column or null. A dictionary stays one.
    fn build_output_batch(
        &self,
        staged_batch: &RecordBatch,
        selection: &BooleanBuffer,
        schema: &SchemaRef,
        sink: &SinkKind,
    ) -> Result<RecordBatch> {
        let filter = FilterBuilder::new(&BooleanArray::from(selection.clone())).optimize().build();
        let row_count = filter.count();
        let build_column =
            |(index, (field, staged_column)): (usize, (&FieldRef, Option<&ArrayRef>))| -> Result<ArrayRef> {
                Ok(match (staged_column, field.name().as_str()) {
                    _ if matches!(sink, SinkKind::Tombstones(columns) if !columns.contains(&index)) => {
                        new_null_array(field.data_type(), row_count)
                    }
                    (Some(staged_column), _) => filter.filter(staged_column)?,
                    (None, INGESTED_AT) => repeat_timestamp(self.run.now, row_count),
                    (None, BATCH_ID) => repeat_string(Some(&self.run.run_id), row_count),
                    (None, _) => new_null_array(field.data_type(), row_count),
                })
            };
        let columns = schema
            .fields()
            .iter()
            .zip(match_columns(staged_batch, schema))
            .enumerate()
            .map(build_column)
            .collect::<Result<_>>()?;
        create_batch(schema, columns, row_count)
    }
}

/// Returns which rows of `chunk` are written to `sink`. `skipped_rows` come from the scan stage, and `duplicate_rows`
/// from the resolve stage.
fn select_rows(
    chunk: &StagedChunk,
    skipped_rows: SkippedRows,
    duplicate_rows: Vec<u64>,
    sink: &SinkKind,
) -> BooleanBuffer {
    let selects_duplicates = matches!(sink, SinkKind::Duplicates);
    let mut selection = BooleanBufferBuilder::new(chunk.row_count as usize);
    selection.append_n(chunk.row_count as usize, !selects_duplicates);
    for row in skipped_rows.invalid {
        selection.set_bit(row as usize, false);
    }
    for row in skipped_rows.duplicates.into_iter().map(u64::from).chain(duplicate_rows) {
        selection.set_bit(row as usize, selects_duplicates);
    }
    selection.finish()
}

/// Narrows `selection` to the deletes of `staged_batch` or to its other rows, whichever `sink` takes.
fn select_change_kind(selection: BooleanBuffer, staged_batch: &RecordBatch, sink: &SinkKind) -> BooleanBuffer {
    match (staged_batch.column_by_name(CHANGE_FLAGS), sink) {
        (None, _) | (_, SinkKind::Duplicates) => selection,
        (Some(flags), SinkKind::Tombstones(_)) => &selection & &find_deletes(flags),
        (Some(flags), _) => &selection & &!&find_deletes(flags),
    }
}

/// Sets the last column of `batch`, whose rows have `row_ids`. `replacements` are sorted.
fn set_change_types(
    batch: &RecordBatch,
    row_ids: impl Iterator<Item = RowId>,
    replacements: &[[RowId; 2]],
) -> Result<RecordBatch> {
    let is_update = |row_id| replacements.binary_search_by_key(&row_id, |[new_row_id, _]| *new_row_id).is_ok();
    let change_types = row_ids.map(|row_id| Some(if is_update(row_id) { "update_postimage" } else { "insert" }));
    let mut columns = batch.columns()[..batch.num_columns() - 1].to_vec();
    columns.push(Arc::new(StringArray::from_iter(change_types)));
    Ok(RecordBatch::try_new(batch.schema(), columns)?)
}
