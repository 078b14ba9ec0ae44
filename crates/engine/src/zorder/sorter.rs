//! Sorts rows in Z-order, in memory.

use std::mem;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::interleave_record_batch;
use cupel_common::dictionary::decode_dictionaries;
use cupel_common::{BATCH_ROWS, Result};
use cupel_table::parquet::{TableWriter, estimate_batch_bytes};

use super::curve::ZOrderCurve;
use crate::dictionaries::{ChunkDictionaries, attach_dictionaries};

/// The size of the rows that one `interleave` call copies. It copies one column at a time, so a larger size keeps that
/// column in the CPU cache for longer.
const INTERLEAVE_BYTES: usize = 24 << 20;
/// The offsets of a dictionary have 32 bits.
const MAX_DICTIONARY_BYTES: usize = 1 << 30;

struct SortEntry {
    position: u64,
    batch_index: u32,
    row: u32,
}

/// Buffers rows in up to half of a task's memory, and writes each full buffer in Z-order. If there are no clustering
/// columns, it writes each batch immediately.
pub struct ZOrderSorter<'a> {
    columns: &'a [usize],
    max_buffered_bytes: usize,
    /// They have keys in place of repeated strings, which are much faster to reorder.
    buffered_batches: Vec<RecordBatch>,
    /// For each buffered batch, its original clustering columns.
    clustering_columns: Vec<Vec<ArrayRef>>,
    dictionaries: ChunkDictionaries,
    /// The size of the buffered rows without dictionary encoding.
    buffered_bytes: usize,
}

impl<'a> ZOrderSorter<'a> {
    pub fn new(columns: &'a [usize], memory_limit_bytes: u64) -> Self {
        let max_buffered_bytes = memory_limit_bytes as usize / 2;
        Self {
            columns,
            max_buffered_bytes,
            buffered_batches: Vec::new(),
            clustering_columns: Vec::new(),
            dictionaries: ChunkDictionaries::default(),
            buffered_bytes: 0,
        }
    }

    pub fn write(&mut self, batch: RecordBatch, writer: &mut TableWriter<'_>) -> Result<()> {
        if self.columns.is_empty() {
            return writer.write(&batch);
        }
        self.buffered_bytes += estimate_batch_bytes(&batch) + batch.num_rows() * size_of::<SortEntry>();
        if self.buffered_batches.is_empty() {
            self.dictionaries.start_chunk(&batch)?;
        }
        self.buffered_batches.push(self.dictionaries.encode_batch(&batch)?);
        self.clustering_columns.push(decode_dictionaries(&batch.project(self.columns)?)?.columns().to_vec());
        let dictionary_bytes = self.dictionaries.count_allocated_bytes();
        let encoded_bytes =
            self.buffered_bytes.saturating_sub(self.dictionaries.replaced_bytes as usize) + dictionary_bytes;
        if self.buffered_bytes.max(encoded_bytes) > self.max_buffered_bytes || dictionary_bytes > MAX_DICTIONARY_BYTES {
            self.flush(writer)?;
        }
        Ok(())
    }

    pub fn flush(&mut self, writer: &mut TableWriter<'_>) -> Result<()> {
        let batches = mem::take(&mut self.buffered_batches);
        let total_bytes = mem::take(&mut self.buffered_bytes);
        let row_count = batches.iter().map(RecordBatch::num_rows).sum();
        let dictionaries = self.dictionaries.finish_chunk(row_count);
        let sorted_entries = sort_rows(&mem::take(&mut self.clustering_columns), row_count)?;
        let rows_per_interleave = (sorted_entries.len() * INTERLEAVE_BYTES / total_bytes.max(1)).max(1);
        let batch_refs = Vec::from_iter(&batches);
        for entries in sorted_entries.chunks(rows_per_interleave) {
            let indexes = Vec::from_iter(entries.iter().map(|entry| (entry.batch_index as usize, entry.row as usize)));
            let sorted_rows = attach_dictionaries(interleave_record_batch(&batch_refs, &indexes)?, &dictionaries)?;
            for start in (0..entries.len()).step_by(BATCH_ROWS) {
                writer.write(&sorted_rows.slice(start, BATCH_ROWS.min(entries.len() - start)))?;
            }
        }
        writer.release_dictionaries()
    }
}

/// Returns an entry for each row of `clustering_columns`, sorted by position on a curve that is fitted to those rows.
fn sort_rows(clustering_columns: &[Vec<ArrayRef>], row_count: usize) -> Result<Vec<SortEntry>> {
    let curve = ZOrderCurve::from_sample(clustering_columns, row_count)?;
    let mut entries = Vec::with_capacity(row_count);
    for (batch_index, columns) in (0..).zip(clustering_columns) {
        let positions = curve.compute_positions(columns)?;
        entries.extend((0..).zip(positions).map(|(row, position)| SortEntry { position, batch_index, row }));
    }
    entries.sort_unstable_by_key(|entry| entry.position);
    Ok(entries)
}
