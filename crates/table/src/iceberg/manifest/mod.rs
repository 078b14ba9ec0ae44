//! Manifests, which list data files or delete files.

mod entry;
mod partition;
mod reader;
mod writer;

pub use entry::{Content, ContentFile, Entry, Status};
pub use reader::parse_manifest;
pub use writer::{ManifestLayout, count_entries};
