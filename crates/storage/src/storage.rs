//! Dispatches each operation to the local disk or to an object store.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, slice};

use bytes::Bytes;
use cupel_common::{Error, ErrorKind, Result};
use object_store::ObjectStore;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use url::{Position, Url};

use crate::cache::DiskCache;
use crate::connect::{build_store, is_azure};
use crate::credential_scope::CredentialScope;
use crate::error::{check_not_cancelled, not_found_as_none};
use crate::local::{LocalOutput, LocalPath, PublishMode, sync_path};
use crate::object_meta::{ListFilter, ObjectMeta, ObjectVersion};
use crate::parallel::try_par_map;
use crate::reader::ObjectReader;
use crate::remote::{RemotePath, Upload};
use crate::roots::AllowedRoots;
use crate::urls::{is_local, join_url};
use crate::writer::{ObjectWriter, Output};

#[derive(Clone)]
pub struct Storage {
    runtime: Handle,
    /// The clients, by scheme and bucket.
    stores: Arc<Mutex<HashMap<String, Arc<dyn ObjectStore>>>>,
    cancellation: CancellationToken,
    roots: AllowedRoots,
    credentials: CredentialScope,
    cache: Option<Arc<DiskCache>>,
    prefetched_objects: Arc<[(ObjectVersion, Bytes)]>,
}

enum Location {
    Local(LocalPath),
    Remote(RemotePath),
}

/// Calls a method that both variants of [`Location`] have.
macro_rules! dispatch {
    ($location:expr, $($call:tt)*) => {
        match $location {
            Location::Local(path) => path.$($call)*,
            Location::Remote(path) => path.$($call)*,
        }
    };
}

impl Storage {
    /// Requests to object stores run on `runtime`. No method may be called from one of its async tasks.
    pub fn new(runtime: Handle) -> Self {
        Self {
            runtime,
            stores: Arc::default(),
            cancellation: CancellationToken::new(),
            roots: AllowedRoots::default(),
            credentials: CredentialScope::default(),
            cache: None,
            prefetched_objects: Arc::default(),
        }
    }

    /// Uses `store` for `bucket_url`, such as `s3://lake`, instead of a client that is built from the environment.
    pub fn register_object_store(&self, bucket_url: &str, store: Arc<dyn ObjectStore>) {
        self.stores.lock().expect("the lock is not poisoned").insert(bucket_url.to_owned(), store);
    }

    /// Returns a handle to the same stores, whose operations fail once `cancellation` is cancelled.
    pub fn with_cancellation(&self, cancellation: CancellationToken) -> Self {
        Self { cancellation, ..self.clone() }
    }

    /// Returns a handle to the same stores, which rejects every URL outside `roots`.
    pub fn with_allowed_roots(&self, roots: AllowedRoots) -> Self {
        Self { roots, ..self.clone() }
    }

    /// Returns a handle to the same stores, which prefers `credentials` to those of the environment.
    pub fn with_credentials(&self, credentials: CredentialScope) -> Self {
        Self { credentials, ..self.clone() }
    }

    pub fn credentials(&self) -> &CredentialScope {
        &self.credentials
    }

    /// Returns a handle to the same stores, whose [`Self::open_cached`] uses `cache`.
    pub fn with_cache(&self, cache: Option<DiskCache>) -> Self {
        Self { cache: cache.map(Arc::new), ..self.clone() }
    }

    /// Downloads `objects` concurrently, and returns a handle whose [`Self::open`] reads them from memory. An object
    /// that is missing or has changed is left for its reader to report.
    pub fn with_prefetched_objects(&self, objects: &[ObjectVersion]) -> Result<Self> {
        let contents = try_par_map(objects, |object| {
            match self.open(&object.url, object.version.as_deref())?.read(0..object.size) {
                Ok(bytes) => Ok((bytes.len() as u64 == object.size).then(|| (object.clone(), bytes))),
                Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Corrupt) => Ok(None),
                Err(error) => Err(error),
            }
        })?;
        Ok(Self { prefetched_objects: contents.into_iter().flatten().collect(), ..self.clone() })
    }

    /// Returns whether files of `byte_count` in all would stay in the cache, beside others.
    pub fn can_cache(&self, byte_count: u64) -> bool {
        self.cache.as_ref().is_some_and(|cache| byte_count <= cache.max_bytes / 4 * 3)
    }

    pub fn allowed_roots(&self) -> &AllowedRoots {
        &self.roots
    }

    /// Awaits `future`, or drops it and fails when the job is cancelled.
    pub async fn run_until_cancelled<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        self.cancellation.run_until_cancelled(future).await.ok_or_else(Error::cancelled)
    }

    /// Blocks for `duration`, or until the job is cancelled.
    pub fn sleep(&self, duration: Duration) {
        self.runtime.block_on(self.cancellation.run_until_cancelled(async { tokio::time::sleep(duration).await }));
    }

    pub fn runtime(&self) -> &Handle {
        &self.runtime
    }

    pub fn get_object_store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        if let Some(store) = self.credentials.find_store(url)? {
            return Ok(store);
        }
        let mut stores = self.stores.lock().expect("the lock is not poisoned");
        let bucket_url = &url[..Position::BeforePath];
        if !stores.contains_key(bucket_url) {
            stores.insert(bucket_url.to_owned(), build_store(url, None)?);
        }
        Ok(stores[bucket_url].clone())
    }

    /// Fails if the job is cancelled or `url` is outside the allowed roots.
    fn resolve_location(&self, url: &Url) -> Result<Location> {
        check_not_cancelled(&self.cancellation)?;
        self.roots.check_allowed(url)?;
        if is_local(url) {
            return LocalPath::new(url).map(Location::Local);
        }
        let store = self.get_object_store(url)?;
        RemotePath::new(store, url, self.runtime.clone(), self.cancellation.clone()).map(Location::Remote)
    }

    pub fn get(&self, url: &Url) -> Result<Bytes> {
        dispatch!(self.resolve_location(url)?, get())
    }

    /// Returns the file's metadata with an empty `name`, or `None` if `url` is missing or is a directory.
    pub fn head(&self, url: &Url) -> Result<Option<ObjectMeta>> {
        not_found_as_none(dispatch!(self.resolve_location(url)?, head()))
    }

    /// Writes the file atomically: readers see all of `bytes` or none.
    pub fn put(&self, url: &Url, bytes: Bytes) -> Result<()> {
        dispatch!(self.resolve_location(url)?, put(bytes))
    }

    /// Creates the file unless it exists, and returns whether it contains `bytes` afterwards. Transient errors are
    /// retried. After an error, a request to an object store may still take effect.
    pub fn put_if_absent(&self, url: &Url, bytes: Bytes) -> Result<bool> {
        dispatch!(self.resolve_location(url)?, put_if_absent(bytes))
    }

    /// Opens a file for writing. It is complete only after [`ObjectWriter::finish`], which doesn't sync a local file.
    pub fn create(&self, url: &Url) -> Result<ObjectWriter> {
        let output: Box<dyn Output> = match self.resolve_location(url)? {
            Location::Local(path) => Box::new(LocalOutput::create(path)?),
            Location::Remote(path) => Box::new(Upload::new(path)),
        };
        Ok(ObjectWriter::new(output, self.cancellation.clone()))
    }

    /// Opens a file for reading. With a `version`, a read from an object store fails with `NotFound` once the object
    /// has changed. For a local file, call [`ObjectReader::has_version`] after reading.
    pub fn open(&self, url: &Url, version: Option<&str>) -> Result<ObjectReader> {
        let cancellation = self.cancellation.clone();
        let is_requested = |object: &ObjectVersion| object.url == *url && object.version.as_deref() == version;
        if let Some((_, bytes)) = self.prefetched_objects.iter().find(|(object, _)| is_requested(object)) {
            return Ok(ObjectReader::from_bytes(bytes.clone(), cancellation));
        }
        match self.resolve_location(url)? {
            Location::Local(path) => ObjectReader::open_local(path, cancellation),
            Location::Remote(path) => Ok(ObjectReader::open_remote(path.with_version(version), cancellation)),
        }
    }

    /// Like [`Self::open`], but reads an object through the cache. `key` has to identify its content, which is never
    /// checked against the store again.
    pub fn open_cached(&self, url: &Url, key: u128) -> Result<ObjectReader> {
        let object = self.open(url, None)?;
        let Some(cache) = self.cache.as_ref().filter(|_| !object.is_local()) else { return Ok(object) };
        // If the download or the disk fails, reading the object reports the store's error, or works.
        let path = cache.find_entry(key).or_else(|| cache.insert_entry(key, || object.create_stream(0..u64::MAX)).ok());
        let cached_file =
            path.and_then(|path| ObjectReader::open_local(LocalPath(path), self.cancellation.clone()).ok());
        Ok(cached_file.unwrap_or(object))
    }

    /// Forgets the cached object `key`, which has turned out to be invalid.
    pub fn evict_cached(&self, key: u128) {
        if let Some(cache) = &self.cache {
            cache.remove_entry(key);
        }
    }

    /// Deletes every cached object.
    pub fn clear_cache(&self) -> Result<()> {
        self.cache.iter().try_for_each(|cache| cache.clear()).map_err(Error::failed)
    }

    /// Clears the cache once for each `purge_id` of the pipeline that `pipeline_key` identifies.
    pub fn apply_purge(&self, pipeline_key: u128, purge_id: &str) -> Result<()> {
        self.cache.iter().try_for_each(|cache| cache.apply_purge(pipeline_key, purge_id)).map_err(Error::failed)
    }

    /// Lists the files below `directory` recursively and unordered, or returns `None` if it doesn't exist. A file is
    /// listed if `should_descend` accepts each segment of its relative path, with that segment's depth. An object
    /// store's directory markers are omitted.
    pub fn list(&self, directory: &Url, should_descend: &ListFilter<'_>) -> Result<Option<Vec<ObjectMeta>>> {
        self.list_after(directory, "", should_descend)
    }

    /// Like [`Self::list`], for the files whose relative path sorts after `start_after`. Its cost follows their count. In
    /// an object store, the result is `None` if there is no such file.
    pub fn list_after(
        &self,
        directory: &Url,
        start_after: &str,
        should_descend: &ListFilter<'_>,
    ) -> Result<Option<Vec<ObjectMeta>>> {
        not_found_as_none(dispatch!(self.resolve_location(directory)?, list(start_after, should_descend)))
    }

    /// Deletes the files with `names` in `directory`. A missing file is not an error.
    pub fn delete(&self, directory: &Url, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        let urls = Vec::from_iter(names.into_iter().map(|name| join_url(directory, name.as_ref())));
        if urls.is_empty() {
            return Ok(());
        }
        dispatch!(self.resolve_location(directory)?, delete_files(&urls))
    }

    pub fn delete_file(&self, url: &Url) -> Result<()> {
        dispatch!(self.resolve_location(url)?, delete_files(slice::from_ref(url)))
    }

    pub fn delete_directory(&self, directory: &Url) -> Result<()> {
        not_found_as_none(dispatch!(self.resolve_location(directory)?, delete_directory())).map(drop)
    }

    /// Like [`Self::delete`], and also removes the subdirectories of `directory` that become empty.
    pub fn delete_with_directories(&self, directory: &Url, names: &[String]) -> Result<()> {
        self.delete(directory, names)?;
        for (parent, _) in names.iter().filter_map(|name| name.rsplit_once('/')) {
            self.remove_empty_directories(&join_url(directory, parent), parent.matches('/').count());
        }
        Ok(())
    }

    /// Removes a local `directory` and up to `max_parent_count` of its ancestors. It stops at the first one that it
    /// can't remove, such as one that is not empty.
    pub fn remove_empty_directories(&self, directory: &Url, max_parent_count: usize) {
        let Some(path) = to_local_path(directory) else { return };
        for ancestor in path.ancestors().take(max_parent_count + 1) {
            if fs::remove_dir(ancestor).is_err() {
                break;
            }
        }
    }

    /// Copies a file. The copy is complete on return. Repeating it is safe while the source is unchanged: the target
    /// may already be committed, so readers never see it partly written.
    pub fn copy(&self, source_url: &Url, target_url: &Url) -> Result<()> {
        match (self.resolve_location(source_url)?, self.resolve_location(target_url)?) {
            (Location::Local(source), Location::Local(target)) => source.copy_to(&target),
            // Azure's Copy Blob can finish after its response, and the target is empty until then.
            (Location::Remote(source), Location::Remote(target))
                if source.shares_store(&target) && !is_azure(target_url) =>
            {
                source.copy_to(&target)
            }
            (_, Location::Local(target)) => {
                let mut reader = self.open_stream(source_url)?;
                target.publish(PublishMode::Overwrite, |file| io::copy(&mut reader, file).map(drop))
            }
            (_, Location::Remote(_)) => {
                let mut writer = self.create(target_url)?;
                io::copy(&mut self.open_stream(source_url)?, &mut writer)?;
                writer.finish().map(drop)
            }
        }
    }

    /// Returns a reader of the whole file.
    fn open_stream(&self, url: &Url) -> Result<Box<dyn Read + Send>> {
        let metadata = dispatch!(self.resolve_location(url)?, head())?;
        if metadata.size == 0 {
            // Object stores reject every range of an empty object.
            return Ok(Box::new(io::empty()));
        }
        Ok(self.open(url, Some(&metadata.version))?.create_stream(0..metadata.size))
    }

    /// Makes the local files among `urls`, which were written with [`Self::create`], and their ancestor directories
    /// durable. Concurrent syncs share the file system's journal commits.
    pub fn sync(&self, urls: &[Url]) -> Result<()> {
        let file_paths = Vec::from_iter(urls.iter().filter_map(to_local_path));
        let paths: BTreeSet<&Path> = file_paths.iter().flat_map(|path| path.ancestors()).collect();
        try_par_map(&Vec::from_iter(paths), |path| sync_path(path)).map(drop)
    }
}

fn to_local_path(url: &Url) -> Option<PathBuf> {
    if is_local(url) { url.to_file_path().ok() } else { None }
}
