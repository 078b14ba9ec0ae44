//! The scheduler process: Ballista's scheduler, with the coordinator's gRPC services, job queue and metrics beside it.

mod cluster;
mod coordinator_service;
mod dispatch;
mod filter_service;
mod job;
mod monitor;
mod server;

pub use cluster::SchedulerOptions;
pub use monitor::Monitor;
pub use server::{serve_with_tls, start_scheduler};
