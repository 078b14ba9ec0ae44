//! Creates and reads staged files, on this machine's disk or on another executor's.

use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::RecordBatch;
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamReader;
use bytes::{Buf, Bytes};
use cupel_common::fetch::BlockFetcher;
use cupel_common::{Error, ErrorKind, Result};
use cupel_storage::{ObjectReader, ObjectWriter, Storage, join_url, try_par_map};
use cupel_table::parquet::SpillDirectory;
use serde::{Deserialize, Serialize};
use url::Url;
use uuid::Uuid;

use super::shuffle_environment::ShuffleEnvironment;

/// A stream from another executor is fetched in pieces of this size.
const FETCH_BYTES: u64 = 8 << 20;
/// The bodies of IPC messages are larger, and bypass this buffer.
const IPC_BUFFER_BYTES: usize = 1024;

/// Where the tasks of a job stage their files.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum StagingArea {
    /// A local directory, which the coordinator shares with its embedded executors.
    Directory(Url),
    /// A directory with this id on each executor's own disk.
    Executors(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StagedFile {
    /// Random, so two attempts of a task never collide.
    id: u64,
    /// The shuffle service of the executor that has the file. `None` in a [`StagingArea::Directory`].
    pub address: Option<Arc<str>>,
}

/// One task's or the coordinator's access to a [`StagingArea`].
pub struct Staging {
    storage: Storage,
    /// `None` for the coordinator of a cluster, which only fetches.
    local_directory: Option<Url>,
    local_address: Option<Arc<str>>,
    fetcher: Option<Box<dyn BlockFetcher>>,
    /// `None` unless this is on an executor of a cluster.
    shuffle_environment: Option<ShuffleEnvironment>,
    has_created_file: AtomicBool,
}

impl Staging {
    fn new(storage: Storage) -> Self {
        Self {
            storage,
            local_directory: None,
            local_address: None,
            fetcher: None,
            shuffle_environment: None,
            has_created_file: AtomicBool::new(false),
        }
    }

    pub fn for_directory(storage: Storage, directory: Url) -> Self {
        Self { local_directory: Some(directory), ..Self::new(storage) }
    }

    /// The shuffle service at the address of `environment` has to serve the files in `directory`.
    pub fn for_executor(
        storage: Storage,
        directory: Url,
        environment: ShuffleEnvironment,
        fetcher: Box<dyn BlockFetcher>,
    ) -> Self {
        Self {
            local_address: environment.address.map(|address| address.to_string().into()),
            fetcher: Some(fetcher),
            shuffle_environment: Some(environment),
            ..Self::for_directory(storage, directory)
        }
    }

    pub fn for_coordinator(storage: Storage, fetcher: Box<dyn BlockFetcher>) -> Self {
        Self { fetcher: Some(fetcher), ..Self::new(storage) }
    }

    /// The caller is assumed to create files there.
    pub(crate) fn open_shuffle_environment(&self) -> Result<ShuffleEnvironment> {
        self.has_created_file.store(true, Relaxed);
        if let Some(environment) = &self.shuffle_environment {
            return Ok(environment.clone());
        }
        let work_directory = self.local_directory.as_ref().and_then(|directory| directory.to_file_path().ok());
        let work_directory = work_directory.ok_or_else(|| Error::failed("the staging area has no local directory"))?;
        Ok(ShuffleEnvironment { work_directory, job_id: "shuffle".to_owned(), ..ShuffleEnvironment::default() })
    }

    /// Returns the directory for files that a task deletes before it ends.
    pub fn get_spill_directory(&self) -> Option<SpillDirectory> {
        Some(SpillDirectory { storage: self.storage.clone(), url: self.local_directory.clone()? })
    }

    /// Whether a file was created that only this executor has.
    pub fn has_executor_files(&self) -> bool {
        self.local_address.is_some() && self.has_created_file.load(Relaxed)
    }

    pub fn is_readable(&self, file: &StagedFile) -> bool {
        self.read_range(file, 0..1).is_ok()
    }

    pub(crate) fn create_file(&self) -> Result<(StagedFile, ObjectWriter)> {
        let (high_bits, low_bits) = Uuid::new_v4().as_u64_pair();
        let file = StagedFile { id: high_bits ^ low_bits, address: self.local_address.clone() };
        let writer = self.storage.create(&self.resolve_local_url(&file)?)?;
        self.has_created_file.store(true, Relaxed);
        Ok((file, writer))
    }

    /// Calls `read` for each of `items`: concurrently if it may have to fetch, and otherwise in order.
    pub(super) fn read_each<T: Sync, R: Send>(
        &self,
        items: &[T],
        read: impl Fn(&T) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        if self.fetcher.is_some() { try_par_map(items, read) } else { items.iter().map(read).collect() }
    }

    pub(crate) fn read_range(&self, file: &StagedFile, range: Range<u64>) -> Result<Bytes> {
        Ok(self.read_ranges(file, &[range])?.remove(0))
    }

    pub(super) fn read_ranges(&self, file: &StagedFile, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let Some((fetcher, address)) = self.find_remote_owner(file) else {
            return self.open_local_file(file)?.read_ranges(ranges);
        };
        let requested_ranges = Vec::from_iter(ranges.iter().filter(|range| !range.is_empty()).cloned());
        let mut bytes = Bytes::new();
        if !requested_ranges.is_empty() {
            let fetch = self.storage.run_until_cancelled(fetcher.fetch_ranges(address, file.id, &requested_ranges));
            bytes = self.storage.runtime().block_on(fetch)??.into();
        }
        Ok(ranges.iter().map(|range| bytes.split_to((range.end - range.start) as usize)).collect())
    }

    /// Reads the Arrow IPC stream at `range` of `file`.
    pub(super) fn read_batches<'a>(
        &'a self,
        file: &'a StagedFile,
        range: Range<u64>,
    ) -> Result<impl Iterator<Item = Result<RecordBatch, ArrowError>>> {
        let reader =
            StreamReader::try_new(BufReader::with_capacity(IPC_BUFFER_BYTES, self.open_stream(file, range)?), None)?;
        // SAFETY: a task of this job wrote the stream from valid arrays, and staged files are never modified.
        Ok(unsafe { reader.with_skip_validation(true) })
    }

    pub(crate) fn open_stream<'a>(&'a self, file: &'a StagedFile, range: Range<u64>) -> Result<Box<dyn Read + 'a>> {
        if self.find_remote_owner(file).is_some() {
            return Ok(Box::new(RemoteStream { staging: self, file, unfetched_range: range, buffer: Bytes::new() }));
        }
        let length = range.end - range.start;
        Ok(Box::new(self.open_local_file(file)?.create_stream(range).take(length)))
    }

    fn find_remote_owner<'a>(&'a self, file: &'a StagedFile) -> Option<(&'a dyn BlockFetcher, &'a str)> {
        self.fetcher.as_deref().zip(file.address.as_deref()).filter(|_| file.address != self.local_address)
    }

    fn open_local_file(&self, file: &StagedFile) -> Result<ObjectReader> {
        match self.storage.open(&self.resolve_local_url(file)?, None) {
            // An executor deletes its files when it loses its scheduler.
            Err(error) if error.kind == ErrorKind::NotFound && file.address.is_some() => {
                Err(Error::new(ErrorKind::FetchFailed, error))
            }
            result => result,
        }
    }

    fn resolve_local_url(&self, file: &StagedFile) -> Result<Url> {
        let directory = self.local_directory.as_ref();
        let directory = directory.ok_or_else(|| Error::failed("a cluster's coordinator has no staging directory"))?;
        // Ballista's shuffle service serves only files with such names.
        Ok(join_url(directory, &format!("data-{}.arrow", file.id)))
    }
}

struct RemoteStream<'a> {
    staging: &'a Staging,
    file: &'a StagedFile,
    unfetched_range: Range<u64>,
    buffer: Bytes,
}

impl Read for RemoteStream<'_> {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        if self.buffer.is_empty() {
            let Range { start, end } = self.unfetched_range;
            let piece_end = end.min(start + FETCH_BYTES);
            self.buffer = self.staging.read_range(self.file, start..piece_end)?;
            self.unfetched_range.start = piece_end;
        }
        (&mut self.buffer).reader().read(output)
    }
}
