//! Blocking access to files by URL, on a local disk or in an object store.

mod aws_credentials;
mod cache;
mod connect;
mod credential;
mod credential_scope;
mod error;
mod key_escape;
mod local;
mod object_meta;
mod parallel;
mod reader;
mod redact;
mod remote;
mod roots;
mod storage;
pub mod temporary;
mod transport;
mod urls;
mod writer;

pub use cache::DiskCache;
pub use credential::StorageCredential;
pub use credential_scope::{CredentialCache, CredentialScope, CredentialSet};
pub use error::{map_store_error, not_found_as_none};
pub use key_escape::normalize_listed_name;
pub use object_meta::{ObjectMeta, ObjectVersion};
pub use parallel::{join, try_par_map};
pub use reader::ObjectReader;
pub use redact::redact_urls;
pub use remote::MAX_COALESCED_GAP_BYTES;
pub use roots::AllowedRoots;
pub use storage::Storage;
pub use temporary::TempDirectory;
pub use urls::{add_trailing_slash, display_url, is_local, is_remote_descendant, join_url};
pub use writer::ObjectWriter;
