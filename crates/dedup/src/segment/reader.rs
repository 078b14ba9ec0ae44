//! Reads the blocks of one shard that a lookup or a scan needs.

use std::collections::VecDeque;
use std::ops::{Range, RangeInclusive};

use bytes::Bytes;
use cupel_common::{Error, Result};

use super::block::{BLOCK_BYTES, Block};
use super::layout::{SegmentEntry, SegmentLayout};

/// A read costs about as much as copying this many blocks, so a smaller gap between two needed blocks is read too.
const MAX_GAP_BLOCKS: u64 = 4;

/// Reads byte ranges of a shard's file.
pub type ReadRanges<'a> = Box<dyn Fn(&[Range<u64>]) -> Result<Vec<Bytes>> + 'a>;

/// Visits blocks in ascending order. An invalid block gives an error of the kind `Corrupt`.
pub struct ShardReader<'a> {
    pub(super) layout: SegmentLayout,
    shard: u32,
    read_ranges: ReadRanges<'a>,
    max_buffered_blocks: u64,
    /// The ranges of blocks that will be needed, and are not read yet.
    planned_ranges: VecDeque<Range<u64>>,
    /// Each with the index of its first block.
    buffers: VecDeque<(u64, Bytes)>,
    verified_block: Option<u64>,
}

impl<'a> ShardReader<'a> {
    pub fn new(layout: SegmentLayout, shard: u32, read_ranges: ReadRanges<'a>, buffer_bytes: u64) -> Self {
        Self {
            layout,
            shard,
            read_ranges,
            max_buffered_blocks: (buffer_bytes / BLOCK_BYTES as u64).max(1),
            planned_ranges: VecDeque::new(),
            buffers: VecDeque::new(),
            verified_block: None,
        }
    }

    /// Passes the ordinal of each entry that has one of `hashes` to `on_match`. They are sorted and distinct.
    pub fn look_up_hashes(mut self, hashes: &[u64], mut on_match: impl FnMut(u32)) -> Result<()> {
        let layout = self.layout;
        self.plan_blocks(hashes.iter().map(|&hash| layout.find_home_block(hash)));
        let mut block_index = 0;
        for &hash in hashes {
            // An overflow that the previous hash has passed holds only smaller hashes.
            block_index = layout.find_home_block(hash).max(block_index);
            while self.get_block(block_index)?.find_entries(hash, &mut on_match) {
                block_index += 1;
            }
        }
        Ok(())
    }

    /// `hashes` has to lie within this shard.
    pub fn scan_range(mut self, hashes: RangeInclusive<u64>) -> ShardScanner<'a> {
        let home_blocks = self.layout.find_home_block(*hashes.start())..self.layout.find_home_block(*hashes.end()) + 1;
        self.plan_blocks(home_blocks.clone());
        ShardScanner { reader: self, hashes, unread_blocks: home_blocks, entries: VecDeque::new() }
    }

    /// Passes each block of the shard to `visit`, including those that its last home block overflows into.
    pub(super) fn visit_blocks(mut self, mut visit: impl FnMut(&Block<'_>)) -> Result<()> {
        let mut unread_blocks = 0..self.layout.count_shard_blocks();
        self.plan_blocks(unread_blocks.clone());
        while let Some(block) = self.read_next_block(&mut unread_blocks)? {
            visit(&block);
        }
        Ok(())
    }

    /// Removes the first of `unread_blocks`, and extends them if the last one overflows.
    #[inline]
    fn read_next_block(&mut self, unread_blocks: &mut Range<u64>) -> Result<Option<Block<'_>>> {
        let Some(index) = unread_blocks.next() else { return Ok(None) };
        let block = self.get_block(index)?;
        if block.continues && unread_blocks.is_empty() {
            unread_blocks.end += 1;
        }
        Ok(Some(block))
    }

    fn plan_blocks(&mut self, block_indexes: impl Iterator<Item = u64>) {
        for index in block_indexes {
            match self.planned_ranges.back_mut() {
                Some(range)
                    if index <= range.end + MAX_GAP_BLOCKS && index < range.start + self.max_buffered_blocks =>
                {
                    range.end = index + 1;
                }
                _ => self.planned_ranges.push_back(index..index + 1),
            }
        }
    }

    #[inline]
    fn get_block(&mut self, index: u64) -> Result<Block<'_>> {
        if self.verified_block != Some(index) {
            self.load_block(index)?;
        }
        Ok(Block::parse(self.slice_block(index), self.layout.count_ordinal_bits()))
    }

    /// The block has to be in the first buffer.
    #[inline]
    fn slice_block(&self, index: u64) -> &[u8] {
        let (first_block, bytes) = &self.buffers[0];
        &bytes[(index - first_block) as usize * BLOCK_BYTES..][..BLOCK_BYTES]
    }

    /// Makes the first buffer the one with the block `index`, and verifies that block.
    fn load_block(&mut self, index: u64) -> Result<()> {
        loop {
            match self.buffers.front() {
                Some((start, bytes)) if start + (bytes.len() / BLOCK_BYTES) as u64 <= index => {
                    self.buffers.pop_front();
                }
                Some((start, _)) if *start <= index => break,
                None if !self.planned_ranges.is_empty() => self.read_planned_ranges()?,
                // An overflow leads past the planned blocks.
                _ => self.read_blocks(Vec::from_iter(Some(index..index + 1)))?,
            }
        }
        if !Block::has_valid_checksum(self.slice_block(index), self.layout.compute_checksum_seed(self.shard, index)) {
            return Err(self.create_corrupt_error(index));
        }
        self.verified_block = Some(index);
        Ok(())
    }

    fn read_planned_ranges(&mut self) -> Result<()> {
        let mut ranges = Vec::new();
        let mut block_count = 0;
        while block_count < self.max_buffered_blocks
            && let Some(range) = self.planned_ranges.pop_front()
        {
            block_count += range.end - range.start;
            ranges.push(range);
        }
        self.read_blocks(ranges)
    }

    /// `ranges` have to precede the buffered blocks.
    fn read_blocks(&mut self, ranges: Vec<Range<u64>>) -> Result<()> {
        let to_byte_range = |blocks: &Range<u64>| blocks.start * BLOCK_BYTES as u64..blocks.end * BLOCK_BYTES as u64;
        let buffers = (self.read_ranges)(&Vec::from_iter(ranges.iter().map(to_byte_range)))?;
        for (range, bytes) in ranges.into_iter().zip(buffers).rev() {
            if bytes.len() as u64 != (range.end - range.start) * BLOCK_BYTES as u64 {
                return Err(self.create_corrupt_error(range.start));
            }
            self.buffers.push_front((range.start, bytes));
        }
        Ok(())
    }

    fn create_corrupt_error(&self, block_index: u64) -> Error {
        let SegmentLayout { id, .. } = self.layout;
        Error::corrupt(format!("block {block_index} of shard {} of index segment {id:032x} is invalid", self.shard))
    }
}

/// Yields the entries of a range of hashes, in order.
pub struct ShardScanner<'a> {
    reader: ShardReader<'a>,
    hashes: RangeInclusive<u64>,
    unread_blocks: Range<u64>,
    entries: VecDeque<SegmentEntry>,
}

impl ShardScanner<'_> {
    #[inline]
    pub fn read_entry(&mut self) -> Result<Option<SegmentEntry>> {
        while self.entries.is_empty()
            && let Some(block) = self.reader.read_next_block(&mut self.unread_blocks)?
        {
            self.entries.extend(block.list_entries().filter(|(hash, _)| self.hashes.contains(hash)));
        }
        Ok(self.entries.pop_front())
    }
}
