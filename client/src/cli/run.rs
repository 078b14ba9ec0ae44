//! The options of `cupel run`.

use std::path::PathBuf;
use std::time::Duration;

use chrono::NaiveDate;
use clap::Args;
use clap::builder::NonEmptyStringValueParser;

use super::values::{parse_date, parse_interval};

#[derive(Args)]
pub struct RunArgs {
    /// Path of the pipeline file
    pub pipeline: PathBuf,
    /// Processing date of the run, and the value of {date} in source.path [default: today in UTC]
    #[arg(long, value_parser = parse_date)]
    pub date: Option<NaiveDate>,
    /// Id of the run. Repeating an id with no new input returns that run's summary and exit code
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub run_id: Option<String>,
    /// Print the run's row counts without committing
    #[arg(long)]
    pub dry_run: bool,
    /// Commit even if the fraction of invalid records exceeds alerts.abort_rate
    #[arg(long)]
    pub force: bool,
    /// Read every source file again. Rows that are already stored are not duplicated
    #[arg(long)]
    pub reprocess: bool,
    /// Print the job's id and exit, while the cluster runs the job. Requires --cluster
    #[arg(long)]
    pub detach: bool,
    /// Interval at which to poll for new input until stopped, such as 5s
    #[arg(long, value_name = "INTERVAL", value_parser = parse_interval)]
    #[arg(conflicts_with_all = ["run_id", "dry_run", "reprocess", "detach"])]
    pub watch: Option<Duration>,
}
