//! One job's access to storage, tables, the cluster and its client.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Display;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Instant;

use chrono::{DateTime, NaiveDate, Utc};
use cupel_common::config::PipelineFile;
use cupel_common::options::ExecutionOptions;
use cupel_common::resources::ResourceLimits;
use cupel_common::summary::Progress;
use cupel_common::{ErrorKind, Result};
use cupel_engine::stage_exec::StageDefinition;
use cupel_engine::staging::{Staging, StagingArea};
use cupel_engine::validation::LookupTable;
use cupel_engine::{RunMetadata, Stage, TaskPayload};
use cupel_source::{SourceContext, WarningSink};
use cupel_storage::{CredentialScope, Storage};
use cupel_table::{CatalogRegistry, Table};
use url::Url;

use crate::job_staging::JobStaging;
use crate::runner::{JobListener, StageOutput, StageRunner, TaskDefinition, TaskProgress};

const MAX_FETCH_ATTEMPTS: u32 = 4;

/// What all the jobs of one process share.
pub struct CoordinatorState {
    pub storage: Storage,
    pub(crate) catalog: CatalogRegistry,
    /// By the directory of a pipeline's pending alerts, when their delivery last failed.
    alert_failure_times: Mutex<HashMap<Url, Instant>>,
}

impl CoordinatorState {
    pub fn new(storage: Storage) -> Self {
        Self { storage, catalog: CatalogRegistry::default(), alert_failure_times: Mutex::default() }
    }

    pub(crate) fn lock_alert_failure_times(&self) -> MutexGuard<'_, HashMap<Url, Instant>> {
        self.alert_failure_times.lock().expect("the lock is not poisoned")
    }
}

pub struct JobSettings {
    /// The id that the user gave the run, or else the job's.
    pub run_id: String,
    /// Lowers what each executor may use for this job.
    pub memory_limit_bytes: Option<u64>,
    pub execution_options: ExecutionOptions,
    /// Fails once the job is cancelled.
    pub storage: Storage,
}

pub struct JobContext {
    pub(crate) run_id: String,
    pub(crate) storage: Storage,
    pub(crate) execution_options: ExecutionOptions,
    pub(crate) start_time: Instant,
    pub(crate) coordinator: Arc<CoordinatorState>,
    pub(crate) runner: Arc<dyn StageRunner>,
    pub(crate) staging: JobStaging,
    pub(crate) listener: Arc<dyn JobListener>,
    /// The pipeline's `lookups`, once they are loaded.
    pub(crate) lookup_tables: OnceLock<Vec<LookupTable>>,
    memory_limit_bytes: Option<u64>,
    executor_ids: Mutex<BTreeSet<String>>,
    may_have_orphans: AtomicBool,
    is_background: AtomicBool,
    storage_probe_urls: Mutex<Vec<Url>>,
}

impl JobContext {
    pub fn new(
        settings: JobSettings,
        coordinator: Arc<CoordinatorState>,
        runner: Arc<dyn StageRunner>,
        listener: Arc<dyn JobListener>,
    ) -> Self {
        Self {
            run_id: settings.run_id,
            storage: settings.storage.with_credentials(CredentialScope::default()),
            execution_options: settings.execution_options,
            start_time: Instant::now(),
            coordinator,
            staging: JobStaging::new(runner.clone()),
            runner,
            listener,
            lookup_tables: OnceLock::new(),
            memory_limit_bytes: settings.memory_limit_bytes,
            executor_ids: Mutex::default(),
            may_have_orphans: AtomicBool::new(false),
            is_background: AtomicBool::new(false),
            storage_probe_urls: Mutex::default(),
        }
    }

    /// Returns a storage that keeps working when the job is cancelled.
    pub(crate) fn create_cleanup_storage(&self) -> Storage {
        self.coordinator.storage.with_credentials(self.storage.credentials().clone())
    }

    pub(crate) fn warn(&self, message: impl Display) {
        self.listener.on_warning(message.to_string());
    }

    pub(crate) fn open_table(&self, config: &PipelineFile, url: &Url) -> Result<Table> {
        self.coordinator.catalog.load_table(&self.storage, config, url)
    }

    pub(crate) fn create_source_context<'a>(
        &'a self,
        config: &'a PipelineFile,
        state_directory: &'a Url,
    ) -> SourceContext<'a> {
        SourceContext {
            storage: &self.storage,
            catalog: &self.coordinator.catalog,
            config,
            warnings: self,
            state_directory,
        }
    }

    fn lock_storage_probes(&self) -> MutexGuard<'_, Vec<Url>> {
        self.storage_probe_urls.lock().expect("the lock is not poisoned")
    }

    /// From now on, an executor that does not see the file at `url` rejects the job's tasks.
    pub(crate) fn register_storage_probe(&self, url: Url) {
        if !self.runner.is_embedded() {
            self.lock_storage_probes().push(url);
        }
    }

    pub(crate) fn unregister_storage_probe(&self, url: &Url) {
        self.lock_storage_probes().retain(|other| other != url);
    }

    /// A fifth of an executor's memory is for the filter, and three fifths are for its tasks. The rest is for the
    /// process itself, and for the coordinator if it shares that process.
    pub(crate) fn get_resource_limits(&self) -> Result<ResourceLimits> {
        let capacity = self.runner.get_capacity()?;
        let job_limit = self.memory_limit_bytes.unwrap_or(u64::MAX);
        let core_memory = capacity.min_core_memory_bytes.min(job_limit / u64::from(capacity.max_executor_core_count));
        Ok(ResourceLimits {
            core_count: capacity.core_count,
            task_memory_bytes: core_memory / 5 * 3,
            filter_memory_bytes: capacity.min_executor_memory_bytes.min(job_limit) / 5,
            min_task_bytes: self.execution_options.min_task_bytes.max(1),
        })
    }

    /// From now on, the job's tasks have a low priority, and leave a core free for a watcher's runs.
    pub(crate) fn move_to_background(&self) {
        self.is_background.store(true, Relaxed);
    }

    pub(crate) fn is_background(&self) -> bool {
        self.is_background.load(Relaxed)
    }

    /// Returns the outputs in the order of `tasks`. Each task comes with its weight in progress reports.
    pub(crate) fn run_stage<S: Stage>(
        &self,
        stage: &S,
        tasks: impl IntoIterator<Item = (u64, S::Task)>,
    ) -> Result<Vec<S::Output>> {
        if !self.is_background() {
            return self.run_tasks(stage, tasks);
        }
        // A task is never preempted, and can take seconds.
        let max_task_count = self.get_resource_limits()?.core_count.saturating_sub(1).max(1);
        let mut tasks = tasks.into_iter().peekable();
        let mut outputs = Vec::new();
        while tasks.peek().is_some() {
            outputs.extend(self.run_tasks(stage, tasks.by_ref().take(max_task_count))?);
        }
        Ok(outputs)
    }

    fn run_tasks<S: Stage>(
        &self,
        stage: &S,
        tasks: impl IntoIterator<Item = (u64, S::Task)>,
    ) -> Result<Vec<S::Output>> {
        let encode_task = |(weight, task): (u64, S::Task)| {
            let preferred_address = S::get_preferred_address(&task);
            Ok((weight, TaskDefinition { payload: task.encode_payload()?, preferred_address }))
        };
        let (weights, tasks): (Vec<u64>, Vec<_>) = tasks.into_iter().map(encode_task).collect::<Result<_>>()?;
        if tasks.is_empty() {
            return Ok(Vec::new());
        }
        let definition = StageDefinition {
            id: uuid::Uuid::new_v4().to_string(),
            name: S::NAME.to_owned(),
            memory_limit_bytes: self.get_resource_limits()?.task_memory_bytes,
            config: serde_json::value::to_raw_value(stage)?,
            is_background: self.is_background(),
            run_id: self.run_id.clone(),
            allowed_roots: self.storage.allowed_roots().clone(),
            credentials: self.storage.credentials().clone(),
            staging_area: self.staging.get_area()?,
            storage_probe_urls: self.lock_storage_probes().clone(),
        };
        let report_progress =
            |tasks: &[TaskProgress]| self.listener.on_progress(sum_progress(S::NAME, tasks, &weights));
        let result = self.runner.run_tasks(definition, &tasks, &report_progress);
        // A failed stage may have had tasks that finished, whose files no output names.
        self.mark_orphans_possible(result.as_ref().map_or(true, |output| output.has_repeated_task));
        let StageOutput { outputs, executor_ids, .. } = result?;
        self.executor_ids.lock().expect("the lock is not poisoned").extend(executor_ids);
        outputs.iter().map(|output| Ok(serde_json::from_slice(output)?)).collect()
    }

    pub(crate) fn open_staging(&self) -> Result<Staging> {
        match self.staging.get_area()? {
            StagingArea::Directory(directory) => Ok(Staging::for_directory(self.storage.clone(), directory)),
            StagingArea::Executors(area_id) => self.runner.open_staging_area(area_id),
        }
    }

    /// Calls `work` again if it fails because an executor's staged files are lost. Its argument is whether it is a retry.
    pub(crate) fn retry_after_fetch_failure<T>(&self, mut work: impl FnMut(bool) -> Result<T>) -> Result<T> {
        for attempt in 1..MAX_FETCH_ATTEMPTS {
            match work(attempt > 1) {
                Err(error) if error.kind == ErrorKind::FetchFailed => {
                    tracing::info!("repeating the work of a lost executor: {error}");
                    self.mark_orphans_possible(true);
                }
                result => return result,
            }
        }
        work(true)
    }

    /// Returns how many executors have run a task of this job.
    pub(crate) fn count_executors(&self) -> u64 {
        self.executor_ids.lock().expect("the lock is not poisoned").len() as u64
    }

    /// If `is_possible`, records that data files may have been written which will not be committed.
    pub(crate) fn mark_orphans_possible(&self, is_possible: bool) {
        self.may_have_orphans.fetch_or(is_possible, Relaxed);
    }

    pub(crate) fn may_have_orphans(&self) -> bool {
        self.may_have_orphans.load(Relaxed)
    }

    pub(crate) fn create_run_metadata(
        &self,
        config: &PipelineFile,
        date: NaiveDate,
        now: DateTime<Utc>,
    ) -> RunMetadata {
        RunMetadata {
            pipeline: config.name.clone(),
            version: config.version.clone(),
            system: config.source.system.clone(),
            run_id: self.run_id.clone(),
            date,
            now,
        }
    }
}

impl WarningSink for JobContext {
    fn warn(&self, message: String) {
        self.listener.on_warning(message);
    }
}

fn sum_progress(stage_name: &str, tasks: &[TaskProgress], weights: &[u64]) -> Progress {
    let get_completed_weight = |(task, &weight): (&TaskProgress, &u64)| {
        if task.is_finished { weight } else { task.completed_weight.min(weight) }
    };
    Progress {
        stage: stage_name.to_owned(),
        done: tasks.iter().zip(weights).map(get_completed_weight).sum(),
        total: weights.iter().sum(),
        rows: tasks.iter().map(|task| task.row_count).sum(),
    }
}
