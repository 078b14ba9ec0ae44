//! The `source` section.

use chrono::NaiveDate;
use chrono_tz::Tz;
use serde::{Deserialize, Serialize};

use super::byte_count::ByteCount;
use super::date_placeholder::{has_date, substitute_date};
use super::kafka::{KAFKA_PREFIX, KafkaConfig};

/// The value that disables `source.quote`, `source.escape` or `source.comment`.
pub const NO_CHARACTER: &str = "none";
const DEFAULT_LATE_DAYS: u16 = 7;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct SourceConfig {
    /// A file, a directory, a glob or a URL. `{date}` is the run's date, and `{date:%Y/%m/%d}` sets its format.
    /// A Kafka topic is kafka://HOST:PORT/TOPIC.
    pub path: String,
    pub format: SourceFormat,
    pub system: Option<String>,
    /// The time zone of timestamps without an offset, such as Europe/Oslo.
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    pub timezone: Option<Tz>,
    /// The number of days before the run's date that are searched for late files.
    pub late_days: Option<u16>,
    /// Whether new files sort after the earlier ones by path. The whole source is then listed only once a day.
    #[serde(default)]
    pub incremental_listing: bool,
    /// The maximum input size of one commit, such as 10GiB. A larger backlog is committed in several batches.
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    pub max_batch_bytes: Option<ByteCount>,
    /// Fields to discard instead of rescuing.
    #[serde(default)]
    pub ignore: Vec<String>,
    pub encoding: Option<String>,
    pub delimiter: Option<char>,
    /// The CSV quote character, or `none`. If it is set, a quoted value may span any number of lines.
    pub quote: Option<String>,
    /// The character that makes a quote in a quoted CSV cell literal, such as a backslash, or `none`.
    pub escape: Option<String>,
    /// The character that starts a comment line anywhere in a CSV, or `none`.
    pub comment: Option<String>,
    /// Whether CSV files have a header. Without one, cells feed the declared columns by position.
    pub header: Option<bool>,
    /// The dotted path of an array in each JSON document, whose elements are the records.
    pub records_path: Option<String>,
    pub decimal_separator: Option<char>,
    /// Strings that are read as null.
    #[serde(default)]
    pub null_values: Vec<String>,
    pub kafka: Option<KafkaConfig>,
    /// The wrapper around each record's row. It implies `dedup.mode: upsert`.
    pub envelope: Option<Envelope>,
    /// Whether the rows that a source table loses, and a topic's tombstones, delete their keys.
    #[serde(default)]
    pub apply_deletes: bool,
}

impl SourceConfig {
    pub fn new(path: impl Into<String>, format: SourceFormat) -> Self {
        Self {
            path: path.into(),
            format,
            system: None,
            timezone: None,
            late_days: None,
            incremental_listing: false,
            max_batch_bytes: None,
            ignore: Vec::new(),
            encoding: None,
            delimiter: None,
            quote: None,
            escape: None,
            comment: None,
            header: None,
            records_path: None,
            decimal_separator: None,
            null_values: Vec::new(),
            kafka: None,
            envelope: None,
            apply_deletes: false,
        }
    }

    /// Returns whether `path` names a Kafka topic.
    pub fn is_kafka(&self) -> bool {
        self.path.starts_with(KAFKA_PREFIX)
    }

    pub fn is_table(&self) -> bool {
        matches!(self.format, SourceFormat::Delta | SourceFormat::Iceberg)
    }

    /// Returns whether `path` contains a `{date}` placeholder.
    pub fn has_date_placeholder(&self) -> bool {
        has_date(&self.path)
    }

    /// Returns `path` with `date` substituted for its placeholders.
    pub fn format_path(&self, date: NaiveDate) -> String {
        substitute_date(&self.path, date)
    }

    /// Returns the CSV quote character, or `None` if quoting is disabled.
    pub fn get_quote(&self) -> Option<u8> {
        self.quote.as_deref().map_or(Some(b'"'), parse_character)
    }

    /// Returns the CSV escape character, or `None` if a quote is escaped only by doubling it.
    pub fn get_escape(&self) -> Option<u8> {
        self.escape.as_deref().and_then(parse_character).filter(|&escape| Some(escape) != self.get_quote())
    }

    pub fn get_comment(&self) -> Option<u8> {
        self.comment.as_deref().and_then(parse_character)
    }

    /// Returns whether a record is likely to start after any line terminator.
    pub fn has_line_records(&self) -> bool {
        self.format != SourceFormat::Json && self.records_path.is_none()
    }

    pub fn late_days(&self) -> u16 {
        self.late_days.unwrap_or(DEFAULT_LATE_DAYS)
    }
}

fn parse_character(setting: &str) -> Option<u8> {
    setting.bytes().next().filter(|_| setting != NO_CHARACTER)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub enum SourceFormat {
    Jsonl,
    Json,
    Csv,
    Parquet,
    Delta,
    Iceberg,
    Avro,
    Protobuf,
}

impl SourceFormat {
    /// Returns whether the format stores the type of each value.
    pub fn is_typed(self) -> bool {
        matches!(self, Self::Parquet | Self::Delta | Self::Iceberg | Self::Avro | Self::Protobuf)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub enum Envelope {
    Debezium,
}
