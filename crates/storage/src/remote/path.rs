//! Operations on one object, or on the objects with one prefix.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use bytes::Bytes;
use cupel_common::{Error, ErrorKind, Result};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{GetOptions, ObjectStore, ObjectStoreExt, PutMode, coalesce_ranges};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use url::Url;

use crate::error::{map_store_error, not_found_as_none};
use crate::key_escape::is_escaped;
use crate::object_meta::ObjectMeta;
use crate::transport::DeleteObject;
use crate::urls::display_url;

/// The body size of one request. The client's 30-second timeout applies to each request, so no transfer can hang.
pub(super) const PART_BYTES: usize = 8 << 20;
pub(super) const MAX_PARTS_IN_FLIGHT: usize = 2;
/// Ranges that are at most this far apart are read with one request.
pub const MAX_COALESCED_GAP_BYTES: u64 = 1 << 20;
/// Marks a version that is a modification time, because the store reported no ETag.
const TIMESTAMP_VERSION_PREFIX: char = '@';

/// No retry of a conditional put starts later than this after the first attempt.
const PUT_RETRY_TIMEOUT: Duration = Duration::from_secs(90);
const PUT_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(Duration::from_secs(5))
    .with_max_times(8)
    .with_jitter();

pub struct RangeResponse {
    pub bytes: Bytes,
    pub object_size: u64,
}

#[derive(Clone)]
pub struct RemotePath {
    pub(super) store: Arc<dyn ObjectStore>,
    pub(super) url: Url,
    pub(super) path: Path,
    pub(super) runtime: Handle,
    cancellation: CancellationToken,
    /// The `If-Match` condition of each range request.
    e_tag: Option<String>,
}

impl RemotePath {
    pub fn new(
        store: Arc<dyn ObjectStore>,
        url: &Url,
        runtime: Handle,
        cancellation: CancellationToken,
    ) -> Result<Self> {
        Ok(Self { store, url: url.clone(), path: parse_path(url)?, runtime, cancellation, e_tag: None })
    }

    /// Makes range requests conditional on `version`, if it is an ETag.
    pub fn with_version(self, version: Option<&str>) -> Self {
        let e_tag = version.filter(|version| !version.starts_with(TIMESTAMP_VERSION_PREFIX));
        Self { e_tag: e_tag.map(str::to_owned), ..self }
    }

    pub fn shares_store(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.store, &other.store)
    }

    /// Blocks until `future` completes or the job is cancelled.
    fn block_on<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        self.runtime.block_on(self.cancellation.run_until_cancelled(future)).ok_or_else(Error::cancelled)
    }

    pub(super) fn run_request<T>(&self, request: impl Future<Output = object_store::Result<T>>) -> Result<T> {
        self.block_on(request)?.map_err(|error| map_store_error(&self.url, &error))
    }

    pub fn get(&self) -> Result<Bytes> {
        self.run_request(async { self.store.get(&self.path).await?.bytes().await })
    }

    pub fn head(&self) -> Result<ObjectMeta> {
        if self.path.as_ref().is_empty() {
            return Err(Error::not_found(format!("{} is a bucket, not a file", display_url(&self.url))));
        }
        self.run_request(self.store.head(&self.path)).map(|metadata| convert_metadata("", &metadata))
    }

    pub fn put(&self, bytes: Bytes) -> Result<()> {
        self.run_request(self.store.put(&self.path, bytes.into())).map(drop)
    }

    /// Every attempt is conditional and has the same `bytes`. If an earlier attempt takes effect late, either the
    /// store rejects it, or it rejects the retry and the read-back finds `bytes`.
    pub fn put_if_absent(&self, bytes: Bytes) -> Result<bool> {
        let deadline = Instant::now() + PUT_RETRY_TIMEOUT;
        let mut delays = PUT_BACKOFF.build();
        loop {
            let request = self.store.put_opts(&self.path, bytes.clone().into(), PutMode::Create.into());
            let Err(error) = self.run_request(request) else { return Ok(true) };
            let error = match not_found_as_none(self.get()) {
                Ok(Some(stored)) => return Ok(stored == bytes),
                // An object that existed and was deleted gives `NotFound`. A retry could recreate an expired log
                // entry.
                Ok(None) => error,
                Err(read_error) if error.kind == ErrorKind::Transient => read_error,
                Err(read_error) => return Err(read_error),
            };
            match delays.next() {
                Some(delay) if error.kind == ErrorKind::Transient && Instant::now() < deadline => self.sleep(delay)?,
                _ => return Err(error),
            }
        }
    }

    fn sleep(&self, duration: Duration) -> Result<()> {
        self.block_on(async { tokio::time::sleep(duration).await })
    }

    /// `range` may extend past the end of the object.
    pub(super) fn fetch_range(
        &self,
        range: Range<u64>,
    ) -> impl Future<Output = object_store::Result<RangeResponse>> + use<> {
        let store = self.store.clone();
        let path = self.path.clone();
        let options = GetOptions { range: Some(range.into()), if_match: self.e_tag.clone(), ..GetOptions::default() };
        async move {
            let response = store.get_opts(&path, options).await?;
            let object_size = response.meta.size;
            Ok(RangeResponse { bytes: response.bytes().await?, object_size })
        }
    }

    pub fn read_ranges(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let non_empty_ranges = Vec::from_iter(ranges.iter().filter(|range| !range.is_empty()).cloned());
        let fetch_bytes = |range: Range<u64>| {
            let request = self.fetch_range(range);
            async { Ok(request.await?.bytes) }
        };
        let request = coalesce_ranges(&non_empty_ranges, fetch_bytes, MAX_COALESCED_GAP_BYTES);
        let mut fetched_buffers = self.run_request(request)?.into_iter();
        let mut buffers = Vec::with_capacity(ranges.len());
        for range in ranges {
            buffers.push(if range.is_empty() { Bytes::new() } else { fetched_buffers.next().unwrap_or_default() });
        }
        Ok(buffers)
    }

    pub fn delete_files(&self, urls: &[Url]) -> Result<()> {
        self.delete_paths(urls.iter().map(parse_path).collect::<Result<_>>()?)
    }

    /// Deletes every key below the path, including directory markers.
    pub fn delete_directory(&self) -> Result<()> {
        let paths =
            self.run_request(self.store.list(Some(&self.path)).map_ok(|metadata| metadata.location).try_collect())?;
        self.delete_paths(paths)
    }

    fn delete_paths(&self, paths: Vec<Path>) -> Result<()> {
        let (escaped_paths, plain_paths): (Vec<_>, Vec<_>) =
            paths.into_iter().partition(|path| is_escaped(path.as_ref()));
        let results = self.store.delete_stream(stream::iter(plain_paths).map(Ok).boxed());
        self.run_request(results.map(ignore_not_found).try_collect::<()>())?;
        // A store with real directories deletes a marker only after the markers below it, which are listed later.
        for path in escaped_paths.iter().rev() {
            let mut options = GetOptions { head: true, ..GetOptions::default() };
            options.extensions.insert(DeleteObject);
            self.run_request(async { ignore_not_found(self.store.get_opts(path, options).await) })?;
        }
        Ok(())
    }

    pub fn copy_to(&self, target: &Self) -> Result<()> {
        self.run_request(self.store.copy(&self.path, &target.path))
    }
}

fn ignore_not_found<T>(result: object_store::Result<T>) -> object_store::Result<()> {
    match result {
        Ok(_) | Err(object_store::Error::NotFound { .. }) => Ok(()),
        Err(error) => Err(error),
    }
}

fn parse_path(url: &Url) -> Result<Path> {
    Path::from_url_path(url.path()).map_err(|error| Error::invalid(format!("{}: {error}", display_url(url))))
}

pub(super) fn convert_metadata(name: &str, metadata: &object_store::ObjectMeta) -> ObjectMeta {
    let format_timestamp = || format!("{TIMESTAMP_VERSION_PREFIX}{}", metadata.last_modified);
    ObjectMeta {
        name: name.to_owned(),
        size: metadata.size,
        version: metadata.e_tag.clone().unwrap_or_else(format_timestamp),
        modified: metadata.last_modified.timestamp_millis(),
    }
}
