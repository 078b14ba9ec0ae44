//! Finds the stored rows whose hash is in the batch, in the files that index segments cover.

use std::collections::BTreeMap;
use std::sync::Arc;

use cupel_common::Result;
use cupel_dedup::key_shuffle::HASH_PARTITION_COUNT;
use cupel_engine::segment_store::MappedSegment;
use cupel_engine::stages::lookup::{LookupStage, LookupTask};
use cupel_engine::staging::RowIdFile;
use cupel_storage::is_local;
use cupel_table::DataFile;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::key_index::IndexCatalog;
use crate::key_shuffle::{KeyShuffle, count_keys};

/// Looking up a key takes about as long as processing this many bytes of input.
const COST_BYTES_PER_KEY: u64 = 256;
/// A task holds each hash twice, and the rows that match.
const MEMORY_BYTES_PER_KEY: u64 = 24;
/// The shard filters of one executor. They take a byte for each stored key.
const MAX_SHARD_FILTER_BYTES: u64 = 256 << 20;

pub struct LookupResult {
    pub row_ids: Vec<RowIdFile>,
    /// The indexes of the files that no usable segment covers.
    pub uncovered_indexes: Vec<usize>,
    pub damaged_segment_ids: Vec<u128>,
}

/// `files` have consecutive ids from `first_file_id`.
pub fn look_up_batch(
    catalog: &IndexCatalog<'_>,
    batch: KeyShuffle<'_>,
    files: &[DataFile],
    first_file_id: u32,
) -> Result<LookupResult> {
    let (segments, uncovered_indexes) = catalog.assign_files(files);
    let mut result = LookupResult { row_ids: Vec::new(), uncovered_indexes, damaged_segment_ids: Vec::new() };
    let used_segments = segments.into_iter().filter(|segment| segment.assigned_row_count > 0);
    let segments = Vec::from_iter(used_segments.map(|segment| segment.mapped.add_to_values(first_file_id)));
    if segments.is_empty() {
        return Ok(result);
    }
    let is_remote = !is_local(&catalog.store.directory);
    let addresses = if is_remote { catalog.context.runner.list_executor_addresses() } else { Vec::new() };
    let total_bytes: u64 = segments.iter().map(MappedSegment::count_bytes).sum();
    let executor_share_bytes = total_bytes / addresses.len().max(1) as u64;
    let max_filter_bytes = if catalog.context.execution_options.is_watcher {
        (catalog.context.get_resource_limits()?.filter_memory_bytes / 2).min(MAX_SHARD_FILTER_BYTES)
    } else {
        0
    };
    let stage = LookupStage { store: catalog.store.clone(), segments, executor_share_bytes, max_filter_bytes };
    let mut unusable_segments = BTreeMap::<usize, bool>::new();
    for output in catalog.context.run_stage(&stage, plan_tasks(batch, &addresses)?)? {
        result.row_ids.extend(output.row_ids);
        for (index, is_damaged) in output.unusable_segments {
            *unusable_segments.entry(index).or_default() |= is_damaged;
        }
    }
    for (index, is_damaged) in unusable_segments {
        let segment = &stage.segments[index];
        result.damaged_segment_ids.extend(is_damaged.then_some(segment.layout.id));
        result.uncovered_indexes.extend(segment.list_values().map(|file_id| (file_id - first_file_id) as usize));
    }
    Ok(result)
}

/// Each of `addresses` is an executor that caches its share of the hashes, whatever the size of the batch.
fn plan_tasks(batch: KeyShuffle<'_>, addresses: &[Arc<str>]) -> Result<Vec<(u64, LookupTask)>> {
    let limits = batch.context.get_resource_limits()?;
    let key_count = count_keys(batch.files);
    let slot_count = (addresses.len().next_power_of_two() * 2).min(HASH_PARTITION_COUNT);
    let mut range_count = batch.compute_range_count(key_count * MEMORY_BYTES_PER_KEY, batch.files.len())?;
    range_count = range_count.max(limits.compute_task_count(key_count * COST_BYTES_PER_KEY, u64::MAX));
    if addresses.len() > 1 {
        range_count = range_count.max(slot_count);
    }
    let range_count = range_count.next_power_of_two().min(HASH_PARTITION_COUNT);
    let owners = assign_slots(addresses, slot_count);
    let create_task = |(index, range)| {
        (1, LookupTask { range, cache_address: owners.get(index * slot_count / range_count).cloned() })
    };
    Ok(batch.split_into_ranges(range_count, &[]).into_iter().enumerate().map(create_task).collect())
}

/// Returns the owner of each slot, by rendezvous hashing with a bounded load. So most slots keep their owner when an
/// executor joins or leaves.
fn assign_slots(addresses: &[Arc<str>], slot_count: usize) -> Vec<Arc<str>> {
    let mut owners = Vec::new();
    let mut loads = vec![0; addresses.len()];
    for slot in 0..slot_count {
        let candidates = (0..addresses.len()).filter(|&index| loads[index] < slot_count.div_ceil(addresses.len()));
        if let Some(index) = candidates.max_by_key(|&index| xxh3_64_with_seed(addresses[index].as_bytes(), slot as u64))
        {
            loads[index] += 1;
            owners.push(addresses[index].clone());
        }
    }
    owners
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_are_balanced_and_mostly_stay_when_an_executor_joins() {
        let addresses = Vec::from_iter((0..13).map(|index| Arc::from(format!("10.0.0.{index}:1"))));
        let before = assign_slots(&addresses[..12], 32);
        let after = assign_slots(&addresses, 32);
        assert!(addresses.iter().all(|address| after.iter().filter(|owner| *owner == address).count() <= 3));
        assert!(before.iter().zip(&after).filter(|(left, right)| left == right).count() > 20);
    }
}
