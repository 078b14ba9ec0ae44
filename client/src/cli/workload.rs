//! The options of `cupel generate`.

use chrono::NaiveDate;
use clap::Args;
use cupel_common::config::SourceFormat;
use cupel_datagen::Workload;

use super::values::{build_format_parser, parse_count, parse_date};

#[derive(Args)]
pub struct WorkloadArgs {
    /// Seed of the random number generator
    #[arg(long, default_value_t = Workload::default().seed)]
    seed: u64,
    /// Number of rows of history to write to silver, such as 100M
    #[arg(long, value_name = "ROWS", default_value_t = Workload::default().history_row_count, value_parser = parse_count)]
    history: u64,
    /// Number of days that the history spans
    #[arg(long, default_value_t = Workload::default().day_count)]
    days: u32,
    /// Number of records in each batch, such as 2.5M
    #[arg(long, value_name = "ROWS", default_value_t = Workload::default().batch_row_count, value_parser = parse_count)]
    batch: u64,
    /// Number of daily batches, starting at --date
    #[arg(long, default_value_t = Workload::default().batch_count)]
    batches: u32,
    /// Number of files in each batch
    #[arg(long, default_value_t = Workload::default().files_per_batch)]
    files: u32,
    /// Date of the first batch [default: today in UTC]
    #[arg(long, value_parser = parse_date)]
    pub date: Option<NaiveDate>,
    /// Fraction of records that duplicate another record of their batch
    #[arg(long, default_value_t = Workload::default().duplicate_rate)]
    duplicate_rate: f64,
    /// Fraction of records that are already in the history
    #[arg(long, default_value_t = Workload::default().resent_rate)]
    resent_rate: f64,
    /// Number of most recent days of history from which the --resent-rate records come
    #[arg(long, default_value_t = Workload::default().resent_days)]
    resent_days: u32,
    /// Fraction of records that are new, but have the event time of an earlier day
    #[arg(long, default_value_t = Workload::default().late_rate)]
    late_rate: f64,
    /// Fraction of records that are invalid, with one of five kinds of error
    #[arg(long, default_value_t = Workload::default().bad_rate)]
    bad_rate: f64,
    /// Fraction of the duplicates that have one and the same key
    #[arg(long, default_value_t = Workload::default().skew)]
    skew: f64,
    /// Fraction of records with an undeclared field
    #[arg(long, default_value_t = Workload::default().drift_rate)]
    drift_rate: f64,
    /// Format of the batch files
    #[arg(long, default_value = "jsonl", value_parser = build_format_parser(&["jsonl", "csv", "parquet"]))]
    format: SourceFormat,
    /// Distribution of event ids: random, or ordered by time
    #[arg(long, default_value = "random", value_parser = ["random", "ordered"])]
    ids: String,
    /// Write only five short columns, so that a billion rows fit in 40 GB
    #[arg(long)]
    lean: bool,
    /// Write the history without a key index, as another Delta writer would
    #[arg(long)]
    no_index: bool,
}

impl WorkloadArgs {
    /// `first_date` is `--date` or its default.
    pub fn into_workload(self, first_date: NaiveDate) -> Workload {
        Workload {
            seed: self.seed,
            history_row_count: self.history,
            day_count: self.days,
            batch_row_count: self.batch,
            batch_count: self.batches,
            files_per_batch: self.files,
            date: first_date,
            duplicate_rate: self.duplicate_rate,
            resent_rate: self.resent_rate,
            resent_days: self.resent_days,
            late_rate: self.late_rate,
            bad_rate: self.bad_rate,
            skew: self.skew,
            drift_rate: self.drift_rate,
            format: self.format,
            ordered_ids: self.ids == "ordered",
            lean: self.lean,
            builds_index: !self.no_index,
        }
    }
}
