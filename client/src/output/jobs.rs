//! Formats the results of `cupel jobs`.

use std::slice;

use console::style;
use cupel_common::summary::{JobStatus, compute_ratio, get_serde_name};
use cupel_common::text::escape_for_display;

use super::run::format_run_line;

pub fn format_job_list(jobs: &[JobStatus]) -> String {
    if jobs.is_empty() {
        return "The cluster has had no job.".to_owned();
    }
    let header = format!("{:24}  {:9}  {:>8}  {:14}  pipeline", "job", "state", "seconds", "command");
    let mut lines = vec![style(header).dim().to_string()];
    lines.extend(jobs.iter().map(format_job_row));
    lines.join("\n")
}

pub fn format_job_status(job: &JobStatus) -> String {
    let mut lines = vec![format_job_list(slice::from_ref(job))];
    if let Some(run) = &job.summary {
        lines.push(format_run_line(run));
    }
    for warning in &job.warnings {
        lines.push(format!("warning: {}", escape_for_display(warning)));
    }
    if let Some(error) = &job.error {
        lines.push(format!("error: {}", escape_for_display(&error.message)));
    }
    lines.join("\n")
}

fn format_job_row(job: &JobStatus) -> String {
    format!(
        "{:24}  {:9}  {:>8.1}  {:14}  {:20}  {}",
        job.id,
        get_serde_name(job.state),
        job.seconds,
        job.command,
        escape_for_display(&job.pipeline),
        format_progress_or_outcome(job)
    )
}

fn format_progress_or_outcome(job: &JobStatus) -> String {
    match (&job.progress, &job.summary) {
        (Some(progress), _) => {
            format!("{} {:.0}%", progress.stage, 100.0 * compute_ratio(progress.done, progress.total))
        }
        (None, Some(run)) => format!("{}, {}", get_serde_name(run.status), get_serde_name(run.alert)),
        (None, None) => String::new(),
    }
}
