//! Splits the work on shuffled keys into tasks by hash range. Merges, SQL joins and key audits share it.

use cupel_common::config::BloomConfig;
use cupel_common::{Error, Result};
use cupel_dedup::bloom_filter::compute_block_count;
use cupel_dedup::key_shuffle::HASH_PARTITION_COUNT;
use cupel_engine::stages::confirm::HashRange;
use cupel_engine::stages::filter::BuildFilterStage;
use cupel_engine::staging::KeyShuffleFile;
use cupel_storage::is_local;
use url::Url;

use crate::context::JobContext;
use crate::runner::BroadcastFilter;

const LOCAL_OPEN_COST_BYTES: u64 = 32 << 10;
const REMOTE_OPEN_COST_BYTES: u64 = 1 << 20;
/// Small tasks use little memory, but a task's read of each file should be worth this many times its open cost.
const READ_TO_OPEN_COST_RATIO: u64 = 8;
const MIN_TARGET_TASK_BYTES: u64 = 32 << 20;
/// With this weight, each core builds a partial filter unless the batch is tiny.
const FILTER_COST_BYTES_PER_KEY: u64 = 32;

#[derive(Clone, Copy)]
pub struct KeyShuffle<'a> {
    pub context: &'a JobContext,
    pub files: &'a [KeyShuffleFile],
}

/// Returns the cost of opening a file under `url`, as the bytes that could be read in the same time.
pub fn estimate_open_cost(url: &Url) -> u64 {
    if is_local(url) { LOCAL_OPEN_COST_BYTES } else { REMOTE_OPEN_COST_BYTES }
}

pub fn count_key_bytes(files: &[KeyShuffleFile]) -> u64 {
    files.iter().map(|file| file.offsets.total_bytes()).sum()
}

pub fn count_keys(files: &[KeyShuffleFile]) -> u64 {
    files.iter().map(|file| file.offsets.key_count()).sum()
}

impl KeyShuffle<'_> {
    /// Returns the number of equal hash ranges for `total_bytes` in `file_count` files. It is a power of two.
    pub fn compute_range_count(self, total_bytes: u64, file_count: usize) -> Result<usize> {
        let limits = self.context.get_resource_limits()?;
        let open_cost = if self.context.runner.is_embedded() { LOCAL_OPEN_COST_BYTES } else { REMOTE_OPEN_COST_BYTES };
        let efficient_task_bytes = file_count as u64 * READ_TO_OPEN_COST_RATIO * open_cost;
        let max_task_bytes = efficient_task_bytes.max(MIN_TARGET_TASK_BYTES).min(limits.task_memory_bytes / 2);
        Ok(limits.compute_task_count(total_bytes, max_task_bytes).next_power_of_two().min(HASH_PARTITION_COUNT))
    }

    /// Returns tasks that each get one hash range of `self.files` and of `history`. Together they read `batch_bytes`
    /// of `self.files`, and all of `history`.
    pub fn plan_range_tasks(self, batch_bytes: u64, history: &[KeyShuffleFile]) -> Result<Vec<(u64, HashRange)>> {
        let total_bytes = batch_bytes + count_key_bytes(history);
        let range_count = self.compute_range_count(total_bytes, self.files.len() + history.len())?;
        Ok(self.split_into_ranges(range_count, history).into_iter().map(|range| (1, range)).collect())
    }

    /// `range_count` is a power of two, and at most [`HASH_PARTITION_COUNT`].
    pub fn split_into_ranges(self, range_count: usize, history: &[KeyShuffleFile]) -> Vec<HashRange> {
        let partition_count = HASH_PARTITION_COUNT / range_count;
        let create_task = |first_partition: usize| {
            let partitions = first_partition..first_partition + partition_count;
            let batch = KeyShuffleFile::select_partitions(self.files, partitions.clone());
            let history = KeyShuffleFile::select_partitions(history, partitions);
            HashRange { partition_count, batch, history }
        };
        (0..HASH_PARTITION_COUNT).step_by(partition_count).map(create_task).collect()
    }

    /// Returns the Bloom filter of the hashes in `self.files`, and the number of partial filters that it consists of.
    pub fn build_filter(self, bloom_config: &BloomConfig) -> Result<(Box<dyn BroadcastFilter>, u64)> {
        let key_count = count_keys(self.files);
        let part_count = self.compute_range_count(key_count * FILTER_COST_BYTES_PER_KEY, self.files.len())?;
        let max_bytes = bloom_config.max_bytes.0.min(self.context.get_resource_limits()?.filter_memory_bytes);
        let block_count = compute_block_count(key_count, bloom_config.fpp, max_bytes, part_count as u64);
        let filter = self.context.runner.create_broadcast_filter(block_count);

        let partitions_per_part = HASH_PARTITION_COUNT / part_count;
        let create_task = |part_index: usize| {
            let partitions = part_index * partitions_per_part..(part_index + 1) * partitions_per_part;
            (1, (part_index, KeyShuffleFile::select_partitions(self.files, partitions)))
        };
        let stage = BuildFilterStage { filter: filter.id().clone(), partial_count: part_count };
        let inserted_count: u64 = self.context.run_stage(&stage, (0..part_count).map(create_task))?.into_iter().sum();
        if inserted_count != key_count {
            return Err(Error::failed(format!(
                "the partial filters hold {inserted_count} keys instead of {key_count}"
            )));
        }
        filter.check_complete()?;
        Ok((filter, part_count as u64))
    }
}
