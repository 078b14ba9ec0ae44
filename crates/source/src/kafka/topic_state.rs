//! The coordinator's requests about a topic: its identity, its partitions and their offsets.

use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use cupel_common::config::OffsetSpec;
use cupel_common::{Error, ErrorKind, Result};
use cupel_storage::Storage;
use rdkafka::consumer::Consumer;
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::{Offset, TopicPartitionList};
use serde::{Deserialize, Serialize};

use super::client::{KafkaClient, KafkaEndpoint};

/// The rows are committed already, so an unavailable group coordinator should not delay the next batch for long.
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_DELAY: Duration = Duration::from_millis(200);
const METADATA_ATTEMPT_COUNT: u32 = 10;
const MIN_METADATA_TIMEOUT: Duration = Duration::from_secs(1);

/// The serialized names are a stored format. An id is `None` if the broker reports none.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TopicIdentity {
    pub cluster_id: Option<String>,
    pub topic_id: Option<String>,
}

pub struct TopicState {
    pub identity: TopicIdentity,
    /// By partition, from the earliest offset to the last stable one.
    pub retained_offsets: Vec<Range<u64>>,
}

impl KafkaEndpoint {
    /// Retries for long enough to outlast the election of a leader, as in a rolling restart of the brokers.
    pub fn fetch_topic_state(&self, storage: &Storage) -> Result<TopicState> {
        let deadline = Instant::now() + RETRY_TIMEOUT;
        loop {
            match self.try_fetch_topic_state(storage) {
                Err(error) if error.kind == ErrorKind::Transient && Instant::now() < deadline => {
                    thread::sleep(RETRY_DELAY)
                }
                result => return result,
            }
        }
    }

    fn try_fetch_topic_state(&self, storage: &Storage) -> Result<TopicState> {
        self.with_client(storage, |client| {
            let leader_ids = self.fetch_leader_ids(storage, client)?;
            let partition_count = leader_ids.len();
            // The client needs a connection to each leader anyway, but not to the controller.
            let topic_id = self.fetch_topic_id(storage, client, leader_ids.into_iter().max().unwrap_or(-1))?;
            let cluster_id = client.consumer.get().client().fetch_cluster_id(Duration::ZERO);
            let earliest_offsets = self.list_end_offsets(client, partition_count, Offset::Beginning)?;
            let latest_offsets = self.list_end_offsets(client, partition_count, Offset::End)?;
            let retained_offsets = earliest_offsets
                .into_iter()
                .zip(latest_offsets)
                .map(|(earliest, latest)| earliest..latest.max(earliest));
            let identity = TopicIdentity { cluster_id: cluster_id.filter(|id| !id.is_empty()), topic_id };
            Ok(TopicState { identity, retained_offsets: retained_offsets.collect() })
        })
    }

    pub fn fetch_latest_offsets(&self, storage: &Storage, partition_count: usize) -> Result<Vec<u64>> {
        self.with_client(storage, |client| self.list_end_offsets(client, partition_count, Offset::End))
    }

    /// Returns the offset that `spec` selects in each partition of `state`.
    pub fn resolve_offsets(&self, storage: &Storage, state: &TopicState, spec: OffsetSpec) -> Result<Vec<u64>> {
        let ranges = state.retained_offsets.iter();
        match spec {
            OffsetSpec::Earliest => Ok(ranges.map(|range| range.start).collect()),
            OffsetSpec::Latest => Ok(ranges.map(|range| range.end).collect()),
            OffsetSpec::Timestamp(time) => {
                let query = Offset::Offset(time.timestamp_millis());
                let offsets = self.with_client(storage, |client| self.list_offsets(client, ranges.len(), query))?;
                let clamp_offset = |(offset, range): (Option<u64>, &Range<u64>)| {
                    offset.map_or(range.end, |offset| offset.clamp(range.start, range.end))
                };
                Ok(offsets.into_iter().zip(ranges).map(clamp_offset).collect())
            }
        }
    }

    /// Stores the next offset of each partition in the consumer group, which only lag monitors read.
    pub fn publish_offsets(&self, storage: &Storage, offsets: impl Iterator<Item = u64>) -> Result<()> {
        let offsets = self.build_partition_list((0..).zip(offsets.map(|offset| Offset::Offset(offset as i64))))?;
        // A group that the client may not write to is no reason to close its connections.
        let error = self.with_client(storage, |client| {
            let queue = client.consumer.commit_offsets(&offsets)?;
            Ok(client.wait_until(storage, PUBLISH_TIMEOUT, |timeout| queue.poll_event(timeout))?.get_error())
        })?;
        error.map_or(Ok(()), |(_, cause)| Err(Error::failed(cause)))
    }

    pub fn build_partition_list(&self, offsets: impl Iterator<Item = (i32, Offset)>) -> Result<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        for (partition, offset) in offsets {
            list.add_partition(&self.topic.name, partition).set_offset(offset).map_err(Error::failed)?;
        }
        Ok(list)
    }

    fn fetch_topic_id(&self, storage: &Storage, client: &KafkaClient, broker_id: i32) -> Result<Option<String>> {
        let queue = client.consumer.describe_topic(&self.topic.name, broker_id)?;
        let event = client.wait_until(storage, client.timeout, |timeout| queue.poll_event(timeout))?;
        match event.get_error() {
            None => Ok(event.read_topic_id().map(|id| format!("{id:032x}"))),
            Some((RDKafkaErrorCode::UnsupportedFeature, _)) => Ok(None),
            Some((_, cause)) => Err(client.create_request_error(cause)),
        }
    }

    /// Returns the id of each partition's leader, which is negative if it has none.
    fn fetch_leader_ids(&self, storage: &Storage, client: &KafkaClient) -> Result<Vec<i32>> {
        // The call blocks while it connects, so short attempts let a cancellation or rejected credentials end it.
        let attempt_timeout = (client.timeout / METADATA_ATTEMPT_COUNT).max(MIN_METADATA_TIMEOUT);
        let metadata = client.wait_until(storage, client.timeout, |retry_delay| {
            let result = client.consumer.get().fetch_metadata(Some(&self.topic.name), attempt_timeout);
            result.inspect_err(|_| thread::sleep(retry_delay)).ok()
        })?;
        let topic =
            metadata.topics().first().ok_or_else(|| Error::transient("the broker did not describe the topic"))?;
        match topic.error().map(RDKafkaErrorCode::from) {
            None => Ok(topic.partitions().iter().map(|partition| partition.leader()).collect()),
            Some(RDKafkaErrorCode::UnknownTopicOrPartition) => Err(Error::failed("the topic doesn't exist")),
            Some(code) => Err(Error::transient(code)),
        }
    }

    /// `end` is [`Offset::Beginning`] or [`Offset::End`].
    fn list_end_offsets(&self, client: &KafkaClient, partition_count: usize, end: Offset) -> Result<Vec<u64>> {
        let offsets = self.list_offsets(client, partition_count, end)?.into_iter().collect::<Option<_>>();
        offsets.ok_or_else(|| Error::transient("the broker reported no offset for a partition"))
    }

    /// Sends one request to each leader. An offset is `None` if no message is as late as the timestamp `query`.
    fn list_offsets(&self, client: &KafkaClient, partition_count: usize, query: Offset) -> Result<Vec<Option<u64>>> {
        let queries = self.build_partition_list((0..partition_count as i32).map(|partition| (partition, query)))?;
        let results = client.consumer.get().offsets_for_times(queries, client.timeout);
        let results = results.map_err(|error| client.create_request_error(error))?;
        let mut offsets = vec![None; partition_count];
        for result in results.elements() {
            let partition = result.partition();
            result.error().map_err(|error| Error::transient(format!("partition {partition}: {error}")))?;
            if let Offset::Offset(offset) = result.offset() {
                offsets[partition as usize] = Some(offset as u64);
            }
        }
        Ok(offsets)
    }
}
