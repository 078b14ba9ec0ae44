//! What the operators of one task share with the stage that runs them.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use cupel_dedup::bloom_filter::BloomFilter;
use cupel_storage::Storage;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::TaskContext;

/// A task registers this as an extension of its session.
pub struct TaskResources {
    pub storage: Storage,
    /// The count of bytes read from tables.
    pub bytes_read: AtomicU64,
    /// By filter index.
    filters: BTreeMap<usize, Arc<RuntimeFilter>>,
    collected_hashes: Mutex<Vec<u64>>,
}

pub struct RuntimeFilter {
    pub bloom_filter: Arc<BloomFilter>,
    pub removed_row_count: AtomicU64,
}

impl TaskResources {
    pub fn new(storage: Storage, filters: BTreeMap<usize, Arc<BloomFilter>>) -> Self {
        let wrap_filter = |(index, bloom_filter)| {
            (index, Arc::new(RuntimeFilter { bloom_filter, removed_row_count: AtomicU64::new(0) }))
        };
        Self {
            storage,
            bytes_read: AtomicU64::new(0),
            filters: filters.into_iter().map(wrap_filter).collect(),
            collected_hashes: Mutex::default(),
        }
    }

    pub fn from_context(context: &TaskContext) -> Result<Arc<Self>> {
        let resources = context.session_config().get_extension();
        resources.ok_or_else(|| internal_datafusion_err!("the session has no TaskResources"))
    }

    pub fn get_filter(&self, filter_index: usize) -> Result<Arc<RuntimeFilter>> {
        let filter = self.filters.get(&filter_index).cloned();
        filter.ok_or_else(|| internal_datafusion_err!("the task has no runtime filter {filter_index}"))
    }

    /// Returns the count of removed rows by filter index.
    pub fn count_removed_rows(&self) -> BTreeMap<usize, u64> {
        self.filters.iter().map(|(&index, filter)| (index, filter.removed_row_count.load(Relaxed))).collect()
    }

    pub fn collect_hashes(&self, hashes: &[u64]) {
        self.collected_hashes.lock().expect("the lock is not poisoned").extend_from_slice(hashes);
    }

    pub fn take_collected_hashes(&self) -> Vec<u64> {
        std::mem::take(&mut self.collected_hashes.lock().expect("the lock is not poisoned"))
    }
}
