//! Converts file system metadata.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use crate::object_meta::ObjectMeta;

pub fn format_version(metadata: &Metadata) -> String {
    format!("{:x}-{:x}.{:x}-{:x}", metadata.ino(), metadata.mtime(), metadata.mtime_nsec(), metadata.len())
}

pub fn convert_metadata(name: String, metadata: &Metadata) -> ObjectMeta {
    let modified = metadata.mtime().saturating_mul(1000).saturating_add(metadata.mtime_nsec() / 1_000_000);
    ObjectMeta { name, size: metadata.len(), version: format_version(metadata), modified }
}
