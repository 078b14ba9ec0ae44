//! Finds the delete files that apply to a data file.

use std::collections::HashMap;

use cupel_common::{Error, Result};

use super::manifest::{Content, ContentFile, Entry};
use super::spec::PartitionTuple;
use super::state::TableState;
use crate::data_file::DeletedRows;
use crate::delete_file::{DeleteContent, DeleteFile, DeleteFiles, FILE_PATH_FIELD_ID};

/// The live delete files of a snapshot, by their scope.
#[derive(Default)]
pub struct DeleteIndex<'a> {
    by_data_location: HashMap<&'a [u8], Vec<&'a Entry>>,
    by_partition: HashMap<(i32, &'a PartitionTuple), Vec<&'a Entry>>,
    /// Equality deletes with an unpartitioned spec apply to every partition.
    global: Vec<&'a Entry>,
}

fn is_deletion_vector(file: &ContentFile) -> bool {
    file.format.eq_ignore_ascii_case("puffin")
}

/// Returns the location of the only data file that `file` deletes rows from, if its entry tells.
pub fn find_referenced_location(file: &ContentFile) -> Option<&[u8]> {
    let bounds = file.get_bounds(FILE_PATH_FIELD_ID).filter(|(lower, upper)| lower == upper);
    file.referenced_data_file.as_ref().map(String::as_bytes).or(bounds.map(|(lower, _)| lower))
}

/// Fails unless `file` is Parquet without encryption.
pub fn check_file_format(file: &ContentFile) -> Result<()> {
    if file.key_metadata.is_some() {
        return Err(Error::invalid(format!("{} is encrypted, which Cupel can't read", file.location)));
    }
    if !file.format.eq_ignore_ascii_case("parquet") {
        let ContentFile { location, format, .. } = file;
        return Err(Error::invalid(format!("{location} has the format {format}, and Cupel reads only Parquet")));
    }
    Ok(())
}

impl<'a> DeleteIndex<'a> {
    /// `entries` are live. Those of data files are ignored.
    pub fn new(state: &TableState, entries: &'a [Entry]) -> Result<Self> {
        let mut index = Self::default();
        for entry in entries {
            let file = &*entry.file;
            let scope = match (file.content, find_referenced_location(file)) {
                (Content::Data, _) => continue,
                (Content::PositionDeletes, Some(location)) => index.by_data_location.entry(location).or_default(),
                (Content::EqualityDeletes, _) if state.get_spec(file.spec_id)?.is_unpartitioned() => &mut index.global,
                _ => index.by_partition.entry((file.spec_id, &file.partition)).or_default(),
            };
            scope.push(entry);
        }
        Ok(index)
    }

    pub fn list_deletes(&self, data: &Entry) -> Vec<&'a ContentFile> {
        let of_file = self.by_data_location.get(data.file.location.as_bytes());
        let of_partition = self.by_partition.get(&(data.file.spec_id, &data.file.partition));
        // A commit's equality deletes spare its own data files, which is how an upsert is written.
        let applies = |delete: &&&Entry| match delete.file.content {
            Content::EqualityDeletes => delete.sequence_number > data.sequence_number,
            _ => delete.sequence_number >= data.sequence_number,
        };
        let candidates = of_file.into_iter().chain(of_partition).flatten().chain(&self.global);
        let mut deletes = Vec::from_iter(candidates.filter(applies).map(|delete| &*delete.file));
        // A deletion vector includes the positions of all earlier delete files.
        if deletes.iter().any(|file| is_deletion_vector(file)) {
            deletes.retain(|file| is_deletion_vector(file) || file.content == Content::EqualityDeletes);
        }
        deletes.sort_unstable_by(|left, right| left.identity().cmp(&right.identity()));
        deletes
    }

    pub fn find_deleted_rows(&self, state: &TableState, data: &Entry) -> Result<Option<DeletedRows>> {
        let deletes = self.list_deletes(data);
        let count = match deletes[..] {
            [] => return Ok(None),
            [file] if file.content == Content::PositionDeletes && find_referenced_location(file).is_some() => {
                Some(file.record_count as u64)
            }
            _ => None,
        };
        let files = deletes.into_iter().map(|file| describe_delete_file(state, file)).collect::<Result<_>>()?;
        Ok(Some(DeleteFiles { data_location: data.file.location.clone(), files }.to_deleted_rows(count)))
    }
}

fn describe_delete_file(state: &TableState, file: &ContentFile) -> Result<DeleteFile> {
    let location = &file.location;
    let content = if is_deletion_vector(file) {
        let (Some(offset), Some(length), Some(_)) =
            (file.content_offset, file.content_size, &file.referenced_data_file)
        else {
            return Err(Error::corrupt(format!("the deletion vector in {location} has no range or no data file")));
        };
        DeleteContent::DeletionVector {
            offset: offset as u64,
            length: length as u64,
            row_count: file.record_count as u64,
        }
    } else if file.content == Content::PositionDeletes {
        check_file_format(file)?;
        DeleteContent::Positions { row_count: file.record_count as u64 }
    } else {
        check_file_format(file)?;
        let fields: Option<Vec<_>> = file.equality_ids.iter().map(|&id| state.find_column(id.into())).collect();
        DeleteContent::Equality(fields.filter(|fields| !fields.is_empty()).ok_or_else(|| {
            let ids = &file.equality_ids;
            Error::invalid(format!("{location} deletes by the fields {ids:?}, and Cupel needs top-level columns"))
        })?)
    };
    Ok(DeleteFile { path: state.location.to_file_path(location)?, size: file.size as u64, content })
}
