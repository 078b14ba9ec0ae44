//! The entries of a manifest.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::iceberg::spec::PartitionTuple;

/// A key in a manifest's header, for the `DataFile::tags` of its files by location. Other engines drop it when they
/// rewrite the manifest, which costs only speed.
pub const TAGS_KEY: &str = "cupel.tags.v1";

pub type Tags = BTreeMap<String, Option<String>>;

#[derive(Clone, Copy, PartialEq)]
pub enum Status {
    Existing = 0,
    Added = 1,
    Deleted = 2,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Content {
    #[default]
    Data = 0,
    PositionDeletes = 1,
    EqualityDeletes = 2,
}

/// It has all that it inherits from its manifest.
#[derive(Clone)]
pub struct Entry {
    pub status: Status,
    /// The snapshot that added the file, or that deleted it.
    pub snapshot_id: i64,
    /// Decides which delete files apply to a data file.
    pub sequence_number: i64,
    pub file_sequence_number: Option<i64>,
    pub file: Arc<ContentFile>,
}

impl Entry {
    pub fn is_live(&self) -> bool {
        self.status != Status::Deleted
    }
}

/// A data file or a delete file. Its maps are by field id.
#[derive(Clone, Debug, Default)]
pub struct ContentFile {
    pub content: Content,
    pub location: String,
    pub format: String,
    pub spec_id: i32,
    pub partition: PartitionTuple,
    pub record_count: i64,
    pub size: i64,
    pub column_sizes: Vec<(i32, i64)>,
    pub value_counts: Vec<(i32, i64)>,
    pub null_counts: Vec<(i32, i64)>,
    pub nan_counts: Vec<(i32, i64)>,
    pub lower_bounds: Vec<(i32, Box<[u8]>)>,
    pub upper_bounds: Vec<(i32, Box<[u8]>)>,
    pub key_metadata: Option<Box<[u8]>>,
    pub split_offsets: Vec<i64>,
    pub equality_ids: Vec<i32>,
    pub sort_order_id: Option<i32>,
    pub first_row_id: Option<i64>,
    pub referenced_data_file: Option<String>,
    /// With `content_size`, the range of a deletion vector in its file.
    pub content_offset: Option<i64>,
    pub content_size: Option<i64>,
    pub tags: Tags,
}

impl ContentFile {
    /// Tells apart the deletion vectors that share a file.
    pub fn identity(&self) -> (&str, Option<i64>) {
        (&self.location, self.content_offset)
    }

    /// Returns the lower and the upper bound of the field `id`, in Iceberg's binary serialization.
    pub fn get_bounds(&self, id: i64) -> Option<(&[u8], &[u8])> {
        Some((find_by_id(&self.lower_bounds, id)?, find_by_id(&self.upper_bounds, id)?))
    }

    pub fn get_null_count(&self, id: i64) -> Option<u64> {
        u64::try_from(*find_by_id(&self.null_counts, id)?).ok()
    }
}

fn find_by_id<T>(entries: &[(i32, T)], id: i64) -> Option<&T> {
    entries.iter().find(|(key, _)| i64::from(*key) == id).map(|(_, value)| value)
}
