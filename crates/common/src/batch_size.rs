//! The size of an Arrow batch, which is limited in rows and in bytes.

use arrow::array::RecordBatch;

/// The row count of an Arrow batch, unless [`MAX_BATCH_BYTES`] requires fewer rows.
pub const BATCH_ROWS: usize = 8192;
/// The memory that the rows of one batch may expand to. A single row can exceed it.
pub const MAX_BATCH_BYTES: usize = 32 << 20;

/// Returns the row count of a batch in which each row takes up to `row_bytes`.
pub fn compute_batch_rows(row_bytes: usize) -> usize {
    (MAX_BATCH_BYTES / row_bytes.max(1)).clamp(1, BATCH_ROWS)
}

/// Returns consecutive slices of `batch` with up to `max_rows` each, and the index of each slice's first row. An empty
/// batch gives one slice.
pub fn split_batch(batch: RecordBatch, max_rows: usize) -> impl Iterator<Item = (usize, RecordBatch)> {
    let row_count = batch.num_rows();
    (0..row_count.max(1)).step_by(max_rows).map(move |start| {
        (start, if row_count <= max_rows { batch.clone() } else { batch.slice(start, max_rows.min(row_count - start)) })
    })
}
