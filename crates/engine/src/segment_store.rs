//! The files of a table's index segments.
//!
//! Beside the indexes of single data files, a key's directory has `manifests/<id>` and `segments/<id>/<shard>`. The
//! manifest is written last and deleted first.

use cupel_common::{Error, ErrorKind, Result};
use cupel_dedup::segment::{BLOCK_BYTES, SegmentLayout, SegmentManifest, ShardReader, ShardWriter};
use cupel_storage::{ObjectWriter, Storage, join_url};
use serde::{Deserialize, Serialize};
use url::Url;
use xxhash_rust::xxh3::xxh3_128_with_seed;

pub const MANIFEST_DIRECTORY: &str = "manifests";
pub const SEGMENT_DIRECTORY: &str = "segments";
/// A read of this size stays in the CPU cache.
const LOCAL_BUFFER_BYTES: u64 = 128 << 10;

/// Returns whether `error` means that the data files have to be read in place of an index file.
pub fn is_index_unusable(error: &Error) -> bool {
    !matches!(error.kind, ErrorKind::Transient | ErrorKind::Cancelled)
}

/// Returns whether `error` means that no process can read an index file, rather than just this one.
pub fn is_index_damaged(error: &Error) -> bool {
    matches!(error.kind, ErrorKind::Corrupt | ErrorKind::NotFound)
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SegmentStore {
    /// The index directory of one key.
    pub directory: Url,
}

impl SegmentStore {
    pub fn get_manifest_url(&self, id: u128) -> Url {
        join_url(&self.directory, &format!("{MANIFEST_DIRECTORY}/{id:032x}"))
    }

    pub fn get_segment_directory(&self, id: u128) -> Url {
        join_url(&self.directory, &format!("{SEGMENT_DIRECTORY}/{id:032x}"))
    }

    fn get_shard_url(&self, layout: SegmentLayout, shard: u32) -> Url {
        join_url(&self.get_segment_directory(layout.id), &shard.to_string())
    }

    pub fn create_shard(
        &self,
        storage: &Storage,
        layout: SegmentLayout,
        shard: u32,
    ) -> Result<ShardWriter<ObjectWriter>> {
        Ok(ShardWriter::new(storage.create(&self.get_shard_url(layout, shard))?, layout, shard))
    }

    /// With `uses_cache`, a shard in an object store is downloaded whole, once. `max_buffer_bytes` bounds a request.
    pub fn open_shard(
        &self,
        storage: &Storage,
        layout: SegmentLayout,
        shard: u32,
        uses_cache: bool,
        max_buffer_bytes: u64,
    ) -> Result<ShardReader<'static>> {
        let url = self.get_shard_url(layout, shard);
        let file = if uses_cache {
            storage.open_cached(&url, get_cache_key(layout, shard))
        } else {
            storage.open(&url, None)
        }?;
        let buffer_bytes = if file.is_local() { LOCAL_BUFFER_BYTES.min(max_buffer_bytes) } else { max_buffer_bytes };
        Ok(ShardReader::new(layout, shard, Box::new(move |ranges| file.read_ranges(ranges)), buffer_bytes))
    }
}

pub(crate) fn get_cache_key(layout: SegmentLayout, shard: u32) -> u128 {
    xxh3_128_with_seed(&layout.id.to_le_bytes(), shard.into())
}

/// A segment, and a value for each of its data files that a stage has to process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MappedSegment {
    pub layout: SegmentLayout,
    /// The first ordinal of each file.
    first_ordinals: Vec<u32>,
    values: Vec<Option<u32>>,
}

impl MappedSegment {
    /// `map_file` is called with the identity and the row count of each file, in order.
    pub fn new(manifest: &SegmentManifest, mut map_file: impl FnMut(u128, u64) -> Option<u32>) -> Self {
        let mut segment = Self { layout: manifest.layout, first_ordinals: Vec::new(), values: Vec::new() };
        let mut ordinal = 0;
        for &(identity, row_count) in &manifest.files {
            let value = map_file(identity, row_count);
            if row_count > 0 {
                segment.first_ordinals.push(ordinal as u32);
                segment.values.push(value);
            }
            ordinal += row_count;
        }
        segment
    }

    pub fn add_to_values(mut self, addend: u32) -> Self {
        for value in self.values.iter_mut().flatten() {
            *value += addend;
        }
        self
    }

    pub fn list_values(&self) -> impl Iterator<Item = u32> {
        self.values.iter().flatten().copied()
    }

    pub fn count_bytes(&self) -> u64 {
        self.layout.count_shard_blocks() * u64::from(self.layout.count_shards()) * BLOCK_BYTES as u64
    }

    /// Returns the value of the file that has `ordinal`, and the row number in that file.
    #[inline]
    pub fn resolve_ordinal(&self, ordinal: u32) -> Option<(u32, u32)> {
        let index = self.first_ordinals.partition_point(|&first| first <= ordinal).checked_sub(1)?;
        Some((self.values[index]?, ordinal - self.first_ordinals[index]))
    }
}
