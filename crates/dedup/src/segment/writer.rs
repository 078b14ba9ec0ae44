//! Writes one shard.

use std::io::Write;

use cupel_common::Result;

use super::block::BlockBuilder;
use super::layout::{SegmentEntry, SegmentLayout};

pub struct ShardWriter<W> {
    output: W,
    layout: SegmentLayout,
    shard: u32,
    block: BlockBuilder,
    block_index: u64,
}

impl<W: Write> ShardWriter<W> {
    pub fn new(output: W, layout: SegmentLayout, shard: u32) -> Self {
        Self { output, layout, shard, block: BlockBuilder::new(layout.count_ordinal_bits()), block_index: 0 }
    }

    /// Entries have to come in the order of their hashes, and belong to this shard.
    #[inline]
    pub fn push(&mut self, entry: SegmentEntry) -> Result<()> {
        let home_block = self.layout.find_home_block(entry.0);
        while self.block_index < home_block {
            self.write_block(false)?;
        }
        while !self.block.try_push(entry) {
            self.write_block(true)?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<W> {
        self.write_block(false)?;
        while self.block_index < self.layout.count_shard_blocks() {
            self.write_block(false)?;
        }
        Ok(self.output)
    }

    fn write_block(&mut self, continues: bool) -> Result<()> {
        let seed = self.layout.compute_checksum_seed(self.shard, self.block_index);
        self.block_index += 1;
        Ok(self.output.write_all(&self.block.finish(continues, seed))?)
    }
}
