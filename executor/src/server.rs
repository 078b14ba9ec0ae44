//! Runs Ballista's poll loop and shuffle service beside the executor's registration.

use std::future::pending;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use arrow_flight::flight_service_server::FlightServiceServer;
use ballista_core::BALLISTA_PROTOCOL_VERSION;
use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::protobuf::ExecutorRegistration;
use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use ballista_core::serde::scheduler::{ExecutorOperatingSystemSpecification, ExecutorSpecification};
use ballista_core::serde::{BallistaCodec, BallistaLogicalExtensionCodec, BallistaPhysicalExtensionCodec};
use ballista_executor::execution_loop::poll_loop;
use ballista_executor::executor::Executor;
use ballista_executor::flight_service::BallistaFlightService;
use ballista_executor::health::ExecutorHealth;
use cupel_common::{Error, Result};
use cupel_engine::stage_exec::{TaskRunner, create_plan_codec};
use cupel_proto::{
    DrainExecutorRequest, MAX_MESSAGE_BYTES, RELEASE, RegisterExecutorRequest, Tls, Transport, build_server,
};
use cupel_storage::{Storage, TempDirectory};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionConfig;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tonic::transport::server::TcpIncoming;

use crate::registration::maintain_registration;
use crate::staging::StagingAreas;
use crate::task_manager::TaskManager;

const DRAIN_REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct ExecutorOptions {
    pub scheduler: Transport,
    pub storage: Storage,
    pub core_count: u32,
    pub memory_limit_bytes: u64,
    /// An embedded executor has none.
    pub shuffle_service: Option<ShuffleService>,
    /// The executor sets this to true while it is registered with its scheduler.
    pub is_registered: Arc<AtomicBool>,
}

/// Ballista's Flight service, from which other processes fetch this executor's staged files.
pub struct ShuffleService {
    pub listener: TcpListener,
    /// The address at which they reach `listener`.
    pub address: SocketAddr,
    pub tls: Tls,
}

/// Runs tasks until `shutdown` completes, and then until no job needs this executor.
pub async fn run_executor(options: ExecutorOptions, shutdown: impl Future<Output = ()>) -> Result<()> {
    let ExecutorOptions { scheduler, storage, core_count, memory_limit_bytes, shuffle_service, is_registered } =
        options;
    let work_directory = TempDirectory::create()?;
    let address = shuffle_service.as_ref().map(|service| service.address);
    let staging_areas = shuffle_service.as_ref().map(|ShuffleService { address, tls, .. }| {
        StagingAreas::new(work_directory.path().to_owned(), *address, tls.clone())
    });
    let task_manager = Arc::new(TaskManager::new(scheduler.clone(), storage, staging_areas));
    let executor = create_ballista_executor(task_manager.clone(), address, core_count, work_directory.path())?;
    let plan_codec = create_plan_codec(BallistaPhysicalExtensionCodec::default());
    let codec: BallistaCodec = BallistaCodec::new(Arc::new(BallistaLogicalExtensionCodec::default()), plan_codec);
    let idle_cores = Arc::new(Semaphore::new(core_count as usize));
    let poll_for_tasks = poll_loop(
        SchedulerGrpcClient::new(scheduler.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES),
        Arc::new(executor),
        codec,
        Some(task_manager.poll_trigger.clone()),
        Some(idle_cores.clone()),
        ExecutorHealth::new(),
    );
    let request = RegisterExecutorRequest {
        release: RELEASE.to_owned(),
        executor_id: task_manager.executor_id.clone(),
        core_count,
        memory_limit_bytes,
        address: address.map(|address| address.to_string()),
    };
    let drain_tasks = async {
        shutdown.await;
        if address.is_some() {
            drain_executor(&scheduler, &task_manager, &idle_cores, core_count).await;
        } else {
            let _ = idle_cores.acquire_many(core_count).await;
        }
    };
    tokio::select! {
        error = maintain_registration(&scheduler, request, &task_manager, &is_registered) => Err(error),
        result = poll_for_tasks => result.map_err(Error::failed),
        result = serve_shuffle(shuffle_service, work_directory.path()) => result,
        () = drain_tasks => Ok(()),
    }
}

/// Returns once no task runs here, and no job needs this executor's staged files.
async fn drain_executor(scheduler: &Transport, task_manager: &TaskManager, idle_cores: &Semaphore, core_count: u32) {
    let request = DrainExecutorRequest { executor_id: task_manager.executor_id.clone() };
    // A scheduler that can't be reached assigns no tasks either.
    let _ = timeout(DRAIN_REQUEST_TIMEOUT, scheduler.create_coordinator_client().drain(request)).await;
    // Waiting on the semaphore would reserve each core that becomes idle, which the tasks of staged rows may still need.
    while !idle_cores.try_acquire_many(core_count).is_ok_and(|_cores| !task_manager.has_staged_files()) {
        sleep(DRAIN_POLL_INTERVAL).await;
    }
}

fn create_ballista_executor(
    task_manager: Arc<TaskManager>,
    shuffle_address: Option<SocketAddr>,
    core_count: u32,
    work_directory: &Path,
) -> Result<Executor> {
    let registration = ExecutorRegistration {
        id: task_manager.executor_id.clone(),
        // Ballista's scheduler panics if `host` is `None`.
        host: Some(shuffle_address.map_or_else(|| "embedded".to_owned(), |address| address.ip().to_string())),
        port: shuffle_address.map_or(0, |address| address.port().into()),
        grpc_port: 0,
        specification: Some(ExecutorSpecification::default().with_vcores(core_count).into()),
        os_info: Some(ExecutorOperatingSystemSpecification::default().into()),
        ballista_protocol_version: BALLISTA_PROTOCOL_VERSION,
    };
    let task_runner = TaskRunner(Box::new(move |stage, task_index, payload| {
        Box::pin(task_manager.clone().spawn_task(stage, task_index, payload))
    }));
    let config = SessionConfig::new_with_ballista().with_extension(Arc::new(task_runner));
    let runtime = RuntimeEnvBuilder::new().with_temp_file_path(work_directory).build_arc().map_err(Error::failed)?;
    Ok(Executor::new_basic(
        registration,
        &work_directory.to_string_lossy(),
        Arc::new(move |_| Ok(runtime.clone())),
        Arc::new(move || config.clone()),
        core_count as usize,
    ))
}

/// Never returns if `shuffle_service` is `None`.
async fn serve_shuffle(shuffle_service: Option<ShuffleService>, work_directory: &Path) -> Result<()> {
    let Some(ShuffleService { listener, tls, .. }) = shuffle_service else { return pending().await };
    let service = FlightServiceServer::new(BallistaFlightService::new(work_directory.to_string_lossy().into_owned()));
    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
    let mut server = build_server(&tls).map_err(Error::failed)?;
    server.add_service(service).serve_with_incoming(incoming).await.map_err(Error::failed)
}
