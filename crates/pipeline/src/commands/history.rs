//! `cupel history`, and the selection of an earlier version of silver.

use std::collections::HashMap;

use chrono::DateTime;
use cupel_common::config::PipelineFile;
use cupel_common::options::TimeTravel;
use cupel_common::summary::HistoryEntry;
use cupel_common::{Error, ErrorKind, Result};
use cupel_storage::display_url;
use cupel_table::{CommitSummary, Table};

use crate::context::JobContext;
use crate::reporting::load_run_summaries;
use crate::state::parse_run_id;

/// Returns silver's retained versions, the newest first.
pub fn list_history(context: &JobContext, config: &PipelineFile) -> Result<Vec<HistoryEntry>> {
    let runs =
        load_run_summaries(&context.storage, &context.open_table(config, &config.runs_url()?)?, &config.name, None)?;
    let counts: HashMap<_, _> = runs.iter().map(|run| ((run.silver_version, run.run_id.as_str()), run.rows)).collect();
    let describe_commit = |commit: CommitSummary| {
        let run_id = parse_run_id(&commit.description);
        let operation = match (run_id, commit.description.strip_prefix("cupel: ")) {
            (Some(_), _) => "run",
            (None, Some(operation)) => operation,
            (None, None) => &commit.operation,
        };
        HistoryEntry {
            version: commit.version,
            committed_at: DateTime::from_timestamp_millis(commit.timestamp_millis).unwrap_or_default(),
            operation: operation.to_owned(),
            run_id: run_id.map(str::to_owned),
            rows: run_id.and_then(|run_id| counts.get(&(Some(commit.version), run_id)).copied()),
        }
    };
    Ok(context
        .open_table(config, &config.silver_url()?)?
        .list_commits(0)?
        .into_iter()
        .rev()
        .map(describe_commit)
        .collect())
}

pub fn travel_in_time(table: &Table, target: TimeTravel) -> Result<Table> {
    let url = display_url(table.url());
    let version = match target {
        TimeTravel::Version(version) => version,
        TimeTravel::AsOf(time) => {
            let commits = table.list_commits(0)?;
            let commit = commits.iter().rfind(|commit| commit.timestamp_millis <= time.timestamp_millis());
            commit
                .ok_or_else(|| Error::invalid(format!("--as-of: {url} has no version from {time} or earlier")))?
                .version
        }
    };
    table.load_version(version).map_err(|error| match error.kind {
        ErrorKind::Transient | ErrorKind::Cancelled => error,
        _ => Error::invalid(format!("can't read version {version} of {url}; see `cupel history`: {error}")),
    })
}
