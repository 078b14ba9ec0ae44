//! Derives a table's changes from its commit files.
//!
//! The kernel's `CommitRange` is not used. It reads commits one at a time and each of them twice, and it fails on a
//! missing commit or on a `commitInfo` field of an unexpected type. Here they are read concurrently and once.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use cupel_common::Result;
use cupel_storage::{join_url, not_found_as_none, try_par_map};

use super::actions::{CommitInfo, FileAction};
use super::log::{DeltaLog, LOG_DIRECTORY, LogState, parse_commit_version};
use crate::commit::TableChanges;
use crate::data_file::DataFile;
use crate::descriptor::TableDescriptor;
use crate::snapshot::TableVersion;

/// The actions of one commit, by kind.
#[derive(Default)]
struct CommitActions {
    added: Vec<FileAction>,
    removed: Vec<FileAction>,
    has_metadata: bool,
    commit_info: Option<CommitInfo>,
    application_ids: Vec<String>,
}

fn read_commit_actions(log: &DeltaLog, version: TableVersion) -> Result<Option<CommitActions>> {
    let Some(actions) = not_found_as_none(log.read_commit(version))? else { return Ok(None) };
    let mut commit = CommitActions::default();
    for action in actions {
        commit.added.extend(action.add);
        commit.removed.extend(action.remove);
        commit.has_metadata |= action.metadata.is_some();
        commit.commit_info = commit.commit_info.or(action.commit_info);
        commit.application_ids.extend(action.txn.map(|txn| txn.app_id));
    }
    Ok(Some(commit))
}

/// Returns those of `files` that no vacuum has deleted.
fn retain_stored_files(log: &DeltaLog, files: Vec<DataFile>) -> Result<Vec<DataFile>> {
    let stored = try_par_map(&files, |file| log.storage.head(&file.resolve_url(&log.table_url)?))?;
    Ok(files.into_iter().zip(stored).filter_map(|(file, stored)| stored.map(|_| file)).collect())
}

fn are_all_stored<'a>(log: &DeltaLog, files: impl Iterator<Item = &'a DataFile>) -> Result<bool> {
    let files = Vec::from_iter(files.cloned());
    Ok(files.len() == retain_stored_files(log, files)?.len())
}

/// Returns the changes of the commits in `versions`. A compaction adds no rows, so its files are not among them.
pub fn collect_changes(log: &DeltaLog, versions: Range<TableVersion>) -> Result<Option<TableChanges>> {
    let commits = try_par_map(&Vec::from_iter(versions.clone()), |&version| read_commit_actions(log, version))?;
    let mut changes = TableChanges::default();
    let mut removed_paths = HashSet::new();
    for (version, commit) in versions.zip(commits) {
        let Some(commit) = commit else { return Ok(None) };
        let is_overwrite = commit.has_metadata && replaces_rows(&commit);
        if is_overwrite && !changes.files.is_empty() {
            let Ok(former_state) = log.load_version(version - 1) else { return Ok(None) };
            let descriptor = Arc::new(TableDescriptor::new(&log.table_url, &former_state.metadata)?);
            for changed in &mut changes.files {
                changed.former_descriptor.get_or_insert_with(|| descriptor.clone());
            }
        }
        removed_paths.extend(commit.removed.iter().map(|file| file.path.clone()));
        add_commit(&mut changes, commit);
    }
    changes.retracted_from = retain_stored_files(log, changes.retracted_from)?;
    let added_files = changes.files.iter().map(|changed| &changed.file);
    let is_complete = are_all_stored(log, added_files.filter(|file| removed_paths.contains(&file.path)))?;
    Ok(is_complete.then_some(changes))
}

/// Whether the commit updates, deletes or overwrites rows, other than by a retraction.
fn replaces_rows(commit: &CommitActions) -> bool {
    let is_retraction = commit.commit_info.as_ref().is_some_and(|info| info.retraction.is_some());
    !is_retraction && commit.removed.iter().any(|file| file.data_change)
}

fn add_commit(changes: &mut TableChanges, commit: CommitActions) {
    let repeats_rows = replaces_rows(&commit);
    // The files of a delete hold only rows that the table had before.
    let is_delete = commit.commit_info.as_ref().is_some_and(|info| info.operation == "DELETE");
    let retraction = commit.commit_info.and_then(|info| info.retraction);
    let deleted_counts: HashMap<&str, i64> =
        commit.removed.iter().map(|file| (file.path.as_str(), file.count_deleted_rows())).collect();
    for file in commit.added.into_iter().filter(|file| file.data_change && !is_delete) {
        let is_copy = retraction.as_ref().is_some_and(|retraction| retraction.copied_paths.contains(&file.path));
        // A file that is added again has new rows only if fewer of its rows are deleted than before.
        let has_new_rows = deleted_counts.get(&*file.path).is_none_or(|&count| count > file.count_deleted_rows());
        if has_new_rows && !is_copy {
            changes.repeats_rows |= repeats_rows;
            changes.files.push(file.into_data_file().into());
        }
    }
    if let Some(retraction) = retraction {
        changes.retractions.push(retraction);
        let readable_files = commit.removed.into_iter().filter(FileAction::is_readable);
        changes.retracted_from.extend(readable_files.map(FileAction::into_data_file));
    }
}

/// Returns the files of `state` in commit order. For an append-only table, returns the files as they were before any
/// compaction, if they still exist.
pub fn order_files_by_commit(log: &DeltaLog, state: &LogState) -> Result<Vec<DataFile>> {
    let log_files = log.storage.list(&join_url(&log.table_url, LOG_DIRECTORY), &|_, depth| depth == 0)?;
    let mut versions = Vec::from_iter(log_files.iter().flatten().filter_map(|file| parse_commit_version(&file.name)));
    versions.retain(|&version| version <= state.snapshot.version());
    versions.sort_unstable();
    let commits = try_par_map(&versions, |&version| read_commit_actions(log, version))?;
    let mut is_append_only = commits.iter().flatten().count() as u64 == state.snapshot.version() + 1;
    let mut appended_files = Vec::new();
    // From 1. A compacted file takes the rank of its oldest source.
    let mut ranks = HashMap::<String, usize>::new();
    for commit in commits.into_iter().flatten() {
        is_append_only &= commit.removed.iter().all(|file| !file.data_change);
        let oldest_source_rank = commit.removed.iter().map(|file| ranks.get(&file.path).copied().unwrap_or(0)).min();
        for file in commit.added {
            let rank = if file.data_change { appended_files.len() + 1 } else { oldest_source_rank.unwrap_or(0) };
            ranks.entry(file.path.clone()).or_insert(rank);
            is_append_only &= file.data_change || oldest_source_rank.is_some();
            if file.data_change {
                appended_files.push(file.into_data_file());
            }
        }
    }

    let mut live_files = log.list_files(state)?;
    let live_paths: HashSet<&str> = live_files.iter().map(|file| file.path.as_str()).collect();
    let compacted_files = appended_files.iter().filter(|file| !live_paths.contains(&*file.path));
    if is_append_only && are_all_stored(log, compacted_files)? {
        return Ok(appended_files);
    }
    live_files.sort_by_cached_key(|file| (ranks.get(&file.path).copied(), file.modification_time, file.path.clone()));
    Ok(live_files)
}

/// Searches the commits before `end_version`, newest first, and returns the files oldest first.
pub fn find_replaced_files(
    log: &DeltaLog,
    end_version: TableVersion,
    since_millis: i64,
    application_id: &str,
) -> Result<Vec<DataFile>> {
    let mut files = Vec::new();
    for version in (0..end_version).rev() {
        let Some(commit) = read_commit_actions(log, version)? else { break };
        if !commit.application_ids.iter().any(|id| id == application_id) {
            continue;
        }
        let timestamp = commit.commit_info.and_then(|info| info.timestamp.as_i64());
        if timestamp.is_some_and(|timestamp| timestamp < since_millis) {
            break;
        }
        let replaced_files = commit.removed.into_iter().filter(|file| file.data_change && file.is_readable());
        files.splice(..0, replaced_files.map(FileAction::into_data_file));
    }
    retain_stored_files(log, files)
}
