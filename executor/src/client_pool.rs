//! The connections over which Ballista's shuffle reader fetches from other executors.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use ballista_core::client::BallistaClient;
use ballista_core::client_pool::{BallistaClientPool, PooledClient};
use ballista_core::error::Result;
use ballista_core::extension::BallistaConfigGrpcEndpoint;
use ballista_core::utils::GrpcClientConfig;
use cupel_proto::MAX_MESSAGE_BYTES;

/// Autoscaling keeps adding addresses, so all idle connections are dropped at this count of addresses.
const MAX_ADDRESSES: usize = 1024;

/// By host and port.
type IdleClients = HashMap<(String, u16), Vec<BallistaClient>>;

/// Ballista's own pool is private to its stock executor process.
#[derive(Clone, Default)]
pub struct ClientPool(Arc<Mutex<IdleClients>>);

impl ClientPool {
    fn lock_idle_clients(&self) -> MutexGuard<'_, IdleClients> {
        self.0.lock().expect("the lock is not poisoned")
    }
}

impl std::fmt::Debug for ClientPool {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("ClientPool")
    }
}

#[tonic::async_trait]
impl BallistaClientPool for ClientPool {
    async fn acquire(
        &self,
        host: &str,
        port: u16,
        config: &GrpcClientConfig,
        configure_endpoint: Option<Arc<BallistaConfigGrpcEndpoint>>,
    ) -> Result<PooledClient> {
        let address = (host.to_owned(), port);
        let idle_client = self.lock_idle_clients().get_mut(&address).and_then(Vec::pop);
        let client = match idle_client {
            Some(client) => client,
            // `configure_endpoint` sets the window sizes.
            None => {
                BallistaClient::try_new(
                    host,
                    port,
                    MAX_MESSAGE_BYTES,
                    config.use_tls,
                    configure_endpoint,
                    config.io_retries_times,
                    config.io_retry_wait_time_ms,
                    0,
                    0,
                )
                .await?
            }
        };
        self.evict_idle().await;
        let pool = self.clone();
        let release_client = move |client| pool.lock_idle_clients().entry(address).or_default().push(client);
        Ok(PooledClient::new(client, Box::new(release_client)))
    }

    async fn evict_idle(&self) {
        let mut idle_clients = self.lock_idle_clients();
        if idle_clients.len() >= MAX_ADDRESSES {
            idle_clients.clear();
        }
    }
}
