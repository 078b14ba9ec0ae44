//! `cupel scheduler` and `cupel executor`, and their HTTP endpoints without TLS.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::http::{StatusCode, header};
use axum::routing::get;
use axum::{Json, Router};
use cupel::connect;
use cupel_common::{Error, Result};
use cupel_executor::{ExecutorOptions, ShuffleService, run_executor};
use cupel_proto::Tls;
use cupel_proto::shuffle::ShuffleClient;
use cupel_scheduler::{Monitor, SchedulerOptions, serve_with_tls, start_scheduler};
use cupel_storage::{AllowedRoots, Storage};
use tokio::net::{TcpListener, UdpSocket, lookup_host};
use tokio::runtime::Handle;
use tokio::time::sleep;

use super::exit_code::SUCCESS;
use crate::cli::{ExecutorArgs, GlobalOptions, SchedulerArgs};
use crate::environment::{compute_executor_resources, create_cached_storage, load_tls, resolve_path_argument};
use crate::signals;

const ROUTE_RETRY_INTERVAL: Duration = Duration::from_millis(500);
const PROMETHEUS_CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub async fn execute_scheduler(options: &GlobalOptions, args: SchedulerArgs) -> Result<u8> {
    let tls = load_tls(options)?;
    let root_urls = args.allowed_roots.iter().map(|root| resolve_path_argument(root)).collect::<Result<_>>()?;
    let storage = Storage::new(Handle::current()).with_allowed_roots(AllowedRoots::new(root_urls));
    let shuffle_client = Some(Arc::new(ShuffleClient::new(tls.clone())));
    let scheduler_options = SchedulerOptions { shuffle_client, is_monitored: args.http_address.is_some() };
    let (services, monitor) = start_scheduler(storage, scheduler_options).await?;
    let listener = bind_listener(&args.listen_address, "scheduler").await?;
    if let Some(address) = &args.http_address {
        start_http_server(address, build_monitor_router(monitor), Arc::new(AtomicBool::new(true))).await?;
    }
    // Stopping during a run is equivalent to a crash: the next run completes the unfinished work.
    if let Some(result) = signals::STOP.run_until_cancelled(serve_with_tls(services, listener, &tls)).await {
        result?;
    }
    Ok(SUCCESS)
}

pub async fn execute_executor(options: &GlobalOptions, args: ExecutorArgs) -> Result<u8> {
    let tls = load_tls(options)?;
    let (core_count, memory_limit_bytes) = compute_executor_resources(options);
    let scheduler = connect(&args.scheduler_address, &tls)?;
    let is_registered = Arc::new(AtomicBool::new(false));
    if let Some(address) = &args.http_address {
        start_http_server(address, Router::new(), is_registered.clone()).await?;
    }
    let Some(shuffle_service) = signals::STOP.run_until_cancelled(bind_shuffle_service(&args, tls)).await else {
        return Ok(SUCCESS);
    };
    let executor_options = ExecutorOptions {
        scheduler,
        storage: create_cached_storage(options),
        core_count,
        memory_limit_bytes,
        shuffle_service: Some(shuffle_service?),
        is_registered,
    };
    let executor = run_executor(executor_options, signals::STOP.cancelled());
    // A second signal abandons the running tasks, and the scheduler reassigns them.
    if let Some(result) = signals::ABORT.run_until_cancelled(executor).await {
        result?;
    }
    Ok(SUCCESS)
}

async fn bind_shuffle_service(args: &ExecutorArgs, tls: Tls) -> Result<ShuffleService> {
    let listen_address = match &args.listen_address {
        Some(address) => address.clone(),
        None => SocketAddr::new(wait_for_route(&args.scheduler_address).await, 0).to_string(),
    };
    let listener = bind_listener(&listen_address, "executor").await?;
    let mut address = listener.local_addr()?;
    if address.ip().is_unspecified() {
        address.set_ip(wait_for_route(&args.scheduler_address).await);
    }
    Ok(ShuffleService { listener, address, tls })
}

/// Returns this machine's address on the route to the scheduler, whose name may not resolve until it has started.
async fn wait_for_route(scheduler_address: &str) -> IpAddr {
    let mut has_logged_failure = false;
    loop {
        match find_source_address(scheduler_address).await {
            Ok(address) => return address,
            Err(error) if !has_logged_failure => {
                tracing::warn!("waiting for the scheduler: {error}");
                has_logged_failure = true;
            }
            Err(_) => {}
        }
        sleep(ROUTE_RETRY_INTERVAL).await;
    }
}

/// Connecting a UDP socket selects a route, and sends nothing.
async fn find_source_address(destination: &str) -> io::Result<IpAddr> {
    // A name with both kinds of address is usually served on the IPv4 one.
    let destination = lookup_host(destination).await?.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::NotFound)?;
    let socket = UdpSocket::bind(if destination.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).await?;
    socket.connect(destination).await?;
    Ok(socket.local_addr()?.ip())
}

async fn bind_listener(address: &str, service_name: &str) -> Result<TcpListener> {
    let listener = TcpListener::bind(address)
        .await
        .map_err(|error| Error::failed(format!("can't listen on {address}: {error}")))?;
    tracing::info!("the {service_name} listens on {}", listener.local_addr()?);
    Ok(listener)
}

fn build_monitor_router(monitor: Monitor) -> Router {
    let status_monitor = monitor.clone();
    let get_status = async move || Json(status_monitor.get_status());
    let get_metrics = async move || ([(header::CONTENT_TYPE, PROMETHEUS_CONTENT_TYPE)], monitor.encode_metrics());
    Router::new().route("/status", get(get_status)).route("/metrics", get(get_metrics))
}

/// Serves `router`, `/healthz` and `/readyz` on `address`, in the background.
async fn start_http_server(address: &str, router: Router, is_ready: Arc<AtomicBool>) -> Result<()> {
    let get_readiness = async move || match is_ready.load(Relaxed) {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "not attached to a scheduler\n"),
    };
    let router = router.route("/healthz", get("ok\n")).route("/readyz", get(get_readiness));
    let listener = bind_listener(address, "status page").await?;
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok(())
}
