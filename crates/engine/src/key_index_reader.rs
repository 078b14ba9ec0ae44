//! Reads the key indexes of data files.

use std::io::{BufReader, Read};

use cupel_common::Result;
use cupel_dedup::bloom_filter::BloomFilter;
use cupel_dedup::index::probe_index;
use cupel_storage::{Storage, is_local, try_par_map};
use cupel_table::DataFile;

use crate::key_index::TableKey;
use crate::stage::TaskContext;

/// The maximum number of indexes that a task downloads from an object store at once.
const MAX_OPEN_INDEXES: usize = 8;
const MEMORY_BYTES_PER_OPEN_INDEX: u64 = 32 << 20;
const BUFFER_BYTES: usize = 4096;

/// Yields a reader for each of `files`. Several downloads run at once, which hides the latency of an object store.
pub fn open_indexes<'a>(
    key: &'a TableKey,
    files: impl IntoIterator<Item = &'a DataFile>,
    context: &TaskContext<'a>,
    uses_cache: bool,
) -> impl Iterator<Item = KeyIndexReader> {
    let storage = context.storage;
    let max_open_count = if is_local(&key.descriptor.url) { 1 } else { MAX_OPEN_INDEXES };
    let open_count = ((context.memory_limit_bytes / MEMORY_BYTES_PER_OPEN_INDEX) as usize).clamp(1, max_open_count);
    let mut files = files.into_iter();
    let open_next_files = move || {
        let next_files = Vec::from_iter(files.by_ref().take(open_count));
        let readers = try_par_map(&next_files, |file| Ok(KeyIndexReader::open(key, file, storage, uses_cache)));
        (!next_files.is_empty()).then(|| readers.expect("a reader holds its own error"))
    };
    std::iter::from_fn(open_next_files).flatten()
}

/// The index of one data file. Each method verifies the whole index, and returns its row count.
pub struct KeyIndexReader {
    /// An error from opening the index is returned when it is read.
    stream: Result<Box<dyn Read + Send>>,
    identity: u128,
}

impl KeyIndexReader {
    fn open(key: &TableKey, file: &DataFile, storage: &Storage, uses_cache: bool) -> Self {
        let url = key.get_index_url(file);
        let identity = key.compute_index_identity(file);
        let object = if uses_cache { storage.open_cached(&url, identity) } else { storage.open(&url, None) };
        Self { stream: object.map(|object| object.create_stream(0..u64::MAX)), identity }
    }

    /// Passes the hashes and row numbers of the entries that pass `filter` to `on_matches`.
    pub fn probe_filter(
        self,
        filter: &BloomFilter,
        on_matches: impl FnMut(&[(u64, u32)]) -> Result<()>,
    ) -> Result<u64> {
        probe_index(BufReader::with_capacity(BUFFER_BYTES, self.stream?), self.identity, filter, on_matches)
    }

    /// Passes the hash and the row number of each entry to `on_entry`.
    pub fn read_entries(self, mut on_entry: impl FnMut(u64, u32)) -> Result<u64> {
        self.probe_filter(&BloomFilter::new_saturated(), |entries| {
            for &(hash, row) in entries {
                on_entry(hash, row);
            }
            Ok(())
        })
    }

    pub fn count_entries(self) -> Result<u64> {
        self.probe_filter(&BloomFilter::new(1), |_| Ok(()))
    }
}
