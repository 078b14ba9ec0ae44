//! Deletes the files that transactions leave behind.
//!
//! Nothing is deleted for its age. A transaction's files are deleted only when it rolls back itself, or when another
//! has committed its sequence number, so that it can never commit. A failure here fails no job: the marker is deleted
//! last, so the next job finds it and tries again.

use std::collections::{BTreeSet, HashSet};

use cupel_common::Result;
use cupel_engine::key_index::{TableKey, get_index_root};
use cupel_storage::{Storage, join};
use cupel_table::{CHANGE_DATA_DIRECTORY, TableCommit, encode_file_path, parse_transaction_id};

use super::scope::TransactionScope;
use crate::reporting::mask_partition_values;
use crate::state::TransactionId;
use crate::tables::resolve_state_directory;

/// The directories from a transaction's staging directory up to the table's own.
const STAGING_DEPTH: usize = 4;

fn log_failure(result: Result<()>) {
    if let Err(error) = result {
        tracing::info!("the next job will finish cleaning up: {}", mask_partition_values(&error.message));
    }
}

/// Cleanup goes on after the job is cancelled.
fn get_storage(scope: TransactionScope<'_>) -> Storage {
    scope.context.create_cleanup_storage()
}

/// Deletes the files of the transaction `id`, which will never commit.
pub fn roll_back(scope: TransactionScope<'_>, id: TransactionId, may_have_data_files: bool) {
    let storage = get_storage(scope);
    let clean_up = || {
        if may_have_data_files {
            delete_orphan_files(scope, id, &TableCommit::default())?;
        }
        for table in [&scope.tables.dlq, &scope.tables.target] {
            storage.delete_directory(&scope.state.get_oversized_record_directory(table, id))?;
            storage.remove_empty_directories(&scope.state.get_oversized_record_root(table), 3);
        }
        let prefix = format!("{id}.");
        let state_files =
            storage.list(&scope.state.directory, &|name, depth| depth > 0 || name.starts_with(&prefix))?;
        storage.delete_with_directories(
            &scope.state.directory,
            &Vec::from_iter(state_files.into_iter().flatten().map(|file| file.name)),
        )?;
        delete_temporary_files(scope, id)
    };
    log_failure(clean_up());
}

/// Cleans up after the current transaction, once every table has it.
pub fn clean_up_committed_transaction(scope: TransactionScope<'_>, commit: &TableCommit) {
    let clean_up = || {
        if scope.context.may_have_orphans() {
            delete_orphan_files(scope, scope.id, commit)?;
        }
        delete_superseded_files(scope)
    };
    log_failure(clean_up());
    clean_up_decided_transactions(scope);
}

/// Cleans up after each attempt whose sequence number is at most that of the last committed transaction.
pub fn clean_up_decided_transactions(scope: TransactionScope<'_>) {
    let committed = scope.committed;
    let clean_up = || {
        let staged_files = get_storage(scope).list(&scope.state.staging_root, &|_, _| true)?.unwrap_or_default();
        let ids: BTreeSet<TransactionId> =
            staged_files.iter().filter_map(|file| TransactionId::parse(file.name.split('/').next()?)).collect();
        for id in ids.into_iter().filter(|id| id.sequence_number() <= committed.transaction_id.sequence_number()) {
            match committed.recent_transaction_ids.iter().find(|other| other.sequence_number() == id.sequence_number())
            {
                Some(&committed_id) if committed_id != id => roll_back(scope, id, true),
                _ if id == committed.transaction_id => delete_superseded_files(scope)?,
                _ => delete_temporary_files(scope, id)?,
            }
        }
        Ok(())
    };
    log_failure(clean_up());
}

/// Deletes the state files that the last committed transaction has replaced, and then its temporary files.
fn delete_superseded_files(scope: TransactionScope<'_>) -> Result<()> {
    get_storage(scope).delete_with_directories(&scope.state.directory, &scope.committed.superseded_files)?;
    delete_temporary_files(scope, scope.committed.transaction_id)
}

/// Deletes the outbox of the transaction `id`, and then its staged rows and its marker.
fn delete_temporary_files(scope: TransactionScope<'_>, id: TransactionId) -> Result<()> {
    let storage = get_storage(scope);
    let staging_url = scope.state.get_staging_url(id);
    let (outbox_result, staged_files) = join(
        || storage.delete_directory(&scope.state.get_outbox_root(id)),
        || storage.list(&staging_url, &|_, _| true),
    );
    outbox_result?;
    storage.delete(&staging_url, staged_files?.iter().flatten().map(|file| &file.name))?;
    storage.remove_empty_directories(&scope.state.directory, 1);
    // A first run that commits nothing leaves no directory behind.
    storage.remove_empty_directories(&staging_url, STAGING_DEPTH);
    Ok(())
}

/// Deletes the data files that the transaction `id` wrote into the target table, apart from those of `commit`, and
/// their key indexes.
fn delete_orphan_files(scope: TransactionScope<'_>, id: TransactionId, commit: &TableCommit) -> Result<()> {
    let storage = get_storage(scope);
    let table_url = scope.tables.target.url();
    let may_hold_data =
        |name: &str, depth| depth > 0 || !name.starts_with('_') || name.contains('=') || name == CHANGE_DATA_DIRECTORY;
    let stored_files = storage.list(table_url, &may_hold_data)?.unwrap_or_default();
    let change_paths = commit.change_files.iter().map(|file| format!("{CHANGE_DATA_DIRECTORY}/{}", file.path));
    let committed_paths: HashSet<String> =
        commit.add.iter().map(|file| file.path.clone()).chain(change_paths).collect();
    let is_orphan =
        |name: &String| parse_transaction_id(name) == Some(id.0) && !committed_paths.contains(&*encode_file_path(name));
    let orphan_names = Vec::from_iter(stored_files.into_iter().map(|file| file.name).filter(is_orphan));
    if orphan_names.is_empty() {
        return Ok(());
    }

    let index_root = get_index_root(&resolve_state_directory(scope.config, &scope.tables.target)?);
    let index_names: HashSet<String> =
        orphan_names.iter().map(|name| TableKey::get_index_name(&encode_file_path(name))).collect();
    let indexes = storage.list(&index_root, &|name, depth| depth == 0 || index_names.contains(name))?;
    storage.delete(&index_root, indexes.iter().flatten().map(|file| &file.name))?;
    storage.delete_with_directories(table_url, &orphan_names)
}
