//! The interface through which a stage reads the staged files of other executors.

use std::ops::Range;
use std::pin::Pin;

use crate::error::{Error, ErrorKind, Result};

pub type FetchFuture<'a> = Pin<Box<dyn Future<Output = Result<Vec<u8>>> + Send + 'a>>;

/// Reads the files of one staging area.
pub trait BlockFetcher: Send + Sync {
    /// Returns the concatenation of `ranges`, none of which is empty. Fails with `ErrorKind::FetchFailed`.
    fn fetch_ranges<'a>(&'a self, address: &'a str, file_id: u64, ranges: &'a [Range<u64>]) -> FetchFuture<'a>;
}

pub fn build_fetch_error(address: &str, cause: &str) -> Error {
    let message = format!(
        "can't fetch staged rows from the executor at {address}: {cause}. The scheduler and all executors have to reach \
         that address; see that executor's --listen"
    );
    Error::new(ErrorKind::FetchFailed, message)
}
