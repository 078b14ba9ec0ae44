//! The settings of a Kafka source: its path, the `source.kafka` section, and the `_kafka.*` fields.

use std::fmt;
use std::str::FromStr;

use chrono::{DateTime, NaiveDate, NaiveTime, SecondsFormat, Utc};
use serde::{Deserialize, Serialize};
use url::Url;

pub const KAFKA_PREFIX: &str = "kafka://";
const METADATA_PREFIX: &str = "_kafka.";
const MAX_TOPIC_NAME_LENGTH: usize = 249;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct KafkaConfig {
    /// Where the first run starts: earliest (the default), latest, or a timestamp such as 2026-06-30T10:00:00Z.
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    pub start: Option<OffsetSpec>,
    /// The URL of a Confluent-compatible schema registry. The formats avro and protobuf need one.
    pub schema_registry: Option<String>,
}

impl KafkaConfig {
    /// The message omits the URL, which may contain a secret.
    pub fn parse_registry_url(&self) -> Result<Option<Url>, &'static str> {
        let Some(text) = &self.schema_registry else { return Ok(None) };
        match Url::parse(text) {
            Ok(url) if !url.username().is_empty() || url.password().is_some() || url.query().is_some() => {
                Err("the URL may not hold credentials; set them in the file that CUPEL_KAFKA_CONFIG names")
            }
            Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(Some(url)),
            _ => Err("expected an http or https URL"),
        }
    }
}

/// Selects one offset in each partition of a topic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum OffsetSpec {
    #[default]
    Earliest,
    Latest,
    /// The first message with this timestamp or a later one.
    Timestamp(DateTime<Utc>),
}

impl FromStr for OffsetSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse_date = |_| text.parse::<NaiveDate>().map(|date| date.and_time(NaiveTime::MIN).and_utc());
        match (text, text.parse::<DateTime<Utc>>().or_else(parse_date)) {
            ("earliest", _) => Ok(Self::Earliest),
            ("latest", _) => Ok(Self::Latest),
            // The protocol reserves negative timestamps.
            (_, Ok(time)) if time >= DateTime::UNIX_EPOCH => Ok(Self::Timestamp(time)),
            _ => Err(format!("expected earliest, latest or a timestamp such as 2026-06-30T10:00:00Z, found `{text}`")),
        }
    }
}

impl TryFrom<String> for OffsetSpec {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<OffsetSpec> for String {
    fn from(spec: OffsetSpec) -> Self {
        match spec {
            OffsetSpec::Earliest => "earliest".to_owned(),
            OffsetSpec::Latest => "latest".to_owned(),
            OffsetSpec::Timestamp(time) => time.to_rfc3339_opts(SecondsFormat::AutoSi, true),
        }
    }
}

/// A parsed `kafka://HOST:PORT,HOST:PORT/TOPIC`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KafkaTopic {
    /// Separated by commas.
    pub brokers: String,
    pub name: String,
}

impl KafkaTopic {
    /// The messages omit `path`, which may contain a secret.
    pub fn parse(path: &str) -> Result<Self, &'static str> {
        const EXPECTED_FORM: &str = "expected kafka://HOST:PORT/TOPIC, with commas between several brokers";
        let (brokers, name) =
            path.strip_prefix(KAFKA_PREFIX).and_then(|remainder| remainder.split_once('/')).ok_or(EXPECTED_FORM)?;
        if brokers.contains('@') {
            return Err("the path may not hold credentials; set them in the file that CUPEL_KAFKA_CONFIG names");
        }
        let is_made_of = |text: &str, punctuation: &str| {
            !text.is_empty()
                && text.chars().all(|symbol| symbol.is_ascii_alphanumeric() || punctuation.contains(symbol))
        };
        if !is_made_of(name, "._-") || name.len() > MAX_TOPIC_NAME_LENGTH || matches!(name, "." | "..") {
            return Err("expected one topic, whose name has only letters, digits, `.`, `_` and `-`");
        }
        let topic = Self { brokers: brokers.to_owned(), name: name.to_owned() };
        let broker_count = brokers.split(',').count();
        let is_valid = brokers.split(',').all(|broker| is_made_of(broker, "._-:[]"))
            && topic.list_broker_urls().len() == broker_count;
        if is_valid { Ok(topic) } else { Err(EXPECTED_FORM) }
    }

    /// Returns the topic's URL at each broker. A list of several brokers is not a valid authority of a URL.
    pub fn list_broker_urls(&self) -> Vec<Url> {
        let to_url = |broker| Url::parse(&format!("{KAFKA_PREFIX}{broker}/{}", self.name)).ok();
        self.brokers.split(',').filter_map(to_url).collect()
    }

    /// Returns the `source_file` of the dead letters from `partition`.
    pub fn format_location(&self, partition: i32) -> String {
        format!("{self}/{partition}")
    }

    /// The inverse of [`Self::format_location`].
    pub fn parse_location(location: &str) -> Option<(Self, i32)> {
        let (path, partition) = location.rsplit_once('/')?;
        Some((Self::parse(path).ok()?, partition.parse().ok()?))
    }
}

impl fmt::Display for KafkaTopic {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{KAFKA_PREFIX}{}/{}", self.brokers, self.name)
    }
}

/// A part of a message other than its value, which a column can name in `from`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum MessageField {
    Topic,
    Partition,
    Offset,
    Timestamp,
    Key,
    Header(String),
}

impl MessageField {
    /// Returns `None` if `path` names a field of the message's value.
    pub fn parse(path: &str) -> Result<Option<Self>, String> {
        let Some(name) = path.strip_prefix(METADATA_PREFIX) else { return Ok(None) };
        Ok(Some(match (name, name.strip_prefix("headers.")) {
            ("topic", _) => Self::Topic,
            ("partition", _) => Self::Partition,
            ("offset", _) => Self::Offset,
            ("timestamp", _) => Self::Timestamp,
            ("key", _) => Self::Key,
            (_, Some(header_name)) => Self::Header(header_name.to_owned()),
            _ => {
                return Err(format!(
                    "expected topic, partition, offset, timestamp, key or headers.NAME after `_kafka.`, found `{name}`"
                ));
            }
        }))
    }
}
