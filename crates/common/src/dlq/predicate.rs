//! Predicates that select DLQ records, and the mutations that commands apply to them.

use std::collections::BTreeSet;

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{Date32Type, Decimal128Type, TimestampMicrosecondType};
use chrono::{DateTime, NaiveDate, Utc};
use serde::{Deserialize, Serialize};

use super::schema::{DLQ_ARRIVAL_ORDER, FILE_ERROR, PENDING, get_string_column, list_reasons};
use super::stats::DlqGroupCount;
use crate::arrival::{ArrivalRange, contains_order};
use crate::dialect::Dialect;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum StatusFilter {
    #[default]
    Any,
    Is(String),
    /// Matches pending records, except those that represent a whole file.
    Replayable,
    #[serde(rename = "Settled")]
    Resolved,
}

/// Only a pipeline's own transactions change its DLQ records, and they are serialized. A predicate therefore selects
/// the same rows until its transaction finishes, regardless of which data files contain them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DlqPredicate {
    pub pipeline: String,
    #[serde(rename = "standing")]
    pub status: StatusFilter,
    pub date: Option<NaiveDate>,
    pub before: Option<NaiveDate>,
    /// The inclusive upper bound of `quarantined_at`, in microseconds since 1970.
    #[serde(rename = "until")]
    pub max_quarantined_at: Option<i64>,
    pub category: Option<String>,
    pub reason: Option<String>,
    /// The accepted values of `source_file`. A record in `arrival_ranges` need not match them.
    pub source_files: Option<BTreeSet<String>>,
    /// Records that a later read of their file has superseded. They are selected regardless of `category`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub arrival_ranges: Vec<ArrivalRange>,
    /// The accepted values of `dlq_id`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ids: Option<BTreeSet<String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run_id: Option<String>,
    /// A SQL predicate, which [`Self::evaluate`] ignores. The coordinator applies it, or replaces it with `ids`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub condition: Option<String>,
    /// That of `condition`.
    #[serde(default, skip_serializing_if = "Dialect::is_default")]
    pub dialect: Dialect,
}

impl DlqPredicate {
    /// The columns that [`Self::evaluate`] reads.
    pub const COLUMNS: [&str; 10] = [
        "dlq_id",
        "run_id",
        "pipeline_name",
        "replay_status",
        "processing_date",
        "error_category",
        "error_reasons",
        "source_file",
        "quarantined_at",
        DLQ_ARRIVAL_ORDER,
    ];

    /// Returns whether it has a filter of the DLQ commands that [`Self::matches_group`] can't evaluate.
    pub fn selects_within_groups(&self) -> bool {
        self.ids.is_some() || self.run_id.is_some() || self.condition.is_some()
    }

    /// `day` is the processing date, in days since 1970.
    pub fn matches_partition(&self, day: i32, category: &str) -> bool {
        self.date.is_none_or(|date| date.to_epoch_days() == day)
            && self.before.is_none_or(|date| day < date.to_epoch_days())
            && self.category.as_ref().is_none_or(|expected| expected.eq_ignore_ascii_case(category))
            && !(self.status == StatusFilter::Replayable && category == FILE_ERROR)
    }

    /// Evaluates the conditions that also apply to the records in `arrival_ranges`.
    fn matches_attributes<'a>(
        &self,
        pipeline: &str,
        status: &str,
        quarantined_at: i64,
        mut reasons: impl Iterator<Item = &'a str>,
    ) -> bool {
        let matches_status = match &self.status {
            StatusFilter::Any => true,
            StatusFilter::Is(expected) => status == expected,
            StatusFilter::Replayable => status == PENDING,
            StatusFilter::Resolved => status != PENDING && !status.is_empty(),
        };
        matches_status
            && pipeline == self.pipeline
            && self.max_quarantined_at.is_none_or(|max_time| quarantined_at <= max_time)
            && self.reason.as_ref().is_none_or(|expected| reasons.any(|reason| expected.eq_ignore_ascii_case(reason)))
    }

    /// A group has no source files and no arrival orders, so it may match although none of its rows does.
    pub fn matches_group(&self, group: &DlqGroupCount) -> bool {
        let may_be_superseded =
            self.arrival_ranges.iter().any(|range| range.arrival.batch_time <= group.quarantined_at);
        let reasons = group.reasons.iter().map(String::as_str);
        (may_be_superseded || self.matches_partition(group.day, &group.category))
            && self.matches_attributes(&group.pipeline, &group.status, group.quarantined_at, reasons)
    }

    pub fn evaluate(&self, dlq_records: &RecordBatch) -> BooleanArray {
        let ids = get_string_column(dlq_records, "dlq_id");
        let run_ids = get_string_column(dlq_records, "run_id");
        let pipelines = get_string_column(dlq_records, "pipeline_name");
        let statuses = get_string_column(dlq_records, "replay_status");
        let categories = get_string_column(dlq_records, "error_category");
        let source_files = get_string_column(dlq_records, "source_file");
        let days = dlq_records["processing_date"].as_primitive::<Date32Type>();
        let reason_lists = dlq_records["error_reasons"].as_list();
        let quarantine_times = dlq_records["quarantined_at"].as_primitive::<TimestampMicrosecondType>();
        let orders = dlq_records[DLQ_ARRIVAL_ORDER].as_primitive::<Decimal128Type>();
        let is_selected = |row| {
            let is_superseded = orders.is_valid(row) && contains_order(&self.arrival_ranges, orders.value(row));
            let is_in_files = self.matches_partition(days.value(row), categories.value(row))
                && self.source_files.as_ref().is_none_or(|paths| paths.contains(source_files.value(row)));
            (is_superseded || is_in_files)
                && self.ids.as_ref().is_none_or(|expected| expected.contains(ids.value(row)))
                && self.run_id.as_ref().is_none_or(|expected| expected == run_ids.value(row))
                && self.matches_attributes(
                    pipelines.value(row),
                    statuses.value(row),
                    quarantine_times.value(row),
                    list_reasons(reason_lists, row),
                )
        };
        BooleanBuffer::collect_bool(dlq_records.num_rows(), is_selected).into()
    }
}

/// A change to stored DLQ records.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DlqEdit {
    #[serde(rename = "selection")]
    pub predicate: DlqPredicate,
    /// The key is required, so that a document without it is not parsed as a delete.
    #[serde(rename = "settle", deserialize_with = "DlqMutation::deserialize")]
    pub mutation: DlqMutation,
}

/// It is serialized as `null`, as `[status, time]`, or as an object.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum DlqMutation {
    Delete,
    /// Sets `replay_status` and `settled_at`.
    SetStatus(String, DateTime<Utc>),
    /// Deletes the records that were quarantined from this time on, and makes those that were replayed since pending
    /// again. It is in microseconds since 1970.
    Undo {
        undo_since: i64,
    },
}
