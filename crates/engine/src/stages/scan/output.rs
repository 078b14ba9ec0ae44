//! The output of a scan task, and how the outputs of several tasks are merged.

use std::collections::{BTreeMap, BTreeSet};

use cupel_common::summary::{RecordSample, ReplayPreview};
use cupel_decode::decoder::add_new_field;
use cupel_decode::infer::InferredSchema;
use cupel_source::SplitStatus;
use cupel_table::DataFile;
use serde::{Deserialize, Serialize};

use super::statistics::BatchStatistics;
use crate::staging::StagedChunk;

pub const MAX_PREVIEWS: usize = 5;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ScanOutput {
    /// The status of each split that has records.
    pub statuses: Vec<SplitStatus>,
    pub chunks: Vec<StagedChunk>,
    pub dlq_chunks: Vec<StagedChunk>,
    /// The files of the DLQ records that were written directly instead of staged.
    pub dlq_files: Vec<DataFile>,
    pub read_count: u64,
    /// The number of records, among `read_count`, that became neither a row nor a dead letter.
    pub filtered_count: u64,
    pub quarantined_count: u64,
    /// The number of quarantined records in each category. A record has the category of its first reason.
    pub counts_by_category: BTreeMap<String, u64>,
    /// The number of quarantined records with each reason. A record can have several.
    pub counts_by_reason: BTreeMap<String, u64>,
    /// The first record with each reason.
    pub samples: BTreeMap<String, RecordSample>,
    /// The number of records that violate each rule with `action: warn`.
    pub warning_counts: BTreeMap<String, u64>,
    /// The number of valid records in which each column is null.
    pub null_counts: BTreeMap<String, u64>,
    /// The number of records with each field that has no column.
    pub new_fields: BTreeMap<String, u64>,
    pub field_names: BTreeSet<String>,
    /// The schema of the columns of a typed source.
    pub inferred_schema: InferredSchema,
    pub statistics: BatchStatistics,
    /// Whether any `latest_by` value has nanoseconds.
    pub has_latest_by_nanos: bool,
    /// Whether any change event leaves out a value.
    pub has_unavailable_values: bool,
    /// The number of events that truncate their table. They are among `filtered_count`.
    pub truncate_count: u64,
    /// The ids of the scanned dead letters that hold an erased value.
    pub erased_dlq_ids: Vec<String>,
    /// The first records that a dry run of a replay would recover.
    pub previews: Vec<ReplayPreview>,
}

impl FromIterator<Self> for ScanOutput {
    fn from_iter<I: IntoIterator<Item = Self>>(outputs: I) -> Self {
        let mut merged = Self::default();
        for output in outputs {
            merged.merge(output);
        }
        merged
    }
}

impl ScanOutput {
    pub fn count_valid_records(&self) -> u64 {
        self.read_count - self.quarantined_count - self.filtered_count
    }

    /// Adds `other`, the output of the next task, except for its `statuses`.
    pub fn merge(&mut self, other: Self) {
        self.chunks.extend(other.chunks);
        self.dlq_chunks.extend(other.dlq_chunks);
        self.dlq_files.extend(other.dlq_files);
        self.read_count += other.read_count;
        self.filtered_count += other.filtered_count;
        self.quarantined_count += other.quarantined_count;
        add_counts(&mut self.counts_by_category, other.counts_by_category);
        add_counts(&mut self.counts_by_reason, other.counts_by_reason);
        add_counts(&mut self.warning_counts, other.warning_counts);
        add_counts(&mut self.null_counts, other.null_counts);
        for (reason, sample) in other.samples {
            self.samples.entry(reason).or_insert(sample);
        }
        for (name, record_count) in &other.new_fields {
            add_new_field(&mut self.new_fields, name, *record_count);
        }
        self.field_names.extend(other.field_names);
        self.inferred_schema.merge(other.inferred_schema);
        self.statistics.merge(other.statistics);
        self.has_latest_by_nanos |= other.has_latest_by_nanos;
        self.has_unavailable_values |= other.has_unavailable_values;
        self.truncate_count += other.truncate_count;
        self.erased_dlq_ids.extend(other.erased_dlq_ids);
        self.previews.extend(other.previews);
        self.previews.truncate(MAX_PREVIEWS);
    }
}

fn add_counts(totals: &mut BTreeMap<String, u64>, counts: BTreeMap<String, u64>) {
    for (name, count) in counts {
        *totals.entry(name).or_default() += count;
    }
}
