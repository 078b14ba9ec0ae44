//! Fits the batches of an input to a task's batch size, and detects rows that are too wide for that size. Filters and
//! joins coalesce their output by row count, outside the memory pool.

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use cupel_common::BATCH_ROWS;
use cupel_common::batch_size::split_batch;
use cupel_table::parquet::estimate_batch_bytes;
use datafusion::common::{Result, resources_err};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryLimit;

use super::strategy::MIN_BATCH_ROWS;

/// Measures each consecutive `batch_rows` rows of one input.
pub struct InputBatcher {
    batch_rows: usize,
    max_bytes: usize,
    row_count: usize,
    byte_count: usize,
}

impl InputBatcher {
    pub fn new(context: &TaskContext) -> Self {
        let batch_rows = context.session_config().batch_size();
        let max_bytes = match context.memory_pool().memory_limit() {
            MemoryLimit::Finite(pool_bytes) if batch_rows > MIN_BATCH_ROWS => pool_bytes / 2,
            _ => usize::MAX,
        };
        Self { batch_rows, max_bytes, row_count: 0, byte_count: 0 }
    }

    /// Returns the rows of `batch` in batches of the task's size.
    pub fn resize_batch(&mut self, batch: RecordBatch) -> impl Iterator<Item = Result<RecordBatch>> {
        let is_split = self.batch_rows < BATCH_ROWS && batch.num_rows() > self.batch_rows && batch.num_columns() > 0;
        split_batch(batch, if is_split { self.batch_rows } else { usize::MAX }).map(move |(_, mut slice)| {
            // A sort would account for the whole buffer of each slice, so the rows are copied.
            if is_split {
                slice = take_record_batch(&slice, &UInt32Array::from_iter_values(0..slice.num_rows() as u32))?;
            }
            self.check_width(slice)
        })
    }

    /// Returns `batch`, or an error that makes the query run again with smaller batches.
    fn check_width(&mut self, batch: RecordBatch) -> Result<RecordBatch> {
        let counted_rows = batch.num_rows().min(self.batch_rows - self.row_count);
        self.byte_count += estimate_batch_bytes(&batch) * counted_rows / batch.num_rows().max(1);
        self.row_count += counted_rows;
        if self.byte_count > self.max_bytes {
            return resources_err!("{} rows take more than {} bytes", self.row_count, self.max_bytes);
        }
        if self.row_count == self.batch_rows {
            self.row_count = 0;
            self.byte_count = 0;
        }
        Ok(batch)
    }
}
