//! The stages that find the rows to erase: by a scan of one column, or through the key index.

use std::ops::ControlFlow;

use arrow::array::RecordBatch;
use cupel_common::{Error, Result};
use cupel_decode::decoder::cast_texts;
use cupel_dedup::RowId;
use cupel_table::parquet::DataFileReader;
use cupel_table::{DataFile, TableDescriptor};
use serde::{Deserialize, Serialize};

use crate::erasure::ErasureFilter;
use crate::key_index::TableKey;
use crate::stage::{Stage, TaskContext};
use crate::staging::{ChunkWriter, RowIdFile, StagedChunk};

#[derive(Serialize, Deserialize)]
pub struct FindErasedRowsStage {
    pub descriptor: TableDescriptor,
    pub filter: ErasureFilter,
}

#[derive(Serialize, Deserialize)]
pub struct ErasedRows {
    /// Includes the rows that are deleted already, since their file still holds them.
    pub row_ids: Option<RowIdFile>,
    pub live_row_count: u64,
}

impl Stage for FindErasedRowsStage {
    const NAME: &str = "find_erased";
    /// Each data file with its file index.
    type Task = Vec<(u32, DataFile)>;
    type Output = ErasedRows;

    fn run(&self, files: Self::Task, context: &TaskContext<'_>) -> Result<ErasedRows> {
        let reader = DataFileReader::new(context.storage, &self.descriptor, self.filter.list_indexes());
        let filter = self.filter.project();
        let mut row_ids = Vec::new();
        let mut live_row_count = 0;
        for (file_index, file) in &files {
            let deleted_rows = reader.read_deleted_rows(file)?;
            let mut first_row = 0;
            reader.read_stored_rows(file, |batch| {
                for row in filter.find_erased_rows(&batch).set_indices().map(|row| first_row + row as u64) {
                    row_ids.push(RowId::new(*file_index, row.try_into().map_err(Error::failed)?));
                    live_row_count += u64::from(deleted_rows.binary_search(&row).is_err());
                }
                first_row += batch.num_rows() as u64;
                Ok(ControlFlow::Continue(()))
            })?;
            context.services.report_progress(file.size, first_row);
        }
        Ok(ErasedRows { row_ids: context.staging.write_row_ids(row_ids)?, live_row_count })
    }
}

/// Stages values of a key with one column, as a batch to join with the table.
#[derive(Serialize, Deserialize)]
pub struct StageKeysStage {
    pub key: TableKey,
}

impl Stage for StageKeysStage {
    const NAME: &str = "stage_keys";
    type Task = Vec<String>;
    type Output = Vec<StagedChunk>;

    fn run(&self, texts: Vec<String>, context: &TaskContext<'_>) -> Result<Vec<StagedChunk>> {
        let field = &self.key.descriptor.fields[self.key.columns.indexes[0]];
        let batch = RecordBatch::try_from_iter([(&field.name, cast_texts(field, &texts)?.0)])?;
        let mut writer = ChunkWriter::new(&context.staging, context.memory_limit_bytes, true);
        writer.push(&batch, &[], Some(&self.key.columns.project().extract_keys(&batch)?))?;
        writer.finish()
    }
}
