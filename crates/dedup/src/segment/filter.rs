//! A Bloom filter of the hashes of one shard. It is never stored.

use cupel_common::Result;

use super::layout::SegmentLayout;
use super::reader::ShardReader;
use crate::bloom_filter::{BLOCK_BYTES, BloomFilter};

/// With one byte for each key, about 3% of the absent hashes pass.
const BYTES_PER_KEY: u64 = 1;

pub struct ShardFilter {
    filter: BloomFilter,
    /// The shard's hashes share this many top bits. They are shifted out, since those select a block of the filter.
    shard_bits: u32,
}

impl ShardFilter {
    pub fn count_bytes(layout: SegmentLayout) -> u64 {
        ((layout.row_count >> layout.shard_bits) * BYTES_PER_KEY + 1).next_multiple_of(BLOCK_BYTES)
    }

    /// Reads and verifies all blocks of the shard.
    pub fn build(reader: ShardReader<'_>) -> Result<Self> {
        let layout = reader.layout;
        let mut filter = BloomFilter::new(Self::count_bytes(layout) / BLOCK_BYTES);
        reader.visit_blocks(|block| filter.insert(block.list_entries().map(|(hash, _)| hash << layout.shard_bits)))?;
        Ok(Self { filter, shard_bits: layout.shard_bits })
    }

    /// Returns those of `hashes` that the shard may have, in the same order.
    pub fn select_hashes(&self, hashes: &[u64]) -> Vec<u64> {
        let mut selected_hashes = Vec::new();
        self.filter.probe(hashes, |hash| hash << self.shard_bits, |index| selected_hashes.push(hashes[index]));
        selected_hashes
    }
}
