//! The text output of `erase`, `history` and `rollback`.

use cupel_common::summary::{EraseResult, HistoryEntry, RollbackResult};
use cupel_common::text::{format_count, pluralize};

use super::terminal::truncate_and_escape;

const MAX_NAME_LENGTH: usize = 200;
const MAX_RUN_LIST_LENGTH: usize = 2000;

pub fn format_erase_result(result: &EraseResult, dry_run: bool) -> String {
    let verb = if dry_run { "Would erase" } else { "Erased" };
    let rows = pluralize(result.rows_deleted, "row");
    let mut lines =
        vec![format!("{verb} {rows} of silver and {}.", pluralize(result.dead_letters_deleted, "dead letter"))];
    let audit_rows = Some(("audit", &result.audit_rows_deleted)).filter(|(_, count)| **count > 0);
    for (name, &count) in audit_rows.into_iter().chain(result.tables.iter().map(|(name, count)| (name.as_str(), count)))
    {
        lines.push(format!("  {}: {}", truncate_and_escape(name, MAX_NAME_LENGTH), pluralize(count, "row")));
    }
    lines.join("\n")
}

pub fn format_history(entries: &[HistoryEntry]) -> String {
    if entries.is_empty() {
        return "Silver has no versions yet.".to_owned();
    }
    let format_entry = |entry: &HistoryEntry| {
        let outcomes = entry.rows.iter().flat_map(|rows| rows.list_outcomes()).filter(|(_, count)| *count > 0);
        let counts = Vec::from_iter(outcomes.map(|(name, count)| format!("{} {name}", format_count(count)))).join(", ");
        let operation = format!("{} {}", entry.operation, entry.run_id.as_deref().unwrap_or_default());
        let time = entry.committed_at.format("%Y-%m-%d %H:%M:%S");
        let line =
            format!("{:>7}  {time}  {}  {counts}", entry.version, truncate_and_escape(&operation, MAX_NAME_LENGTH));
        line.trim_end().to_owned()
    };
    let heading = format!("{:>7}  {:19}  Operation", "Version", "Time (UTC)");
    Vec::from_iter([heading].into_iter().chain(entries.iter().map(format_entry))).join("\n")
}

pub fn format_rollback_result(result: &RollbackResult) -> String {
    let run_ids = truncate_and_escape(&result.runs_undone.join(", "), MAX_RUN_LIST_LENGTH);
    let runs = format!("{} ({run_ids})", pluralize(result.runs_undone.len() as u64, "run"));
    match result.silver_version {
        _ if result.runs_undone.is_empty() => "That run is undone already.".to_owned(),
        Some(version) => format!("Undid {runs}, as version {version}. The next run reads that input again."),
        None => format!("Would undo {runs}."),
    }
}
