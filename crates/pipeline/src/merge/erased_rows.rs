//! Finds and removes the rows that hold an erased value.

use std::sync::Arc;

use cupel_common::Result;
use cupel_engine::erasure::{ErasureFilter, Erasures};
use cupel_engine::stages::erase::FindErasedRowsStage;
use cupel_engine::staging::RowIdFile;
use cupel_table::{DataFile, TableDescriptor};

use super::plan::PipelinePlan;
use crate::context::JobContext;
use crate::rewrite::plan_file_tasks;
use crate::state::load_versioned;
use crate::transaction::Transaction;

pub const ERASURES_EXTENSION: &str = "erasures";

/// Returns `None` if the pipeline has never erased a value.
pub fn load_erasures(transaction: &Transaction<'_>) -> Result<Option<Arc<Erasures>>> {
    let load =
        |id| load_versioned(&transaction.context.storage, &transaction.state.get_file_url(id, ERASURES_EXTENSION));
    transaction.previous.erasures_id.map(load).transpose()
}

/// `find_index` returns the index, in the batches to filter, of the column that has the given name in `silver`.
pub fn bind_erasures(
    erasures: Arc<Erasures>,
    silver: &TableDescriptor,
    find_index: impl Fn(&str) -> Option<usize>,
) -> ErasureFilter {
    let bind_column = |physical_name: &str| {
        let field = silver.fields.iter().find(|field| field.physical_name() == physical_name)?;
        Some((find_index(&field.name)?, physical_name.to_owned()))
    };
    let columns = erasures.list_physical_names().filter_map(bind_column).collect();
    ErasureFilter { erasures, columns, payload_column: None }
}

impl PipelinePlan {
    /// Returns the filter for validated rows.
    pub fn bind_erasures_to_spec(&self, erasures: Arc<Erasures>) -> ErasureFilter {
        bind_erasures(erasures, &self.descriptor, |name| {
            self.spec.columns.iter().position(|column| column.name == name)
        })
    }
}

/// Returns the rows of `files` that `filter` matches, and how many of those are not deleted yet.
pub fn find_erased_rows(
    context: &JobContext,
    descriptor: &TableDescriptor,
    filter: ErasureFilter,
    files: &[DataFile],
) -> Result<(Vec<RowIdFile>, u64)> {
    let mut file_indexes = 0..;
    let add_indexes = |(weight, files): (u64, Vec<DataFile>)| {
        (weight, files.into_iter().zip(file_indexes.by_ref()).map(|(file, index)| (index, file)).collect())
    };
    let stage = FindErasedRowsStage { descriptor: descriptor.clone(), filter };
    let outputs = context.run_stage(&stage, plan_file_tasks(context, files)?.into_iter().map(add_indexes))?;
    let live_row_count = outputs.iter().map(|output| output.live_row_count).sum();
    Ok((outputs.into_iter().filter_map(|output| output.row_ids).collect(), live_row_count))
}
