//! Downloads the start of several data files at once, so that a task does not wait for each request in turn.

use std::ops::Range;

use cupel_common::{Context, Result};
use cupel_storage::{display_url, is_local, try_par_map};

use super::chunk_reader::ObjectChunkReader;
use super::table_reader::{DataFileReader, ScanRange};
use crate::data_file::DataFile;

const FILES_PER_DOWNLOAD: usize = 16;
/// The size of the column chunks that are downloaded before a file's first batch is decoded.
pub(super) const INITIAL_PREFETCH_BYTES: u64 = 1 << 20;

/// A file, and the [`ScanRange::bytes`] that will be read of it.
type FileRange<'a> = (&'a DataFile, Range<u64>);

impl DataFileReader<'_> {
    /// Yields `files`. The caller should read each with this reader before it takes the next.
    pub fn read_ahead<'f>(&self, files: &'f [DataFile]) -> impl Iterator<Item = Result<&'f DataFile>> {
        self.read_ahead_ranges(files, |file| Some((file, ScanRange::ALL.bytes)))
    }

    /// Like [`Self::read_ahead`]. `get_range` returns what the caller will read for an item.
    pub fn read_ahead_ranges<'i, T>(
        &self,
        items: &'i [T],
        get_range: impl Fn(&'i T) -> Option<FileRange<'i>>,
    ) -> impl Iterator<Item = Result<&'i T>> {
        items.iter().enumerate().map(move |(index, item)| {
            if index.is_multiple_of(FILES_PER_DOWNLOAD) && !is_local(&self.descriptor.url) {
                self.prefetch_files(items[index..].iter().take(FILES_PER_DOWNLOAD).filter_map(&get_range).collect())?;
            }
            Ok(item)
        })
    }

    fn prefetch_files(&self, mut ranges: Vec<FileRange<'_>>) -> Result<()> {
        ranges.dedup_by(|(later, _), (earlier, _)| later.path == earlier.path);
        self.lock_prefetched_files().clear();
        let readers = try_par_map(&ranges, |(file, bytes)| Ok((file.path.clone(), self.prefetch_file(file, bytes)?)))?;
        self.lock_prefetched_files().extend(readers);
        Ok(())
    }

    fn prefetch_file(&self, file: &DataFile, bytes: &Range<u64>) -> Result<ObjectChunkReader> {
        let url = file.resolve_url(&self.descriptor.url)?;
        let mut parquet = self.open_file(file, &url, false)?;
        let (file_columns, _) = self.find_file_columns(&parquet);
        let row_groups = parquet.list_row_groups().enumerate().filter(|(_, (_, offset))| bytes.contains(offset));
        let indexes = Vec::from_iter(row_groups.map(|(index, _)| index));
        parquet.prefetch_row_groups(indexes, &file_columns, INITIAL_PREFETCH_BYTES).context(display_url(&url))?;
        Ok(parquet.chunk_reader)
    }
}
