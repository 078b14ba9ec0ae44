//! Downloads several small objects at once, so that a task does not wait for each request in turn.

use cupel_common::Result;
use cupel_storage::{ObjectVersion, Storage, is_local};

use crate::reader::SplitReader;
use crate::split::{SourceSplit, SplitContent};

const MAX_OBJECTS_PER_DOWNLOAD: usize = 16;
/// The downloaded objects take at most this size, and the task's memory limit divided by the next number.
const MAX_DOWNLOAD_BYTES: u64 = 32 << 20;
const DOWNLOAD_MEMORY_DIVISOR: u64 = 8;

/// Yields each of `splits` with the storage to read it from.
pub fn prefetch_splits<'a>(
    reader: &'a dyn SplitReader,
    splits: &'a [SourceSplit],
    storage: &'a Storage,
    memory_limit_bytes: u64,
) -> impl Iterator<Item = Result<(&'a SourceSplit, Storage)>> {
    let max_bytes = MAX_DOWNLOAD_BYTES.min(memory_limit_bytes / DOWNLOAD_MEMORY_DIVISOR);
    let mut prefetched_storage = storage.clone();
    let mut prefetched_end = 0;
    splits.iter().enumerate().map(move |(index, split)| {
        if index >= prefetched_end {
            // This frees the previous objects.
            prefetched_storage = storage.clone();
            let objects = list_next_objects(reader, &splits[index..], max_bytes)?;
            prefetched_end = index + objects.len();
            // One object is decoded while it is downloaded.
            if objects.len() > 1 {
                prefetched_storage = storage.with_prefetched_objects(&objects)?;
            }
        }
        Ok((split, prefetched_storage.clone()))
    })
}

/// Returns the objects of the first `splits` that each read one remote object whole, up to `max_bytes` in total.
fn list_next_objects(reader: &dyn SplitReader, splits: &[SourceSplit], max_bytes: u64) -> Result<Vec<ObjectVersion>> {
    let mut objects = Vec::new();
    let mut total_bytes = 0;
    for split in splits.iter().take(MAX_OBJECTS_PER_DOWNLOAD) {
        let SplitContent::Records(records) = &split.content else { break };
        let Some(object) = reader.find_whole_object(records)? else { break };
        total_bytes += object.size;
        if is_local(&object.url) || total_bytes > max_bytes {
            break;
        }
        objects.push(object);
    }
    Ok(objects)
}
