//! The protocol between Cupel's processes: the coordinator's gRPC service, its request types, and mutual TLS.

mod event;
pub mod flight;
#[rustfmt::skip]
#[allow(clippy::all)]
mod generated;
pub mod request;
pub mod shuffle;
mod tls;
mod transport;

pub use generated::*;
pub use tls::Tls;
pub use transport::{MAX_MESSAGE_BYTES, Transport, build_server, configure_endpoint, format_root_cause};

/// A scheduler accepts only clients and executors with the same value.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// The header of the response to `Submit` that holds the job's id.
pub const JOB_ID_HEADER: &str = "cupel-job-id";
