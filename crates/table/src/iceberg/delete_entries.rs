//! Plans the manifest entries that give a data file its deleted rows.

use cupel_common::{Error, Result};

use super::deletes::find_referenced_location;
use super::location::TableLocation;
use super::manifest::{Content, ContentFile};
use crate::data_file::DataFile;
use crate::delete_file::{DeleteContent, DeleteFile, DeleteFiles, FILE_PATH_FIELD_ID};

#[derive(Default)]
pub struct DeleteChanges<'a> {
    pub added: Vec<ContentFile>,
    /// Each applies to one data file only.
    pub removed: Vec<&'a ContentFile>,
}

impl<'a> DeleteChanges<'a> {
    /// Adds the changes after which the entry `data`, to which `current_deletes` apply, has the deleted rows of `file`.
    pub fn add_file(
        &mut self,
        location: &TableLocation,
        file: &DataFile,
        data: &ContentFile,
        mut current_deletes: Vec<&'a ContentFile>,
    ) -> Result<()> {
        let parse_reference = |reference| serde_json::from_str::<DeleteFiles>(reference).map(|deletes| deletes.files);
        let delete_files = file.deleted_rows.as_ref().map(|rows| parse_reference(&rows.reference)).transpose()?;
        for delete_file in delete_files.into_iter().flatten() {
            let has_path = |current: &&ContentFile| {
                location.to_file_path(&current.location).is_ok_and(|path| path == delete_file.path)
            };
            match current_deletes.iter().position(has_path) {
                Some(index) => _ = current_deletes.swap_remove(index),
                None => self.added.push(create_delete_entry(location, &delete_file, data)?),
            }
        }
        current_deletes.retain(|current| {
            current.content == Content::PositionDeletes && find_referenced_location(current).is_some()
        });
        self.removed.extend(current_deletes);
        Ok(())
    }
}

fn create_delete_entry(location: &TableLocation, file: &DeleteFile, data: &ContentFile) -> Result<ContentFile> {
    let (format, row_count, range) = match file.content {
        DeleteContent::Positions { row_count } => ("PARQUET", row_count, None),
        DeleteContent::DeletionVector { offset, length, row_count } => {
            ("PUFFIN", row_count, Some((offset as i64, length as i64)))
        }
        DeleteContent::Equality(_) => {
            return Err(Error::invalid(format!(
                "{} can't be restored, because it had equality deletes",
                data.location
            )));
        }
    };
    // A manifest of format version 2 may be read without `referenced_data_file`.
    let bounds = Vec::from_iter(range.is_none().then(|| (FILE_PATH_FIELD_ID as i32, data.location.as_bytes().into())));
    Ok(ContentFile {
        content: Content::PositionDeletes,
        location: location.format_data_location(&file.path),
        format: format.to_owned(),
        spec_id: data.spec_id,
        partition: data.partition.clone(),
        record_count: row_count as i64,
        size: file.size as i64,
        lower_bounds: bounds.clone(),
        upper_bounds: bounds,
        referenced_data_file: Some(data.location.clone()),
        content_offset: range.map(|(offset, _)| offset),
        content_size: range.map(|(_, length)| length),
        ..ContentFile::default()
    })
}
