//! Runs the command that a request names.

use cupel_common::config::PipelineFile;
use cupel_common::dlq::DlqPredicate;
use cupel_common::summary::JobStatus;
use cupel_common::{ErrorKind, Result};
use cupel_pipeline::{JobContext, JobListener, commands, mask_error};
use cupel_proto::request::{Command, Job, JobsCommand, Request};
use serde::Serialize;
use serde_json::Value;

use crate::job::JobHandle;

/// Blocks until the job has ended, and returns its result as JSON.
pub fn execute_job(job: &JobHandle, request: Request) -> Result<Value> {
    let (pipeline, run_id) = match &request.job {
        Job::Pipeline(config, Command::Run(options)) => (config.name.as_str(), options.run_id.as_ref()),
        Job::Pipeline(config, _) => (config.name.as_str(), None),
        _ => ("", None),
    };
    let run_id = run_id.unwrap_or(&job.id).clone();
    let _span = tracing::info_span!("job", pipeline, run_id).entered();
    tracing::info!(job = job.id, "job started");
    let context = job.create_context(&request, run_id);
    let report_wait = |other_id: &str| job.on_warning(format!("waiting for the job {other_id} of this pipeline"));
    let result = job.cluster.job_queue.wait_until_runnable(&job.id, report_wait).and_then(|()| match request.job {
        Job::Jobs(command) => execute_jobs_command(job, command),
        Job::Generate(directory, workload) => to_json(commands::generate_workload(&context, &directory, &workload)),
        Job::Pipeline(config, command) => {
            let changes_dlq = matches!(
                command,
                Command::Run(_)
                    | Command::Replay { .. }
                    | Command::Discard { .. }
                    | Command::Erase(_)
                    | Command::Rollback(_)
            );
            let output =
                execute_command(job, &context, &config, command).map_err(|error| mask_error(&config, error))?;
            if changes_dlq && job.cluster.options.is_monitored {
                update_dlq_metrics(job, &context, &config);
            }
            Ok(output)
        }
    });
    // The message of an `Invalid` error may quote row data, so it is not logged.
    let error = match &result {
        Ok(_) => None,
        Err(error) if error.kind == ErrorKind::Invalid => Some("refused"),
        Err(error) => Some(error.message.as_str()),
    };
    tracing::info!(error, "job ended");
    result
}

fn to_json(result: Result<impl Serialize>) -> Result<Value> {
    Ok(serde_json::to_value(result?)?)
}

fn execute_command(job: &JobHandle, context: &JobContext, config: &PipelineFile, command: Command) -> Result<Value> {
    match command {
        Command::Check => to_json(commands::check_pipeline(context, config)),
        Command::Run(options) => {
            let report = commands::run_pipeline(context, config, &options)?;
            // A repeated run id returns an earlier summary, which the metrics have counted.
            if !report.is_repeated {
                job.cluster.metrics.record_run(&report.summary);
            }
            job.cluster.job_queue.update_status(&job.id, |status| status.summary = Some(report.summary.clone()));
            to_json(Ok(report))
        }
        Command::Index => to_json(commands::build_key_index(context, config)),
        Command::DlqSummary(predicate) => to_json(commands::summarize_dlq(context, config, &predicate)),
        Command::DlqShow { predicate, limit, reveals } => {
            to_json(commands::show_dlq_records(context, config, &predicate, limit, reveals))
        }
        Command::Replay { predicate, fixes, dry_run } => {
            to_json(commands::replay_dlq_records(context, config, predicate, &fixes, dry_run))
        }
        Command::Discard { predicate, dry_run } => {
            to_json(commands::discard_dlq_records(context, config, predicate, dry_run))
        }
        Command::Cleanup { as_of, dry_run } => to_json(commands::clean_up_dlq(context, config, as_of, dry_run)),
        Command::Report => to_json(commands::render_report(context, config)),
        Command::Schema(options) => to_json(commands::apply_schema(context, config, &options)),
        Command::SchemaHistory => to_json(commands::list_schema_history(context, config)),
        Command::Land(date) => to_json(commands::land_source(context, config, date)),
        Command::Init { detects_format, adopts_silver, date } => {
            to_json(commands::draft_pipeline(context, config, detects_format, adopts_silver, date))
        }
        Command::Sql(options) => to_json(commands::run_query(context, config, &options)),
        Command::Maintain(options) => to_json(commands::maintain_tables(context, config, &options)),
        Command::Verify => to_json(commands::verify_tables(context, config)),
        Command::Erase(options) => to_json(commands::erase_values(context, config, &options)),
        Command::History => to_json(commands::list_history(context, config)),
        Command::Rollback(options) => to_json(commands::roll_back_run(context, config, &options)),
        Command::ShowOffsets => to_json(commands::show_offsets(context, config)),
        Command::ResetOffsets(target) => to_json(commands::reset_offsets(context, config, target)),
    }
}

/// Leaves the metrics unchanged if the DLQ can't be read.
fn update_dlq_metrics(job: &JobHandle, context: &JobContext, config: &PipelineFile) {
    let predicate = DlqPredicate { pipeline: config.name.clone(), ..DlqPredicate::default() };
    if let Ok(summary) = commands::summarize_dlq(context, config, &predicate) {
        job.cluster.metrics.record_dlq_backlog(&config.name, &summary);
    }
}

fn execute_jobs_command(job: &JobHandle, command: JobsCommand) -> Result<Value> {
    let job_queue = &job.cluster.job_queue;
    match command {
        JobsCommand::List => to_json(Ok(job_queue.list_jobs())),
        JobsCommand::Status { id, wait: false } => to_json(job_queue.get_status(&id)),
        JobsCommand::Status { id, wait: true } => to_json(wait_for_job(job, &id)),
        JobsCommand::Cancel(id) => {
            job_queue.cancel_job(&id)?;
            to_json(wait_for_job(job, &id))
        }
    }
}

/// Forwards the progress of the job `other_id` until it ends, or until the client of `job` disconnects.
fn wait_for_job(job: &JobHandle, other_id: &str) -> Result<JobStatus> {
    loop {
        let status = job.cluster.job_queue.get_status(other_id)?;
        if status.state.has_ended() || job.cancellation.is_cancelled() {
            return Ok(status);
        }
        if let Some(progress) = status.progress {
            job.on_progress(progress);
        }
        job.cluster.job_queue.wait_for_change();
    }
}
