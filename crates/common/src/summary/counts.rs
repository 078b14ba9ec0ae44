//! The counters of a run.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FileCounts {
    pub read: u64,
    pub failed: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RowCounts {
    pub read: u64,
    pub written: u64,
    pub updated: u64,
    #[serde(default)]
    pub deleted: u64,
    /// The records that were excluded on purpose.
    #[serde(default)]
    pub filtered: u64,
    pub duplicates_in_batch: u64,
    pub duplicates_in_history: u64,
    pub quarantined: u64,
}

impl RowCounts {
    /// Returns each possible outcome of a record, with its count.
    pub fn list_outcomes(&self) -> [(&'static str, u64); 7] {
        [
            ("written", self.written),
            ("updated", self.updated),
            ("deleted", self.deleted),
            ("filtered", self.filtered),
            ("duplicates in batch", self.duplicates_in_batch),
            ("duplicates in history", self.duplicates_in_history),
            ("quarantined", self.quarantined),
        ]
    }

    pub fn add(&mut self, other: &Self) {
        self.read += other.read;
        self.filtered += other.filtered;
        self.written += other.written;
        self.updated += other.updated;
        self.deleted += other.deleted;
        self.duplicates_in_batch += other.duplicates_in_batch;
        self.duplicates_in_history += other.duplicates_in_history;
        self.quarantined += other.quarantined;
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BloomCounts {
    pub keys: u64,
    pub bytes: u64,
    pub partials: u64,
    pub probed: u64,
    pub passed: u64,
    pub false_positives: u64,
    pub expected_fpr: f64,
}

impl BloomCounts {
    pub(super) fn add(&mut self, other: &Self) {
        self.keys += other.keys;
        self.bytes += other.bytes;
        self.partials += other.partials;
        self.probed += other.probed;
        self.passed += other.passed;
        self.false_positives += other.false_positives;
        self.expected_fpr = self.expected_fpr.max(other.expected_fpr);
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HistoryCounts {
    pub files: u64,
    /// The number of files that were pruned by `lookback`, key partitions or key statistics.
    pub files_pruned: u64,
    pub files_read: u64,
    /// The number of files whose index this run built.
    pub files_indexed: u64,
}

impl HistoryCounts {
    pub(super) fn add(&mut self, other: &Self) {
        self.files += other.files;
        self.files_pruned += other.files_pruned;
        self.files_read += other.files_read;
        self.files_indexed += other.files_indexed;
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StageDurations {
    pub total: f64,
    pub scan: f64,
    pub filter: f64,
    pub anti_join: f64,
    pub write: f64,
    pub commit: f64,
}

impl StageDurations {
    pub(super) fn add(&mut self, other: &Self) {
        self.total += other.total;
        self.scan += other.scan;
        self.filter += other.filter;
        self.anti_join += other.anti_join;
        self.write += other.write;
        self.commit += other.commit;
    }
}

/// Returns `count / total`. A `total` of 0 is treated as 1.
pub fn compute_ratio(count: u64, total: u64) -> f64 {
    count as f64 / total.max(1) as f64
}

/// Returns the `limit` entries with the greatest counts, in descending order.
pub fn top_by_count(counts: &BTreeMap<String, u64>, limit: usize) -> Vec<(&str, u64)> {
    let mut entries: Vec<_> = counts.iter().map(|(name, count)| (name.as_str(), *count)).collect();
    entries.sort_by_key(|(_, count)| Reverse(*count));
    entries.truncate(limit);
    entries
}
