//! Builds the summary of a new snapshot.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::document::{Operation, Snapshot, Summary};
use super::manifest::{Content, ContentFile};
use crate::commit::TableCommit;

/// What a snapshot adds or removes, in the order of [`COUNT_KEYS`].
#[derive(Clone, Copy, Default)]
pub struct FileCounts([i64; 6]);

/// The summary's keys for the added amount, the removed amount and the total.
const COUNT_KEYS: [[&str; 3]; 6] = [
    ["added-data-files", "deleted-data-files", "total-data-files"],
    ["added-records", "deleted-records", "total-records"],
    ["added-files-size", "removed-files-size", "total-files-size"],
    ["added-delete-files", "removed-delete-files", "total-delete-files"],
    ["added-position-deletes", "removed-position-deletes", "total-position-deletes"],
    ["added-equality-deletes", "removed-equality-deletes", "total-equality-deletes"],
];

impl FileCounts {
    pub fn add_file(&mut self, file: &ContentFile) {
        let size = file.content_size.unwrap_or(file.size);
        let amounts = match file.content {
            Content::Data => [1, file.record_count, size, 0, 0, 0],
            Content::PositionDeletes => [0, 0, size, 1, file.record_count, 0],
            Content::EqualityDeletes => [0, 0, size, 1, 0, file.record_count],
        };
        for (count, amount) in self.0.iter_mut().zip(amounts) {
            *count = count.saturating_add(amount);
        }
    }
}

/// Returns the totals of `summary`, in the order of [`COUNT_KEYS`].
fn parse_totals(summary: &Summary) -> [Option<i64>; 6] {
    let totals = [
        &summary.total_data_files,
        &summary.total_records,
        &summary.total_files_size,
        &summary.total_delete_files,
        &summary.total_position_deletes,
        &summary.total_equality_deletes,
    ];
    totals.map(|text| text.as_ref()?.parse().ok())
}

fn select_operation(commit: &TableCommit) -> Operation {
    match commit {
        TableCommit { is_compaction: true, .. } => Operation::Replace,
        _ if commit.remove.is_empty() => Operation::Append,
        _ if commit.add.is_empty() || commit.is_delete => Operation::Delete,
        _ => Operation::Overwrite,
    }
}

/// `table_version` is set for a table without sequence numbers.
pub fn build_summary(
    commit: &TableCommit,
    parent: Option<&Snapshot>,
    [added, removed]: [FileCounts; 2],
    table_version: Option<u64>,
) -> BTreeMap<String, Value> {
    let own_entries = json!(Summary {
        operation: Some(select_operation(commit)),
        application_id: commit.transaction.as_ref().map(|(application_id, _)| application_id.clone()),
        transaction_version: commit.transaction.as_ref().map(|(_, version)| version.to_string()),
        table_version: table_version.map(|version| version.to_string()),
        retraction: commit.retraction.as_ref().map(|retraction| json!(retraction).to_string()),
        ..Summary::default()
    });
    let mut summary = BTreeMap::from_iter(own_entries.as_object().cloned().into_iter().flatten());
    summary.retain(|_, value| !value.is_null());
    summary.insert("engine-name".to_owned(), "cupel".into());
    summary.insert("engine-version".to_owned(), env!("CARGO_PKG_VERSION").into());
    summary.insert("cupel.description".to_owned(), commit.description.as_str().into());
    let parent_totals = parent.map_or([Some(0); 6], |parent| parse_totals(&parent.summary));
    for (index, keys) in COUNT_KEYS.into_iter().enumerate() {
        let [added_count, removed_count] = [added.0[index], removed.0[index]];
        let total = parent_totals[index].map(|total| total.saturating_add(added_count).saturating_sub(removed_count));
        let counts =
            [Some(added_count).filter(|&count| count > 0), Some(removed_count).filter(|&count| count > 0), total];
        for (key, count) in keys.into_iter().zip(counts) {
            summary.extend(count.filter(|&count| count >= 0).map(|count| (key.to_owned(), count.to_string().into())));
        }
    }
    summary
}
