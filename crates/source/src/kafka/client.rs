//! A consumer from the process's pool. The pool lets each batch of a watcher reuse the last one's connections.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use cupel_common::config::KafkaTopic;
use cupel_common::{Context, Error, Result};
use cupel_storage::Storage;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::types::RDKafkaConfRes;
use serde::{Deserialize, Serialize};

use super::native::{NativeConsumer, Queue};
use super::oauth::{fetch_bearer_token, uses_bearer_tokens};
use super::settings::{CONFIG_VARIABLE, KafkaSettings};

const MAX_IDLE_CLIENTS: usize = 64;
/// A broker closes a connection after ten idle minutes by default.
const MAX_IDLE_TIME: Duration = Duration::from_mins(5);
/// How often a wait checks for cancellation and errors. A response ends the wait at once.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// A bearer token is replaced after this fraction of its lifetime.
const TOKEN_REFRESH_RATIO: f64 = 0.5;

/// Each client with the time of its release, oldest first.
static IDLE_CLIENTS: Mutex<Vec<(Instant, KafkaClient)>> = Mutex::new(Vec::new());

/// What a process needs, besides its own settings, to reach a topic.
#[derive(Clone, Serialize, Deserialize)]
pub struct KafkaEndpoint {
    pub topic: KafkaTopic,
    pub group_id: String,
}

impl KafkaEndpoint {
    /// Calls `work` with a client, which is reused only if `work` succeeds.
    pub fn with_client<T>(&self, storage: &Storage, work: impl FnOnce(&KafkaClient) -> Result<T>) -> Result<T> {
        let client = KafkaClient::acquire(storage, self)?;
        let output = work(&client).context(&self.topic)?;
        client.release();
        Ok(output)
    }
}

#[derive(PartialEq)]
struct PoolKey {
    brokers: String,
    group_id: String,
    settings: KafkaSettings,
}

pub struct KafkaClient {
    pub consumer: Arc<NativeConsumer>,
    pub timeout: Duration,
    key: PoolKey,
    main_queue: Queue,
    /// `None` if the client uses no bearer tokens.
    token_refresh_time: Cell<Option<Instant>>,
    /// The last error that librdkafka reported and is retrying after. It explains a timeout.
    last_error: RefCell<Option<(RDKafkaErrorCode, String)>>,
}

impl KafkaClient {
    pub fn acquire(storage: &Storage, endpoint: &KafkaEndpoint) -> Result<Self> {
        // The process's credentials are sent to each of these brokers.
        for url in endpoint.topic.list_broker_urls() {
            storage.allowed_roots().check_allowed(&url)?;
        }
        let settings = KafkaSettings::load()?;
        let key = PoolKey { brokers: endpoint.topic.brokers.clone(), group_id: endpoint.group_id.clone(), settings };
        let client = match take_idle_client(&key) {
            Some(client) => {
                // What happened while the client was idle explains no later failure.
                client.drain_events()?;
                client.last_error.take();
                client
            }
            None => Self::create(key)?,
        };
        client.refresh_token_if_due(storage)?;
        Ok(client)
    }

    fn create(key: PoolKey) -> Result<Self> {
        let config = key.settings.build_client_config(&key.brokers, &key.group_id);
        let consumer = NativeConsumer::create(&config).map_err(map_creation_error)?;
        Ok(Self {
            main_queue: consumer.get_main_queue()?,
            consumer,
            timeout: key.settings.get_timeout(),
            token_refresh_time: Cell::new(uses_bearer_tokens(&key.settings).then(Instant::now)),
            last_error: RefCell::default(),
            key,
        })
    }

    /// Returns the client to the pool. It must have no assigned partition.
    pub fn release(self) {
        let mut clients = lock_idle_clients();
        if clients.len() == MAX_IDLE_CLIENTS {
            clients.remove(0);
        }
        clients.push((Instant::now(), self));
    }

    /// Calls `poll` with a short timeout until it returns a value, for up to `timeout` in total.
    pub fn wait_until<T>(
        &self,
        storage: &Storage,
        timeout: Duration,
        mut poll: impl FnMut(Duration) -> Option<T>,
    ) -> Result<T> {
        let deadline = Instant::now() + timeout;
        loop {
            if let Some(value) = poll(CHECK_INTERVAL) {
                return Ok(value);
            }
            self.check_health(storage)?;
            if Instant::now() >= deadline {
                return Err(self.create_request_error(format_args!("no response within {timeout:?}")));
            }
        }
    }

    /// Fails if the job is cancelled, or if a broker has rejected the credentials or failed the TLS handshake.
    pub fn check_health(&self, storage: &Storage) -> Result<()> {
        storage.runtime().block_on(storage.run_until_cancelled(async {}))?;
        self.refresh_token_if_due(storage)?;
        self.drain_events()?;
        match &*self.last_error.borrow() {
            Some((RDKafkaErrorCode::Authentication | RDKafkaErrorCode::SSL, cause)) => Err(Error::failed(cause)),
            _ => Ok(()),
        }
    }

    /// Returns a retryable error with `cause` and the last error of a connection.
    pub fn create_request_error(&self, cause: impl std::fmt::Display) -> Error {
        match (self.drain_events(), &*self.last_error.borrow()) {
            (Ok(()), Some((_, detail))) => Error::transient(format!("{cause}; the last error was: {detail}")),
            _ => Error::transient(cause),
        }
    }

    fn drain_events(&self) -> Result<()> {
        while let Some(event) = self.main_queue.poll_event(Duration::ZERO) {
            if event.is_message() {
                return Err(Error::transient("a message arrived outside the queue of its partition"));
            }
            // `AllBrokersDown` follows the error that has the cause.
            if let Some(error) = event.get_error().filter(|(code, _)| *code != RDKafkaErrorCode::AllBrokersDown) {
                self.last_error.replace(Some(error));
            }
        }
        Ok(())
    }

    fn refresh_token_if_due(&self, storage: &Storage) -> Result<()> {
        if self.token_refresh_time.get().is_some_and(|time| time <= Instant::now()) {
            let token = fetch_bearer_token(storage, &self.key.settings)?;
            self.consumer.set_bearer_token(&token)?;
            self.token_refresh_time.set(Some(Instant::now() + token.lifetime.mul_f64(TOKEN_REFRESH_RATIO)));
        }
        Ok(())
    }
}

fn lock_idle_clients() -> MutexGuard<'static, Vec<(Instant, KafkaClient)>> {
    IDLE_CLIENTS.lock().expect("the lock is not poisoned")
}

/// Takes the client that was released last, so that surplus clients expire.
fn take_idle_client(key: &PoolKey) -> Option<KafkaClient> {
    let mut clients = lock_idle_clients();
    clients.retain(|(release_time, _)| release_time.elapsed() < MAX_IDLE_TIME);
    let index = clients.iter().rposition(|(_, client)| client.key == *key)?;
    Some(clients.remove(index).1)
}

/// The message omits the property's value, which may be a secret.
fn map_creation_error(error: KafkaError) -> Error {
    let cause = match error {
        KafkaError::ClientConfig(RDKafkaConfRes::RD_KAFKA_CONF_UNKNOWN, _, key, _) => {
            format!("librdkafka has no property `{key}`")
        }
        KafkaError::ClientConfig(_, _, key, _) => format!("the value of `{key}` is invalid or unsupported"),
        error => error.to_string(),
    };
    Error::invalid(format!("{CONFIG_VARIABLE}: {cause}"))
}
