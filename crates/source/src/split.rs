//! What the coordinator and the executors exchange about a source.

use std::fmt::Display;
use std::ops::Range;

use cupel_common::arrival::Arrival;
use cupel_common::{Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// A value whose type only the source that created it knows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Opaque(Box<RawValue>);

impl Opaque {
    pub fn new(value: &impl Serialize) -> Result<Self> {
        Ok(Self(serde_json::value::to_raw_value(value)?))
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(self.0.get()).map_err(Error::failed)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum SourceKind {
    File,
    Table,
    Dlq,
    Kafka,
}

/// All that an executor needs, besides the splits, to create a reader. It must hold no secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReaderSpec {
    pub kind: SourceKind,
    pub options: Opaque,
}

impl ReaderSpec {
    pub fn new(kind: SourceKind, options: &impl Serialize) -> Result<Self> {
        Ok(Self { kind, options: Opaque::new(options)? })
    }
}

/// Consecutive records of a source, which one task reads.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SourceSplit {
    /// The `source_file` of its dead letters.
    pub location: String,
    pub arrival: Arrival,
    /// The records before this offset are read again unchanged. They keep this earlier arrival, so that they replace no
    /// row that arrived after them.
    pub repeated_prefix: Option<(u64, Arrival)>,
    /// Whether the DLQ may hold its bad records from an earlier read.
    pub is_reread: bool,
    /// Its position in its input. The length is its weight in progress reports.
    pub bytes: Range<u64>,
    pub content: SplitContent,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum SplitContent {
    /// The reader's description of the records.
    Records(Opaque),
    /// An input that an earlier task could not read. It becomes one dead letter, with `description` as its payload.
    Unreadable { description: String, cause: String },
}

impl SourceSplit {
    /// Returns the arrival order of the record at `offset`.
    #[inline]
    pub fn compute_order(&self, offset: u64) -> i128 {
        match self.repeated_prefix {
            Some((end_offset, arrival)) if offset < end_offset => arrival.compute_order(offset),
            _ => self.arrival.compute_order(offset),
        }
    }

    pub fn size(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    /// Returns the split that stands for the whole of an unreadable file with `size` and `version`.
    pub(crate) fn into_unreadable(self, size: u64, version: impl Display, cause: &str) -> Self {
        let description = format!("a file of {size} bytes, at version {version}");
        Self { bytes: 0..0, content: SplitContent::Unreadable { description, cause: cause.to_owned() }, ..self }
    }
}

/// The result of reading a split. Unless it is `Complete`, the output of the split's whole task is discarded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum SplitStatus {
    /// With what the source needs for its checkpoint.
    Complete(Opaque),
    /// With the cause.
    Unreadable(String),
    /// The input is no longer the one that was planned.
    Changed,
}
