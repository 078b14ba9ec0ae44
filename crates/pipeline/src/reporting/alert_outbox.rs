//! Delivers each alert at least once. An alert is a file for each channel, in the pipeline's state, until that channel
//! has accepted it. Receivers can deduplicate on its id.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use cupel_common::Result;
use cupel_common::config::PipelineFile;
use cupel_common::summary::get_serde_name;
use cupel_storage::{join_url, not_found_as_none, try_par_map};
use serde::{Deserialize, Serialize};
use url::Url;
use xxhash_rust::xxh3::xxh3_64;

use super::alert_message::{AlertMessage, is_alert_due};
use super::alert_sender::send_alert;
use crate::context::JobContext;
use crate::state::{RunRecord, StateStore, TransactionId, load_versioned, save_versioned};

/// How many alerts one job sends to a channel.
const MAX_BATCH_SIZE: usize = 100;
/// After a failed delivery, the idle polls of a watcher send nothing for this long.
const IDLE_RETRY_INTERVAL: Duration = Duration::from_secs(30);
/// The directories from that of the alerts up to the table's own.
const DIRECTORY_DEPTH: usize = 4;

#[derive(Serialize, Deserialize)]
struct PendingAlert {
    id: String,
    run: RunRecord,
}

pub struct AlertOutbox<'a> {
    context: &'a JobContext,
    config: &'a PipelineFile,
    directory: Url,
}

impl<'a> AlertOutbox<'a> {
    pub fn new(context: &'a JobContext, config: &'a PipelineFile, state: &StateStore) -> Self {
        Self { context, config, directory: join_url(&state.directory, "alerts") }
    }

    /// Stores the alert that `run` calls for, if any.
    pub fn enqueue(&self, run: &RunRecord, transaction_id: TransactionId) -> Result<()> {
        if !is_alert_due(run) {
            return Ok(());
        }
        let id = format!("{:016x}{transaction_id}", xxh3_64(run.summary.pipeline.as_bytes()));
        let alert = PendingAlert { id, run: RunRecord { files: Vec::new(), ..run.clone() } };
        for channel_index in 0..self.config.alerts.channels.len() {
            let url = join_url(&self.directory, &format!("{transaction_id}.{channel_index}"));
            save_versioned(&self.context.storage, &url, &alert)?;
        }
        Ok(())
    }

    /// Sends the pending alerts, oldest first. A failure is only a warning, since the next run tries again.
    pub fn send_pending(&self) {
        if self.config.alerts.channels.is_empty() {
            return;
        }
        let is_delivered = self.send_to_all_channels().unwrap_or_else(|error| {
            self.context.warn(format!("the pending alerts were not sent, and the next run tries again: {error}"));
            false
        });
        let mut failure_times = self.context.coordinator.lock_alert_failure_times();
        failure_times.retain(|_, time| time.elapsed() < IDLE_RETRY_INTERVAL);
        if !is_delivered {
            failure_times.insert(self.directory.clone(), Instant::now());
        }
    }

    /// Like [`Self::send_pending`], for a run that found no input.
    pub fn retry_pending(&self) {
        let failure_time = self.context.coordinator.lock_alert_failure_times().get(&self.directory).copied();
        if failure_time.is_none_or(|time| time.elapsed() >= IDLE_RETRY_INTERVAL) {
            self.send_pending();
        }
    }

    /// Returns whether every alert was delivered.
    fn send_to_all_channels(&self) -> Result<bool> {
        let storage = &self.context.storage;
        let files = storage.list(&self.directory, &|_, _| true)?.unwrap_or_default();
        let names: BTreeSet<String> = files.into_iter().map(|file| file.name).collect();
        let channel_indexes = Vec::from_iter(0..self.config.alerts.channels.len());
        let results = try_par_map(&channel_indexes, |&channel_index| {
            let suffix = format!(".{channel_index}");
            let channel_names = names.iter().filter(|name| name.ends_with(&suffix));
            let urls = Vec::from_iter(channel_names.map(|name| join_url(&self.directory, name)));
            self.send_to_channel(channel_index, &urls[urls.len().saturating_sub(MAX_BATCH_SIZE)..])
        })?;
        // A first run that is aborted leaves no directory behind.
        storage.remove_empty_directories(&self.directory, DIRECTORY_DEPTH);
        Ok(!results.contains(&false))
    }

    fn send_to_channel(&self, channel_index: usize, alert_urls: &[Url]) -> Result<bool> {
        let storage = &self.context.storage;
        let channel = &self.config.alerts.channels[channel_index];
        let mut is_delivered = true;
        for url in alert_urls {
            let Some(PendingAlert { id, run }) = not_found_as_none(load_versioned(storage, url))? else { continue };
            let body = AlertMessage::new(self.config, &id, &run).build_request_body(channel);
            let Err(failure) = storage.runtime().block_on(storage.run_until_cancelled(send_alert(channel, body)))?
            else {
                storage.delete_file(url)?;
                continue;
            };
            if is_delivered {
                self.context.warn(format!(
                    "the alert didn't reach alerts.channels[{channel_index}] ({}): {}. The next run sends it again",
                    get_serde_name(channel.service),
                    failure.cause
                ));
            }
            is_delivered = false;
            if failure.is_retryable {
                break;
            }
        }
        Ok(is_delivered)
    }
}
