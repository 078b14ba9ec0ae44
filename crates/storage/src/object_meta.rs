//! The names, sizes and versions of stored files.

use serde::{Deserialize, Serialize};
use url::Url;

/// Returns whether a listing includes a file or a directory, given its name and its depth below the listed directory.
pub(crate) type ListFilter<'a> = dyn Fn(&str, usize) -> bool + Sync + 'a;

/// A file's metadata at the time of a listing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ObjectMeta {
    /// The path relative to the listed directory, for use with [`crate::join_url`]. An object key with an empty, `.`
    /// or `..` segment or a control character is escaped: see [`crate::normalize_listed_name`].
    pub name: String,
    pub size: u64,
    /// An opaque value that changes whenever the content does.
    pub version: String,
    /// The modification time, in milliseconds since 1970.
    pub modified: i64,
}

/// The arguments of [`crate::Storage::open`] for one object, and its size.
#[derive(Clone)]
pub struct ObjectVersion {
    pub url: Url,
    pub version: Option<String>,
    pub size: u64,
}
