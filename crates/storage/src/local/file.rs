//! Reads a local file.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use cupel_common::{Error, Result};
use rustix::buffer::spare_capacity;
use rustix::io::{pread, retry_on_intr};
use tokio_util::sync::CancellationToken;

use super::metadata::format_version;
use super::path::LocalPath;
use crate::error::check_not_cancelled;

#[cfg(target_os = "linux")]
const MIN_CONCURRENT_RANGES: usize = 8;
/// A longer read is dominated by its transfer, and not by the disk's latency.
#[cfg(target_os = "linux")]
const MAX_RANDOM_READ_BYTES: u64 = 64 << 10;

pub struct LocalFile {
    file: File,
    path: LocalPath,
}

impl LocalFile {
    pub fn open(path: LocalPath) -> Result<Self> {
        Ok(Self { file: path.map_error(File::open(&path.0))?, path })
    }

    pub fn get_version(&self) -> Result<String> {
        Ok(format_version(&self.path.map_error(self.file.metadata())?))
    }

    /// After the first miss of the page cache, the disk gets all remaining ranges at once, and not one at a time.
    pub fn read_ranges(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let mut buffers = Vec::with_capacity(ranges.len());
        #[cfg(target_os = "linux")]
        if ranges.len() >= MIN_CONCURRENT_RANGES {
            for range in ranges {
                match range.end - range.start {
                    ..=MAX_RANDOM_READ_BYTES => match self.read_cached_range(range) {
                        Some(bytes) => buffers.push(bytes),
                        None => break,
                    },
                    _ => buffers.push(self.read_range(range.clone())?),
                }
            }
            for range in &ranges[buffers.len()..] {
                if let Some(length) = std::num::NonZero::new(range.end - range.start) {
                    let _ = rustix::fs::fadvise(&self.file, range.start, Some(length), rustix::fs::Advice::WillNeed);
                }
            }
        }
        for range in &ranges[buffers.len()..] {
            buffers.push(self.read_range(range.clone())?);
        }
        Ok(buffers)
    }

    /// Returns `None` instead of waiting for the disk, and after any error.
    #[cfg(target_os = "linux")]
    fn read_cached_range(&self, range: &Range<u64>) -> Option<Bytes> {
        use rustix::io::{IoSliceMut, ReadWriteFlags, preadv2};
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let byte_count = preadv2(&self.file, &mut [IoSliceMut::new(&mut bytes)], range.start, ReadWriteFlags::NOWAIT);
        (byte_count == Ok(bytes.len())).then(|| bytes.into())
    }

    fn read_range(&self, range: Range<u64>) -> Result<Bytes> {
        let length = (range.end - range.start) as usize;
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            let offset = range.start + bytes.len() as u64;
            // Unlike `read_exact_at`, this needs no zeroed buffer.
            let result = retry_on_intr(|| pread(&self.file, spare_capacity(&mut bytes), offset));
            if self.path.map_error(result.map_err(io::Error::from))? == 0 {
                let path = self.path.0.display();
                return Err(Error::corrupt(format!("{path} is truncated: expected at least {} bytes", range.end)));
            }
        }
        bytes.truncate(length);
        Ok(bytes.into())
    }
}

/// A sequential reader with its own position, so that several can share one file.
pub struct LocalReader {
    source: Arc<LocalFile>,
    position: u64,
    cancellation: CancellationToken,
}

impl LocalReader {
    pub fn new(source: Arc<LocalFile>, position: u64, cancellation: CancellationToken) -> Self {
        Self { source, position, cancellation }
    }
}

impl Read for LocalReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        check_not_cancelled(&self.cancellation)?;
        let byte_count = self.source.path.map_error(self.source.file.read_at(buffer, self.position))?;
        self.position += byte_count as u64;
        Ok(byte_count)
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use rustix::fs::{Advice, fadvise};

    use super::*;
    use crate::TempDirectory;

    #[test]
    fn ranges_are_read_whether_or_not_they_are_cached() {
        let directory = TempDirectory::create().unwrap();
        let path = directory.path().join("file");
        let content = Vec::from_iter((0..4_000_000u32).map(|index| (index % 251) as u8));
        std::fs::write(&path, &content).unwrap();
        let file = LocalFile::open(LocalPath(path)).unwrap();
        file.file.sync_all().unwrap();
        let mut ranges = Vec::from_iter((0..30).map(|index| index * 100_000..index * 100_000 + index * index * 100));
        for evicted_start in [0, 2 << 20, 4 << 20] {
            fadvise(&file.file, evicted_start, None, Advice::DontNeed).unwrap();
            let expected = ranges.iter().map(|range| &content[range.start as usize..range.end as usize]);
            assert!(file.read_ranges(&ranges).unwrap().iter().eq(expected));
        }
        ranges.insert(0, 3_999_999..4_000_001);
        assert!(file.read_ranges(&ranges).unwrap_err().message.contains("is truncated"));
    }
}
