//! Input records for the default pipeline, and expected row counts.

use cupel_common::summary::RowCounts;
use serde_json::json;

/// Returns one JSON line whose `ts` is on `day` of June 2026.
pub fn format_event(id: impl ToString, day: u32, n: i64) -> String {
    format!("{}\n", json!({"id": id.to_string(), "ts": format!("2026-06-{day:02}T10:00:00Z"), "n": n}))
}

/// Returns one valid JSON line for each of `ids`.
pub fn format_events(ids: impl IntoIterator<Item = impl ToString>) -> String {
    ids.into_iter().map(|id| format_event(id, 30, 1)).collect()
}

/// Returns the counts of a run that updated no row. `read` is the sum of the arguments.
pub fn create_row_counts(
    written: u64,
    duplicates_in_batch: u64,
    duplicates_in_history: u64,
    quarantined: u64,
) -> RowCounts {
    RowCounts {
        read: written + duplicates_in_batch + duplicates_in_history + quarantined,
        written,
        updated: 0,
        deleted: 0,
        filtered: 0,
        duplicates_in_batch,
        duplicates_in_history,
        quarantined,
    }
}
