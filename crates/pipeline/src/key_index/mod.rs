//! The coordinator's side of the key index: finding its segments, and keeping it merged.
//!
//! Each new data file gets an index of its own, which a run reads whole. Those are merged into segments, in which a run
//! seeks. Nothing here is transactional: whatever is missing, corrupt or deleted by another process costs only a scan.

mod catalog;
mod key_copies;
mod merge;
mod probe;

pub use catalog::IndexCatalog;
pub use key_copies::{copy_keys, is_worth_copying, list_uncopied_files};
pub use merge::{delete_orphan_segments, merge_index_if_due};
pub use probe::{HASH_BYTES, probe_files};
