//! Writes the row numbers that a table deletes from its data files.

use std::io::Write;
use std::slice;
use std::sync::Arc;

use arrow::array::{Int64Array, RecordBatch, StringArray};
use cupel_common::schema::{Field, FieldNaming, Type, build_arrow_schema};
use cupel_common::{BATCH_ROWS, Error, Result};
use cupel_storage::{ObjectWriter, Storage, join_url};
use roaring::RoaringTreemap;
use serde_json::json;
use url::Url;
use uuid::Uuid;

use crate::data_file::{DataFile, DeletedRows, ICEBERG_DATA_DIRECTORY};
use crate::delete_file::{
    DELETION_VECTOR_MAGIC, DeleteContent, DeleteFile, DeleteFiles, DeleteWriter, FILE_PATH_FIELD_ID, Locations,
    POSITION_FIELD_ID,
};
use crate::delta::{DeletionVector, format_vector_file_name};
use crate::descriptor::TableDescriptor;
use crate::parquet::{TableWriter, WriteOptions};

const DELTA_FILE_VERSION: u8 = 1;
const PUFFIN_MAGIC: &[u8] = b"PFA1";
/// The id of Iceberg's metadata column `_pos`.
const ROW_POSITION_FIELD_ID: i64 = 2_147_483_645;
const WRITER_MEMORY_BYTES: u64 = 64 << 20;

impl DeleteWriter {
    /// `files` yields each data file with all of its deleted rows. Returns what replaces its `deleted_rows`.
    pub fn write_files<'a>(
        &self,
        storage: &Storage,
        descriptor: &TableDescriptor,
        files: impl Iterator<Item = Result<(&'a DataFile, RoaringTreemap)>>,
    ) -> Result<Vec<DeletedRows>> {
        let locate = |locations: &Locations, entry: Result<(&DataFile, RoaringTreemap)>| {
            let (file, rows) = entry?;
            let location = locations.get(&file.path).cloned();
            Ok((location.ok_or_else(|| Error::failed(format!("{} is not in the table", file.path)))?, rows))
        };
        match self {
            Self::DeltaVectors => write_delta_vectors(storage, &descriptor.url, files.map(|entry| Ok(entry?.1))),
            Self::PuffinVectors(locations) => {
                write_puffin_vectors(storage, &descriptor.url, files.map(|entry| locate(locations, entry)))
            }
            Self::PositionDeletes(locations) => {
                let write_file = |(location, rows)| write_position_deletes(storage, descriptor, location, &rows);
                files.map(|entry| locate(locations, entry).and_then(write_file)).collect()
            }
        }
    }
}

/// Writes a length, the magic bytes, a portable Roaring bitmap, and a CRC-32 of those last two. Returns that length.
fn write_vector(writer: &mut ObjectWriter, rows: &RoaringTreemap) -> Result<u32> {
    let mut content = DELETION_VECTOR_MAGIC.to_vec();
    rows.serialize_into(&mut content)?;
    let length = content.len() as u32;
    writer.write_all(&[&length.to_be_bytes(), &content[..], &crc32fast::hash(&content).to_be_bytes()].concat())?;
    Ok(length)
}

fn write_delta_vectors(
    storage: &Storage,
    table_url: &Url,
    row_sets: impl Iterator<Item = Result<RoaringTreemap>>,
) -> Result<Vec<DeletedRows>> {
    let file_id = Uuid::new_v4();
    let url = join_url(table_url, &format_vector_file_name(file_id));
    let mut writer = storage.create(&url)?;
    writer.write_all(&[DELTA_FILE_VERSION])?;
    let mut vectors = Vec::new();
    for rows in row_sets {
        let (rows, offset) = (rows?, writer.position().try_into().map_err(Error::failed)?);
        let length = write_vector(&mut writer, &rows)?;
        vectors.push(DeletionVector::in_file(file_id, offset, length as i32, rows.len()).to_deleted_rows());
    }
    writer.finish()?;
    storage.sync(slice::from_ref(&url))?;
    Ok(vectors)
}

fn write_puffin_vectors(
    storage: &Storage,
    table_url: &Url,
    row_sets: impl Iterator<Item = Result<(String, RoaringTreemap)>>,
) -> Result<Vec<DeletedRows>> {
    let path = format!("{ICEBERG_DATA_DIRECTORY}/{}-deletes.puffin", Uuid::new_v4());
    let url = join_url(table_url, &path);
    let mut writer = storage.create(&url)?;
    writer.write_all(PUFFIN_MAGIC)?;
    let mut blobs = Vec::new();
    let mut vectors = Vec::new();
    for entry in row_sets {
        let ((location, rows), offset) = (entry?, writer.position());
        write_vector(&mut writer, &rows)?;
        let (length, row_count) = (writer.position() - offset, rows.len());
        blobs.push(json!({
            "type": "deletion-vector-v1", "fields": [ROW_POSITION_FIELD_ID], "snapshot-id": -1, "sequence-number": -1,
            "offset": offset, "length": length,
            "properties": {"referenced-data-file": location, "cardinality": row_count.to_string()},
        }));
        vectors.push((location, row_count, DeleteContent::DeletionVector { offset, length, row_count }));
    }
    let footer = json!({"blobs": blobs}).to_string();
    let flags = [0; 4];
    writer.write_all(
        &[PUFFIN_MAGIC, footer.as_bytes(), &(footer.len() as u32).to_le_bytes(), &flags, PUFFIN_MAGIC].concat(),
    )?;
    let size = writer.position();
    writer.finish()?;
    storage.sync(slice::from_ref(&url))?;
    let describe_vector = |(data_location, row_count, content)| {
        DeleteFiles { data_location, files: vec![DeleteFile { path: path.clone(), size, content }] }
            .to_deleted_rows(Some(row_count))
    };
    Ok(vectors.into_iter().map(describe_vector).collect())
}

fn write_position_deletes(
    storage: &Storage,
    table: &TableDescriptor,
    data_location: String,
    rows: &RoaringTreemap,
) -> Result<DeletedRows> {
    let fields = vec![
        Field { id: Some(FILE_PATH_FIELD_ID), nullable: false, ..Field::new("file_path", Type::String) },
        Field { id: Some(POSITION_FIELD_ID), nullable: false, ..Field::new("pos", Type::BigInt) },
    ];
    let schema = build_arrow_schema(&fields, FieldNaming::Logical);
    let descriptor =
        TableDescriptor { fields, partition_fields: Vec::new(), write_properties: Default::default(), ..table.clone() };
    // With a transaction's id in its name, cleanup would take the file for an uncommitted data file.
    let options = WriteOptions::new(&table.url, 0);
    let mut writer = TableWriter::new(storage, &descriptor, &options, &|_| Ok(None), WRITER_MEMORY_BYTES)?;
    let mut positions = rows.iter().map(|row| row as i64).peekable();
    while positions.peek().is_some() {
        let positions = Int64Array::from_iter_values(positions.by_ref().take(BATCH_ROWS));
        let paths = StringArray::from_iter_values(std::iter::repeat_n(&data_location, positions.len()));
        writer.write(&RecordBatch::try_new(schema.clone(), vec![Arc::new(paths), Arc::new(positions)])?)?;
    }
    let describe_file = |file: DataFile| DeleteFile {
        content: DeleteContent::Positions { row_count: file.row_count().unwrap_or(0) },
        path: file.path,
        size: file.size,
    };
    let files = writer.finish()?.into_iter().map(describe_file).collect();
    Ok(DeleteFiles { data_location, files }.to_deleted_rows(Some(rows.len())))
}
