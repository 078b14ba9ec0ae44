//! Turns the delete files of an Iceberg data file into row numbers.

use std::collections::HashSet;
use std::io::Read;
use std::ops::ControlFlow;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use arrow::row::{RowConverter, SortField};
use cupel_common::schema::{Field, FieldNaming, Type};
use cupel_common::{Context, Error, Result};
use cupel_storage::{Storage, display_url};
use roaring::RoaringTreemap;

use super::row_group_pruning::{RowGroupFilter, RowGroupStatistics};
use super::table_reader::{DataFileReader, ScanRange};
use crate::data_file::{DataFile, DeletedRows};
use crate::delete_file::{
    DELETION_VECTOR_MAGIC, DeleteContent, DeleteFile, DeleteFiles, FILE_PATH_FIELD_ID, POSITION_FIELD_ID,
};
use crate::descriptor::TableDescriptor;
use crate::statistics::StatValue;

/// Above this size, the deleted keys so far are compared with the data file, and then discarded.
const MAX_KEY_SET_BYTES: usize = 32 << 20;
/// The memory of a key in a set, apart from its bytes.
const KEY_OVERHEAD_BYTES: usize = 48;

/// Returns the sorted numbers of the rows that `deleted_rows` removes from `file`.
pub fn read_delete_files(
    storage: &Storage,
    descriptor: &TableDescriptor,
    file: &DataFile,
    deleted_rows: &DeletedRows,
) -> Result<Vec<u64>> {
    let deletes: DeleteFiles = serde_json::from_str(&deleted_rows.reference)?;
    let mut reader = DeleteReader { storage, descriptor, data_file: file, rows: RoaringTreemap::new() };
    let mut equality_groups: Vec<(&[Field], Vec<DataFile>)> = Vec::new();
    for DeleteFile { path, size, content } in &deletes.files {
        let delete_file = DataFile { path: path.clone(), size: *size, ..DataFile::default() };
        match content {
            DeleteContent::Positions { .. } => reader.add_positions(&delete_file, &deletes.data_location)?,
            &DeleteContent::DeletionVector { offset, length, row_count } => {
                reader.add_deletion_vector(&delete_file, offset, length, row_count)?;
            }
            DeleteContent::Equality(fields) => match equality_groups.iter_mut().find(|(other, _)| other == fields) {
                Some((_, files)) => files.push(delete_file),
                None => equality_groups.push((fields, vec![delete_file])),
            },
        }
    }
    for (fields, delete_files) in equality_groups {
        reader.add_equal_rows(fields, &delete_files)?;
    }
    Ok(reader.rows.into_iter().collect())
}

struct DeleteReader<'a> {
    storage: &'a Storage,
    descriptor: &'a TableDescriptor,
    data_file: &'a DataFile,
    rows: RoaringTreemap,
}

/// Selects the row groups of a position delete file that may name this data file.
struct PathFilter(StatValue);

impl RowGroupFilter for PathFilter {
    fn may_match(&self, row_group: &RowGroupStatistics<'_>) -> Result<bool> {
        Ok(row_group.get_column_statistics(0).range.is_none_or(|(min, max)| min <= self.0 && self.0 <= max))
    }
}

impl DeleteReader<'_> {
    fn create_descriptor(&self, fields: &[Field]) -> TableDescriptor {
        TableDescriptor { fields: fields.to_vec(), partition_fields: Vec::new(), ..self.descriptor.clone() }
    }

    fn add_positions(&mut self, delete_file: &DataFile, data_location: &str) -> Result<()> {
        let descriptor = self.create_descriptor(&[
            Field { id: Some(FILE_PATH_FIELD_ID), ..Field::new("file_path", Type::String) },
            Field { id: Some(POSITION_FIELD_ID), ..Field::new("pos", Type::BigInt) },
        ]);
        let filter = PathFilter(StatValue::Text(data_location.to_owned()));
        let range = ScanRange { row_group_filter: Some(&filter), ..ScanRange::ALL };
        let reader = DataFileReader::new(self.storage, &descriptor, descriptor.list_column_indexes());
        let add_batch = |batch: RecordBatch, _| {
            let positions = batch.column(1).as_primitive::<Int64Type>();
            for (path, position) in batch.column(0).as_string::<i32>().iter().zip(positions) {
                let Some((path, position)) = path.zip(position) else {
                    return Err(Error::corrupt("a position delete has no `file_path` or no `pos`"));
                };
                if path == data_location {
                    self.rows.insert(position as u64);
                }
            }
            Ok(ControlFlow::Continue(()))
        };
        reader.read_row_groups(delete_file, range, None, add_batch).map(drop)
    }

    fn add_deletion_vector(&mut self, puffin_file: &DataFile, offset: u64, length: u64, row_count: u64) -> Result<()> {
        let url = puffin_file.resolve_url(&self.descriptor.url)?;
        let mut blob = Vec::new();
        let stream = self.storage.open(&url, None)?.create_stream(offset..offset.saturating_add(length));
        stream.take(length).read_to_end(&mut blob)?;
        let rows = parse_deletion_vector(&blob, row_count)
            .context(format_args!("{}: the deletion vector at byte {offset}", display_url(&url)))?;
        self.rows |= rows;
        Ok(())
    }

    /// Adds the rows that equal a row of `delete_files` in all `fields`. Null equals null.
    fn add_equal_rows(&mut self, fields: &[Field], delete_files: &[DataFile]) -> Result<()> {
        let descriptor = self.create_descriptor(fields);
        let reader = DataFileReader::new(self.storage, &descriptor, descriptor.list_column_indexes());
        let sort_fields = fields.iter().map(|field| SortField::new(field.ty.to_arrow(FieldNaming::Logical)));
        let converter = RowConverter::new(sort_fields.collect())?;
        let mut keys = HashSet::<Box<[u8]>>::new();
        let mut key_bytes = 0;
        for delete_file in delete_files {
            reader.read_rows(delete_file, None, |batch| {
                for key in &converter.convert_columns(batch.columns())? {
                    key_bytes += key.data().len() + KEY_OVERHEAD_BYTES;
                    keys.insert(key.data().into());
                }
                if key_bytes > MAX_KEY_SET_BYTES {
                    self.add_rows_with_keys(&reader, &converter, &keys)?;
                    keys.clear();
                    key_bytes = 0;
                }
                Ok(())
            })?;
        }
        self.add_rows_with_keys(&reader, &converter, &keys)
    }

    fn add_rows_with_keys(
        &mut self,
        reader: &DataFileReader<'_>,
        converter: &RowConverter,
        keys: &HashSet<Box<[u8]>>,
    ) -> Result<()> {
        let add_batch = |batch: RecordBatch, first_row: u64| {
            let batch_keys = converter.convert_columns(batch.columns())?;
            let deleted = (first_row..).zip(&batch_keys).filter(|(_, key)| keys.contains(key.data()));
            self.rows.extend(deleted.map(|(row, _)| row));
            Ok(ControlFlow::Continue(()))
        };
        reader.read_row_groups(self.data_file, ScanRange::ALL, None, add_batch).map(drop)
    }
}

/// `blob` has a length, the magic bytes, a portable Roaring bitmap, and a CRC-32 of those last two.
fn parse_deletion_vector(blob: &[u8], expected_row_count: u64) -> Result<RoaringTreemap> {
    let bitmap = blob
        .split_first_chunk::<4>()
        .and_then(|(_, remainder)| remainder.split_last_chunk::<4>())
        .filter(|(content, checksum)| crc32fast::hash(content) == u32::from_be_bytes(**checksum))
        .and_then(|(content, _)| content.strip_prefix(&DELETION_VECTOR_MAGIC));
    let rows = RoaringTreemap::deserialize_from(bitmap.ok_or_else(|| Error::corrupt("its checksum does not match"))?)?;
    if rows.len() != expected_row_count {
        return Err(Error::corrupt(format!("it has {} rows instead of {expected_row_count}", rows.len())));
    }
    Ok(rows)
}
