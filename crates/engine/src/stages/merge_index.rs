//! The two stages that write index segments: one sorts the indexes of data files, and the other merges segments.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::ops::Range;

use cupel_common::Result;
use cupel_dedup::segment::{SegmentEntry, SegmentLayout, SegmentManifest, ShardScanner};
use cupel_table::DataFile;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::key_index::TableKey;
use crate::key_index_reader::open_indexes;
use crate::segment_store::{MappedSegment, SegmentStore, is_index_unusable};
use crate::stage::{Stage, TaskContext};

/// A task sorts at most its memory limit divided by this many rows at once.
pub const SORT_BYTES_PER_ROW: u64 = 2 * size_of::<SegmentEntry>() as u64;
const MIN_BUCKET_ROWS: u64 = 128;
const MAX_BUFFER_BYTES: u64 = 4 << 20;
/// The buffers of a merge take at most the task's memory limit divided by this.
const BUFFER_MEMORY_DIVISOR: u64 = 4;

pub fn generate_segment_id() -> u128 {
    Uuid::now_v7().as_u128()
}

/// Each task writes the shards of one segment, from the indexes of its data files.
#[derive(Serialize, Deserialize)]
pub struct SortIndexStage {
    pub key: TableKey,
    pub max_shard_rows: u64,
}

impl Stage for SortIndexStage {
    const NAME: &str = "sort_index";
    type Task = Vec<DataFile>;
    /// It leaves out the files whose index is unusable.
    type Output = SegmentManifest;

    fn run(&self, files: Vec<DataFile>, context: &TaskContext<'_>) -> Result<SegmentManifest> {
        let mut indexed_files = Vec::new();
        for (file, index_reader) in files.iter().zip(open_indexes(&self.key, &files, context, false)) {
            match index_reader.count_entries() {
                Ok(row_count) if file.row_count().is_none_or(|expected| expected == row_count) => {
                    indexed_files.push((file, row_count));
                }
                Err(error) if !is_index_unusable(&error) => return Err(error),
                _ => {}
            }
        }
        let row_count = indexed_files.iter().map(|(_, row_count)| row_count).sum();
        let layout = SegmentLayout::new(generate_segment_id(), row_count, self.max_shard_rows);
        let pass_count = (row_count * SORT_BYTES_PER_ROW).div_ceil(context.memory_limit_bytes).max(1);
        let shards_per_pass = layout.count_shards().div_ceil(pass_count as u32);
        for first_shard in (0..layout.count_shards()).step_by(shards_per_pass as usize) {
            let shards = first_shard..layout.count_shards().min(first_shard + shards_per_pass);
            self.write_shards(&indexed_files, layout, shards, context)?;
        }
        let describe_file = |&(file, row_count)| (self.key.compute_index_identity(file), row_count);
        Ok(SegmentManifest { layout, files: indexed_files.iter().map(describe_file).collect() })
    }
}

impl SortIndexStage {
    fn write_shards(
        &self,
        files: &[(&DataFile, u64)],
        layout: SegmentLayout,
        shards: Range<u32>,
        context: &TaskContext<'_>,
    ) -> Result<()> {
        // Hashes are uniform, so their top bits divide each shard into buckets that are small and quick to sort.
        let bucket_bits = ((layout.row_count >> layout.shard_bits) / MIN_BUCKET_ROWS).max(1).ilog2();
        let bucket_layout = SegmentLayout { shard_bits: layout.shard_bits + bucket_bits, ..layout };
        let mean_row_count = (layout.row_count >> bucket_layout.shard_bits) as usize;
        let create_bucket = |_| Vec::<SegmentEntry>::with_capacity(mean_row_count + mean_row_count / 4);
        let mut buckets = Vec::from_iter((0..shards.len() << bucket_bits).map(create_bucket));
        let mut first_ordinal = 0;
        let index_readers = open_indexes(&self.key, files.iter().map(|&(file, _)| file), context, false);
        for (&(_, row_count), index_reader) in files.iter().zip(index_readers) {
            index_reader.read_entries(|hash, row| {
                let index = bucket_layout.find_shard(hash).wrapping_sub(shards.start << bucket_bits);
                if let Some(bucket) = buckets.get_mut(index as usize) {
                    bucket.push((hash, (first_ordinal + u64::from(row)) as u32));
                }
            })?;
            first_ordinal += row_count;
        }
        let store = self.key.get_segment_store();
        for (shard, shard_buckets) in shards.zip(buckets.chunks_mut(1 << bucket_bits)) {
            let mut writer = store.create_shard(context.storage, layout, shard)?;
            for bucket in &mut *shard_buckets {
                bucket.sort_unstable_by_key(|&(hash, _)| hash);
                bucket.iter().try_for_each(|&entry| writer.push(entry))?;
            }
            writer.finish()?.finish()?;
            context.services.report_progress(0, shard_buckets.iter().map(|bucket| bucket.len() as u64).sum());
        }
        Ok(())
    }
}

/// Each task writes a range of the shards of one segment. A second attempt writes the same bytes.
#[derive(Serialize, Deserialize)]
pub struct MergeIndexStage {
    pub store: SegmentStore,
    /// The value of a data file is its first ordinal in the output.
    pub inputs: Vec<MappedSegment>,
    /// It has at least as many shards as each input.
    pub output: SegmentLayout,
}

impl Stage for MergeIndexStage {
    const NAME: &str = "merge_index";
    type Task = Range<u32>;
    type Output = ();

    fn run(&self, shards: Range<u32>, context: &TaskContext<'_>) -> Result<()> {
        shards.into_iter().try_for_each(|shard| self.merge_shard(shard, context))
    }
}

impl MergeIndexStage {
    fn merge_shard(&self, shard: u32, context: &TaskContext<'_>) -> Result<()> {
        let hashes = self.output.get_hash_range(shard);
        let buffer_bytes = context.memory_limit_bytes / BUFFER_MEMORY_DIVISOR / self.inputs.len() as u64;
        let mut scanners = Vec::new();
        let mut next_entries = BinaryHeap::new();
        for (index, input) in self.inputs.iter().enumerate() {
            let input_shard = input.layout.find_shard(*hashes.start());
            let buffer_bytes = buffer_bytes.min(MAX_BUFFER_BYTES);
            let reader = self.store.open_shard(context.storage, input.layout, input_shard, false, buffer_bytes)?;
            let mut scanner = reader.scan_range(hashes.clone());
            next_entries.extend(read_live_entry(input, &mut scanner)?.map(|entry| Reverse((entry, index))));
            scanners.push(scanner);
        }
        let mut writer = self.store.create_shard(context.storage, self.output, shard)?;
        while let Some(mut smallest) = next_entries.peek_mut() {
            let Reverse((entry, index)) = *smallest;
            writer.push(entry)?;
            match read_live_entry(&self.inputs[index], &mut scanners[index])? {
                Some(next_entry) => *smallest = Reverse((next_entry, index)),
                None => _ = PeekMut::pop(smallest),
            }
        }
        writer.finish()?.finish()?;
        context.services.report_progress(1, self.output.row_count >> self.output.shard_bits);
        Ok(())
    }
}

/// Returns the next entry of a file that stays in the index, with its ordinal in the output.
#[inline]
fn read_live_entry(input: &MappedSegment, scanner: &mut ShardScanner<'_>) -> Result<Option<SegmentEntry>> {
    while let Some((hash, ordinal)) = scanner.read_entry()? {
        if let Some((first_ordinal, row)) = input.resolve_ordinal(ordinal) {
            return Ok(Some((hash, first_ordinal + row)));
        }
    }
    Ok(None)
}
