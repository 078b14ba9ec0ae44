//! The kinds of delete files, and what `DeletedRows::reference` holds for a data file of an Iceberg table.

use std::collections::BTreeMap;

use cupel_common::schema::Field;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::data_file::DeletedRows;

/// The ids of the two columns of a position delete file.
pub const FILE_PATH_FIELD_ID: i64 = 2_147_483_546;
pub const POSITION_FIELD_ID: i64 = 2_147_483_545;

/// Starts a serialized deletion vector, in Delta and in Iceberg.
pub const DELETION_VECTOR_MAGIC: [u8; 4] = [0xD1, 0xD3, 0x39, 0x64];

/// The delete files that apply to one data file.
#[derive(Serialize, Deserialize)]
pub struct DeleteFiles {
    /// The data file's path, spelled as its manifest and its position deletes spell it.
    pub data_location: String,
    pub files: Vec<DeleteFile>,
}

#[derive(Serialize, Deserialize)]
pub struct DeleteFile {
    /// In the form of `DataFile::path`.
    pub path: String,
    pub size: u64,
    pub content: DeleteContent,
}

#[derive(Serialize, Deserialize)]
pub enum DeleteContent {
    /// A Parquet file of paths and row numbers.
    Positions { row_count: u64 },
    /// A bitmap of row numbers, in a range of a Puffin file.
    DeletionVector { offset: u64, length: u64, row_count: u64 },
    /// A Parquet file of values for these top-level fields, which the table may since have dropped.
    Equality(Vec<Field>),
}

impl DeleteFiles {
    pub fn to_deleted_rows(&self, count: Option<u64>) -> DeletedRows {
        DeletedRows { count, reference: json!(self).to_string() }
    }
}

/// By `DataFile::path`, a file's location as its Iceberg manifest spells it.
pub type Locations = BTreeMap<String, String>;

/// How a table deletes rows without rewriting their file.
#[derive(Serialize, Deserialize)]
pub enum DeleteWriter {
    DeltaVectors,
    PuffinVectors(Locations),
    PositionDeletes(Locations),
}
