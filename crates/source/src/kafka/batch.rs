//! One batch of a topic: a range of offsets in each partition.

use std::collections::BTreeSet;
use std::ops::Range;

use cupel_common::arrival::Arrival;
use cupel_common::resources::ResourceLimits;
use cupel_common::text::pluralize;
use cupel_common::{Error, Result};

use super::client::KafkaEndpoint;
use super::fetcher::FetchStart;
use super::message_decoder::MessageOptions;
use super::position::{TopicPosition, create_divergence_error};
use super::reader::{KafkaReader, KafkaSplit, RangeRead};
use crate::checkpoint::SourceCheckpoint;
use crate::range_planner::{InputRange, plan_task_ranges};
use crate::scan_tasks::ScanTasks;
use crate::source::{BatchProperties, MicroBatch, ReadOptions, ReadPurpose, ScanReport, ScanRunner, SourceContext};
use crate::split::{Opaque, ReaderSpec, SourceKind, SourceSplit, SplitContent, SplitStatus};

/// How many partitions a task fetches at once. Each has its own queue of messages.
const MAX_CONCURRENT_PARTITIONS: usize = 16;
/// The time to read a smaller range is mostly the latency of its first fetch, so that fetch is started early.
const MAX_PREFETCHED_RANGE_BYTES: u64 = 1 << 20;
/// How many of a partition's latest offsets are sampled, since a schema changes over time.
const TAIL_SAMPLE_OFFSETS: u64 = 1000;

pub struct KafkaBatch<'a> {
    context: SourceContext<'a>,
    endpoint: KafkaEndpoint,
    properties: BatchProperties,
    purpose: ReadPurpose,
    batch_time: i64,
    /// By partition. Many are empty.
    ranges: Vec<Range<u64>>,
    message_bytes: u64,
    is_marked_as_reread: bool,
    start_position: TopicPosition,
    /// It equals `start_position` until the batch is scanned.
    end_position: TopicPosition,
    tasks: Option<ScanTasks<KafkaSplit>>,
}

/// Only lag monitors read the group's offsets, so a failure is a warning.
pub fn publish_position(context: SourceContext<'_>, endpoint: &KafkaEndpoint, position: &TopicPosition) {
    if let Err(error) = endpoint.publish_offsets(context.storage, position.iter_next_offsets()) {
        let group_id = &endpoint.group_id;
        context.warnings.warn(format!("the offsets are committed, but the group {group_id} lacks them: {error}"));
    }
}

impl<'a> KafkaBatch<'a> {
    pub fn new(
        context: SourceContext<'a>,
        endpoint: KafkaEndpoint,
        position: TopicPosition,
        ranges: Vec<Range<u64>>,
        message_bytes: u64,
        properties: BatchProperties,
        options: &ReadOptions<'_>,
    ) -> Self {
        Self {
            context,
            endpoint,
            properties,
            purpose: options.purpose,
            batch_time: options.batch_time,
            ranges,
            message_bytes,
            is_marked_as_reread: false,
            start_position: position.clone(),
            end_position: position,
            tasks: None,
        }
    }

    fn iter_unread_ranges(&self) -> impl Iterator<Item = (i32, &Range<u64>)> {
        (0..).zip(&self.ranges).filter(|(_, range)| !range.is_empty())
    }

    fn create_split(&self, partition: i32, offsets: Range<u64>) -> KafkaSplit {
        let position = &self.start_position.partitions[partition as usize];
        KafkaSplit {
            partition,
            previous_message: position.last_message.filter(|_| offsets.start == position.next_offset),
            offsets,
            arrival: Arrival { batch_time: self.batch_time, file_index: partition as u32 },
            base_offset: position.next_offset,
            prefetches: Vec::new(),
        }
    }

    fn encode_split(&self, split: &KafkaSplit) -> Result<SourceSplit> {
        let max_read_offset = self.start_position.partitions[split.partition as usize].max_offset;
        let KafkaSplit { partition, offsets, arrival, .. } = split;
        Ok(SourceSplit {
            location: self.endpoint.topic.format_location(*partition),
            arrival: *arrival,
            repeated_prefix: None,
            is_reread: self.is_marked_as_reread || offsets.start < max_read_offset,
            bytes: offsets.clone(),
            content: SplitContent::Records(Opaque::new(split)?),
        })
    }

    fn plan_tasks(&self, limits: &ResourceLimits) -> ScanTasks<KafkaSplit> {
        let to_input = |(partition, range): (i32, &Range<u64>)| {
            let input =
                InputRange { bytes: range.clone(), expansion: self.message_bytes, is_splittable: true, is_local: true };
            (partition, input)
        };
        let (partitions, inputs): (Vec<i32>, Vec<InputRange>) = self.iter_unread_ranges().map(to_input).unzip();
        ScanTasks::new(plan_task_ranges(&inputs, limits).into_iter().map(|ranges| {
            let splits = ranges.into_iter().map(|range| self.create_split(partitions[range.input_index], range.bytes));
            let mut splits = Vec::from_iter(splits);
            self.plan_prefetches(&mut splits);
            splits
        }))
    }

    /// Makes the first of consecutive small splits start the fetches of the others.
    fn plan_prefetches(&self, splits: &mut [KafkaSplit]) {
        let is_small = |split: &KafkaSplit| {
            split.offsets.end - split.offsets.start <= MAX_PREFETCHED_RANGE_BYTES / self.message_bytes
        };
        let are_concurrent = |left: &KafkaSplit, right: &KafkaSplit| {
            left.partition < right.partition && is_small(left) && is_small(right)
        };
        for group in splits.chunk_by_mut(are_concurrent).flat_map(|run| run.chunks_mut(MAX_CONCURRENT_PARTITIONS)) {
            let prefetches: Vec<FetchStart> = group[1..].iter().map(KafkaSplit::get_fetch_start).collect();
            group[0].prefetches = prefetches;
        }
    }

    /// Advances `end_position` over the splits of `tasks`. Returns their total counts.
    fn collect_reads(&mut self, tasks: &ScanTasks<KafkaSplit>) -> Result<RangeRead> {
        let topic = &self.endpoint.topic;
        let mut total = RangeRead::default();
        for (split, status) in tasks.iter_statuses() {
            let read: RangeRead = match status {
                SplitStatus::Complete(read) => read.parse()?,
                SplitStatus::Unreadable(evidence) => return Err(create_divergence_error(topic, evidence)),
                // The next plan tells whether an unread message is lost.
                SplitStatus::Changed => {
                    let Range { start, end } = split.offsets;
                    return Err(Error::transient(format!(
                        "{} changed while offsets {start} to {} were being read; run the command again",
                        topic.format_location(split.partition),
                        end - 1
                    )));
                }
            };
            let position = &mut self.end_position.partitions[split.partition as usize];
            position.next_offset = split.offsets.end;
            position.max_offset = position.max_offset.max(split.offsets.end);
            position.last_message = read.last_message.or(position.last_message);
            total.value_count += read.value_count;
            total.tombstone_count += read.tombstone_count;
            total.byte_count += read.byte_count;
        }
        if let Some(message_bytes) = total.byte_count.checked_div(total.value_count) {
            self.end_position.message_bytes = Some(message_bytes.max(1));
        }
        Ok(total)
    }

    /// The lag is only reported, so it is unknown after a failure.
    fn measure_lag(&self) -> Option<u64> {
        let latest_offsets = self.endpoint.fetch_latest_offsets(self.context.storage, self.ranges.len()).ok()?;
        Some(self.end_position.compute_lag(latest_offsets))
    }
}

impl MicroBatch for KafkaBatch<'_> {
    fn properties(&self) -> &BatchProperties {
        &self.properties
    }

    fn get_reader_spec(&self) -> Result<ReaderSpec> {
        let reader = KafkaReader::new(self.endpoint.clone(), MessageOptions::new(self.context.config)?);
        ReaderSpec::new(SourceKind::Kafka, &reader)
    }

    fn sample_splits(&self, max_count: usize) -> Result<Vec<SourceSplit>> {
        let divide_range = |(partition, range): (i32, &Range<u64>)| {
            let tail_start = range.end.saturating_sub(TAIL_SAMPLE_OFFSETS).max(range.start);
            [(partition, range.start..tail_start), (partition, tail_start..range.end)]
        };
        let ranges = self.iter_unread_ranges().flat_map(divide_range).filter(|(_, range)| !range.is_empty());
        ranges
            .take(max_count)
            .map(|(partition, range)| self.encode_split(&self.create_split(partition, range)))
            .collect()
    }

    fn mark_as_reread(&mut self) {
        self.is_marked_as_reread = true;
    }

    fn scan(&mut self, runner: &mut dyn ScanRunner, _: &BTreeSet<String>) -> Result<ScanReport> {
        let mut tasks = match self.tasks.take() {
            Some(tasks) => tasks,
            None => self.plan_tasks(&runner.get_resource_limits()?),
        };
        tasks.invalidate_missing_outputs(runner);
        tasks.run_pending_tasks(runner, |split| self.encode_split(split))?;
        let total = self.collect_reads(&tasks)?;
        self.tasks = Some(tasks);

        let locations = self.iter_unread_ranges().map(|(partition, _)| self.endpoint.topic.format_location(partition));
        let mut report = ScanReport { read_locations: locations.collect(), ..ScanReport::default() };
        report.skipped_count = total.tombstone_count;
        match self.purpose {
            ReadPurpose::Merge => report.lag = self.measure_lag(),
            ReadPurpose::Land if total.tombstone_count > 0 => {
                report.warnings.push(format!("skipped {}", pluralize(total.tombstone_count, "tombstone")));
            }
            ReadPurpose::Land => {}
        }
        Ok(report)
    }

    fn update_checkpoint(&self, checkpoint: &mut SourceCheckpoint, _: i64) -> Result<Vec<String>> {
        self.end_position.store(checkpoint, &self.endpoint.topic)?;
        Ok(Vec::new())
    }

    fn acknowledge_commit(&self) {
        publish_position(self.context, &self.endpoint, &self.end_position);
    }
}
