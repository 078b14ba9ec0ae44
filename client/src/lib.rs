//! The client library: a connection to a remote cluster, or to one embedded in this process.

mod job_call;

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cupel_common::{Error, Result};
use cupel_executor::{ExecutorOptions, run_executor};
use cupel_proto::request::{Command, Event, Job, Request};
use cupel_proto::{RELEASE, SubmitJobRequest, Tls, Transport, format_root_cause};
use cupel_scheduler::{SchedulerOptions, start_scheduler};
use cupel_storage::Storage;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::Code;

use crate::job_call::JobCall;

/// How long a submission is retried, so that a scheduler has time to start.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a client waits for a scheduler that it has lost, which a rolling upgrade has to replace.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(120);
/// The job itself may be what ends the scheduler.
const MAX_SUBMISSIONS: u32 = 4;
const CONNECT_RETRY_INTERVAL: Duration = Duration::from_millis(100);
const EXECUTOR_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Connection {
    transport: Transport,
    /// Names the cluster in error messages.
    cluster_description: String,
    embedded_executors: JoinSet<Result<()>>,
    executor_shutdown: CancellationToken,
}

impl Connection {
    /// Starts a scheduler in this process, and an executor for each `(core_count, memory_limit_bytes)` of `executors`.
    pub async fn embedded(storage: Storage, executors: &[(u32, u64)]) -> Result<Self> {
        let options = SchedulerOptions::default();
        let (services, _) = start_scheduler(storage.clone(), options).await?;
        let mut connection = Self::new(Transport::InProcess(services), "the embedded cluster".to_owned());
        for &(core_count, memory_limit_bytes) in executors {
            let options = ExecutorOptions {
                scheduler: connection.transport.clone(),
                storage: storage.clone(),
                core_count,
                memory_limit_bytes,
                shuffle_service: None,
                is_registered: Arc::default(),
            };
            let shutdown = connection.executor_shutdown.clone().cancelled_owned();
            connection.embedded_executors.spawn(run_executor(options, shutdown));
        }
        Ok(connection)
    }

    /// `address` is the scheduler's `HOST:PORT`.
    pub fn remote(address: &str, tls: &Tls) -> Result<Self> {
        Ok(Self::new(connect(address, tls)?, format!("the cluster at {address}")))
    }

    fn new(transport: Transport, cluster_description: String) -> Self {
        Self {
            transport,
            cluster_description,
            embedded_executors: JoinSet::new(),
            executor_shutdown: CancellationToken::new(),
        }
    }

    /// Runs a job and returns its result. Passes every event but [`Event::Finished`] to `on_event`. When `cancellation`
    /// completes, this cancels the job and still waits for its cleanup.
    ///
    /// If the scheduler is lost, the job is submitted again. That is safe because each job commits exactly once.
    pub async fn submit_job(
        &self,
        request: &Request,
        mut on_event: impl FnMut(Event),
        cancellation: impl Future<Output = ()>,
    ) -> Result<Value> {
        let mut request = request.clone();
        let mut cancellation = pin!(cancellation);
        let mut call = self.start_job(&request, CONNECT_TIMEOUT).await?;
        let mut submission_count = 1;
        loop {
            let cause = match call.receive_events(&mut on_event, cancellation.as_mut()).await {
                Ok(result) => return result,
                Err(cause) => cause,
            };
            let message = format!("lost the connection to {} ({cause})", self.cluster_description);
            // `generate` refuses a directory that has its own partial output.
            if !call.is_repeatable() || matches!(request.job, Job::Generate(..)) || submission_count == MAX_SUBMISSIONS
            {
                return Err(Error::failed(format!(
                    "{message}. Run the command again: it completes the unfinished work, and duplicates no rows"
                )));
            }
            on_event(Event::Warning(format!(
                "{message}; submitting the job again. Its counts may omit what it has already committed"
            )));
            // A run that has committed returns its summary when it is repeated under its id.
            if let Job::Pipeline(_, Command::Run(options)) = &mut request.job {
                options.run_id = options.run_id.take().or(call.job_id.take());
            }
            // A scheduler that was only suspended cancels the job when its call ends.
            drop(call);
            call = tokio::select! {
                call = self.start_job(&request, RECONNECT_TIMEOUT) => call?,
                () = &mut cancellation => return Err(Error::cancelled()),
            };
            submission_count += 1;
        }
    }

    async fn start_job(&self, request: &Request, connect_timeout: Duration) -> Result<JobCall> {
        let message = SubmitJobRequest { release: RELEASE.to_owned(), request_json: serde_json::to_vec(request)? };
        let cluster = &self.cluster_description;
        let start_time = Instant::now();
        loop {
            let (sender, receiver) = mpsc::channel(1);
            let _ = sender.try_send(message.clone());
            let status = match self.transport.create_coordinator_client().submit(ReceiverStream::new(receiver)).await {
                Ok(response) => return Ok(JobCall::new(sender, response)),
                Err(status) => status,
            };
            if status.code() == Code::FailedPrecondition {
                return Err(Error::failed(status.message()));
            }
            let cause = format_root_cause(&status);
            if cause.to_lowercase().contains("certificate") {
                return Err(Error::failed(format!(
                    "{cluster} uses different certificates ({cause}); set --tls-dir to the directory that holds them"
                )));
            }
            if start_time.elapsed() > connect_timeout {
                return Err(Error::failed(format!(
                    "can't reach {cluster}: {cause}. Check the address, and that `cupel scheduler` runs there"
                )));
            }
            sleep(CONNECT_RETRY_INTERVAL).await;
        }
    }

    /// Stops the embedded executors, which removes their temporary directories.
    pub async fn close(self) {
        self.executor_shutdown.cancel();
        let _ = timeout(EXECUTOR_SHUTDOWN_TIMEOUT, self.embedded_executors.join_all()).await;
    }
}

/// Returns a transport to the scheduler at `address`, which must be `HOST:PORT`. It connects on first use.
pub fn connect(address: &str, tls: &Tls) -> Result<Transport> {
    let has_port = address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    if !has_port || address.contains('/') {
        return Err(Error::invalid(format!("expected a scheduler's HOST:PORT, not `{address}`")));
    }
    Transport::connect_lazy(address, tls)
        .map_err(|error| Error::invalid(format!("can't use {address} with the certificates in --tls-dir: {error:?}")))
}
