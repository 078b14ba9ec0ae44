//! Deletion vectors, which list the deleted rows of a data file.

use cupel_common::{Error, Result};
use cupel_storage::{Storage, add_trailing_slash};
use delta_kernel::Engine;
use delta_kernel::actions::deletion_vector::DeletionVectorDescriptor;
use serde::{Deserialize, Serialize};
use serde_json::json;
use url::Url;
use uuid::Uuid;

use super::kernel::{create_engine, map_kernel_error};
use crate::data_file::DeletedRows;

/// The storage type of a vector that is named by an absolute URL.
const ABSOLUTE_PATH_STORAGE: &str = "p";
/// The storage type of a vector that is named by an optional directory and a UUID in Z85.
const RELATIVE_PATH_STORAGE: &str = "u";
const ENCODED_UUID_LENGTH: usize = 20;
pub const VECTOR_FILE_PREFIX: &str = "deletion_vector_";

pub fn format_vector_file_name(file_id: Uuid) -> String {
    format!("{VECTOR_FILE_PREFIX}{file_id}.bin")
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeletionVector {
    pub storage_type: String,
    pub path_or_inline_dv: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub offset: Option<i32>,
    pub size_in_bytes: i32,
    pub cardinality: i64,
}

impl DeletionVector {
    pub fn in_file(file_id: Uuid, offset: i32, size_in_bytes: i32, row_count: u64) -> Self {
        Self {
            storage_type: RELATIVE_PATH_STORAGE.to_owned(),
            path_or_inline_dv: z85::encode(file_id.as_bytes()),
            offset: Some(offset),
            size_in_bytes,
            cardinality: row_count as i64,
        }
    }

    /// Returns `None` if the vector is stored in the log.
    pub fn get_file_name(&self) -> Result<Option<String>> {
        let path = &self.path_or_inline_dv;
        let decode_id = || {
            let encoded_id = path.get(path.len().checked_sub(ENCODED_UUID_LENGTH)?..)?;
            Uuid::from_slice(&z85::decode(encoded_id).ok()?).ok()
        };
        match self.storage_type.as_str() {
            ABSOLUTE_PATH_STORAGE => Ok(path.rsplit('/').next().map(str::to_owned)),
            RELATIVE_PATH_STORAGE => match decode_id() {
                Some(file_id) => Ok(Some(format_vector_file_name(file_id))),
                None => Err(Error::corrupt(format!("the deletion vector `{path}` has no UUID"))),
            },
            _ => Ok(None),
        }
    }

    pub fn parse(deleted_rows: &DeletedRows) -> Result<Self> {
        Ok(serde_json::from_str(&deleted_rows.reference)?)
    }

    pub fn to_deleted_rows(&self) -> DeletedRows {
        DeletedRows { count: Some(self.cardinality as u64), reference: json!(self).to_string() }
    }
}

pub fn read_deletion_vector(storage: &Storage, table_url: &Url, deleted_rows: &DeletedRows) -> Result<Vec<u64>> {
    let vector = DeletionVector::parse(deleted_rows)?;
    if vector.storage_type == ABSOLUTE_PATH_STORAGE {
        storage.allowed_roots().check_allowed(&Url::parse(&vector.path_or_inline_dv).map_err(Error::failed)?)?;
    }
    let storage_handler = create_engine(storage, table_url)?.storage_handler();
    let read_row_numbers = || {
        let descriptor = DeletionVectorDescriptor::try_new(
            vector.storage_type.parse()?,
            &vector.path_or_inline_dv,
            vector.offset,
            vector.size_in_bytes,
            vector.cardinality,
        )?;
        descriptor.row_indexes(storage_handler, &add_trailing_slash(table_url))
    };
    read_row_numbers().map_err(|error| map_kernel_error(table_url, error))
}
