//! The stages that remove stored rows without rewriting their files, and that record removed rows in a change feed.

use std::sync::Arc;

use arrow::array::{RecordBatch, StringArray, new_null_array};
use cupel_common::Result;
use cupel_common::schema::{FieldNaming, build_arrow_schema};
use cupel_dedup::RowId;
use cupel_table::parquet::DataFileReader;
use cupel_table::{DataFile, DeleteWriter, DeletedRows, TableDescriptor};
use serde::{Deserialize, Serialize};

use crate::stage::{Stage, TaskContext};
use crate::staging::{FileRows, RowIdRange};
use crate::write_target::{SinkKind, WriteTarget};

/// Writes deletion vectors or position deletes.
#[derive(Serialize, Deserialize)]
pub struct DeleteRowsStage {
    pub descriptor: TableDescriptor,
    pub writer: DeleteWriter,
}

impl Stage for DeleteRowsStage {
    const NAME: &str = "delete_rows";
    type Task = FileRows;
    /// For each file, all of its deleted rows, the earlier ones included.
    type Output = Vec<DeletedRows>;

    fn run(&self, task: FileRows, context: &TaskContext<'_>) -> Result<Vec<DeletedRows>> {
        let row_ids = context.staging.read_row_ids(&task.row_ids)?;
        let reader = DataFileReader::new(context.storage, &self.descriptor, Vec::new());
        let rows_by_file = task.files.iter().map(|(file_index, file)| {
            context.services.report_progress(file.size, 0);
            Ok((file, reader.read_deleted_rows(file)?.into_iter().chain(row_ids.list_rows(*file_index)).collect()))
        });
        self.writer.write_files(context.storage, &self.descriptor, rows_by_file)
    }
}

/// Writes stored rows to the change feed, as `update_preimage` or `delete`, or writes their tombstones.
#[derive(Serialize, Deserialize)]
pub struct RecordRemovedRowsStage {
    pub descriptor: TableDescriptor,
    /// It has the columns of `descriptor`. A change feed also has the change type.
    pub target: WriteTarget,
    /// Pairs of a new row and the stored row that it replaces.
    pub replacements: Vec<RowIdRange>,
}

impl Stage for RecordRemovedRowsStage {
    const NAME: &str = "record_removed_rows";
    type Task = FileRows;
    type Output = Vec<DataFile>;

    fn run(&self, task: FileRows, context: &TaskContext<'_>) -> Result<Vec<DataFile>> {
        let row_ids = context.staging.read_row_ids(&task.row_ids)?;
        let replacements = context.staging.read_row_id_tuples::<2>(&self.replacements)?;
        let mut replaced_row_ids = Vec::from_iter(replacements.into_iter().map(|[_, stored]| stored));
        replaced_row_ids.sort_unstable();
        let reader = DataFileReader::new(context.storage, &self.descriptor, self.descriptor.list_column_indexes());
        let schema = build_arrow_schema(&self.target.descriptor.fields, FieldNaming::Logical);
        self.target.write_files(context, |writer| {
            for (file_index, file) in &task.files {
                let deleted_rows = reader.read_deleted_rows(file)?;
                let mut rows = row_ids.list_rows(*file_index);
                rows.dedup();
                rows.retain(|row| deleted_rows.binary_search(row).is_err());
                let is_replaced =
                    |row: u64| replaced_row_ids.binary_search(&RowId::new(*file_index, row as u32)).is_ok();
                let mut change_types =
                    rows.iter().map(|&row| if is_replaced(row) { "update_preimage" } else { "delete" });
                if matches!(self.target.sink, SinkKind::ChangeFeed) {
                    writer.set_source_file(file)?;
                }
                reader.read_rows(file, Some(&rows), |batch| {
                    let mut columns = batch.columns().to_vec();
                    if let SinkKind::Tombstones(kept_columns) = &self.target.sink {
                        for (_, column) in
                            columns.iter_mut().enumerate().filter(|(index, _)| !kept_columns.contains(index))
                        {
                            *column = new_null_array(column.data_type(), batch.num_rows());
                        }
                    } else {
                        columns.push(Arc::new(StringArray::from_iter_values(
                            change_types.by_ref().take(batch.num_rows()),
                        )));
                    }
                    writer.write(&RecordBatch::try_new(schema.clone(), columns)?)
                })?;
            }
            Ok(())
        })
    }
}
