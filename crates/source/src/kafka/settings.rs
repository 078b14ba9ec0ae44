//! The properties file that `CUPEL_KAFKA_CONFIG` names. Each process reads its own, so no secret travels.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{env, fs};

use cupel_common::{Error, Result};
use rdkafka::ClientConfig;

pub const CONFIG_VARIABLE: &str = "CUPEL_KAFKA_CONFIG";
const TIMEOUT_KEY: &str = "socket.timeout.ms";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(15);
/// Cupel interprets the properties with these prefixes, and librdkafka does not get them.
const OWN_PREFIXES: [&str; 2] = ["schema.registry.", "sasl.oauthbearer."];
/// The properties file can override these.
const DEFAULT_PROPERTIES: [(&str, &str); 10] = [
    ("client.id", "cupel"),
    ("check.crcs", "true"),
    ("enable.metrics.push", "false"),
    // A fetch that waits at the end of a partition delays each later request on its connection.
    ("fetch.wait.max.ms", "5"),
    ("fetch.queue.backoff.ms", "5"),
    ("fetch.error.backoff.ms", "100"),
    ("reconnect.backoff.max.ms", "1000"),
    // These limit the memory for each partition that a task reads.
    ("queued.min.messages", "20000"),
    ("queued.max.messages.kbytes", "4096"),
    ("fetch.max.bytes", "4194304"),
];
/// Any other value would lose or repeat messages.
const FIXED_PROPERTIES: [(&str, &str); 6] = [
    ("auto.offset.reset", "error"),
    ("isolation.level", "read_committed"),
    ("enable.partition.eof", "true"),
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("allow.auto.create.topics", "false"),
];
/// Other names of the properties that Cupel sets.
const IGNORED_ALIASES: [&str; 2] = ["metadata.broker.list", "topic.auto.offset.reset"];

/// It holds secrets, so it implements neither `Debug` nor `Serialize`.
#[derive(Clone, Default, PartialEq)]
pub struct KafkaSettings(BTreeMap<String, String>);

impl KafkaSettings {
    /// Reads the file anew, so that a running process picks up rotated credentials.
    pub fn load() -> Result<Self> {
        let Some(path) = env::var_os(CONFIG_VARIABLE).filter(|path| !path.is_empty()) else {
            return Ok(Self::default());
        };
        let create_error = |cause: String| Error::invalid(format!("{CONFIG_VARIABLE}: {}: {cause}", path.display()));
        let text = fs::read_to_string(&path).map_err(|error| create_error(error.to_string()))?;
        let mut properties = BTreeMap::new();
        for (line_number, line) in (1..).zip(text.lines().map(str::trim)) {
            if line.is_empty() || line.starts_with(['#', '!']) {
                continue;
            }
            // The message omits the line, which may be a secret.
            let (key, value) = line
                .split_once('=')
                .filter(|(key, _)| is_property_name(key.trim()))
                .ok_or_else(|| create_error(format!("line {line_number} is not NAME=VALUE")))?;
            properties.insert(key.trim().to_owned(), value.trim().to_owned());
        }
        Ok(Self(properties))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    /// Returns how long to wait for a response, or for the next message of a range.
    pub fn get_timeout(&self) -> Duration {
        self.get(TIMEOUT_KEY).and_then(|text| text.parse().ok()).map_or(DEFAULT_TIMEOUT, Duration::from_millis)
    }

    pub fn build_client_config(&self, brokers: &str, group_id: &str) -> ClientConfig {
        let mut config = ClientConfig::new();
        // The OpenSSL that is linked in does not know where the system keeps its certificates.
        if self.get("ssl.ca.pem").is_none() {
            config.set("ssl.ca.location", "probe");
        }
        let user_properties = self.0.iter().map(|(key, value)| (key.as_str(), value.as_str())).filter(|(key, _)| {
            !IGNORED_ALIASES.contains(key) && !OWN_PREFIXES.iter().any(|prefix| key.starts_with(prefix))
        });
        for (key, value) in DEFAULT_PROPERTIES.into_iter().chain(user_properties).chain(FIXED_PROPERTIES) {
            config.set(key, value);
        }
        config.set("bootstrap.servers", brokers).set("group.id", group_id);
        config
    }
}

fn is_property_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|symbol| matches!(symbol, 'a'..='z' | '0'..='9' | '.' | '_'))
}
