//! Stages rows as Arrow IPC streams, by partition: a query's result, or the ranges of a Z-order curve.

use std::ops::Range;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{BatchCoalescer, take_record_batch};
use arrow::error::ArrowError;
use arrow::ipc::writer::StreamWriter;
use bytes::Bytes;
use cupel_common::{BATCH_ROWS, Result};
use cupel_storage::ObjectWriter;
use cupel_table::parquet::estimate_batch_bytes;
use serde::{Deserialize, Serialize};

use super::store::{StagedFile, Staging};

/// The bytes that are buffered for each partition, if the memory limit allows.
const TARGET_BLOCK_BYTES: usize = 4 << 20;
/// A writer buffers at most the memory limit divided by this.
const MEMORY_LIMIT_DIVISOR: usize = 6;
/// A larger batch is written without being copied.
const MAX_COALESCED_BATCH_ROWS: usize = BATCH_ROWS / 4;

/// Consecutive rows of one partition, as one IPC stream.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RowBlock {
    file: StagedFile,
    pub bytes: Range<u64>,
}

impl RowBlock {
    pub fn size(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    pub fn read_bytes(&self, staging: &Staging) -> Result<Bytes> {
        staging.read_range(&self.file, self.bytes.clone())
    }

    pub fn read_batches<'a>(
        &'a self,
        staging: &'a Staging,
    ) -> Result<impl Iterator<Item = Result<RecordBatch, ArrowError>>> {
        staging.read_batches(&self.file, self.bytes.clone())
    }
}

/// Writes the blocks of all partitions of one task to a single file.
pub struct BlockWriter<'a> {
    staging: &'a Staging,
    max_buffered_bytes: usize,
    /// By partition.
    buffered_batches: Vec<Vec<RecordBatch>>,
    buffered_bytes: usize,
    /// The file and its writer. It is created for the first block.
    file: Option<(StagedFile, ObjectWriter)>,
    /// By partition.
    blocks: Vec<Vec<RowBlock>>,
}

impl<'a> BlockWriter<'a> {
    pub fn new(staging: &'a Staging, partition_count: usize, memory_limit_bytes: u64) -> Self {
        let target_bytes = partition_count * TARGET_BLOCK_BYTES;
        Self {
            staging,
            max_buffered_bytes: target_bytes.min(memory_limit_bytes as usize / MEMORY_LIMIT_DIVISOR),
            buffered_batches: vec![Vec::new(); partition_count],
            buffered_bytes: 0,
            file: None,
            blocks: vec![Vec::new(); partition_count],
        }
    }

    pub fn write_batch(&mut self, partition: usize, batch: RecordBatch) -> Result<()> {
        if batch.num_rows() > 0 {
            self.buffered_bytes += estimate_batch_bytes(&batch);
            self.buffered_batches[partition].push(batch);
        }
        if self.buffered_bytes > self.max_buffered_bytes {
            self.flush()?;
        }
        Ok(())
    }

    /// Writes rows of `batch`. Each of `assignments` is a row index and the partition of that row.
    pub fn write_rows(&mut self, batch: &RecordBatch, assignments: impl Iterator<Item = (usize, usize)>) -> Result<()> {
        let mut rows_by_partition = vec![Vec::new(); self.blocks.len()];
        for (row, partition) in assignments {
            rows_by_partition[partition].push(row as u32);
        }
        for (partition, rows) in rows_by_partition.into_iter().enumerate() {
            if !rows.is_empty() {
                self.write_batch(partition, take_record_batch(batch, &UInt32Array::from(rows))?)?;
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.buffered_bytes = 0;
        for (batches, blocks) in self.buffered_batches.iter_mut().zip(&mut self.blocks) {
            if batches.is_empty() {
                continue;
            }
            let (file, sink) = match &mut self.file {
                Some(file) => file,
                None => self.file.insert(self.staging.create_file()?),
            };
            let start = sink.position();
            drain_to_ipc_stream(batches, sink)?;
            blocks.push(RowBlock { file: file.clone(), bytes: start..sink.position() });
        }
        Ok(())
    }

    /// Returns the blocks of each partition, in the order of their rows.
    pub fn finish(mut self) -> Result<Vec<Vec<RowBlock>>> {
        self.flush()?;
        if let Some((_, mut sink)) = self.file {
            sink.finish()?;
        }
        Ok(self.blocks)
    }
}

/// Coalesces `batches`, which must not be empty, and writes them to `sink` as one stream.
fn drain_to_ipc_stream(batches: &mut Vec<RecordBatch>, sink: &mut ObjectWriter) -> Result<()> {
    let schema = batches[0].schema();
    let mut coalescer = BatchCoalescer::new(schema.clone(), BATCH_ROWS)
        .with_biggest_coalesce_batch_size(Some(MAX_COALESCED_BATCH_ROWS));
    for batch in batches.drain(..) {
        coalescer.push_batch(batch)?;
    }
    coalescer.finish_buffered_batch()?;
    let mut stream = StreamWriter::try_new(sink, &schema)?;
    while let Some(batch) = coalescer.next_completed_batch() {
        stream.write(&batch)?;
    }
    Ok(stream.finish()?)
}

/// Concatenates the blocks in `task_outputs`, partition by partition.
pub fn merge_map_outputs(
    task_outputs: impl IntoIterator<Item = Vec<Vec<RowBlock>>>,
    partition_count: usize,
) -> Vec<Vec<RowBlock>> {
    let mut partitions = vec![Vec::new(); partition_count];
    for output in task_outputs {
        for (partition, blocks) in partitions.iter_mut().zip(output) {
            partition.extend(blocks);
        }
    }
    partitions
}
