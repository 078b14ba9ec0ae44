//! Submits jobs to the cluster that the command line selects, and displays their progress.

use std::sync::Arc;
use std::time::Duration;

use cupel::Connection;
use cupel_common::config::PipelineFile;
use cupel_common::options::ExecutionOptions;
use cupel_common::{Error, ErrorKind, Result};
use cupel_proto::request::{Command, Event, Job, Request};
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::cli::GlobalOptions;
use crate::environment::{compute_executor_resources, create_cached_storage, load_tls};
use crate::output::progress::ProgressDisplay;
use crate::signals;

/// How long the client waits for the cleanup of a cancelled job.
const JOB_CANCEL_TIMEOUT: Duration = Duration::from_secs(15);
const CANCELLED_MESSAGE: &str = "cancelled. The tables are consistent, and it is safe to run the command again";

/// Fails if `--cluster` is unset. `feature` is the command or option that requires it.
pub fn require_remote_cluster(options: &GlobalOptions, feature: &str) -> Result<()> {
    match options.get_cluster_address() {
        Some(_) => Ok(()),
        None => Err(Error::invalid(format!("{feature} needs a running cluster; give --cluster HOST:PORT"))),
    }
}

/// Runs `command` for the pipeline `config`, on a new connection.
pub async fn submit_command<T: DeserializeOwned>(
    options: &GlobalOptions,
    config: &PipelineFile,
    command: Command,
) -> Result<T> {
    submit_job(options, Job::Pipeline(Box::new(config.clone()), command)).await
}

/// Runs `job` on a new connection.
pub async fn submit_job<T: DeserializeOwned>(options: &GlobalOptions, job: Job) -> Result<T> {
    let mut client = Client::connect(options).await?;
    let result = client.submit_job(job).await;
    client.close().await;
    result
}

pub struct Client {
    connection: Arc<Connection>,
    memory_limit_bytes: Option<u64>,
    display: ProgressDisplay,
    pub execution_options: ExecutionOptions,
    /// Whether submitted jobs continue after this client disconnects.
    pub detaches_jobs: bool,
    /// Cancels the running job and all later ones. A termination signal cancels this token.
    pub cancellation: CancellationToken,
}

impl Client {
    pub async fn connect(options: &GlobalOptions) -> Result<Self> {
        let connection = match options.get_cluster_address() {
            Some(address) => Connection::remote(address, &load_tls(options)?)?,
            None => {
                let storage = create_cached_storage(options);
                Connection::embedded(storage, &[compute_executor_resources(options)]).await?
            }
        };
        Ok(Self {
            connection: Arc::new(connection),
            memory_limit_bytes: options.memory_limit_bytes,
            display: ProgressDisplay::default(),
            execution_options: ExecutionOptions::default(),
            detaches_jobs: false,
            cancellation: signals::STOP.child_token(),
        })
    }

    pub async fn submit_job<T: DeserializeOwned>(&mut self, job: Job) -> Result<T> {
        self.submit_streaming_job(job, |_| ()).await
    }

    /// Passes the Arrow IPC stream of each [`Event::Rows`] to `on_rows`.
    pub async fn submit_streaming_job<T: DeserializeOwned>(
        &mut self,
        job: Job,
        mut on_rows: impl FnMut(&[u8]),
    ) -> Result<T> {
        if self.cancellation.is_cancelled() {
            return Err(Error::failed(CANCELLED_MESSAGE));
        }
        let request = self.create_request(job);
        let cancel_deadline = wait_for_cancel_deadline(&self.cancellation);
        let on_event = |event| match event {
            Event::Progress(progress) => self.display.show_progress(progress),
            Event::Warning(message) => self.display.show_warning(&message),
            Event::Rows(ipc_stream) => {
                self.display.finish_bar();
                on_rows(&ipc_stream);
            }
            Event::Finished(_) => {}
        };
        let submission = self.connection.submit_job(&request, on_event, self.cancellation.cancelled());
        let result = tokio::select! {
            result = submission => result,
            () = cancel_deadline => Err(Error::cancelled()),
        };
        self.display.finish_bar();
        match result {
            Ok(json) => Ok(serde_json::from_value(json)?),
            Err(error) if error.kind == ErrorKind::Cancelled => Err(Error::failed(CANCELLED_MESSAGE)),
            Err(error) => Err(error),
        }
    }

    /// Returns a future that runs `job` beside this client's other jobs, and displays nothing.
    pub fn create_background_job(&self, job: Job) -> impl Future<Output = Result<()>> + use<> {
        let request = self.create_request(job);
        let connection = self.connection.clone();
        let cancellation = self.cancellation.clone();
        async move {
            tokio::select! {
                result = connection.submit_job(&request, drop, cancellation.cancelled()) => result.map(drop),
                () = wait_for_cancel_deadline(&cancellation) => Err(Error::cancelled()),
            }
        }
    }

    fn create_request(&self, job: Job) -> Request {
        Request {
            job,
            memory_limit_bytes: self.memory_limit_bytes,
            execution_options: self.execution_options,
            is_detached: self.detaches_jobs,
        }
    }

    /// Every background job must have ended.
    pub async fn close(self) {
        if let Some(connection) = Arc::into_inner(self.connection) {
            connection.close().await;
        }
    }
}

async fn wait_for_cancel_deadline(cancellation: &CancellationToken) {
    cancellation.cancelled().await;
    let _ = timeout(JOB_CANCEL_TIMEOUT, signals::ABORT.cancelled()).await;
}
