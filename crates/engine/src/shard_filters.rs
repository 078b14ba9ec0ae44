//! Bloom filters of index shards, which an executor keeps in memory between the runs of a watcher.
//!
//! Most keys of a stream are new. Without a filter each one costs a random read in each segment, which goes to the disk
//! whenever the page cache lacks the index. A shard never changes, so its filter never becomes stale.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use cupel_dedup::segment::{SegmentLayout, ShardFilter};

/// A filter that is unused for this long probably belongs to a merged segment or to a stopped watcher.
const MAX_IDLE_TIME: Duration = Duration::from_mins(2);

pub static SHARD_FILTERS: ShardFilterCache = ShardFilterCache::new();

/// The id of a segment, and the index of a shard.
type ShardId = (u128, u32);

struct CacheEntry {
    filter: Arc<ShardFilter>,
    byte_count: u64,
    last_use_time: Instant,
}

pub struct ShardFilterCache(Mutex<BTreeMap<ShardId, CacheEntry>>);

impl ShardFilterCache {
    const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    fn lock_entries(&self) -> MutexGuard<'_, BTreeMap<ShardId, CacheEntry>> {
        self.0.lock().expect("the lock is not poisoned")
    }

    pub fn get_filter(&self, layout: SegmentLayout, shard: u32) -> Option<Arc<ShardFilter>> {
        let mut entries = self.lock_entries();
        let entry = entries.get_mut(&(layout.id, shard))?;
        entry.last_use_time = Instant::now();
        Some(entry.filter.clone())
    }

    /// Returns whether the shard has no filter, and one would fit in `max_bytes` with all others. No filter in use is
    /// evicted for it: each run visits all shards, so the next one would build that filter again.
    pub fn should_build_filter(&self, layout: SegmentLayout, shard: u32, max_bytes: u64) -> bool {
        let entries = self.lock_entries();
        !entries.contains_key(&(layout.id, shard))
            && entries.values().map(|entry| entry.byte_count).sum::<u64>() + ShardFilter::count_bytes(layout)
                <= max_bytes
    }

    pub fn insert_filter(&self, layout: SegmentLayout, shard: u32, filter: ShardFilter) {
        let byte_count = ShardFilter::count_bytes(layout);
        let entry = CacheEntry { filter: Arc::new(filter), byte_count, last_use_time: Instant::now() };
        self.lock_entries().insert((layout.id, shard), entry);
    }

    pub fn clear(&self) {
        self.lock_entries().clear();
    }

    pub fn evict_idle_filters(&self, now: Instant) {
        self.lock_entries().retain(|_, entry| now - entry.last_use_time < MAX_IDLE_TIME);
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use cupel_dedup::segment::{ShardReader, ShardWriter};

    use super::*;

    #[test]
    fn filters_are_kept_within_the_limit_until_they_are_idle() {
        let cache = ShardFilterCache::new();
        let layout = SegmentLayout { id: 1, row_count: 0, shard_bits: 2 };
        let insert_filter = |shard| {
            let file = Bytes::from(ShardWriter::new(Vec::new(), layout, shard).finish().unwrap());
            let reader = ShardReader::new(layout, shard, Box::new(|_| Ok(vec![file.clone()])), 0);
            if cache.should_build_filter(layout, shard, 2 * ShardFilter::count_bytes(layout)) {
                cache.insert_filter(layout, shard, ShardFilter::build(reader).unwrap());
            }
        };
        let list_cached_shards = || Vec::from_iter((0..4).filter(|&shard| cache.get_filter(layout, shard).is_some()));
        (0..3).for_each(insert_filter);
        cache.evict_idle_filters(Instant::now());
        assert_eq!(list_cached_shards(), [0, 1]);
        cache.evict_idle_filters(Instant::now() + MAX_IDLE_TIME);
        insert_filter(3);
        assert_eq!(list_cached_shards(), [3]);
    }
}
