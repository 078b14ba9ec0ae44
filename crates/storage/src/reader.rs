//! Random and sequential reads of one file.

use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use cupel_common::Result;
use tokio_util::sync::CancellationToken;

use crate::error::check_not_cancelled;
use crate::local::{LocalFile, LocalPath, LocalReader};
use crate::remote::{Download, RemotePath};

#[derive(Clone)]
enum Input {
    Local(Arc<LocalFile>),
    Remote(RemotePath),
    /// All of a remote object.
    Downloaded(Bytes),
}

/// A file that is open for reading.
#[derive(Clone)]
pub struct ObjectReader {
    input: Input,
    cancellation: CancellationToken,
}

impl ObjectReader {
    pub(crate) fn open_local(path: LocalPath, cancellation: CancellationToken) -> Result<Self> {
        Ok(Self { input: Input::Local(Arc::new(LocalFile::open(path)?)), cancellation })
    }

    pub(crate) fn open_remote(path: RemotePath, cancellation: CancellationToken) -> Self {
        Self { input: Input::Remote(path), cancellation }
    }

    pub(crate) fn from_bytes(bytes: Bytes, cancellation: CancellationToken) -> Self {
        Self { input: Input::Downloaded(bytes), cancellation }
    }

    pub fn is_local(&self) -> bool {
        matches!(self.input, Input::Local(_))
    }

    pub fn read(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(self.read_ranges(&[range])?.remove(0))
    }

    pub fn read_ranges(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        check_not_cancelled(&self.cancellation)?;
        match &self.input {
            Input::Local(file) => file.read_ranges(ranges),
            Input::Remote(path) => path.read_ranges(ranges),
            Input::Downloaded(bytes) => Ok(ranges.iter().map(|range| slice_within(bytes, range)).collect()),
        }
    }

    /// Returns a reader from `expected_range.start` to the end of the file. For an object store, the first request is
    /// sent immediately, and read-ahead stops at `expected_range.end`.
    pub fn create_stream(&self, expected_range: Range<u64>) -> Box<dyn Read + Send> {
        match &self.input {
            Input::Local(file) => {
                Box::new(LocalReader::new(file.clone(), expected_range.start, self.cancellation.clone()))
            }
            Input::Remote(path) => Box::new(Download::start(path.clone(), expected_range)),
            Input::Downloaded(bytes) => Box::new(slice_within(bytes, &(expected_range.start..u64::MAX)).reader()),
        }
    }

    /// Returns whether the bytes that were read belong to `version`. An object store checks that on each request.
    pub fn has_version(&self, version: &str) -> Result<bool> {
        match &self.input {
            Input::Local(file) => Ok(file.get_version()? == version),
            Input::Remote(_) | Input::Downloaded(_) => Ok(true),
        }
    }
}

/// Like an object store, this returns only the part of `range` that `bytes` has.
fn slice_within(bytes: &Bytes, range: &Range<u64>) -> Bytes {
    let end = range.end.min(bytes.len() as u64);
    bytes.slice(range.start.min(end) as usize..end as usize)
}
