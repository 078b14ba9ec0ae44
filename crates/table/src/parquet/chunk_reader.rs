//! Supplies the bytes of a stored object to the Parquet decoder.

use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use bytes::{Buf, Bytes};
use cupel_common::{Error, Result, catch_panic};
use cupel_storage::ObjectReader;
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};

/// The decoder reads only page headers through a stream.
const STREAM_BUFFER_BYTES: usize = 1024;

/// Reads a local file on demand. The ranges of a remote object are prefetched, so that they take few requests.
#[derive(Clone)]
pub struct ObjectChunkReader {
    object: ObjectReader,
    size: u64,
    /// Each buffer with its offset in the object.
    buffers: Vec<(u64, Bytes)>,
    /// The decoder converts a storage error to text, which must not be reported as a corrupt file.
    storage_error: Arc<OnceLock<Error>>,
    bytes_read: Arc<AtomicU64>,
}

impl ObjectChunkReader {
    pub fn new(object: ObjectReader, size: u64) -> Self {
        Self { object, size, buffers: Vec::new(), storage_error: Arc::default(), bytes_read: Arc::default() }
    }

    /// Makes this reader and its clones add the size of each read to `bytes_read`.
    pub fn with_byte_counter(self, bytes_read: Arc<AtomicU64>) -> Self {
        Self { bytes_read, ..self }
    }

    pub fn is_local(&self) -> bool {
        self.object.is_local()
    }

    /// Drops the buffers that end at or before `offset`.
    pub fn release_buffers(&mut self, offset: u64) {
        self.buffers.retain(|(start, bytes)| start + bytes.len() as u64 > offset);
    }

    /// Downloads those of `ranges` that are not buffered yet. Does nothing for a local file.
    pub fn prefetch_ranges(&mut self, ranges: &[Range<u64>]) -> Result<()> {
        if self.is_local() {
            return Ok(());
        }
        let missing_ranges = Vec::from_iter(ranges.iter().filter(|range| !self.is_buffered(range)).cloned());
        for range in &missing_ranges {
            self.check_bounds(range)?;
        }
        self.bytes_read.fetch_add(missing_ranges.iter().map(|range| range.end - range.start).sum(), Relaxed);
        let buffers = self.object.read_ranges(&missing_ranges)?;
        self.buffers.extend(missing_ranges.iter().map(|range| range.start).zip(buffers));
        Ok(())
    }

    /// Runs `decode`, which panics on some corrupt files. If it fails after a storage error, returns that error.
    pub fn run_decoder<T>(&self, decode: impl FnOnce() -> Result<T>) -> Result<T> {
        catch_panic(decode)
            .unwrap_or_else(|| Err(Error::corrupt("the Parquet data is corrupt")))
            .map_err(|error| self.storage_error.get().cloned().unwrap_or(error))
    }

    fn check_bounds(&self, range: &Range<u64>) -> Result<()> {
        if range.end > self.size {
            return Err(Error::corrupt(format!(
                "the Parquet footer points past the end of the file: to byte {} of {}",
                range.end, self.size
            )));
        }
        Ok(())
    }

    fn is_buffered(&self, range: &Range<u64>) -> bool {
        self.find_buffered_bytes(range.start).is_some_and(|bytes| bytes.len() as u64 >= range.end - range.start)
    }

    /// Returns the longest buffered slice that begins at the offset `start`.
    fn find_buffered_bytes(&self, start: u64) -> Option<Bytes> {
        self.buffers
            .iter()
            .filter(|(offset, bytes)| (*offset..offset + bytes.len() as u64).contains(&start))
            .map(|(offset, bytes)| bytes.slice((start - offset) as usize..))
            .max_by_key(Bytes::len)
    }

    fn record_storage_error(&self, error: Error) -> Error {
        let _ = self.storage_error.set(error.clone());
        error
    }
}

impl Length for ObjectChunkReader {
    fn len(&self) -> u64 {
        self.size
    }
}

impl ChunkReader for ObjectChunkReader {
    type T = Box<dyn Read>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        if let Some(bytes) = self.find_buffered_bytes(start) {
            return Ok(Box::new(bytes.reader()));
        }
        let stream = TrackedStream { inner: self.object.create_stream(start..start), chunk_reader: self.clone() };
        Ok(Box::new(BufReader::with_capacity(STREAM_BUFFER_BYTES, stream)))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        if let Some(bytes) = self.find_buffered_bytes(start).filter(|bytes| bytes.len() >= length) {
            return Ok(bytes.slice(..length));
        }
        let range = start..start.saturating_add(length as u64);
        self.bytes_read.fetch_add(length as u64, Relaxed);
        self.check_bounds(&range)
            .and_then(|()| self.object.read(range))
            .map_err(|error| ParquetError::External(Box::new(self.record_storage_error(error))))
    }
}

/// Reports the byte count and the errors of `inner` to `chunk_reader`.
struct TrackedStream {
    inner: Box<dyn Read + Send>,
    chunk_reader: ObjectChunkReader,
}

impl Read for TrackedStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let byte_count =
            self.inner.read(buffer).map_err(|error| self.chunk_reader.record_storage_error(error.into()))?;
        self.chunk_reader.bytes_read.fetch_add(byte_count as u64, Relaxed);
        Ok(byte_count)
    }
}
