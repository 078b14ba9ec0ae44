//! Operations on S3, GCS and Azure.

mod download;
mod list;
mod path;
mod upload;

pub use download::Download;
pub use path::{MAX_COALESCED_GAP_BYTES, RemotePath};
pub use upload::Upload;
