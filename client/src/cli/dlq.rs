//! The options of `cupel dlq`.

use std::path::PathBuf;

use chrono::NaiveDate;
use clap::{ArgGroup, Args, Subcommand, value_parser};
use cupel_common::config::PipelineFile;
use cupel_common::dlq::{DISCARDED, DlqPredicate, PENDING, REPLAYED, StatusFilter};

use super::values::parse_date;

const FILTER_ARGS: [&str; 6] = ["date", "category", "reason", "ids", "run_id", "condition"];

#[derive(Subcommand)]
pub enum DlqCommand {
    /// Count dead letters by date, category, reason and status
    Summary {
        /// Path of the pipeline file
        pipeline: PathBuf,
        #[command(flatten)]
        query: DlqQueryArgs,
    },
    /// Print dead letters, newest run first
    Show {
        /// Path of the pipeline file
        pipeline: PathBuf,
        #[command(flatten)]
        query: DlqQueryArgs,
        /// Maximum number of dead letters to print
        #[arg(long, default_value_t = 20, value_parser = value_parser!(u32).range(1..=100_000))]
        limit: u32,
        /// Print the values of sensitive columns, and each payload as it is stored
        #[arg(long)]
        reveal: bool,
    },
    /// Reprocess pending dead letters with the current pipeline file
    Replay {
        /// Path of the pipeline file
        pipeline: PathBuf,
        #[command(flatten)]
        filter: DlqFilterArgs,
        /// Assignment to apply after the casts, such as "amount = abs(amount)"; repeatable. The SQL may read the
        /// payload as _raw
        #[arg(long = "fix", value_name = "COLUMN = SQL")]
        fixes: Vec<String>,
        /// Count the dead letters that would be recovered, without committing
        #[arg(long)]
        dry_run: bool,
    },
    /// Mark pending dead letters as discarded
    #[command(group(
        ArgGroup::new("selector").required(true).multiple(true).args(FILTER_ARGS).arg("all")
    ))]
    Discard {
        /// Path of the pipeline file
        pipeline: PathBuf,
        #[command(flatten)]
        filter: DlqFilterArgs,
        /// Select every pending dead letter of the pipeline
        #[arg(long, conflicts_with_all = FILTER_ARGS)]
        all: bool,
        /// Count the dead letters that would be discarded, without committing
        #[arg(long)]
        dry_run: bool,
    },
    /// Delete replayed and discarded dead letters that are older than dlq.retention_days
    Cleanup {
        /// Path of the pipeline file
        pipeline: PathBuf,
        /// Date from which dlq.retention_days is counted back [default: today in UTC]
        #[arg(long, value_name = "DATE", value_parser = parse_date)]
        as_of: Option<NaiveDate>,
        /// Count the dead letters that would be deleted, without committing
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(Args)]
pub struct DlqFilterArgs {
    /// Select dead letters with this processing_date, such as 2026-06-30
    #[arg(long, value_parser = parse_date)]
    date: Option<NaiveDate>,
    /// Select dead letters with this error_category, such as type_error
    #[arg(long)]
    category: Option<String>,
    /// Select dead letters with this reason in error_reasons, such as CAST_AMOUNT
    #[arg(long)]
    reason: Option<String>,
    /// Select the dead letter with this dlq_id; repeatable
    #[arg(long = "id", value_name = "ID")]
    ids: Vec<String>,
    /// Select dead letters with this run_id
    #[arg(long)]
    run_id: Option<String>,
    /// Select dead letters by a SQL predicate over the DLQ's columns, such as "source_file LIKE '%june%'"
    #[arg(long = "where", value_name = "SQL")]
    condition: Option<String>,
}

impl DlqFilterArgs {
    pub fn into_predicate(self, config: &PipelineFile) -> DlqPredicate {
        DlqPredicate {
            pipeline: config.name.clone(),
            dialect: config.dialect,
            date: self.date,
            category: self.category,
            reason: self.reason,
            ids: (!self.ids.is_empty()).then(|| self.ids.iter().map(|id| id.to_lowercase()).collect()),
            run_id: self.run_id,
            condition: self.condition,
            ..DlqPredicate::default()
        }
    }
}

#[derive(Args)]
pub struct DlqQueryArgs {
    #[command(flatten)]
    filter: DlqFilterArgs,
    /// Select dead letters with this replay_status
    #[arg(long, value_parser = [PENDING, REPLAYED, DISCARDED])]
    status: Option<String>,
}

impl DlqQueryArgs {
    pub fn into_predicate(self, config: &PipelineFile) -> DlqPredicate {
        let status = self.status.map_or(StatusFilter::Any, StatusFilter::Is);
        DlqPredicate { status, ..self.filter.into_predicate(config) }
    }
}
