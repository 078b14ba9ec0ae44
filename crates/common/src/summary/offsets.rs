//! The results of `cupel offsets`.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartitionOffsets {
    pub topic: String,
    pub partition: i32,
    /// The next offset to read. `None` until a run has stored one for the partition.
    pub committed: Option<u64>,
    pub earliest: u64,
    /// The last stable offset, which no open transaction precedes.
    pub latest: u64,
    /// The number of offsets from the next run's start to `latest`.
    pub lag: u64,
}

/// How `cupel offsets reset` moved the offset of one partition.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OffsetReset {
    pub topic: String,
    pub partition: i32,
    pub from: Option<u64>,
    pub to: u64,
}
