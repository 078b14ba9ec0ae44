//! `cupel run`: merges the source's new records into silver, one transaction for each batch.

mod batch;
mod summary;

use std::time::Instant;

use cupel_common::Result;
use cupel_common::config::PipelineFile;
use cupel_common::options::RunOptions;
use cupel_common::summary::{RunReport, RunStatus};
use cupel_source::{Backlog, create_source};

use self::batch::{BatchRequest, BatchResult, run_batch};
use crate::context::JobContext;
use crate::reporting::{RecordMasker, load_run_summaries};
use crate::transaction::{TransactionOptions, run_transaction};

pub fn run_pipeline(context: &JobContext, config: &PipelineFile, options: &RunOptions) -> Result<RunReport> {
    let transaction_options = TransactionOptions { dry_run: options.dry_run, accepts_lost_state: options.reprocess };
    let run_next_batch = |backlog: Option<&Backlog>| {
        let start_time = if backlog.is_none() { context.start_time } else { Instant::now() };
        run_transaction(context, config, transaction_options, |transaction| {
            let state_directory = transaction.state.directory.clone();
            let source = create_source(context.create_source_context(config, &state_directory));
            run_batch(transaction, BatchRequest { source: &*source, options, backlog, start_time })
        })
    };

    let BatchResult { mut report, mut backlog } = run_next_batch(None)?;
    while !backlog.is_empty() && report.summary.status == RunStatus::Committed {
        let result = run_next_batch(Some(&backlog))?;
        report.summary.add_batch(result.report.summary);
        for (reason, sample) in result.report.samples {
            report.samples.entry(reason).or_insert(sample);
        }
        backlog = result.backlog;
    }
    if let Some(mut masker) = RecordMasker::new(config)? {
        masker.mask_samples(&mut report.samples);
    }
    match &options.run_id {
        Some(run_id) if report.summary.status == RunStatus::NothingNew => {
            Ok(find_earlier_run(context, config, run_id)?.unwrap_or(report))
        }
        _ => Ok(report),
    }
}

/// Returns the report of a committed run with `run_id`, so that a scheduler's retry sees what the first try did.
fn find_earlier_run(context: &JobContext, config: &PipelineFile, run_id: &str) -> Result<Option<RunReport>> {
    let runs_table = context.open_table(config, &config.runs_url()?)?;
    let summaries = load_run_summaries(&context.storage, &runs_table, &config.name, Some(run_id))?;
    let mut committed = summaries.into_iter().filter(|summary| summary.status == RunStatus::Committed);
    let summary = match config.source.max_batch_bytes {
        Some(_) => committed.reduce(|mut total, batch| {
            total.add_batch(batch);
            total
        }),
        None => committed.next_back(),
    };
    Ok(summary.map(|summary| RunReport { summary, is_repeated: true, ..RunReport::default() }))
}
