//! The result of `cupel run`.

use std::collections::BTreeMap;

use chrono::NaiveDate;
use serde::{Deserialize, Serialize};

use super::counts::{BloomCounts, FileCounts, HistoryCounts, RowCounts, StageDurations, compute_ratio};
use super::offsets::OffsetReset;
use crate::config::AlertsConfig;
use crate::error::ABORTED_EXIT_CODE;

const CRITICAL_ALERT_EXIT_CODE: u8 = 3;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunSummary {
    pub pipeline: String,
    pub run_id: String,
    pub processing_date: NaiveDate,
    pub status: RunStatus,
    pub alert: AlertLevel,
    pub trend: Trend,
    pub files: FileCounts,
    pub rows: RowCounts,
    pub quarantine_rate: f64,
    pub quarantine_by_category: BTreeMap<String, u64>,
    pub quarantine_by_reason: BTreeMap<String, u64>,
    pub warnings_by_rule: BTreeMap<String, u64>,
    pub new_fields: BTreeMap<String, u64>,
    /// The new fields that `on_new_columns: add` added as columns.
    #[serde(default)]
    pub columns_added: Vec<String>,
    /// The number of unread files that are dated before the `source.late_days` window, if this run listed them.
    #[serde(default)]
    pub late_files: u64,
    /// Each of these raises the alert level to `warning`.
    #[serde(default)]
    pub data_alerts: Vec<DataAlert>,
    /// The number of a Kafka topic's offsets that were still unread after the run's scan.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lag: Option<u64>,
    /// Set if the run stands for a `cupel offsets reset`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub offset_resets: Vec<OffsetReset>,
    pub source_schema_hash: String,
    /// The abort condition that stopped the run, or that would stop it if it were not a dry run.
    pub stopped_by: Option<String>,
    pub bloom: BloomCounts,
    pub history: HistoryCounts,
    pub shuffle_bytes: u64,
    pub executors: u64,
    pub silver_version: Option<u64>,
    pub seconds: StageDurations,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunStatus {
    Committed,
    #[default]
    NothingNew,
    Aborted,
    DryRun,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AlertLevel {
    #[default]
    Ok,
    Warning,
    Critical,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Trend {
    Normal,
    Spike,
    #[default]
    InsufficientData,
}

/// An anomaly of the input as a whole.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DataAlert {
    pub kind: DataAlertKind,
    pub column: Option<String>,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DataAlertKind {
    Staleness,
    Volume,
    NullRate,
}

impl RunSummary {
    /// Sets `quarantine_rate`, `alert` and `trend`. `previous_days` has the counts of records read and quarantined for
    /// each of the seven preceding dates that had a run.
    pub fn evaluate_alerts(&mut self, alerts: &AlertsConfig, previous_days: &[(u64, u64)]) {
        let rate = compute_ratio(self.rows.quarantined, self.rows.read);
        let is_reached = |threshold: Option<f64>| rate > 0.0 && threshold.is_some_and(|threshold| rate >= threshold);
        self.quarantine_rate = rate;
        self.alert = if is_reached(alerts.critical_rate) || self.files.failed > 0 || self.stopped_by.is_some() {
            AlertLevel::Critical
        } else if is_reached(alerts.warn_rate) || self.late_files > 0 || !self.data_alerts.is_empty() {
            AlertLevel::Warning
        } else {
            AlertLevel::Ok
        };
        let previous_read_count = previous_days.iter().map(|(read_count, _)| read_count).sum();
        let previous_quarantined_count = previous_days.iter().map(|(_, quarantined_count)| quarantined_count).sum();
        let baseline_rate = compute_ratio(previous_quarantined_count, previous_read_count);
        self.trend = match alerts.spike_ratio {
            _ if previous_days.is_empty() => Trend::InsufficientData,
            Some(ratio) if rate > ratio * baseline_rate && is_reached(alerts.warn_rate.or(Some(0.0))) => Trend::Spike,
            _ => Trend::Normal,
        };
    }

    /// Adds the summary of the same run's next batch.
    pub fn add_batch(&mut self, next: Self) {
        if next.status == RunStatus::NothingNew {
            return;
        }
        for (counts, next_counts) in [
            (&mut self.quarantine_by_category, next.quarantine_by_category),
            (&mut self.quarantine_by_reason, next.quarantine_by_reason),
            (&mut self.warnings_by_rule, next.warnings_by_rule),
            (&mut self.new_fields, next.new_fields),
        ] {
            for (name, count) in next_counts {
                *counts.entry(name).or_default() += count;
            }
        }
        self.status = next.status;
        self.stopped_by = next.stopped_by;
        self.alert = self.alert.max(next.alert);
        if self.trend != Trend::Spike {
            self.trend = next.trend;
        }
        self.files.read += next.files.read;
        self.files.failed += next.files.failed;
        self.rows.add(&next.rows);
        self.quarantine_rate = compute_ratio(self.rows.quarantined, self.rows.read);
        self.columns_added.extend(next.columns_added);
        self.late_files += next.late_files;
        self.data_alerts.extend(next.data_alerts);
        self.lag = next.lag;
        self.source_schema_hash = next.source_schema_hash;
        self.bloom.add(&next.bloom);
        self.history.add(&next.history);
        self.shuffle_bytes += next.shuffle_bytes;
        self.executors = self.executors.max(next.executors);
        self.silver_version = next.silver_version;
        self.seconds.add(&next.seconds);
    }

    pub fn exit_code(&self) -> u8 {
        match self.alert {
            _ if self.stopped_by.is_some() => ABORTED_EXIT_CODE,
            AlertLevel::Critical => CRITICAL_ALERT_EXIT_CODE,
            _ => 0,
        }
    }
}

/// A sample record for one quarantine reason. It contains row data, so it is excluded from [`RunSummary`], alerts and
/// the runs table.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RecordSample {
    pub file: String,
    pub offset: u64,
    pub payload: String,
    pub detail: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunReport {
    pub summary: RunSummary,
    /// Whether `summary` belongs to an earlier run with the same id.
    pub is_repeated: bool,
    /// One sample for each quarantine reason.
    pub samples: BTreeMap<String, RecordSample>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn alerts_and_trends_follow_their_thresholds() {
        for (quarantined, previous_days, expected_alert, expected_trend) in [
            (9, &[(1000, 1)][..], AlertLevel::Ok, Trend::Normal),
            (10, &[], AlertLevel::Warning, Trend::InsufficientData),
            (15, &[(1000, 10)], AlertLevel::Warning, Trend::Normal),
            (50, &[(100, 50), (9900, 50)], AlertLevel::Critical, Trend::Spike),
        ] {
            let mut summary = RunSummary {
                rows: RowCounts { read: 1000, quarantined, ..RowCounts::default() },
                ..RunSummary::default()
            };
            summary.evaluate_alerts(&AlertsConfig::default(), previous_days);
            assert_eq!(summary.alert, expected_alert, "{quarantined}");
            assert_eq!(summary.trend, expected_trend, "{quarantined}");
        }
    }
}
