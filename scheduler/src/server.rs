//! Starts Ballista's scheduler, and serves it with the coordinator's services.

use std::sync::Arc;

use arrow_flight::flight_service_server::FlightServiceServer;
use ballista_core::config::{BALLISTA_ADAPTIVE_PLANNER_ENABLED, TaskSchedulingPolicy};
use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::BallistaPhysicalExtensionCodec;
use ballista_core::serde::protobuf::scheduler_grpc_server::SchedulerGrpcServer;
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::{SchedulerConfig, TaskDistributionPolicy};
use ballista_scheduler::scheduler_process::create_scheduler;
use ballista_scheduler::scheduler_server::SchedulerServer;
use cupel_common::{Error, Result};
use cupel_engine::stage_exec::create_plan_codec;
use cupel_proto::coordinator_server::CoordinatorServer;
use cupel_proto::{MAX_MESSAGE_BYTES, SchedulerEvent, Tls, build_server};
use cupel_storage::Storage;
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::broadcast::Sender;
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;

use crate::cluster::{Cluster, FairLocalityPolicy, SchedulerOptions, SharedState, SubmitPlan, TaskScheduler};
use crate::coordinator_service::CoordinatorService;
use crate::filter_service::FilterService;
use crate::monitor::Monitor;

/// An executor that lags by more than this many events has to register again.
const EVENT_CHANNEL_CAPACITY: usize = 1024;

type BallistaScheduler = SchedulerServer<LogicalPlanNode, PhysicalPlanNode>;

/// Starts a scheduler, and returns its gRPC services and its monitor.
pub async fn start_scheduler(storage: Storage, options: SchedulerOptions) -> Result<(Routes, Monitor)> {
    let event_sender = Sender::new(EVENT_CHANNEL_CAPACITY);
    let state = SharedState::default();
    let ballista_config = build_ballista_config(state.clone(), event_sender.clone());
    let ballista_cluster = BallistaCluster::new_from_config(&ballista_config).await.map_err(Error::failed)?;
    let ballista: BallistaScheduler =
        create_scheduler(ballista_cluster, Arc::new(ballista_config)).await.map_err(Error::failed)?;
    let submit_plan = create_plan_submitter(ballista.clone(), storage.runtime().clone());
    let cluster = Arc::new(Cluster::new(storage, options, TaskScheduler::new(state, submit_plan, event_sender)));
    let coordinator_service = CoordinatorService { cluster: cluster.clone() };
    let services = Routes::new(SchedulerGrpcServer::new(ballista))
        .add_service(CoordinatorServer::new(coordinator_service).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(FlightServiceServer::new(FilterService { filters: cluster.filters.clone() }));
    Ok((services.prepare(), Monitor { cluster }))
}

fn build_ballista_config(state: SharedState, event_sender: Sender<SchedulerEvent>) -> SchedulerConfig {
    SchedulerConfig {
        // In push mode, the executors' control port can't use TLS.
        scheduling_policy: TaskSchedulingPolicy::PullStaged,
        task_distribution: TaskDistributionPolicy::Custom(Arc::new(FairLocalityPolicy(state))),
        override_physical_codec: Some(create_plan_codec(BallistaPhysicalExtensionCodec::default())),
        override_create_grpc_client_endpoint: Some(Arc::new(|_| {
            Err("the scheduler does not connect to executors; they poll it for tasks".into())
        })),
        on_work_available: Some(Arc::new(move |_| _ = event_sender.send(SchedulerEvent::default()))),
        executor_timeout_seconds: 15,
        expire_dead_executor_interval_seconds: 2,
        // Ballista holds no results, and `cupel run --watch` can finish a hundred Ballista jobs a second.
        finished_job_data_clean_up_interval_seconds: 1,
        finished_job_state_clean_up_interval_seconds: 1,
        ..SchedulerConfig::default()
    }
}

fn create_session() -> Arc<SessionContext> {
    // A plan has one stage, so adaptive planning has nothing to adapt.
    let config = SessionConfig::new_with_ballista().set_bool(BALLISTA_ADAPTIVE_PLANNER_ENABLED, false);
    Arc::new(SessionContext::new_with_state(SessionStateBuilder::new().with_config(config).build()))
}

fn create_plan_submitter(ballista: BallistaScheduler, runtime: Handle) -> SubmitPlan {
    let session = create_session();
    Box::new(move |job_name: &str, plan| {
        runtime
            .block_on(ballista.submit_physical_plan(job_name, session.clone(), plan, None))
            .map_err(Error::failed)?;
        Ok(())
    })
}

/// Serves `services` on `listener`, with mutual TLS.
pub async fn serve_with_tls(services: Routes, listener: TcpListener, tls: &Tls) -> Result<()> {
    let mut server = build_server(tls)
        .map_err(|error| Error::failed(format!("the certificates in --tls-dir are invalid: {error:?}")))?;
    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
    server.add_routes(services).serve_with_incoming(incoming).await.map_err(Error::failed)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use ballista_core::BALLISTA_PROTOCOL_VERSION;
    use ballista_core::serde::protobuf::scheduler_grpc_server::SchedulerGrpc;
    use ballista_core::serde::protobuf::{ExecutorRegistration, PollWorkParams};
    use ballista_core::serde::scheduler::{ExecutorOperatingSystemSpecification, ExecutorSpecification};
    use datafusion::arrow::datatypes::Schema;
    use datafusion::physical_plan::empty::EmptyExec;
    use tokio::time::sleep;
    use tonic::Request;

    use super::*;

    async fn poll_for_tasks(ballista: &BallistaScheduler, executor_id: &str) -> usize {
        let metadata = ExecutorRegistration {
            id: executor_id.to_owned(),
            host: Some("127.0.0.1".to_owned()),
            specification: Some(ExecutorSpecification::default().with_vcores(1).into()),
            os_info: Some(ExecutorOperatingSystemSpecification::default().into()),
            ballista_protocol_version: BALLISTA_PROTOCOL_VERSION,
            ..ExecutorRegistration::default()
        };
        let request = PollWorkParams { metadata: Some(metadata), num_free_vcores: 1, task_status: Vec::new() };
        ballista.poll_work(Request::new(request)).await.unwrap().into_inner().tasks.len()
    }

    /// An executor drops the statuses of a poll that fails. If Ballista ever notices that, leases can go, and Ballista
    /// can drive the stages of a query.
    #[tokio::test]
    async fn ballista_never_offers_a_task_again_whose_status_was_lost() {
        let config = SchedulerConfig {
            task_distribution: TaskDistributionPolicy::Bias,
            ..build_ballista_config(SharedState::default(), Sender::new(1))
        };
        let cluster = BallistaCluster::new_from_config(&config).await.unwrap();
        let ballista: BallistaScheduler = create_scheduler(cluster, Arc::new(config)).await.unwrap();
        let plan = Arc::new(EmptyExec::new(Arc::new(Schema::empty())));
        ballista.submit_physical_plan("job", create_session(), plan, None).await.unwrap();
        while poll_for_tasks(&ballista, "a").await == 0 {
            sleep(Duration::from_millis(5)).await;
        }
        // The executor reports an idle core, and no status.
        for executor_id in ["a", "b"].repeat(50) {
            assert_eq!(poll_for_tasks(&ballista, executor_id).await, 0);
            sleep(Duration::from_millis(5)).await;
        }
        assert_eq!(ballista.running_job_number(), 1);
    }
}
