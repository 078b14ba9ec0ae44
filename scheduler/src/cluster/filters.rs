//! The Bloom filters of running jobs. Tasks publish disjoint ranges of a filter's words, and fetch their concatenation.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};

use cupel_common::{Error, Result};
use cupel_dedup::bloom_filter::BLOCK_BYTES;
use cupel_engine::stages::filter::FilterId;
use cupel_pipeline::BroadcastFilter;
use uuid::Uuid;

const WORD_BYTES: u64 = size_of::<u64>() as u64;

/// The filters by id.
#[derive(Default)]
pub struct FilterRegistry(Mutex<HashMap<String, Arc<PartialFilters>>>);

impl FilterRegistry {
    pub fn find_filter(&self, filter_id: &str) -> Option<Arc<PartialFilters>> {
        self.lock_filters().get(filter_id).cloned()
    }

    fn lock_filters(&self) -> MutexGuard<'_, HashMap<String, Arc<PartialFilters>>> {
        self.0.lock().expect("the lock is not poisoned")
    }
}

/// The published chunks of one filter, by the offset of their first word.
#[derive(Default)]
pub struct PartialFilters(Mutex<BTreeMap<u64, Arc<[u64]>>>);

impl PartialFilters {
    /// Replaces any chunk at `word_offset`. A retried task sends the same words in the same chunks.
    pub fn insert_chunk(&self, word_offset: u64, words: &[u64]) {
        self.lock_chunks().insert(word_offset, words.into());
    }

    /// Returns the chunks in the order of their offsets.
    pub fn list_chunks(&self) -> Vec<Arc<[u64]>> {
        self.lock_chunks().values().cloned().collect()
    }

    /// Returns the total word count, or `None` if the chunks are not contiguous from offset 0.
    fn count_contiguous_words(&self) -> Option<u64> {
        let mut word_count = 0;
        for (&word_offset, words) in self.lock_chunks().iter() {
            if word_offset != word_count {
                return None;
            }
            word_count += words.len() as u64;
        }
        Some(word_count)
    }

    fn lock_chunks(&self) -> MutexGuard<'_, BTreeMap<u64, Arc<[u64]>>> {
        self.0.lock().expect("the lock is not poisoned")
    }
}

/// A filter that stays in its [`FilterRegistry`] until this value is dropped.
pub struct MergedFilter {
    filter_id: FilterId,
    partials: Arc<PartialFilters>,
    registry: Arc<FilterRegistry>,
}

impl MergedFilter {
    pub fn new(registry: Arc<FilterRegistry>, block_count: u64) -> Self {
        let filter_id = FilterId { id: Uuid::new_v4().to_string(), block_count };
        let partials = Arc::new(PartialFilters::default());
        registry.lock_filters().insert(filter_id.id.clone(), partials.clone());
        Self { filter_id, partials, registry }
    }
}

impl BroadcastFilter for MergedFilter {
    fn id(&self) -> &FilterId {
        &self.filter_id
    }

    fn check_complete(&self) -> Result<()> {
        let expected_word_count = self.filter_id.block_count * BLOCK_BYTES / WORD_BYTES;
        if self.partials.count_contiguous_words() != Some(expected_word_count) {
            return Err(Error::failed(format!(
                "the partial filters of Bloom filter {} do not cover its {expected_word_count} words exactly",
                self.filter_id.id
            )));
        }
        Ok(())
    }
}

impl Drop for MergedFilter {
    fn drop(&mut self) {
        self.registry.lock_filters().remove(&self.filter_id.id);
    }
}
