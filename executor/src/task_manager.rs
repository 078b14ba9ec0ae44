//! Runs each task under a lease from the coordinator, and reports its progress and its result.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use cupel_common::{Error, Result};
use cupel_dedup::bloom_filter::BloomFilter;
use cupel_engine::stage_exec::StageDefinition;
use cupel_engine::staging::{Staging, StagingArea};
use cupel_engine::{ExecutorServices, TaskContext, stages};
use cupel_proto::task_report::Outcome;
use cupel_proto::{TaskReport, Transport};
use cupel_storage::{CredentialCache, Storage, display_url};
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;
use url::Url;
use uuid::Uuid;

use crate::broadcast::{fetch_filter, publish_partial_filter};
use crate::priority::run_at_low_priority;
use crate::staging::{AreaDirectory, StagingAreas};

/// Short enough for a smooth progress bar, and far shorter than the scheduler's `LEASE_TIMEOUT`.
const REPORT_INTERVAL: Duration = Duration::from_millis(200);
const MAX_CACHED_PROBE_URLS: usize = 256;

pub struct TaskManager {
    pub executor_id: String,
    /// Wakes Ballista's poll loop.
    pub poll_trigger: Arc<Notify>,
    scheduler: Transport,
    storage: Storage,
    credential_cache: CredentialCache,
    /// An embedded executor has none.
    staging_areas: Option<Arc<StagingAreas>>,
    /// By stage id.
    stages: Mutex<HashMap<String, Arc<StageState>>>,
    /// The storage probes that were found, most recent first.
    found_probe_urls: Mutex<VecDeque<Url>>,
}

/// The state that the tasks of one stage share on this executor.
#[derive(Default)]
struct StageState {
    cancellation: CancellationToken,
    /// By filter id.
    cached_filters: Mutex<HashMap<String, Arc<BloomFilter>>>,
}

impl TaskManager {
    pub fn new(scheduler: Transport, storage: Storage, staging_areas: Option<StagingAreas>) -> Self {
        Self {
            executor_id: Uuid::new_v4().to_string(),
            poll_trigger: Arc::default(),
            scheduler,
            storage,
            credential_cache: CredentialCache::default(),
            staging_areas: staging_areas.map(Arc::new),
            stages: Mutex::default(),
            found_probe_urls: Mutex::default(),
        }
    }

    /// Cancels the stage's running tasks, and releases its cached filters.
    pub fn end_stage(&self, stage_id: &str) {
        if let Some(stage_state) = acquire_lock(&self.stages).remove(stage_id) {
            stage_state.cancellation.cancel();
        }
    }

    /// Cancels all tasks and deletes all staged and cached files, when the executor has no scheduler. It would not learn
    /// of a purge until it has one.
    pub fn reset_state(&self) {
        for (_, stage_state) in acquire_lock(&self.stages).drain() {
            stage_state.cancellation.cancel();
        }
        if let Some(areas) = &self.staging_areas {
            areas.release_all_areas();
            if let Err(error) = self.storage.clear_cache() {
                tracing::warn!("the index cache may still have hashes of purged keys: {error}");
            }
        }
    }

    pub fn release_staging_area(&self, area_id: String) {
        if let Some(areas) = self.staging_areas.clone() {
            self.storage.runtime().spawn_blocking(move || areas.release_area(area_id));
        }
    }

    pub fn has_staged_files(&self) -> bool {
        self.staging_areas.as_ref().is_some_and(|areas| areas.has_files())
    }

    fn open_staging(
        &self,
        stage: &StageDefinition,
        cancellation: CancellationToken,
    ) -> Result<(Staging, Option<Arc<AreaDirectory>>)> {
        let storage = self.storage.with_cancellation(cancellation).with_credentials(stage.credentials.clone());
        match (&stage.staging_area, &self.staging_areas) {
            (StagingArea::Directory(directory), _) => Ok((Staging::for_directory(storage, directory.clone()), None)),
            (StagingArea::Executors(area_id), Some(areas)) => {
                areas.open_area(area_id, storage).map(|(staging, directory)| (staging, Some(directory)))
            }
            (StagingArea::Executors(_), None) => Err(Error::failed("an embedded executor has no shuffle service")),
        }
    }

    /// Runs the task on this process's own runtime, and waits for it. Ballista's threads have a low priority, which
    /// would delay the task's reports on a busy machine, and which each thread that they start would inherit.
    pub async fn spawn_task(self: Arc<Self>, stage: Arc<StageDefinition>, task_index: u32, payload: Vec<u8>) {
        let join_handle = self.storage.runtime().spawn(self.clone().run_task(stage, task_index, payload));
        // If the task panics before its last report, its lease expires.
        let _ = AbortOnDropHandle::new(join_handle).await;
        self.poll_trigger.notify_one();
    }

    /// Runs the task if the coordinator grants a lease on it. If a report is lost, the lease expires and the
    /// coordinator retries the task.
    async fn run_task(self: Arc<Self>, stage: Arc<StageDefinition>, task_index: u32, payload: Vec<u8>) {
        let first_report = TaskReport {
            stage_id: stage.id.clone(),
            task_index,
            lease_id: Uuid::new_v4().to_string(),
            executor_id: self.executor_id.clone(),
            ..TaskReport::default()
        };
        if self.send_report(&stage, first_report.clone()).await.unwrap_or(false) {
            let stage_state = acquire_lock(&self.stages).entry(stage.id.clone()).or_default().clone();
            let attempt = Arc::new(TaskAttempt {
                manager: self.clone(),
                cancellation: stage_state.cancellation.child_token(),
                stage,
                stage_state,
                first_report,
                completed_weight: AtomicU64::new(0),
                row_count: AtomicU64::new(0),
                has_staged_files: AtomicBool::new(false),
            });
            let result = attempt.execute_under_lease(payload).await;
            let outcome = attempt.encode_outcome(result);
            let _ = self.send_report(&attempt.stage, attempt.build_report(Some(outcome))).await;
        }
    }

    /// Returns whether the lease of `report` is valid, and stores the response's credentials in `stage`.
    async fn send_report(&self, stage: &StageDefinition, report: TaskReport) -> Result<bool, Status> {
        let response = self.scheduler.create_coordinator_client().report(report).await?.into_inner();
        if !response.credentials_json.is_empty() {
            // The parser's message could quote a secret.
            let sets = serde_json::from_slice(&response.credentials_json)
                .map_err(|_| Status::internal("credentials_json is invalid"))?;
            stage.credentials.import_sets(sets, &self.credential_cache);
        }
        Ok(response.lease_valid)
    }

    /// Fails if `probe_url` does not exist. An executor with different storage would write files that no commit finds.
    fn check_storage_probe(&self, storage: &Storage, probe_url: &Url) -> Result<()> {
        if acquire_lock(&self.found_probe_urls).contains(probe_url) {
            return Ok(());
        }
        if storage.head(probe_url)?.is_none() {
            // A concurrent run that commits first deletes the probe. `NotFound` then makes the job retry.
            return Err(Error::not_found(format!(
                "executor {} can't find {}, which the scheduler wrote; give both the same storage",
                self.executor_id,
                display_url(probe_url)
            )));
        }
        let mut found_probe_urls = acquire_lock(&self.found_probe_urls);
        found_probe_urls.push_front(probe_url.clone());
        found_probe_urls.truncate(MAX_CACHED_PROBE_URLS);
        Ok(())
    }
}

struct TaskAttempt {
    manager: Arc<TaskManager>,
    stage: Arc<StageDefinition>,
    stage_state: Arc<StageState>,
    cancellation: CancellationToken,
    /// The report that acquired the lease. Later reports copy its ids.
    first_report: TaskReport,
    completed_weight: AtomicU64,
    row_count: AtomicU64,
    has_staged_files: AtomicBool,
}

impl TaskAttempt {
    /// Executes the task and renews its lease until it ends. Cancels the task if the lease becomes invalid.
    async fn execute_under_lease(self: &Arc<Self>, payload: Vec<u8>) -> Result<Vec<u8>> {
        let attempt = self.clone();
        // The stacks of Ballista's own threads are too small for deeply nested SQL.
        let mut join_handle = self.manager.storage.runtime().spawn_blocking(move || {
            let stage = &attempt.stage;
            let task_index = attempt.first_report.task_index;
            let _span = tracing::info_span!("task", run_id = stage.run_id, step = stage.name, task_index).entered();
            let execute_task = || attempt.execute_task(&payload);
            let result = if stage.is_background { run_at_low_priority(execute_task) } else { execute_task() };
            tracing::debug!(failure = ?result.as_ref().err().map(|error| error.kind), "task ended");
            result
        });
        loop {
            if let Ok(join_result) = timeout(REPORT_INTERVAL, &mut join_handle).await {
                return join_result.map_err(|error| {
                    Error::failed(format!("a bug in Cupel stopped a task of stage {}: {error}", self.stage.name))
                })?;
            }
            if let Ok(false) = self.manager.send_report(&self.stage, self.build_report(None)).await {
                self.cancellation.cancel();
            }
        }
    }

    fn execute_task(&self, payload: &[u8]) -> Result<Vec<u8>> {
        let stage = &self.stage;
        let storage = self
            .manager
            .storage
            .with_cancellation(self.cancellation.clone())
            .with_credentials(stage.credentials.clone())
            .with_allowed_roots(stage.allowed_roots.clone());
        for probe_url in &stage.storage_probe_urls {
            self.manager.check_storage_probe(&storage, probe_url)?;
        }
        let (staging, _directory) = self.manager.open_staging(stage, self.cancellation.clone())?;
        let context = TaskContext {
            storage: &storage,
            staging: Arc::new(staging),
            services: self,
            memory_limit_bytes: stage.memory_limit_bytes,
        };
        let output = stages::run_task(stage, payload, &context)?;
        self.has_staged_files.store(context.staging.has_executor_files(), Relaxed);
        Ok(output)
    }

    fn encode_outcome(&self, result: Result<Vec<u8>>) -> Outcome {
        let error = match result {
            Ok(output) => return Outcome::OutputJson(output),
            // A cancelled attempt must not fail its stage: either the stage has ended, or the task is to be retried.
            Err(error) if self.cancellation.is_cancelled() => Error::transient(error),
            Err(error) => error,
        };
        Outcome::ErrorJson(serde_json::to_vec(&error).unwrap_or_default())
    }

    fn build_report(&self, outcome: Option<Outcome>) -> TaskReport {
        TaskReport {
            completed_weight: self.completed_weight.load(Relaxed),
            row_count: self.row_count.load(Relaxed),
            has_staged_files: self.has_staged_files.load(Relaxed),
            outcome,
            ..self.first_report.clone()
        }
    }
}

impl ExecutorServices for TaskAttempt {
    fn publish_partial_filter(&self, filter_id: &str, word_offset: u64, words: &[u64]) -> Result<()> {
        let TaskManager { scheduler, storage, .. } = &*self.manager;
        storage.runtime().block_on(publish_partial_filter(scheduler, filter_id, word_offset, words))
    }

    fn get_filter(&self, filter_id: &str, block_count: u64) -> Result<Arc<BloomFilter>> {
        // The lock is held during the fetch, so that the stage's tasks fetch the filter only once.
        let mut cached_filters = acquire_lock(&self.stage_state.cached_filters);
        if let Some(filter) = cached_filters.get(filter_id) {
            return Ok(filter.clone());
        }
        let TaskManager { scheduler, storage, .. } = &*self.manager;
        let filter = Arc::new(storage.runtime().block_on(fetch_filter(scheduler, filter_id, block_count))?);
        cached_filters.insert(filter_id.to_owned(), filter.clone());
        Ok(filter)
    }

    fn report_progress(&self, completed_weight: u64, row_count: u64) {
        self.completed_weight.fetch_add(completed_weight, Relaxed);
        self.row_count.fetch_add(row_count, Relaxed);
    }
}

fn acquire_lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("the lock is not poisoned")
}
