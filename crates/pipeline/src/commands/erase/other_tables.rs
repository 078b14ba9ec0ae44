//! Erases values from a table outside the pipeline's transactions: the audit table, bronze or gold.

use std::sync::Arc;

use cupel_common::config::PipelineFile;
use cupel_common::options::EraseOptions;
use cupel_common::schema::RESCUED_DATA;
use cupel_common::{Error, Result};
use cupel_decode::decoder::cast_texts;
use cupel_engine::erasure::{ErasureFilter, Erasures};
use cupel_engine::stages::write::{SinkKind, WriteTarget};
use cupel_storage::display_url;
use cupel_table::parquet::WriteOptions;
use cupel_table::{Table, TableCommit, TableDescriptor};
use url::Url;

use crate::context::JobContext;
use crate::merge::{RowRemover, StoredRows, find_erased_rows};
use crate::scratch::ScratchDirectory;
use crate::state::{ERASE_DESCRIPTION, TransactionId};
use crate::tables::commit_with_retry;

/// Fails unless `table` exists, has the column, and allows deletes.
pub fn check_erasable(table: &Table, options: &EraseOptions) -> Result<()> {
    table.check_writable()?;
    let descriptor = table.require_descriptor()?;
    let field = &descriptor.fields[descriptor.find_column(&options.column)?];
    let url = display_url(table.url());
    if field.ty.is_nested() {
        return Err(Error::invalid(format!(
            "--column: `{}` is {} in {url}; name a column that is not nested",
            field.name, field.ty
        )));
    }
    match table.find_delete_restriction() {
        Some(property) => Err(Error::invalid(format!("{url} has {property}, so no row can be erased from it"))),
        None => Ok(()),
    }
}

/// Returns the count of deleted rows.
pub fn erase_from_table(context: &JobContext, config: &PipelineFile, url: &Url, options: &EraseOptions) -> Result<u64> {
    let table = context.open_table(config, url)?;
    // The audit table gains a column only with its first duplicate.
    if table.get_descriptor()?.is_none_or(|descriptor| descriptor.find_column(&options.column).is_err()) {
        return Ok(0);
    }
    check_erasable(&table, options)?;
    let _storage_probe = (!options.dry_run).then(|| ScratchDirectory::in_table(context, table.url())).transpose()?;
    let mut deleted_count = 0;
    commit_with_retry(&table, |latest| {
        let descriptor = latest.require_descriptor()?;
        let files = latest.list_files()?;
        let row_ids;
        (row_ids, deleted_count) =
            find_erased_rows(context, &descriptor, create_filter(&descriptor, options)?, &files)?;
        if options.dry_run || row_ids.is_empty() {
            return Ok(None);
        }
        let table = (!options.purge).then_some(latest);
        let target = WriteTarget {
            descriptor,
            options: WriteOptions::new(latest.url(), TransactionId::NONE.0),
            sink: SinkKind::Rows(None),
        };
        let commit = RowRemover { context, target: &target, table }
            .remove_rows(StoredRows { files: &files, row_ids: &row_ids }, &[])?;
        Ok(Some(TableCommit { description: ERASE_DESCRIPTION.to_owned(), is_delete: true, ..commit }))
    })?;
    Ok(deleted_count)
}

/// A value that the column's type can't hold is in none of its rows.
fn create_filter(descriptor: &TableDescriptor, options: &EraseOptions) -> Result<ErasureFilter> {
    let column = descriptor.find_column(&options.column)?;
    let field = &descriptor.fields[column];
    let mut erasures = Erasures::with_random_key();
    erasures.insert_values(&field.name, &cast_texts(field, &options.values)?.0);
    for text in &options.values {
        erasures.insert_token(text.trim());
    }
    let payload_column = descriptor.find_column(RESCUED_DATA).ok();
    Ok(ErasureFilter { erasures: Arc::new(erasures), columns: vec![(column, field.name.clone())], payload_column })
}
