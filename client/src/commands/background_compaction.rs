//! Compacts the small files and indexes of a watcher's commits, and trims their history. It runs beside the next
//! batches, so that it delays none of them.

use std::time::{Duration, Instant};

use cupel_common::config::PipelineFile;
use cupel_common::options::MaintainOptions;
use cupel_common::{Error, Result};
use cupel_proto::request::{Command, Job};
use tokio::task::JoinSet;

use crate::submit::Client;

const COMMITS_PER_COMPACTION: u32 = 8;
/// Finding the expired history lists a table's whole log.
const HISTORY_EXPIRY_INTERVAL: Duration = Duration::from_hours(1);

/// Dropping it cancels the running compaction.
#[derive(Default)]
pub struct BackgroundCompaction {
    /// It has at most one job.
    jobs: JoinSet<Result<()>>,
    /// Since the start of the last compaction.
    commit_count: u32,
    last_expiry_time: Option<Instant>,
}

impl BackgroundCompaction {
    /// Starts a compaction if one is due and none is running. Returns the error of one that has failed.
    pub fn record_commit(&mut self, client: &Client, config: &PipelineFile) -> Option<Error> {
        let last_result = self.jobs.try_join_next();
        self.commit_count += 1;
        if self.commit_count >= COMMITS_PER_COMPACTION && self.jobs.is_empty() {
            self.commit_count = 0;
            self.last_expiry_time.take_if(|time| time.elapsed() >= HISTORY_EXPIRY_INTERVAL);
            let expires_history = self.last_expiry_time.is_none();
            self.last_expiry_time.get_or_insert_with(Instant::now);
            let command = Command::Maintain(MaintainOptions {
                is_incremental: true,
                expires_history,
                ..MaintainOptions::default()
            });
            self.jobs.spawn(client.create_background_job(Job::Pipeline(Box::new(config.clone()), command)));
        }
        let error = last_result?.map_err(Error::failed).flatten().err()?;
        Some(Error::failed(format!("the background compaction failed: {error}")))
    }

    /// Waits for the running compaction. If the client is cancelled, that is only the job's cleanup.
    pub async fn finish(mut self) {
        self.jobs.join_next().await;
    }
}
