//! The status of unfinished and recently ended jobs. The transactions of one pipeline run in order of submission.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use chrono::Utc;
use cupel_common::summary::{JobState, JobStatus, RunStatus};
use cupel_common::{Error, Result};
use cupel_proto::request::{Command, Job};
use tokio_util::sync::CancellationToken;

const MAX_RETAINED_JOBS: usize = 1000;
/// Each unfinished job occupies a thread.
const MAX_UNFINISHED_JOBS: usize = 200;
const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct JobQueue {
    /// In order of submission.
    entries: Mutex<VecDeque<JobEntry>>,
    job_ended: Condvar,
}

struct JobEntry {
    status: JobStatus,
    /// Jobs with the same key run one at a time. A job without a key never waits.
    concurrency_key: Option<String>,
    cancellation: CancellationToken,
    is_detached: bool,
    submit_time: Instant,
}

impl JobEntry {
    fn get_current_status(&self) -> JobStatus {
        let seconds = if self.has_ended() { self.status.seconds } else { self.submit_time.elapsed().as_secs_f64() };
        JobStatus { seconds, ..self.status.clone() }
    }

    fn has_ended(&self) -> bool {
        self.status.state.has_ended()
    }

    fn blocks_job(&self, later_entry: &Self) -> bool {
        self.concurrency_key.is_some() && self.concurrency_key == later_entry.concurrency_key && !self.has_ended()
    }
}

impl JobQueue {
    /// Adds `job` in the state `Queued`. A [`Job::Jobs`] only inspects the queue, and is not added.
    pub fn enqueue_job(&self, id: &str, job: &Job, cancellation: CancellationToken, is_detached: bool) -> Result<()> {
        let (pipeline_name, command_name) = match job {
            Job::Pipeline(config, command) => (config.name.as_str(), get_command_name(command)),
            Job::Generate(..) => ("", "generate"),
            Job::Jobs(_) => return Ok(()),
        };
        let concurrency_key = build_concurrency_key(job)?;
        let mut entries = self.lock_entries();
        if entries.iter().filter(|entry| !entry.has_ended()).count() >= MAX_UNFINISHED_JOBS {
            return Err(Error::failed(format!(
                "the cluster already has {MAX_UNFINISHED_JOBS} unfinished jobs; see `cupel jobs list`"
            )));
        }
        let status = JobStatus {
            id: id.to_owned(),
            pipeline: pipeline_name.to_owned(),
            command: command_name.to_owned(),
            state: JobState::Queued,
            submitted_at: Utc::now(),
            seconds: 0.0,
            progress: None,
            warnings: Vec::new(),
            error: None,
            summary: None,
        };
        entries.push_back(JobEntry { status, concurrency_key, cancellation, is_detached, submit_time: Instant::now() });
        Ok(())
    }

    /// Blocks until every earlier job with the same concurrency key has ended, and then marks the job `id` as running.
    /// Calls `on_wait` once with the id of each job that it waits for.
    pub fn wait_until_runnable(&self, id: &str, mut on_wait: impl FnMut(&str)) -> Result<()> {
        let mut reported_id = None;
        loop {
            let mut entries = self.lock_entries();
            let Some(index) = entries.iter().position(|entry| entry.status.id == id) else { return Ok(()) };
            if entries[index].cancellation.is_cancelled() {
                return Err(Error::cancelled());
            }
            let Some(blocking_entry) = entries.range(..index).rfind(|entry| entry.blocks_job(&entries[index])) else {
                entries[index].status.state = JobState::Running;
                return Ok(());
            };
            let blocking_id = blocking_entry.status.id.clone();
            drop(self.job_ended.wait_timeout(entries, POLL_INTERVAL));
            if reported_id.as_ref() != Some(&blocking_id) {
                on_wait(&blocking_id);
                reported_id = Some(blocking_id);
            }
        }
    }

    pub fn update_status(&self, id: &str, update: impl FnOnce(&mut JobStatus)) {
        if let Some(entry) = self.lock_entries().iter_mut().rfind(|entry| entry.status.id == id) {
            update(&mut entry.status);
        }
    }

    /// Marks the job `id` as ended. Returns its final state, or `None` if it is not in the queue.
    pub fn finish_job(&self, id: &str, error: Option<&Error>) -> Option<JobState> {
        let mut entries = self.lock_entries();
        let index = entries.iter().rposition(|entry| entry.status.id == id)?;
        let entry = &mut entries[index];
        let state = match error {
            None => JobState::Done,
            Some(_) if entry.cancellation.is_cancelled() => JobState::Cancelled,
            Some(_) => JobState::Failed,
        };
        entry.status = JobStatus { state, error: error.cloned(), progress: None, ..entry.get_current_status() };
        // The empty runs of `cupel run --watch` would otherwise evict every other job.
        let is_empty_run = entry.status.summary.as_ref().is_some_and(|run| run.status == RunStatus::NothingNew);
        if is_empty_run && !entry.is_detached {
            entries.remove(index);
        }
        if entries.len() > MAX_RETAINED_JOBS
            && let Some(oldest_index) = entries.iter().position(JobEntry::has_ended)
        {
            entries.remove(oldest_index);
        }
        self.job_ended.notify_all();
        Some(state)
    }

    pub fn list_jobs(&self) -> Vec<JobStatus> {
        self.lock_entries().iter().map(JobEntry::get_current_status).collect()
    }

    pub fn get_status(&self, id: &str) -> Result<JobStatus> {
        Ok(find_entry(&self.lock_entries(), id)?.get_current_status())
    }

    pub fn cancel_job(&self, id: &str) -> Result<()> {
        find_entry(&self.lock_entries(), id)?.cancellation.cancel();
        Ok(())
    }

    /// Blocks until a job ends, for at most [`POLL_INTERVAL`].
    pub fn wait_for_change(&self) {
        drop(self.job_ended.wait_timeout(self.lock_entries(), POLL_INTERVAL));
    }

    fn lock_entries(&self) -> MutexGuard<'_, VecDeque<JobEntry>> {
        self.entries.lock().expect("the lock is not poisoned")
    }
}

fn find_entry<'a>(entries: &'a VecDeque<JobEntry>, id: &str) -> Result<&'a JobEntry> {
    entries.iter().rfind(|entry| entry.status.id == id).ok_or_else(|| {
        Error::invalid(format!(
            "no job has the id `{id}`; the scheduler keeps the last {MAX_RETAINED_JOBS} jobs until it restarts"
        ))
    })
}

fn build_concurrency_key(job: &Job) -> Result<Option<String>> {
    match job {
        Job::Pipeline(config, command) if is_pipeline_transaction(command) => {
            Ok(Some(format!("{} {}", config.silver_url()?, config.name)))
        }
        _ => Ok(None),
    }
}

fn is_pipeline_transaction(command: &Command) -> bool {
    match command {
        Command::Run(options) => !options.dry_run,
        Command::Schema(options) => !options.dry_run,
        Command::Replay { dry_run, .. } | Command::Discard { dry_run, .. } | Command::Cleanup { dry_run, .. } => {
            !dry_run
        }
        Command::Erase(options) => !options.dry_run,
        Command::Rollback(options) => !options.dry_run,
        Command::Land(_) | Command::ResetOffsets(_) => true,
        Command::Check
        | Command::Index
        | Command::DlqSummary(_)
        | Command::DlqShow { .. }
        | Command::History
        | Command::Report
        | Command::SchemaHistory
        | Command::ShowOffsets
        | Command::Init { .. }
        | Command::Sql(_)
        | Command::Maintain(_)
        | Command::Verify => false,
    }
}

/// Returns the name of `command` on the command line.
fn get_command_name(command: &Command) -> &'static str {
    match command {
        Command::Run(_) => "run",
        Command::Replay { .. } => "dlq replay",
        Command::Discard { .. } => "dlq discard",
        Command::Cleanup { .. } => "dlq cleanup",
        Command::Schema(options) if options.dry_run => "schema diff",
        Command::Schema(_) => "schema apply",
        Command::Land(_) => "land",
        Command::Check => "check",
        Command::Index => "index",
        Command::DlqSummary(_) => "dlq summary",
        Command::DlqShow { .. } => "dlq show",
        Command::Report => "report",
        Command::SchemaHistory => "schema history",
        Command::Init { .. } => "init",
        Command::Sql(_) => "sql",
        Command::Maintain(_) => "maintain",
        Command::Erase(_) => "erase",
        Command::History => "history",
        Command::Rollback(_) => "rollback",
        Command::Verify => "verify",
        Command::ShowOffsets => "offsets show",
        Command::ResetOffsets(_) => "offsets reset",
    }
}
