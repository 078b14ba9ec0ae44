//! The parameters of a workload, and the counts that its runs must report.

use std::ops::Range;

use chrono::{Days, NaiveDate, Utc};
use cupel_common::config::SourceFormat;
use cupel_common::summary::{RowCounts, get_serde_name};
use cupel_common::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::columns::list_columns;

const MAX_DAY_COUNT: u32 = 100_000;
const MAX_BATCH_COUNT: u32 = 10_000;
const MAX_ROW_COUNT: u64 = 1 << 40;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Workload {
    pub seed: u64,
    pub history_row_count: u64,
    pub day_count: u32,
    pub batch_row_count: u64,
    pub batch_count: u32,
    pub files_per_batch: u32,
    /// The date of the first batch. History ends the day before.
    pub date: NaiveDate,
    /// The fraction of lines that duplicate an earlier line of their batch.
    pub duplicate_rate: f64,
    /// The fraction of lines that duplicate a stored event.
    pub resent_rate: f64,
    /// The number of most recent history days from which re-sent events are taken.
    pub resent_days: u32,
    /// The fraction of lines that are new, but have a timestamp on an earlier day.
    pub late_rate: f64,
    pub bad_rate: f64,
    /// The fraction of in-batch duplicates that have the same hot key.
    pub skew: f64,
    /// The fraction of lines with a field that the pipeline doesn't declare.
    pub drift_rate: f64,
    pub format: SourceFormat,
    pub ordered_ids: bool,
    /// Whether events omit four string columns and have short ids.
    pub lean: bool,
    /// Whether the history's files get key indexes.
    pub builds_index: bool,
}

impl Default for Workload {
    fn default() -> Self {
        Self {
            seed: 1,
            history_row_count: 1_000_000,
            day_count: 90,
            batch_row_count: 100_000,
            batch_count: 1,
            files_per_batch: 8,
            date: Utc::now().date_naive(),
            duplicate_rate: 0.02,
            resent_rate: 0.05,
            resent_days: 2,
            late_rate: 0.0,
            bad_rate: 0.005,
            skew: 0.0,
            drift_rate: 0.0,
            format: SourceFormat::Jsonl,
            ordered_ids: false,
            lean: false,
            builds_index: true,
        }
    }
}

/// The counts that a workload's runs must report. `truth.json` stores them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ExpectedCounts {
    pub history: u64,
    pub batches: Vec<ExpectedBatchCounts>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ExpectedBatchCounts {
    pub date: NaiveDate,
    pub rows: RowCounts,
}

impl Workload {
    pub fn validate(&self) -> Result<()> {
        self.validate_rates()?;
        for (option, value, range) in [
            ("--days", self.day_count.into(), 1..=MAX_DAY_COUNT.into()),
            ("--files", self.files_per_batch.into(), 1..=u32::MAX.into()),
            ("--batches", self.batch_count.into(), 0..=MAX_BATCH_COUNT.into()),
            ("--history", self.history_row_count, 0..=MAX_ROW_COUNT),
            ("--batch", self.batch_row_count, 0..=MAX_ROW_COUNT),
        ] {
            if !range.contains(&value) {
                let (min, max) = range.into_inner();
                return Err(Error::invalid(format!("{option} is {value}; expected a value from {min} to {max}")));
            }
        }
        Ok(())
    }

    fn validate_rates(&self) -> Result<()> {
        for (option, rate) in [
            ("--duplicate-rate", self.duplicate_rate),
            ("--resent-rate", self.resent_rate),
            ("--late-rate", self.late_rate),
            ("--bad-rate", self.bad_rate),
            ("--skew", self.skew),
            ("--drift-rate", self.drift_rate),
        ] {
            if !(0.0..=1.0).contains(&rate) {
                return Err(Error::invalid(format!("{option} is {rate}; rates are from 0 to 1")));
            }
        }
        let total_rate = self.duplicate_rate + self.resent_rate + self.late_rate + self.bad_rate;
        if total_rate > 1.0 {
            return Err(Error::invalid(format!(
                "--duplicate-rate, --resent-rate, --late-rate and --bad-rate add up to {total_rate}; expected at most 1"
            )));
        }
        Ok(())
    }

    pub fn get_batch_date(&self, batch_index: u32) -> NaiveDate {
        self.date + Days::new(batch_index.into())
    }

    /// Returns the ordinals of one day of history. The oldest day has `day_index` 0.
    pub fn get_day_ordinals(&self, day_index: u32) -> Range<u64> {
        let get_start = |index: u32| {
            (u128::from(self.history_row_count) * u128::from(index)).div_ceil(self.day_count.into()) as u64
        };
        get_start(day_index)..get_start(day_index + 1)
    }

    /// Returns the pipeline file that ingests the batches into the history's table.
    pub fn format_pipeline_file(&self) -> String {
        let format = get_serde_name(self.format);
        let columns: String = list_columns(self.lean)
            .iter()
            .map(|(name, attributes)| format!("  - {{name: {name}, {attributes}}}\n"))
            .collect();
        format!(
            "name: clickstream
source: {{path: \"bronze/date={{date}}\", format: {format}}}
silver: {{path: lake/clickstream, partition_by: [event_date]}}
columns:
{columns}dedup: {{key: [event_id], latest_by: event_ts}}
rules:
  - {{name: UNKNOWN_EVENT_TYPE, check: \"event_type IN ('view', 'click', 'purchase')\"}}
  - {{name: NEGATIVE_AMOUNT, check: amount >= 0}}
"
        )
    }
}
