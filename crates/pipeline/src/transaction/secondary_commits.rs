//! Applies a committed transaction's outbox to the secondary tables.
//!
//! Any process may do this, repeatedly and concurrently: a table takes a pending commit only while its own version for
//! the application id is older, and only at exactly its next version.

use std::time::Instant;

use cupel_common::schema::{Field, index_field_names};
use cupel_common::{Error, Result};
use cupel_storage::{display_url, not_found_as_none, try_par_map};
use cupel_table::{DataFile, Table, TableCommit, TableMetadata};

use super::scope::TransactionScope;
use crate::dlq::DlqRewriter;
use crate::reporting::{AlertOutbox, plan_runs_metadata, write_run_row};
use crate::state::{Outbox, PendingCommit, PipelineCheckpoint, RunRecord, TransactionId};
use crate::tables::{SecondaryTable, add_missing_columns, commit_with_retry, strip_field_metadata};

/// Applies the stored outbox of the last committed transaction, unless every table has it already.
pub fn recover_outbox(scope: TransactionScope<'_>) -> Result<()> {
    let is_table_current = |&role: &SecondaryTable| {
        scope.tables.get_secondary(role).map_or(Ok(true), |table| is_applied(table, scope.committed))
    };
    if !try_par_map(&scope.committed.secondary_tables, is_table_current)?.contains(&false) {
        return Ok(());
    }
    // An outbox is deleted once it is applied. Without one, another process has just done that, or a table is newer.
    match not_found_as_none(scope.state.load_outbox(&scope.context.storage, scope.committed.transaction_id))? {
        Some(mut outbox) => apply_outbox(scope, &mut outbox, None),
        None => Ok(()),
    }
}

/// The process that committed the transaction passes `commit_start_time`, which completes the run's durations.
pub fn apply_outbox(
    scope: TransactionScope<'_>,
    outbox: &mut Outbox,
    commit_start_time: Option<Instant>,
) -> Result<()> {
    try_par_map(&outbox.pending_commits, |pending| match scope.tables.get_secondary(pending.table) {
        Some(table) => apply_pending_commit(scope, table, pending),
        None => Ok(()),
    })?;
    let Some(run) = &mut outbox.run else { return Ok(()) };
    if let Some(start_time) = commit_start_time {
        run.summary.seconds.commit = start_time.elapsed().as_secs_f64();
        run.summary.seconds.total += run.summary.seconds.commit;
    }
    record_run(scope, run, Some(scope.committed))
}

fn is_applied(table: &Table, checkpoint: &PipelineCheckpoint) -> Result<bool> {
    Ok(table.get_transaction_version(&checkpoint.application_id)? >= Some(checkpoint.transaction_id.0))
}

/// Commits what `prepare` returns, unless `table` has the transaction of `guard`. Returns whether this call committed.
fn commit_idempotently(
    table: &Table,
    guard: Option<&PipelineCheckpoint>,
    mut prepare: impl FnMut(&Table) -> Result<TableCommit>,
) -> Result<bool> {
    let transaction = guard.map(|checkpoint| (checkpoint.application_id.clone(), checkpoint.transaction_id.0));
    let version = commit_with_retry(table, |table| match guard {
        Some(checkpoint) if is_applied(table, checkpoint)? => Ok(None),
        _ => Ok(Some(TableCommit { transaction: transaction.clone(), ..prepare(table)? })),
    })?;
    Ok(version.is_some())
}

fn apply_pending_commit(scope: TransactionScope<'_>, table: &Table, pending: &PendingCommit) -> Result<()> {
    let storage = &scope.context.storage;
    let transaction_id = scope.committed.transaction_id;
    let outbox_directory = scope.state.get_outbox_directory(transaction_id, pending.table);
    let (expected_metadata, files) = table.decode_append(&pending.append)?;
    let mut rewriter = pending.edit.as_ref().map(|edit| DlqRewriter::new(scope.context, edit, transaction_id));
    // A catalog can give a table that two writers create at once the directory that the other one reserved.
    let mut copied_to = None;
    let is_committed = commit_idempotently(table, Some(scope.committed), |table| {
        let metadata = plan_metadata_update(table, &expected_metadata, transaction_id)?;
        if copied_to.as_ref() != Some(table.url()) {
            let copy_file =
                |file: &DataFile| storage.copy(&file.resolve_url(&outbox_directory)?, &file.resolve_url(table.url())?);
            try_par_map(&files, copy_file)?;
            copied_to = Some(table.url().clone());
        }
        let mut commit = rewriter.as_mut().map(|rewriter| rewriter.apply(table)).transpose()?.unwrap_or_default();
        commit.add.extend_from_slice(&files);
        Ok(TableCommit { description: format!("cupel: {}", scope.config.name), metadata, ..commit })
    })?;
    let table_url = copied_to.as_ref().unwrap_or(table.url());
    rewriter.map_or(Ok(()), |rewriter| rewriter.results.delete_unused_files(storage, table_url, is_committed))
}

/// Returns the metadata that `table` needs for files that were written for `expected`, unless it has that already.
fn plan_metadata_update(table: &Table, expected: &TableMetadata, id: TransactionId) -> Result<Option<TableMetadata>> {
    let Some(stored) = table.metadata() else { return Ok(Some(expected.clone())) };
    if stored.partition_columns != expected.partition_columns {
        return Err(Error::invalid(format!(
            "cannot apply transaction {id} to {}: expected the partition columns {:?}, but found {:?}",
            display_url(table.url()),
            expected.partition_columns,
            stored.partition_columns
        )));
    }
    let metadata = add_missing_columns(table, stored, &strip_field_metadata(&expected.fields))?;
    if let Some(name) = find_changed_field_id(&expected.fields, &metadata.fields) {
        return Err(Error::invalid(format!(
            "cannot apply transaction {id} to {}: the field id of `{name}` has changed since its files were written",
            display_url(table.url())
        )));
    }
    Ok(table.filter_changed_metadata(metadata))
}

/// Returns the name of a field that has an id in `expected_fields`, and another one in `actual_fields`.
fn find_changed_field_id<'a>(expected_fields: &'a [Field], actual_fields: &[Field]) -> Option<&'a str> {
    let actual_names = index_field_names(actual_fields);
    expected_fields.iter().filter(|expected| expected.id.is_some()).find_map(|expected| {
        match actual_names.find(&expected.name).map(|index| &actual_fields[index]) {
            Some(actual) if actual.id == expected.id => {
                find_changed_field_id(expected.ty.children(), actual.ty.children())
            }
            _ => Some(&expected.name),
        }
    })
}

/// Adds a row to the runs table. The run's alert is stored first, so that no crash loses it, and the process that
/// commits the row sends it. `guard` is the checkpoint of the run's transaction, if that has committed.
pub fn record_run(scope: TransactionScope<'_>, run: &RunRecord, guard: Option<&PipelineCheckpoint>) -> Result<()> {
    let storage = &scope.context.storage;
    let runs_table = &scope.tables.runs;
    let alerts = AlertOutbox::new(scope.context, scope.config, scope.state);
    let mut files: Vec<DataFile> = Vec::new();
    let mut directory = runs_table.url().clone();
    let result = commit_idempotently(runs_table, guard, |table| {
        let metadata = plan_runs_metadata(table)?;
        if files.is_empty() {
            alerts.enqueue(run, guard.map_or(scope.id, |checkpoint| checkpoint.transaction_id))?;
        }
        if files.is_empty() || directory != *table.url() {
            directory = table.url().clone();
            files = write_run_row(storage, table.url(), &metadata, run, scope.id)?;
        }
        Ok(TableCommit {
            description: format!("cupel: run {}", run.summary.run_id),
            metadata: table.filter_changed_metadata(metadata),
            add: files.clone(),
            ..TableCommit::default()
        })
    });
    match result {
        Ok(true) => alerts.send_pending(),
        // The commit may still take effect.
        Err(_) if !runs_table.is_known_unchanged() => {}
        _ => files.iter().try_for_each(|file| storage.delete_file(&file.resolve_url(&directory)?))?,
    }
    result.map(drop)
}
