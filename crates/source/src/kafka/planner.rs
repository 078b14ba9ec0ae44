//! Finds the offsets that a batch has to read, and shows and moves the stored ones.

use std::ops::Range;

use cupel_common::config::{KafkaTopic, OffsetSpec, SourceConfig, SourceFormat};
use cupel_common::summary::{OffsetReset, PartitionOffsets};
use cupel_common::{Error, Result};

use super::batch::{KafkaBatch, publish_position};
use super::client::KafkaEndpoint;
use super::fetcher::visit_messages;
use super::native::Message;
use super::position::{MessageDigest, PartitionPosition, TopicPosition};
use super::topic_state::TopicState;
use crate::checkpoint::SourceCheckpoint;
use crate::source::{Backlog, BatchProperties, MicroBatch, ReadOptions, ReadPurpose, Source, SourceContext};

/// A first batch with fewer offsets is planned with [`DEFAULT_MESSAGE_BYTES`], unless its size is limited.
const MIN_MEASURED_OFFSETS: u64 = 1000;
const MEASURED_MESSAGE_COUNT: u64 = 100;
const DEFAULT_MESSAGE_BYTES: u64 = 1000;

pub struct KafkaSource<'a> {
    context: SourceContext<'a>,
}

/// Returns the formats that the topic's messages may have.
pub fn guess_message_formats(config: &SourceConfig) -> Vec<SourceFormat> {
    match config.kafka.as_ref().and_then(|kafka| kafka.schema_registry.as_ref()) {
        Some(_) => vec![SourceFormat::Json, SourceFormat::Avro, SourceFormat::Protobuf],
        None => vec![SourceFormat::Json],
    }
}

impl<'a> KafkaSource<'a> {
    pub fn new(context: SourceContext<'a>) -> Self {
        Self { context }
    }

    fn create_endpoint(&self) -> Result<KafkaEndpoint> {
        let config = self.context.config;
        let topic = KafkaTopic::parse(&config.source.path)
            .map_err(|message| config.source_map.create_error("source.path", message))?;
        Ok(KafkaEndpoint { topic, group_id: format!("cupel-{}", config.name) })
    }

    fn get_start(&self) -> OffsetSpec {
        self.context.config.source.kafka.as_ref().and_then(|kafka| kafka.start).unwrap_or_default()
    }

    /// Returns `stored` with the topic's new partitions, or else the position at `start`.
    fn complete_position(
        &self,
        endpoint: &KafkaEndpoint,
        state: &TopicState,
        stored: Option<TopicPosition>,
        start: OffsetSpec,
    ) -> Result<TopicPosition> {
        let is_first_read = stored.is_none();
        let mut position = stored.unwrap_or_default();
        if is_first_read {
            let offsets = endpoint.resolve_offsets(self.context.storage, state, start)?;
            position.partitions = offsets.into_iter().map(PartitionPosition::new).collect();
        }
        position.extend_to(state);
        Ok(position)
    }

    pub fn list_offsets(&self, checkpoint: &SourceCheckpoint) -> Result<Vec<PartitionOffsets>> {
        let endpoint = self.create_endpoint()?;
        let state = endpoint.fetch_topic_state(self.context.storage)?;
        let stored = TopicPosition::load(checkpoint, &endpoint.topic)?;
        if let Some(Err(error)) = stored.as_ref().map(|stored| stored.check_continuity(&endpoint.topic, &state)) {
            self.context.warnings.warn(error.message);
        }
        let stored_count = stored.as_ref().map_or(0, |stored| stored.partitions.len());
        let position = self.complete_position(&endpoint, &state, stored, self.get_start())?;
        let describe_partition = |(partition, (next_offset, range)): (usize, (u64, &Range<u64>))| PartitionOffsets {
            topic: endpoint.topic.name.clone(),
            partition: partition as i32,
            committed: (partition < stored_count).then_some(next_offset),
            earliest: range.start,
            latest: range.end,
            lag: range.end.saturating_sub(next_offset),
        };
        Ok(position.iter_next_offsets().zip(&state.retained_offsets).enumerate().map(describe_partition).collect())
    }

    /// Moves each partition's offset in `checkpoint` to `target`.
    pub fn reset_offsets(&self, checkpoint: &mut SourceCheckpoint, target: OffsetSpec) -> Result<Vec<OffsetReset>> {
        let endpoint = self.create_endpoint()?;
        let state = endpoint.fetch_topic_state(self.context.storage)?;
        let stored = TopicPosition::load(checkpoint, &endpoint.topic)?.unwrap_or_default();
        let mut position = self.complete_position(&endpoint, &state, None, target)?;
        let is_same_topic = stored.find_changed_id(&state).is_none();
        for (index, (partition, &stored_partition)) in
            position.partitions.iter_mut().zip(&stored.partitions).enumerate()
        {
            // What was read from another log says nothing about this one.
            if is_same_topic
                && self.is_same_log(&endpoint, index as i32, stored_partition, &state.retained_offsets[index])?
            {
                let target_offset = partition.next_offset;
                *partition = stored_partition;
                partition.move_to(target_offset);
            }
        }
        position.store(checkpoint, &endpoint.topic)?;
        let describe_reset = |(partition, to): (usize, u64)| OffsetReset {
            topic: endpoint.topic.name.clone(),
            partition: partition as i32,
            from: stored.partitions.get(partition).map(|stored| stored.next_offset),
            to,
        };
        Ok(position.iter_next_offsets().enumerate().map(describe_reset).collect())
    }

    /// Returns `false` if the log of `partition` is shorter than `position`, or has another message before it.
    fn is_same_log(
        &self,
        endpoint: &KafkaEndpoint,
        partition: i32,
        position: PartitionPosition,
        retained: &Range<u64>,
    ) -> Result<bool> {
        let mut is_same = position.next_offset.max(position.max_offset) <= retained.end;
        if let Some(digest) = position.last_message.filter(|digest| is_same && retained.contains(&digest.offset)) {
            visit_messages(
                self.context.storage,
                endpoint,
                partition,
                digest.offset..position.next_offset,
                |message| {
                    is_same &= MessageDigest::compute(message) == digest;
                },
            )?;
        }
        Ok(is_same)
    }

    /// Publishes the offsets of the committed `checkpoint` to the pipeline's consumer group.
    pub fn publish_offsets(&self, checkpoint: &SourceCheckpoint) -> Result<()> {
        let endpoint = self.create_endpoint()?;
        if let Some(position) = TopicPosition::load(checkpoint, &endpoint.topic)? {
            publish_position(self.context, &endpoint, &position);
        }
        Ok(())
    }

    fn check_registry_allowed(&self) -> Result<()> {
        let kafka = self.context.config.source.kafka.clone().unwrap_or_default();
        let registry_url = kafka.parse_registry_url().map_err(Error::invalid)?;
        registry_url.map_or(Ok(()), |url| self.context.storage.allowed_roots().check_allowed(&url))
    }

    /// Measures the first messages of the largest range.
    fn estimate_message_bytes(&self, endpoint: &KafkaEndpoint, ranges: &[Range<u64>], is_limited: bool) -> Result<u64> {
        let largest = (0..).zip(ranges).max_by_key(|(_, range)| count_offsets(range));
        let min_count = if is_limited { 1 } else { MIN_MEASURED_OFFSETS };
        let mut sizes = Vec::new();
        if let Some((partition, range)) = largest.filter(|(_, range)| count_offsets(range) >= min_count) {
            let offsets = range.start..range.end.min(range.start + MEASURED_MESSAGE_COUNT);
            let add_size = |message: &Message<'_>| sizes.extend(message.value().map(|value| value.len() as u64));
            visit_messages(self.context.storage, endpoint, partition, offsets, add_size)?;
        }
        Ok(sizes
            .iter()
            .sum::<u64>()
            .checked_div(sizes.len() as u64)
            .map_or(DEFAULT_MESSAGE_BYTES, |bytes| bytes.max(1)))
    }
}

impl Source for KafkaSource<'_> {
    fn plan_batch(&self, checkpoint: &SourceCheckpoint, options: &ReadOptions<'_>) -> Result<Box<dyn MicroBatch + '_>> {
        self.check_registry_allowed()?;
        let endpoint = self.create_endpoint()?;
        let state = endpoint.fetch_topic_state(self.context.storage)?;
        let mut stored = TopicPosition::load(checkpoint, &endpoint.topic)?;
        if let Some(stored) = &mut stored {
            // Nothing would remove the duplicates of a landing that went back after a reset.
            for partition in stored.partitions.iter_mut().filter(|_| options.purpose == ReadPurpose::Land) {
                partition.move_to(partition.next_offset.max(partition.max_offset));
            }
            stored.check_continuity(&endpoint.topic, &state)?;
        }
        let restarts = options.reprocess && options.backlog.is_none();
        // A restart after the loss of the checkpoint must not skip the messages that arrived since the last run.
        let start = Some(self.get_start()).filter(|&start| !restarts || start != OffsetSpec::Latest);
        let mut position = self.complete_position(&endpoint, &state, stored.clone(), start.unwrap_or_default())?;
        if restarts {
            for (partition, range) in position.partitions.iter_mut().zip(&state.retained_offsets) {
                partition.move_to(partition.first_offset.max(range.start));
            }
        }

        let mut ranges = list_unread_ranges(&endpoint.topic, &position, &state, options.backlog);
        let message_bytes = match position.message_bytes {
            Some(message_bytes) => message_bytes,
            None => self.estimate_message_bytes(&endpoint, &ranges, options.max_bytes.is_some())?,
        };
        let max_count = options.max_bytes.map_or(u64::MAX, |max_bytes| max_bytes / message_bytes);
        let backlog = limit_ranges(&endpoint.topic, &mut ranges, max_count);
        let offset_count: u64 = ranges.iter().map(count_offsets).sum();
        let is_reread = |(range, partition): (&Range<u64>, &PartitionPosition)| {
            !range.is_empty() && range.start < partition.max_offset
        };
        let properties = BatchProperties {
            is_empty: offset_count == 0,
            decoded_bytes: offset_count.saturating_mul(message_bytes),
            is_first_read: position.partitions.iter().all(|partition| partition.max_offset == 0),
            has_reread_input: ranges.iter().zip(&position.partitions).any(is_reread),
            // A landing starts at the earliest offsets, and has no table to commit to before its first row.
            has_checkpoint_update: options.purpose == ReadPurpose::Merge && stored.as_ref() != Some(&position),
            lag: Some(position.compute_lag(state.retained_offsets.iter().map(|range| range.end))),
            backlog,
            ..BatchProperties::default()
        };
        forget_deleted_messages(&mut position, &state);
        Ok(Box::new(KafkaBatch::new(self.context, endpoint, position, ranges, message_bytes, properties, options)))
    }
}

fn count_offsets(range: &Range<u64>) -> u64 {
    range.end - range.start
}

/// Returns a range for each partition. With a `backlog`, it has only what the run's first batch has left.
fn list_unread_ranges(
    topic: &KafkaTopic,
    position: &TopicPosition,
    state: &TopicState,
    backlog: Option<&Backlog>,
) -> Vec<Range<u64>> {
    let to_range = |(partition, (start, retained)): (i32, (u64, &Range<u64>))| {
        let limit = backlog.map_or(u64::MAX, |backlog| *backlog.get(&topic.format_location(partition)).unwrap_or(&0));
        start..retained.end.min(limit).max(start)
    };
    (0..).zip(position.iter_next_offsets().zip(&state.retained_offsets)).map(to_range).collect()
}

/// Shortens all `ranges` in proportion to about `max_count` offsets in total, and returns what they no longer reach.
fn limit_ranges(topic: &KafkaTopic, ranges: &mut [Range<u64>], max_count: u64) -> Backlog {
    let total_count: u64 = ranges.iter().map(count_offsets).sum();
    let mut backlog = Backlog::new();
    for (partition, range) in (0..).zip(ranges).filter(|(_, range)| total_count > max_count && !range.is_empty()) {
        let share = u128::from(count_offsets(range)) * u128::from(max_count) / u128::from(total_count);
        let end = range.start + (share as u64).max(1);
        if end < range.end {
            backlog.insert(topic.format_location(partition), range.end);
            range.end = end;
        }
    }
    backlog
}

/// A last message that retention has deleted can no longer be compared.
fn forget_deleted_messages(position: &mut TopicPosition, state: &TopicState) {
    for (partition, range) in position.partitions.iter_mut().zip(&state.retained_offsets) {
        partition.last_message.take_if(|message| message.offset < range.start);
    }
}
