//! The local disk. `object_store` is not used for it, because it never syncs a file and makes an extra copy of each
//! byte.

mod file;
mod list;
mod metadata;
mod output;
mod path;

pub use file::{LocalFile, LocalReader};
pub use output::LocalOutput;
pub use path::{LocalPath, PublishMode, sync_path};
