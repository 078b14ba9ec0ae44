//! gRPC transports: over the network, or directly into the services of this process.

use std::error::Error;
use std::iter;
use std::task::{Context, Poll};
use std::time::Duration;

use tonic::Status;
use tonic::body::Body;
use tonic::codegen::{BoxFuture, Service, StdError, http};
use tonic::service::Routes;
use tonic::transport::{self, Channel, Endpoint, Server};

use crate::generated::coordinator_client::CoordinatorClient;
use crate::tls::Tls;

/// The limit is high because one task's description can list thousands of files.
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A connection to an unresponsive peer is closed within `PING_INTERVAL + PING_TIMEOUT`.
const PING_INTERVAL: Duration = Duration::from_secs(3);
const PING_TIMEOUT: Duration = Duration::from_secs(9);
const STREAM_WINDOW_BYTES: u32 = 8 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 2 * STREAM_WINDOW_BYTES;

/// A channel to a scheduler. An embedded cluster makes the same calls as a remote one, but opens no port that another
/// process could connect to.
#[derive(Clone)]
pub enum Transport {
    Network(Channel),
    InProcess(Routes),
}

impl Transport {
    /// Returns a transport that connects to `address` on first use, and reconnects whenever the connection is lost.
    pub fn connect_lazy(address: &str, tls: &Tls) -> Result<Self, transport::Error> {
        let endpoint = configure_endpoint(Endpoint::from_shared(format!("https://{address}"))?, tls)?;
        Ok(Self::Network(endpoint.connect_lazy()))
    }

    pub fn create_coordinator_client(&self) -> CoordinatorClient<Self> {
        CoordinatorClient::new(self.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }
}

/// Adds mutual TLS and the timeouts of every connection to `endpoint`, whose scheme has to be `https`.
pub fn configure_endpoint(endpoint: Endpoint, tls: &Tls) -> Result<Endpoint, transport::Error> {
    Ok(endpoint
        .tls_config(tls.build_client_config())?
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES))
}

impl Service<http::Request<Body>> for Transport {
    type Response = http::Response<Body>;
    type Error = StdError;
    type Future = BoxFuture<Self::Response, StdError>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), StdError>> {
        match self {
            Self::Network(channel) => channel.poll_ready(context).map_err(Into::into),
            Self::InProcess(_) => Poll::Ready(Ok(())),
        }
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        match self {
            Self::Network(channel) => box_response(channel.call(request)),
            Self::InProcess(routes) => box_response(routes.call(request)),
        }
    }
}

fn box_response<E: Into<StdError>>(
    response: impl Future<Output = Result<http::Response<Body>, E>> + Send + 'static,
) -> BoxFuture<http::Response<Body>, StdError> {
    Box::pin(async { response.await.map_err(Into::into) })
}

/// Returns a server that accepts only clients whose certificate is signed by the CA of `tls`.
pub fn build_server(tls: &Tls) -> Result<Server, transport::Error> {
    Ok(Server::builder()
        .tls_config(tls.build_server_config())?
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_TIMEOUT))
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES))
}

/// Returns the message of the innermost source of `status`, such as a refused connection or an invalid certificate.
pub fn format_root_cause(status: &Status) -> String {
    let sources = iter::successors(Error::source(status), |&error| error.source());
    sources.last().map_or_else(|| status.message().to_owned(), ToString::to_string)
}
