//! Looks up the batch's hashes in index segments. It reads only the blocks in which they fall, so its cost follows the
//! batch. A large batch touches most blocks, and then reads each shard once, sequentially.

use std::sync::Arc;
use std::time::Instant;

use cupel_common::Result;
use cupel_dedup::RowId;
use cupel_dedup::segment::{SegmentLayout, ShardFilter};
use cupel_storage::Storage;
use serde::{Deserialize, Serialize};

use crate::segment_store::{MappedSegment, SegmentStore, get_cache_key, is_index_damaged, is_index_unusable};
use crate::shard_filters::SHARD_FILTERS;
use crate::stage::{Stage, TaskContext};
use crate::staging::{HashRange, RowIdFile};

const MAX_BUFFER_BYTES: u64 = 4 << 20;

#[derive(Serialize, Deserialize)]
pub struct LookupStage {
    pub store: SegmentStore,
    /// The value of a data file is its file index.
    pub segments: Vec<MappedSegment>,
    /// The share of the segments' size that falls to one executor. It caches them only if that fits.
    pub executor_share_bytes: u64,
    /// The limit of an executor's shard filters. It is 0 unless many more runs will follow.
    pub max_filter_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct LookupTask {
    pub range: HashRange,
    /// The executor that always gets this range, and so has its shards in its cache.
    pub cache_address: Option<Arc<str>>,
}

#[derive(Serialize, Deserialize)]
pub struct LookupOutput {
    /// The stored rows whose hash is in the batch.
    pub row_ids: Option<RowIdFile>,
    /// The index of each segment that could not be read, and whether it is missing or corrupt.
    pub unusable_segments: Vec<(usize, bool)>,
}

impl Stage for LookupStage {
    const NAME: &str = "lookup";
    type Task = LookupTask;
    type Output = LookupOutput;

    fn get_preferred_address(task: &LookupTask) -> Option<Arc<str>> {
        task.cache_address.clone()
    }

    fn run(&self, task: LookupTask, context: &TaskContext<'_>) -> Result<LookupOutput> {
        let hashes = load_sorted_hashes(&task.range, context)?;
        if self.max_filter_bytes > 0 {
            // A shard that can't be read gets no filter. The lookup that needs its bad block reports the error.
            let _ = self.build_next_filter(context.storage, &hashes);
        }
        let mut row_ids = Vec::new();
        let mut unusable_segments = Vec::new();
        for (index, segment) in self.segments.iter().enumerate() {
            match self.look_up_segment(context.storage, segment, &hashes, &mut row_ids) {
                Err(error) if is_index_unusable(&error) => unusable_segments.push((index, is_index_damaged(&error))),
                result => result?,
            }
        }
        SHARD_FILTERS.evict_idle_filters(Instant::now());
        context.services.report_progress(0, hashes.len() as u64);
        Ok(LookupOutput { row_ids: context.staging.write_row_ids(row_ids)?, unusable_segments })
    }
}

impl LookupStage {
    /// Builds at most one missing filter, so that no run is delayed by reading the whole index.
    fn build_next_filter(&self, storage: &Storage, hashes: &[u64]) -> Result<()> {
        let uses_cache = storage.can_cache(self.executor_share_bytes);
        for &MappedSegment { layout, .. } in &self.segments {
            for (shard, _) in group_by_shard(layout, hashes) {
                if SHARD_FILTERS.should_build_filter(layout, shard, self.max_filter_bytes) {
                    let reader = self.store.open_shard(storage, layout, shard, uses_cache, MAX_BUFFER_BYTES)?;
                    SHARD_FILTERS.insert_filter(layout, shard, ShardFilter::build(reader)?);
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// After an error, `row_ids` may have gained some real rows. Reading a stored key twice does not change the result.
    fn look_up_segment(
        &self,
        storage: &Storage,
        segment: &MappedSegment,
        hashes: &[u64],
        row_ids: &mut Vec<RowId>,
    ) -> Result<()> {
        let layout = segment.layout;
        let uses_cache = storage.can_cache(self.executor_share_bytes);
        for (shard, all_hashes) in group_by_shard(layout, hashes) {
            let selected_hashes =
                SHARD_FILTERS.get_filter(layout, shard).map(|filter| filter.select_hashes(all_hashes));
            let shard_hashes = selected_hashes.as_deref().unwrap_or(all_hashes);
            if shard_hashes.is_empty() {
                continue;
            }
            let mut look_up_shard = |uses_cache| {
                let reader = self.store.open_shard(storage, layout, shard, uses_cache, MAX_BUFFER_BYTES)?;
                reader.look_up_hashes(shard_hashes, |ordinal| {
                    let row = segment.resolve_ordinal(ordinal);
                    row_ids.extend(row.map(|(file_index, row)| RowId::new(file_index, row)));
                })
            };
            match look_up_shard(uses_cache) {
                Err(error) if uses_cache && is_index_unusable(&error) => {
                    storage.evict_cached(get_cache_key(layout, shard));
                    look_up_shard(false)?;
                }
                result => result?,
            }
        }
        Ok(())
    }
}

/// `hashes` are sorted.
fn group_by_shard(layout: SegmentLayout, hashes: &[u64]) -> impl Iterator<Item = (u32, &[u64])> {
    let groups = hashes.chunk_by(move |&left, &right| layout.find_shard(left) == layout.find_shard(right));
    groups.map(move |group| (layout.find_shard(group[0]), group))
}

fn load_sorted_hashes(range: &HashRange, context: &TaskContext<'_>) -> Result<Vec<u64>> {
    let keys = context.staging.load_keys(&range.batch, false)?;
    let mut hashes = Vec::new();
    for partition_index in 0..range.partition_count {
        let start = hashes.len();
        for partition in keys.get_partition(partition_index)? {
            hashes.extend(partition.hashes());
        }
        hashes[start..].sort_unstable();
    }
    hashes.dedup();
    Ok(hashes)
}
