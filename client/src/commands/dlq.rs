//! `cupel dlq`.

use std::path::Path;

use chrono::NaiveDate;
use cupel_common::Result;
use cupel_common::dlq::DlqPredicate;
use cupel_common::summary::{DlqSummary, ReplayReport};
use cupel_common::text::format_count;
use cupel_proto::request::Command;
use serde::Serialize;
use serde_json::{Value, json};

use super::exit_code::SUCCESS;
use crate::cli::{DlqCommand, DlqFilterArgs, DlqQueryArgs, GlobalOptions};
use crate::environment::{load_pipeline_file, resolve_date};
use crate::output::dlq::{MatchScope, format_dlq_records, format_dlq_summary, format_no_match, format_replay_report};
use crate::output::terminal::{print_result, print_stderr};
use crate::submit::submit_command;

pub async fn execute_dlq(options: &GlobalOptions, command: DlqCommand) -> Result<u8> {
    match command {
        DlqCommand::Summary { pipeline, query } => summarize_records(options, &pipeline, query).await?,
        DlqCommand::Show { pipeline, query, limit, reveal } => {
            show_records(options, &pipeline, query, limit as usize, reveal).await?
        }
        DlqCommand::Replay { pipeline, filter, fixes, dry_run } => {
            replay_records(options, &pipeline, filter, fixes, dry_run).await?
        }
        DlqCommand::Discard { pipeline, filter, dry_run, .. } => {
            discard_records(options, &pipeline, filter, dry_run).await?
        }
        DlqCommand::Cleanup { pipeline, as_of, dry_run } => {
            delete_expired_records(options, &pipeline, resolve_date(as_of), dry_run).await?
        }
    }
    Ok(SUCCESS)
}

async fn summarize_records(options: &GlobalOptions, pipeline_path: &Path, query: DlqQueryArgs) -> Result<()> {
    let config = load_pipeline_file(pipeline_path)?;
    let predicate = query.into_predicate(&config);
    let summary: DlqSummary = submit_command(options, &config, Command::DlqSummary(predicate.clone())).await?;
    let format_text = || format_dlq_summary(&summary, pipeline_path);
    print_matches(options, &summary, summary.total, MatchScope::AnyStatus, &predicate, format_text);
    Ok(())
}

async fn show_records(
    options: &GlobalOptions,
    pipeline_path: &Path,
    query: DlqQueryArgs,
    limit: usize,
    reveals: bool,
) -> Result<()> {
    let config = load_pipeline_file(pipeline_path)?;
    let predicate = query.into_predicate(&config);
    let command = Command::DlqShow { predicate: predicate.clone(), limit, reveals };
    let dlq_records: Vec<Value> = submit_command(options, &config, command).await?;
    let format_text = || format_dlq_records(&dlq_records, limit);
    print_matches(options, &dlq_records, dlq_records.len() as u64, MatchScope::AnyStatus, &predicate, format_text);
    Ok(())
}

async fn replay_records(
    options: &GlobalOptions,
    pipeline_path: &Path,
    filter: DlqFilterArgs,
    fixes: Vec<String>,
    dry_run: bool,
) -> Result<()> {
    let config = load_pipeline_file(pipeline_path)?;
    let predicate = filter.into_predicate(&config);
    let command = Command::Replay { predicate: predicate.clone(), fixes, dry_run };
    let report: ReplayReport = submit_command(options, &config, command).await?;
    let format_text = || format_replay_report(&report, dry_run);
    print_matches(options, &report.counts, report.counts.found, MatchScope::PendingOnly, &predicate, format_text);
    Ok(())
}

async fn discard_records(
    options: &GlobalOptions,
    pipeline_path: &Path,
    filter: DlqFilterArgs,
    dry_run: bool,
) -> Result<()> {
    let config = load_pipeline_file(pipeline_path)?;
    let predicate = filter.into_predicate(&config);
    let command = Command::Discard { predicate: predicate.clone(), dry_run };
    let record_count: u64 = submit_command(options, &config, command).await?;
    let verb = if dry_run { "Would discard" } else { "Discarded" };
    let format_text = || format!("{verb} {} dead letters.", format_count(record_count));
    let result = json!({"discarded": record_count});
    print_matches(options, &result, record_count, MatchScope::PendingOnly, &predicate, format_text);
    Ok(())
}

async fn delete_expired_records(
    options: &GlobalOptions,
    pipeline_path: &Path,
    as_of: NaiveDate,
    dry_run: bool,
) -> Result<()> {
    let config = load_pipeline_file(pipeline_path)?;
    let record_count: u64 = submit_command(options, &config, Command::Cleanup { as_of, dry_run }).await?;
    let verb = if dry_run { "Would delete" } else { "Deleted" };
    let retention_days = config.dlq.retention_days;
    print_result(options, &json!({"deleted": record_count}), || {
        let count = format_count(record_count);
        format!("{verb} {count} replayed or discarded dead letters that are over {retention_days} days old.")
    });
    Ok(())
}

/// Prints `result`. If `match_count` is 0, says so on standard error, because `predicate` is then often mistyped.
fn print_matches(
    options: &GlobalOptions,
    result: &impl Serialize,
    match_count: u64,
    scope: MatchScope,
    predicate: &DlqPredicate,
    format_text: impl FnOnce() -> String,
) {
    if match_count > 0 || options.json {
        print_result(options, result, format_text);
    }
    if match_count == 0 {
        print_stderr(&format_no_match(scope, predicate));
    }
}
