//! Removes selected rows from a table's files: by deletion vectors where the table has them on, and otherwise by
//! writing the files again.

use std::ops::Range;

use cupel_common::Result;
use cupel_engine::stages::delete_rows::{DeleteRowsStage, RecordRemovedRowsStage};
use cupel_engine::stages::fetch::FileRows;
use cupel_engine::stages::rewrite::{RewriteInput, RewriteOperation, RewriteStage};
use cupel_engine::stages::write::WriteTarget;
use cupel_engine::staging::RowIdFile;
use cupel_table::{DataFile, DeleteWriter, Table, TableCommit};
use url::Url;

use crate::context::JobContext;
use crate::key_shuffle::estimate_open_cost;
use crate::rewrite::keep_row_lineage;

/// Reading selected rows of a file costs this multiple of its open cost, besides its size.
const OPEN_COST_FACTOR: u64 = 16;
const MAX_REWRITE_TASK_BYTES: u64 = 256 << 20;
/// A task that only writes deletion vectors reads none of its data files.
const MAX_DELETE_TASK_BYTES: u64 = 4 << 30;

/// Rows of a table's files.
#[derive(Clone, Copy)]
pub struct StoredRows<'a> {
    /// By file index.
    pub files: &'a [DataFile],
    pub row_ids: &'a [RowIdFile],
}

impl StoredRows<'_> {
    /// Returns the indexes of the files that have one of the rows, in order.
    pub fn list_file_indexes(self) -> Vec<u32> {
        let mut indexes =
            Vec::from_iter(self.row_ids.iter().flat_map(|file| &file.counts_by_file).map(|&(index, _)| index));
        indexes.sort_unstable();
        indexes.dedup();
        indexes
    }

    /// Returns tasks that each have at most about `max_task_bytes` of data files.
    pub fn plan_tasks(
        self,
        context: &JobContext,
        table_url: &Url,
        max_task_bytes: u64,
    ) -> Result<Vec<(u64, FileRows)>> {
        let file_indexes = self.list_file_indexes();
        let open_cost = OPEN_COST_FACTOR * estimate_open_cost(table_url);
        let costs = Vec::from_iter(file_indexes.iter().map(|&index| self.files[index as usize].size + open_cost));
        let create_task = |group: Range<usize>| {
            let indexes = &file_indexes[group.clone()];
            let task = FileRows {
                files: indexes.iter().map(|&index| (index, self.files[index as usize].without_statistics())).collect(),
                row_ids: RowIdFile::find_ranges(self.row_ids, indexes[0]..indexes[indexes.len() - 1] + 1),
            };
            (costs[group].iter().sum(), task)
        };
        Ok(context.get_resource_limits()?.bin_pack(&costs, max_task_bytes).into_iter().map(create_task).collect())
    }
}

pub struct RowRemover<'a> {
    pub context: &'a JobContext,
    /// For the table's data files.
    pub target: &'a WriteTarget,
    /// Decides how rows are removed. Without it, files are rewritten and no change feed is written.
    pub table: Option<&'a Table>,
}

impl RowRemover<'_> {
    /// `replacements` are the pairs of a new row and the stored row that it replaces. The others are deleted.
    pub fn remove_rows(&self, rows: StoredRows<'_>, replacements: &[RowIdFile]) -> Result<TableCommit> {
        let remove =
            Vec::from_iter(rows.list_file_indexes().into_iter().map(|index| rows.files[index as usize].clone()));
        if remove.is_empty() {
            return Ok(TableCommit::default());
        }
        let add = match self.table.map(|table| table.plan_deletes(&remove)).transpose()?.flatten() {
            Some(writer) => self.write_deletes(rows, &remove, writer)?,
            None => self.rewrite_files(rows, &remove)?,
        };
        let has_change_feed = self.table.is_some_and(|table| table.has_change_feed());
        let change_files = if has_change_feed {
            self.record_removed_rows(rows, replacements, self.target.to_change_feed())?
        } else {
            Vec::new()
        };
        Ok(TableCommit { add, remove, change_files, ..TableCommit::default() })
    }

    fn plan_tasks(&self, rows: StoredRows<'_>, max_task_bytes: u64) -> Result<Vec<(u64, FileRows)>> {
        rows.plan_tasks(self.context, &self.target.descriptor.url, max_task_bytes)
    }

    fn rewrite_files(&self, rows: StoredRows<'_>, files: &[DataFile]) -> Result<Vec<DataFile>> {
        let stage = RewriteStage {
            target: keep_row_lineage(self.target.clone(), files),
            operation: RewriteOperation::DropRows,
            source_descriptor: None,
        };
        let to_task = |(weight, file_rows)| (weight, vec![RewriteInput { file_rows, shuffle_blocks: Vec::new() }]);
        let outputs =
            self.context.run_stage(&stage, self.plan_tasks(rows, MAX_REWRITE_TASK_BYTES)?.into_iter().map(to_task))?;
        Ok(outputs.into_iter().flatten().flat_map(|output| output.written_files).collect())
    }

    /// Returns those of `files` that still have rows, with their new deleted rows.
    fn write_deletes(&self, rows: StoredRows<'_>, files: &[DataFile], writer: DeleteWriter) -> Result<Vec<DataFile>> {
        let stage = DeleteRowsStage { descriptor: self.target.descriptor.clone(), writer };
        let vectors =
            self.context.run_stage(&stage, self.plan_tasks(rows, MAX_DELETE_TASK_BYTES)?)?.into_iter().flatten();
        let updated_files =
            files.iter().zip(vectors).map(|(file, vector)| DataFile { deleted_rows: Some(vector), ..file.clone() });
        Ok(updated_files.filter(|file| file.live_row_count() != Some(0)).collect())
    }

    /// `target` is a change feed, or tombstones.
    pub fn record_removed_rows(
        &self,
        rows: StoredRows<'_>,
        replacements: &[RowIdFile],
        target: WriteTarget,
    ) -> Result<Vec<DataFile>> {
        let stage = RecordRemovedRowsStage {
            descriptor: self.target.descriptor.clone(),
            target,
            replacements: RowIdFile::find_ranges(replacements, 0..u32::MAX),
        };
        Ok(self.context.run_stage(&stage, self.plan_tasks(rows, MAX_REWRITE_TASK_BYTES)?)?.concat())
    }
}
