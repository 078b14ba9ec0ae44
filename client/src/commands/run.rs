//! `cupel run`: once, detached, or repeatedly with `--watch`.

use std::ffi::c_long;
use std::time::Duration;

use cupel_common::config::PipelineFile;
use cupel_common::options::RunOptions;
use cupel_common::summary::{RunReport, RunStatus};
use cupel_common::text::to_terminal_json;
use cupel_common::{Error, ErrorKind, Result};
use cupel_proto::request::{Command, Job};
use mimalloc::sys::mi_option_purge_delay;
use serde_json::Value;
use tokio::time::{MissedTickBehavior, interval};

use super::background_compaction::BackgroundCompaction;
use super::exit_code::SUCCESS;
use crate::cli::{GlobalOptions, RunArgs};
use crate::environment::{load_pipeline_file, resolve_date};
use crate::output::run::{format_run_line, format_run_report, print_abort_reason};
use crate::output::terminal::{print_error, print_result, print_stdout};
use crate::submit::{Client, require_remote_cluster};

/// After a run that reads fewer rows, a watcher returns freed memory to the operating system at once.
const SMALL_RUN_ROW_COUNT: u64 = 100_000;

pub async fn execute_run(options: &GlobalOptions, args: RunArgs) -> Result<u8> {
    let config = load_pipeline_file(&args.pipeline)?;
    if args.detach {
        require_remote_cluster(options, "--detach")?;
    }
    let mut client = Client::connect(options).await?;
    let result = match args.watch {
        Some(poll_interval) => watch_source(options, &mut client, &config, &args, poll_interval).await,
        None if args.detach => run_detached(options, &mut client, &config, &args).await,
        None => run_once(options, &mut client, &config, &args).await,
    };
    client.close().await;
    result
}

fn build_run_job(config: &PipelineFile, args: &RunArgs) -> Job {
    let run_options = RunOptions {
        date: resolve_date(args.date),
        run_id: args.run_id.clone(),
        dry_run: args.dry_run,
        force: args.force,
        reprocess: args.reprocess,
    };
    Job::Pipeline(Box::new(config.clone()), Command::Run(run_options))
}

async fn run_once(options: &GlobalOptions, client: &mut Client, config: &PipelineFile, args: &RunArgs) -> Result<u8> {
    let report: RunReport = client.submit_job(build_run_job(config, args)).await?;
    print_result(options, &report.summary, || format_run_report(&report, &args.pipeline));
    print_abort_reason(&report);
    Ok(report.summary.exit_code())
}

async fn run_detached(
    options: &GlobalOptions,
    client: &mut Client,
    config: &PipelineFile,
    args: &RunArgs,
) -> Result<u8> {
    client.detaches_jobs = true;
    let response: Value = client.submit_job(build_run_job(config, args)).await?;
    let id = response["job"].as_str().unwrap_or_default();
    print_result(options, &response, || format!("Submitted {id}. Follow it with: cupel jobs status {id} --wait"));
    Ok(SUCCESS)
}

/// Runs the pipeline every `poll_interval`. Returns on cancellation, on an `Invalid` error or on an aborted run, since
/// retrying can't resolve those.
async fn watch_source(
    options: &GlobalOptions,
    client: &mut Client,
    config: &PipelineFile,
    args: &RunArgs,
    poll_interval: Duration,
) -> Result<u8> {
    client.execution_options.is_watcher = true;
    let mut timer = interval(poll_interval);
    timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let default_purge_delay = mimalloc::option_get(mi_option_purge_delay);
    let mut printer = WatchPrinter::start(options.json);
    let mut compaction = BackgroundCompaction::default();
    let result = loop {
        client.cancellation.run_until_cancelled(timer.tick()).await;
        if client.cancellation.is_cancelled() {
            break Ok(SUCCESS);
        }
        match client.submit_job::<RunReport>(build_run_job(config, args)).await {
            Err(error) if error.kind == ErrorKind::Invalid => break Err(error),
            Err(_) if client.cancellation.is_cancelled() => {}
            Err(error) => printer.print_failure(error),
            Ok(report) if report.summary.status == RunStatus::NothingNew => printer.last_error_message = None,
            Ok(report) => {
                printer.print_run(&report);
                set_purge_delay(report.summary.rows.read, default_purge_delay);
                if report.summary.stopped_by.is_some() {
                    break Ok(report.summary.exit_code());
                }
                if let Some(error) = compaction.record_commit(client, config) {
                    printer.print_failure(error);
                }
            }
        }
    };
    compaction.finish().await;
    printer.finish_output();
    result
}

/// Over many small runs, the allocator accumulates freed pages unless it purges them at once. Purging at once would
/// slow a large run by a third.
fn set_purge_delay(last_row_count: u64, default_purge_delay: c_long) {
    let purge_delay = if last_row_count < SMALL_RUN_ROW_COUNT { 0 } else { default_purge_delay };
    mimalloc::option_set(mi_option_purge_delay, purge_delay);
}

/// Prints one line for each run of a watcher. With `--json`, the lines together form one JSON array.
struct WatchPrinter {
    is_json: bool,
    has_printed_run: bool,
    last_error_message: Option<String>,
}

impl WatchPrinter {
    fn start(is_json: bool) -> Self {
        if is_json {
            print_stdout("[");
        }
        Self { is_json, has_printed_run: false, last_error_message: None }
    }

    fn print_run(&mut self, report: &RunReport) {
        if self.is_json {
            let separator = if self.has_printed_run { "," } else { "" };
            print_stdout(&format!("{separator}{}", to_terminal_json(&report.summary)));
        } else {
            print_stdout(&format_run_line(&report.summary));
        }
        print_abort_reason(report);
        self.has_printed_run = true;
        self.last_error_message = None;
    }

    /// Prints nothing if the previous run failed with the same message.
    fn print_failure(&mut self, error: Error) {
        if self.last_error_message.as_ref() != Some(&error.message) {
            print_error(&Error::failed(format!("{error}. Still watching")));
            self.last_error_message = Some(error.message);
        }
    }

    fn finish_output(self) {
        if self.is_json {
            print_stdout("]");
        }
    }
}
