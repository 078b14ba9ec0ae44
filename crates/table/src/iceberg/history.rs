//! Derives a table's changes from the ancestors of its snapshot.

use cupel_common::summary::get_serde_name;
use cupel_common::{Context, Result};
use cupel_storage::try_par_map;

use super::document::{Operation, Snapshot};
use super::files::ManifestReader;
use super::manifest::Status;
use super::state::TableState;
use crate::commit::{ChangedFile, CommitSummary, RowRetraction, TableChanges};
use crate::data_file::DataFile;
use crate::snapshot::TableVersion;

/// Returns the ancestors of `current` after `version`, oldest first. Returns `None` if one of them has expired, or if
/// a rollback has removed `version` from the ancestors.
fn list_snapshots_after<'a>(
    state: &'a TableState,
    current: Option<&'a Snapshot>,
    version: TableVersion,
) -> Option<Vec<&'a Snapshot>> {
    let mut snapshots = Vec::from_iter(state.iter_ancestors(current));
    snapshots.reverse();
    // Two snapshots of format version 1 can have one time. Starting at the first omits no row.
    if let Some(index) = snapshots.iter().position(|snapshot| snapshot.get_version() == version) {
        return Some(snapshots.split_off(index + 1));
    }
    // The snapshot at `version` itself is not needed.
    let is_complete = snapshots.first().map_or(version == 0, |oldest| oldest.get_version() == version + 1);
    is_complete.then_some(snapshots)
}

/// Returns the data files that `snapshot` has added, with the deletes that it has added for them.
fn list_added_files(reader: ManifestReader<'_>, snapshot: &Snapshot) -> Result<Vec<DataFile>> {
    // The files of these operations hold only rows that the table had before.
    if matches!(snapshot.get_operation(), Operation::Replace | Operation::Delete) {
        return Ok(Vec::new());
    }
    let mut entries = reader.list_changed_entries(snapshot)?;
    entries.retain(|entry| entry.status == Status::Added);
    reader.to_data_files(&entries)
}

pub fn collect_changes(
    reader: ManifestReader<'_>,
    current: Option<&Snapshot>,
    version: TableVersion,
) -> Result<Option<TableChanges>> {
    let Some(snapshots) = list_snapshots_after(reader.state, current, version) else { return Ok(None) };
    let added_files = try_par_map(&snapshots, |snapshot| list_added_files(reader, snapshot))?;
    let mut changes = TableChanges::default();
    for (snapshot, mut files) in snapshots.into_iter().zip(added_files) {
        match &snapshot.summary.retraction {
            Some(json) => {
                let retraction: RowRetraction = serde_json::from_str(json).context("the retraction of a snapshot")?;
                files.retain(|file| !retraction.copied_paths.contains(&file.path));
                changes.retractions.push(retraction);
                changes.retracted_from.extend(reader.list_removed_files(snapshot)?);
            }
            None => changes.repeats_rows |= snapshot.get_operation() == Operation::Overwrite && !files.is_empty(),
        }
        changes.files.extend(files.into_iter().map(ChangedFile::from));
    }
    Ok(Some(changes))
}

/// Returns the files of `current` in commit order. If the table has only been appended to and compacted, and has all
/// its snapshots, returns the files as they were before any compaction.
pub fn order_files_by_commit(reader: ManifestReader<'_>, current: &Snapshot) -> Result<Vec<DataFile>> {
    let operations = Vec::from_iter(reader.state.iter_ancestors(Some(current)).map(Snapshot::get_operation));
    let is_append_only = operations.iter().all(|operation| matches!(operation, Operation::Append | Operation::Replace));
    if is_append_only
        && operations.contains(&Operation::Replace)
        && let Some(changes) = collect_changes(reader, Some(current), 0)?
    {
        return Ok(changes.files.into_iter().map(|changed| changed.file).collect());
    }
    let mut entries = reader.list_live_entries(current)?;
    let get_commit_time = |snapshot_id| reader.state.snapshots.get(&snapshot_id).map(|snapshot| snapshot.timestamp_ms);
    entries.sort_by_key(|entry| (entry.sequence_number, get_commit_time(entry.snapshot_id)));
    reader.to_data_files(&entries)
}

/// Returns the files whose rows `application_id` has replaced from `since_millis` on, oldest first.
pub fn find_replaced_files(
    reader: ManifestReader<'_>,
    current: &Snapshot,
    since_millis: i64,
    application_id: &str,
) -> Result<Vec<DataFile>> {
    let is_own = |snapshot: &&Snapshot| snapshot.summary.application_id.as_deref() == Some(application_id);
    let own_snapshots = reader.state.iter_ancestors(Some(current)).filter(is_own);
    let mut files = Vec::new();
    for snapshot in own_snapshots.take_while(|snapshot| snapshot.timestamp_ms >= since_millis) {
        if matches!(snapshot.get_operation(), Operation::Overwrite | Operation::Delete) {
            files.splice(..0, reader.list_removed_files(snapshot)?);
        }
    }
    Ok(files)
}

pub fn summarize_snapshot(snapshot: &Snapshot) -> CommitSummary {
    let summary = &snapshot.summary;
    let changes_rows = match snapshot.get_operation() {
        Operation::Replace => false,
        Operation::Append => summary.added_data_files.is_some() || summary.description.is_none(),
        Operation::Delete | Operation::Overwrite => true,
    };
    CommitSummary {
        version: snapshot.get_version(),
        timestamp_millis: snapshot.timestamp_ms,
        operation: get_serde_name(snapshot.get_operation()),
        description: summary.description.clone().unwrap_or_default(),
        changes_rows,
    }
}
