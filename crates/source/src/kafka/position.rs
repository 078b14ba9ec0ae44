//! How far a topic has been read, and whether the topic still continues from there. These types are a stored format.

use std::collections::BTreeMap;

use cupel_common::config::KafkaTopic;
use cupel_common::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::native::Message;
use super::topic_state::{TopicIdentity, TopicState};
use crate::checkpoint::SourceCheckpoint;

/// The checkpoint key for a [`TopicPosition`] by topic name. The brokers' addresses can change.
const POSITIONS_KEY: &str = "kafka_topics";
const MAX_LISTED_PARTITIONS: usize = 8;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TopicPosition {
    pub identity: TopicIdentity,
    /// The average size of the last batch's messages, from which the next batch is sized.
    pub message_bytes: Option<u64>,
    /// By partition.
    pub partitions: Vec<PartitionPosition>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct PartitionPosition {
    /// Where `--reprocess` starts.
    pub first_offset: u64,
    pub next_offset: u64,
    /// The greatest `next_offset` that a read has reached. The DLQ may hold the bad messages before it.
    pub max_offset: u64,
    /// The last message that was read before `next_offset`.
    pub last_message: Option<MessageDigest>,
}

/// Recognizes a message. This detects a re-created topic where the broker has no topic ids, and a truncated log.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct MessageDigest {
    pub offset: u64,
    hash: u64,
}

impl MessageDigest {
    pub fn compute(message: &Message<'_>) -> Self {
        let hash_part = |hash, part: Option<&[u8]>| xxh3_64_with_seed(part.unwrap_or_default(), hash);
        let timestamp = message.get_timestamp_millis().unwrap_or_default() as u64;
        Self { offset: message.offset(), hash: [message.key(), message.value()].into_iter().fold(timestamp, hash_part) }
    }
}

impl PartitionPosition {
    pub fn new(offset: u64) -> Self {
        Self { first_offset: offset, next_offset: offset, max_offset: 0, last_message: None }
    }

    pub fn move_to(&mut self, offset: u64) {
        if offset == self.next_offset {
            return;
        }
        *self = Self { first_offset: self.first_offset.min(offset), next_offset: offset, last_message: None, ..*self };
    }
}

impl TopicPosition {
    pub fn load(checkpoint: &SourceCheckpoint, topic: &KafkaTopic) -> Result<Option<Self>> {
        Ok(checkpoint.get::<BTreeMap<String, Self>>(POSITIONS_KEY)?.remove(&topic.name))
    }

    pub fn store(&self, checkpoint: &mut SourceCheckpoint, topic: &KafkaTopic) -> Result<()> {
        let mut positions: BTreeMap<String, Self> = checkpoint.get(POSITIONS_KEY)?;
        positions.insert(topic.name.clone(), self.clone());
        checkpoint.set(POSITIONS_KEY, positions);
        Ok(())
    }

    pub fn iter_next_offsets(&self) -> impl Iterator<Item = u64> {
        self.partitions.iter().map(|partition| partition.next_offset)
    }

    /// Returns how many offsets lie between this position and `latest_offsets`.
    pub fn compute_lag(&self, latest_offsets: impl IntoIterator<Item = u64>) -> u64 {
        self.iter_next_offsets().zip(latest_offsets).map(|(next, latest)| latest.saturating_sub(next)).sum()
    }

    /// Adopts the ids of `state`, and starts each new partition at its earliest offset.
    pub fn extend_to(&mut self, state: &TopicState) {
        let TopicIdentity { cluster_id, topic_id } = state.identity.clone();
        self.identity.cluster_id = cluster_id.or(self.identity.cluster_id.take());
        self.identity.topic_id = topic_id.or(self.identity.topic_id.take());
        let new_ranges = state.retained_offsets.iter().skip(self.partitions.len());
        self.partitions.extend(new_ranges.map(|range| PartitionPosition::new(range.start)));
    }

    /// Returns the evidence that the offsets belong to another topic than the one that `state` describes.
    pub fn find_changed_id(&self, state: &TopicState) -> Option<String> {
        for (name, stored_id, current_id) in [
            ("cluster id", &self.identity.cluster_id, &state.identity.cluster_id),
            ("topic id", &self.identity.topic_id, &state.identity.topic_id),
        ] {
            if let (Some(stored_id), Some(current_id)) = (stored_id, current_id)
                && stored_id != current_id
            {
                return Some(format!("its {name} was {stored_id}, and is {current_id} now"));
            }
        }
        None
    }

    fn find_shortened_partition(&self, state: &TopicState) -> Option<String> {
        let partition_count = state.retained_offsets.len();
        if partition_count < self.partitions.len() {
            return Some(format!("it had {} partitions, and has {partition_count}", self.partitions.len()));
        }
        let mut partitions = self.iter_next_offsets().zip(&state.retained_offsets).enumerate();
        let (partition, (next_offset, range)) =
            partitions.find(|(_, (next_offset, range))| *next_offset > range.end)?;
        Some(format!("partition {partition} ends at offset {}, but was read up to {next_offset}", range.end))
    }

    /// Fails unless the topic has every offset from this position on.
    pub fn check_continuity(&self, topic: &KafkaTopic, state: &TopicState) -> Result<()> {
        if let Some(evidence) = self.find_changed_id(state).or_else(|| self.find_shortened_partition(state)) {
            return Err(create_divergence_error(topic, &evidence));
        }
        let mut gaps = Vec::new();
        for (partition, (next_offset, range)) in self.iter_next_offsets().zip(&state.retained_offsets).enumerate() {
            if next_offset < range.start {
                gaps.push(format!("offsets {next_offset} to {} of partition {partition}", range.start - 1));
            }
        }
        if gaps.len() > MAX_LISTED_PARTITIONS {
            let unlisted_count = gaps.drain(MAX_LISTED_PARTITIONS..).count();
            gaps.push(format!("and offsets of {unlisted_count} more partitions"));
        }
        if gaps.is_empty() {
            return Ok(());
        }
        Err(create_lost_input_error(format!("{topic} deleted messages before they were read: {}", gaps.join(", "))))
    }
}

pub fn create_divergence_error(topic: &KafkaTopic, evidence: &str) -> Error {
    create_lost_input_error(format!("{topic} was re-created or truncated: {evidence}"))
}

fn create_lost_input_error(cause: String) -> Error {
    Error::new(ErrorKind::InputLost, format!("{cause}. To go on, run `cupel offsets reset PIPELINE --to earliest`"))
}
