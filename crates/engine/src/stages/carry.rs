//! In an upsert, copies the columns that the pipeline does not fill from each replaced row to its replacement.

use std::collections::BTreeMap;

use arrow::array::{Array, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{concat_batches, interleave};
use cupel_common::{Error, Result};
use cupel_dedup::RowId;
use cupel_storage::Storage;
use cupel_table::parquet::DataFileReader;
use cupel_table::{DataFile, TableDescriptor};
use serde::{Deserialize, Serialize};

use crate::backfill::{Backfill, CompiledBackfill};

/// The indexes of the two arrays that are passed to `interleave`.
const NEW_VALUES: usize = 0;
const CARRIED_VALUES: usize = 1;

#[derive(Serialize, Deserialize)]
pub struct CarryOver {
    /// The indexes of the copied columns in the silver table's schema.
    pub columns: Vec<usize>,
    /// The data files that contain replaced rows, by file index.
    pub files: BTreeMap<u32, DataFile>,
    /// Recomputes the generated columns that read `columns`, and checks the constraints that read them.
    pub dependents: Backfill,
}

/// The stored values to copy into the rows of one staged chunk.
pub(super) struct CarriedValues {
    values: RecordBatch,
    /// Maps each row of the chunk that replaces a stored row to its row in `values`.
    value_rows: BTreeMap<usize, usize>,
}

/// Applies a [`CarryOver`] to the chunks of one write task.
pub(super) struct CarryOverMerger<'a> {
    spec: &'a CarryOver,
    storage: &'a Storage,
    descriptor: &'a TableDescriptor,
    /// Pairs of a new row and the stored row that it replaces.
    replacements: &'a [[RowId; 2]],
    dependents: CompiledBackfill<'a>,
}

impl<'a> CarryOverMerger<'a> {
    pub fn new(
        spec: &'a CarryOver,
        storage: &'a Storage,
        descriptor: &'a TableDescriptor,
        replacements: &'a [[RowId; 2]],
    ) -> Result<Self> {
        let dependents = spec.dependents.compile(&descriptor.fields)?;
        Ok(Self { spec, storage, descriptor, replacements, dependents })
    }

    /// Reads the carried columns of the stored rows that the chunk at `chunk_index` replaces.
    pub fn load_values(&self, chunk_index: u32) -> Result<CarriedValues> {
        let (new_rows, stored_row_ids): (Vec<usize>, Vec<RowId>) = self
            .replacements
            .iter()
            .filter(|[new_row_id, _]| new_row_id.file_index() == chunk_index)
            .map(|&[new_row_id, stored_row_id]| (new_row_id.row_index() as usize, stored_row_id))
            .unzip();
        let reader = DataFileReader::new(self.storage, self.descriptor, self.spec.columns.clone());
        let (values, value_rows) = read_stored_rows(&reader, &self.spec.files, &stored_row_ids)?;
        Ok(CarriedValues { values, value_rows: new_rows.into_iter().zip(value_rows).collect() })
    }

    /// Copies `carried` into `batch`, which has the silver table's schema. `chunk_rows` yields the number in the chunk
    /// of each row of `batch`.
    pub fn merge_values(
        &mut self,
        batch: RecordBatch,
        chunk_rows: impl Iterator<Item = usize>,
        carried: &CarriedValues,
    ) -> Result<RecordBatch> {
        let select_value = |(row, chunk_row)| match carried.value_rows.get(&chunk_row) {
            Some(&value_row) => (CARRIED_VALUES, value_row),
            None => (NEW_VALUES, row),
        };
        let indexes = Vec::from_iter(chunk_rows.enumerate().map(select_value));
        let mut columns = batch.columns().to_vec();
        for (&column, values) in self.spec.columns.iter().zip(carried.values.columns()) {
            columns[column] = interleave(&[&columns[column] as &dyn Array, values], &indexes)?;
        }
        let merged_batch = RecordBatch::try_new(batch.schema(), columns)?;
        let is_changed = BooleanBuffer::from_iter(indexes.iter().map(|(array, _)| *array == CARRIED_VALUES));
        let (filled_batch, _) = self.dependents.fill_changed_batch(merged_batch, is_changed)?;
        Ok(filled_batch)
    }
}

/// Reads the rows with `row_ids` from `files`. Returns them as one batch, and the row in that batch of each row id.
pub fn read_stored_rows(
    reader: &DataFileReader<'_>,
    files: &BTreeMap<u32, DataFile>,
    row_ids: &[RowId],
) -> Result<(RecordBatch, Vec<usize>)> {
    let mut sorted_row_ids = row_ids.to_vec();
    sorted_row_ids.sort_unstable();
    sorted_row_ids.dedup();
    let mut batches = Vec::new();
    for file_row_ids in sorted_row_ids.chunk_by(|left, right| left.file_index() == right.file_index()) {
        let file_index = file_row_ids[0].file_index();
        let Some(file) = files.get(&file_index) else {
            return Err(Error::failed(format!("a stored row id refers to the unknown file index {file_index}")));
        };
        let file_rows = Vec::from_iter(file_row_ids.iter().map(|row_id| u64::from(row_id.row_index())));
        reader.read_rows(file, Some(&file_rows), |batch| {
            batches.push(batch);
            Ok(())
        })?;
    }
    let batch_rows = row_ids.iter().map(|row_id| sorted_row_ids.partition_point(|other| other < row_id)).collect();
    Ok((concat_batches(reader.schema(), &batches)?, batch_rows))
}
