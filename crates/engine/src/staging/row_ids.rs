//! Row id files, which hold sorted row ids or sorted tuples of row ids.

use std::collections::BTreeSet;
use std::io::Write;
use std::ops::Range;

use cupel_common::Result;
use cupel_dedup::RowId;
use cupel_table::DataFile;
use serde::{Deserialize, Serialize};

use super::store::{StagedFile, Staging};

const ROW_ID_BYTES: u64 = size_of::<RowId>() as u64;

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Content {
    Staged(StagedFile),
    /// The coordinator has no shuffle service, so its row ids travel in the tasks.
    Inline(Vec<u8>),
}

/// A staged file of sorted row ids.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RowIdFile {
    content: Content,
    /// Pairs of a file index and the number of row ids that are stored under it, sorted by file index.
    pub counts_by_file: Vec<(u32, u64)>,
}

/// A part of a [`RowIdFile`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RowIdRange {
    content: Content,
    byte_range: Range<u64>,
}

/// A task over selected rows of data files.
#[derive(Default, Serialize, Deserialize)]
pub struct FileRows {
    /// Each data file with its file index.
    pub files: Vec<(u32, DataFile)>,
    pub row_ids: Vec<RowIdRange>,
}

impl RowIdFile {
    /// For a few row ids. Returns `None` if there are none.
    pub fn create_inline(row_ids: &BTreeSet<RowId>) -> Option<Self> {
        let tuples = Vec::from_iter(row_ids.iter().map(|&row_id| [row_id]));
        let content = Content::Inline(bytemuck::cast_slice(tuples.as_flattened()).to_vec());
        (!tuples.is_empty()).then(|| Self::new(content, &tuples))
    }

    fn new<const N: usize>(content: Content, sorted_tuples: &[[RowId; N]]) -> Self {
        let counts_by_file = sorted_tuples
            .chunk_by(|left, right| left[0].file_index() == right[0].file_index())
            .map(|group| (group[0][0].file_index(), (group.len() * N) as u64))
            .collect();
        Self { content, counts_by_file }
    }

    /// Returns the non-empty parts of `files` that hold the row ids with a file index in `file_indexes`.
    pub fn find_ranges(files: &[Self], file_indexes: Range<u32>) -> Vec<RowIdRange> {
        let find_range = |file: &Self| RowIdRange {
            content: file.content.clone(),
            byte_range: file.compute_offset(file_indexes.start)..file.compute_offset(file_indexes.end),
        };
        files.iter().map(find_range).filter(|range| !range.byte_range.is_empty()).collect()
    }

    /// Returns the byte offset of the first row id whose file index is at least `file_index`.
    fn compute_offset(&self, file_index: u32) -> u64 {
        let preceding_counts = self.counts_by_file.iter().take_while(|(index, _)| *index < file_index);
        preceding_counts.map(|(_, count)| count * ROW_ID_BYTES).sum()
    }
}

/// Sorted row ids in memory.
pub struct RowIdSet(Vec<RowId>);

impl RowIdSet {
    /// Returns the row numbers of the row ids with `file_index`, in ascending order.
    pub fn list_rows(&self, file_index: u32) -> Vec<u64> {
        let start = self.0.partition_point(|row_id| row_id.file_index() < file_index);
        let row_ids = self.0[start..].iter().take_while(|row_id| row_id.file_index() == file_index);
        row_ids.map(|row_id| row_id.row_index().into()).collect()
    }
}

impl Staging {
    /// Sorts and writes `row_ids`. Returns `None` if there are none.
    pub fn write_row_ids(&self, row_ids: Vec<RowId>) -> Result<Option<RowIdFile>> {
        self.write_row_id_tuples::<1>(bytemuck::cast_vec(row_ids))
    }

    /// Sorts and writes `tuples`, each under the file index of its first row id. Returns `None` if there are none.
    pub fn write_row_id_tuples<const N: usize>(&self, mut tuples: Vec<[RowId; N]>) -> Result<Option<RowIdFile>> {
        if tuples.is_empty() {
            return Ok(None);
        }
        tuples.sort_unstable();
        let (file, mut writer) = self.create_file()?;
        writer.write_all(bytemuck::cast_slice(tuples.as_flattened()))?;
        writer.finish()?;
        Ok(Some(RowIdFile::new(Content::Staged(file), &tuples)))
    }

    pub fn read_row_ids(&self, ranges: &[RowIdRange]) -> Result<RowIdSet> {
        Ok(RowIdSet(self.read_row_id_tuples::<1>(ranges)?.into_flattened()))
    }

    /// Returns the tuples in `ranges`, sorted.
    pub fn read_row_id_tuples<const N: usize>(&self, ranges: &[RowIdRange]) -> Result<Vec<[RowId; N]>> {
        let read_range = |RowIdRange { content, byte_range }: &RowIdRange| match content {
            Content::Staged(file) => self.read_range(file, byte_range.clone()),
            Content::Inline(bytes) => Ok(bytes[byte_range.start as usize..byte_range.end as usize].to_vec().into()),
        };
        let buffers = self.read_each(ranges, read_range)?;
        let row_ids: Vec<RowId> = buffers.iter().flat_map(|buffer| bytemuck::pod_collect_to_vec(buffer)).collect();
        let mut tuples = row_ids.as_chunks().0.to_vec();
        // Each range is already sorted, and the stable sort merges sorted runs.
        tuples.sort();
        Ok(tuples)
    }
}
