//! Commits to one table that other writers may change at the same time.

use std::time::Duration;

use cupel_common::{Error, ErrorKind, Result};
use cupel_storage::display_url;
use cupel_table::{CommitOutcome, Table, TableCommit, TableVersion};

use super::open::reserve_location;

/// How often a transaction starts over, and how often one commit is tried.
pub const MAX_ATTEMPTS: u32 = 40;

/// Commits what `prepare` returns for the table's latest snapshot, outside any pipeline's transactions. Returns the
/// new version, or `None` once `prepare` has nothing to commit.
pub fn commit_with_retry(
    table: &Table,
    mut prepare: impl FnMut(&Table) -> Result<Option<TableCommit>>,
) -> Result<Option<TableVersion>> {
    let mut table = table.clone();
    for attempt in 1..=MAX_ATTEMPTS {
        table = reserve_location(table.refresh()?)?;
        table.check_writable()?;
        match prepare(&table) {
            Ok(None) => return Ok(None),
            Ok(Some(commit)) => {
                if table.commit(&commit)? == CommitOutcome::Committed {
                    compact_history_if_due(&table);
                    return Ok(Some(table.next_version()));
                }
            }
            // Another writer deletes files only after it commits, so a missing file is a conflict only if the version
            // has changed.
            Err(error) if error.kind == ErrorKind::NotFound && table.is_outdated() => {}
            Err(error) => return Err(error),
        }
        back_off(attempt);
    }
    Err(build_max_retries_error(&table))
}

/// `table` is the snapshot that was just committed to. Only speed depends on this, so a failure is only logged.
pub fn compact_history_if_due(table: &Table) {
    if table.is_history_compaction_due()
        && let Err(error) = table.compact_history()
    {
        tracing::info!("the table's history was not compacted: {error}");
    }
}

/// Sleeps for a random time, so that writers which conflicted once do not conflict again.
pub fn back_off(attempt: u32) {
    std::thread::sleep(Duration::from_micros(rand::random_range(0..2000 << attempt.min(9))));
}

pub fn build_max_retries_error(table: &Table) -> Error {
    let url = display_url(table.url());
    Error::failed(format!("{url} changed {MAX_ATTEMPTS} times while this job tried to commit; run it again"))
}
