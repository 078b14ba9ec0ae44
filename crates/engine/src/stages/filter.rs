//! Builds a partial Bloom filter from each range of the batch's hash partitions.

use cupel_common::Result;
use cupel_dedup::bloom_filter::{BLOCK_BYTES, BloomFilter};
use cupel_dedup::key_shuffle::HASH_PARTITION_COUNT;
use serde::{Deserialize, Serialize};

pub use crate::stage::FilterId;
use crate::stage::{Stage, TaskContext};
use crate::staging::KeyShuffleFile;

const WORDS_PER_BLOCK: u64 = BLOCK_BYTES / size_of::<u64>() as u64;

#[derive(Serialize, Deserialize)]
pub struct BuildFilterStage {
    pub filter: FilterId,
    /// The number of partial filters, each of which one task builds.
    pub partial_count: usize,
}

impl Stage for BuildFilterStage {
    const NAME: &str = "filter";
    /// The index of the partial filter, and its hash partitions of the batch's keys.
    type Task = (usize, Vec<KeyShuffleFile>);
    /// The number of inserted keys.
    type Output = u64;

    fn run(&self, (partial_index, key_files): Self::Task, context: &TaskContext<'_>) -> Result<u64> {
        let keys = context.staging.load_keys(&key_files, false)?;
        let mut partial_filter =
            BloomFilter::new_partial(self.filter.block_count, partial_index as u64, self.partial_count as u64);
        let mut key_count = 0;
        for partition_index in 0..HASH_PARTITION_COUNT / self.partial_count {
            for partition in keys.get_partition(partition_index)? {
                key_count += partition.hashes().len() as u64;
                partial_filter.insert(partition.hashes());
            }
        }
        let blocks_per_partial = self.filter.block_count / self.partial_count as u64;
        let word_offset = partial_index as u64 * blocks_per_partial * WORDS_PER_BLOCK;
        context.services.publish_partial_filter(&self.filter.id, word_offset, partial_filter.words())?;
        context.services.report_progress(0, key_count);
        Ok(key_count)
    }
}
