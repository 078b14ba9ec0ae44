//! Estimates the memory of rows that wait to be written.

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::DataType;
use cupel_common::dictionary::count_decoded_bytes;

/// The memory of a batch apart from its buffers.
const BATCH_OVERHEAD_BYTES: usize = 256;

pub fn estimate_batch_bytes(batch: &RecordBatch) -> usize {
    batch.columns().iter().map(estimate_array_bytes).sum::<usize>() + BATCH_OVERHEAD_BYTES
}

/// A dictionary of strings counts as if it were decoded. Of larger buffers, only the array's slice counts.
pub fn estimate_array_bytes(array: &ArrayRef) -> usize {
    match array.as_dictionary_opt() {
        Some(dictionary) if dictionary.values().data_type() == &DataType::Utf8 => count_decoded_bytes(dictionary),
        _ => array.to_data().get_slice_memory_size().unwrap_or_else(|_| array.get_array_memory_size()),
    }
}
