//! Migrates the audit table, which holds dropped duplicates, to silver's columns.
//!
//! The table has no column mapping, so that its files can wait in an outbox. A renamed, dropped or widened column
//! therefore rewrites it. A new column does not, since the next run adds it.

use cupel_common::evolution::{SchemaChangeKind, evolve_schema};
use cupel_common::options::SchemaOptions;
use cupel_common::{Error, Result};
use cupel_engine::stages::rewrite::{RewriteOperation, RewriteStage};
use cupel_engine::stages::write::{SinkKind, WriteTarget};
use cupel_storage::display_url;
use cupel_table::parquet::WriteOptions;
use cupel_table::{Table, TableCommit, TableDescriptor, TableMetadata};

use crate::rewrite::{RewriteResults, build_metadata_changed_error};
use crate::state::TransactionId;
use crate::tables::{commit_with_retry, strip_field_metadata};
use crate::transaction::Transaction;

pub fn migrate_audit_table(transaction: &Transaction<'_>, options: &SchemaOptions) -> Result<()> {
    let Some(table) = &transaction.tables.audit else { return Ok(()) };
    let table = table.refresh()?;
    let Some(stored_metadata) = table.metadata() else { return Ok(()) };
    // This column mapping is never committed. It only tells the reader which old column each new one comes from.
    let mut read_metadata = stored_metadata.clone();
    table.plan_column_mapping(&mut read_metadata);
    let mut fields = read_metadata.fields.clone();
    let changes = evolve_schema(&mut fields, &transaction.config.columns, &options.drops);
    if let Some(reason) = changes.iter().find_map(|change| change.rejection_reason.as_ref()) {
        let url = display_url(table.url());
        return Err(Error::failed(format!("the audit table {url} can't be migrated to silver's columns: {reason}")));
    }
    if changes.iter().all(|change| matches!(change.kind, SchemaChangeKind::Add | SchemaChangeKind::Comment)) {
        return Ok(());
    }
    let mut new_metadata = stored_metadata.clone();
    table.plan_schema_update(&mut new_metadata, strip_field_metadata(&fields))?;
    table.plan_schema_update(&mut read_metadata, fields)?;
    rewrite_table(transaction, &table, &read_metadata, &new_metadata)
}

/// Reads every file of `table` with `read_metadata`, and commits a copy that has `new_metadata`.
fn rewrite_table(
    transaction: &Transaction<'_>,
    table: &Table,
    read_metadata: &TableMetadata,
    new_metadata: &TableMetadata,
) -> Result<()> {
    let target = WriteTarget {
        descriptor: TableDescriptor::new(table.url(), new_metadata)?,
        options: WriteOptions::new(table.url(), TransactionId::NONE.0),
        sink: SinkKind::Duplicates,
    };
    let stage = RewriteStage {
        target,
        operation: RewriteOperation::Copy,
        source_descriptor: Some(TableDescriptor::new(table.url(), read_metadata)?),
    };
    let mut results = RewriteResults::default();
    commit_with_retry(table, |latest| {
        if latest.metadata() != table.metadata() {
            return Err(build_metadata_changed_error(latest));
        }
        results.rewrite_remaining_files(transaction.context, &stage, latest)?;
        Ok(Some(TableCommit {
            description: "cupel: schema apply".to_owned(),
            metadata: Some(new_metadata.clone()),
            is_compaction: true,
            ..results.to_commit()
        }))
    })?;
    results.delete_unused_files(&transaction.context.storage, table.url(), true)
}
