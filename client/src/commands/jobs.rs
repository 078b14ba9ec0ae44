//! `cupel jobs`.

use cupel_common::Result;
use cupel_common::summary::{JobState, JobStatus};
use cupel_proto::request::{Job, JobsCommand};

use super::exit_code::SUCCESS;
use crate::cli::{self, GlobalOptions};
use crate::output::jobs::{format_job_list, format_job_status};
use crate::output::terminal::print_result;
use crate::submit::{require_remote_cluster, submit_job};

pub async fn execute_jobs(options: &GlobalOptions, command: cli::JobsCommand) -> Result<u8> {
    require_remote_cluster(options, "`cupel jobs`")?;
    match command {
        cli::JobsCommand::List => {
            let jobs: Vec<JobStatus> = submit_job(options, Job::Jobs(JobsCommand::List)).await?;
            print_result(options, &jobs, || format_job_list(&jobs));
            Ok(SUCCESS)
        }
        cli::JobsCommand::Status { id, wait } => {
            let job = fetch_and_print_status(options, JobsCommand::Status { id, wait }).await?;
            Ok(if wait { get_job_exit_code(&job) } else { SUCCESS })
        }
        cli::JobsCommand::Cancel { id } => {
            fetch_and_print_status(options, JobsCommand::Cancel(id)).await?;
            Ok(SUCCESS)
        }
    }
}

async fn fetch_and_print_status(options: &GlobalOptions, command: JobsCommand) -> Result<JobStatus> {
    let job: JobStatus = submit_job(options, Job::Jobs(command)).await?;
    print_result(options, &job, || format_job_status(&job));
    Ok(job)
}

fn get_job_exit_code(job: &JobStatus) -> u8 {
    match (&job.error, &job.summary) {
        (Some(error), _) => error.exit_code(),
        (None, Some(run)) => run.exit_code(),
        (None, None) => u8::from(job.state != JobState::Done),
    }
}
