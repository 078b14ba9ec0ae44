//! Writes Delta's change data feed of a commit that replaces files.
//!
//! Without it, a reader of the feed would see every copied row as deleted and inserted again.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch, StringArray};
use arrow::compute::filter_record_batch;
use arrow::row::{RowConverter, SortField};
use cupel_common::Result;
use cupel_common::schema::{CHANGE_TYPE, Field, FieldNaming, Type, build_arrow_schema};
use cupel_storage::{Storage, join_url};
use twox_hash::XxHash64;

use crate::commit::{CHANGE_DATA_DIRECTORY, TableCommit};
use crate::data_file::DataFile;
use crate::descriptor::TableDescriptor;
use crate::parquet::{DataFileReader, TableWriter, WriteOptions};

const WRITER_MEMORY_BYTES: u64 = 64 << 20;

/// Two 64-bit hashes of all columns. They decide only what the feed reports, and never what the table holds.
type RowDigest = [u64; 2];

/// Writes the rows that only `commit.remove` has as deletes, and those that only `commit.add` has as inserts.
pub fn write_change_files(
    storage: &Storage,
    descriptor: &TableDescriptor,
    commit: &TableCommit,
) -> Result<Vec<DataFile>> {
    let reader = DataFileReader::new(storage, descriptor, (0..descriptor.fields.len()).collect());
    let sides = [(&commit.remove, -1, "delete"), (&commit.add, 1, "insert")];
    let mut count_changes = HashMap::<RowDigest, i64>::new();
    for (files, sign, _) in sides {
        visit_rows(&reader, files, |_, digests| {
            digests.into_iter().for_each(|digest| *count_changes.entry(digest).or_default() += sign);
            Ok(())
        })?;
    }

    let mut feed_descriptor = descriptor.clone();
    feed_descriptor.fields.push(Field::new(CHANGE_TYPE, Type::String));
    let feed_schema = build_arrow_schema(&feed_descriptor.fields, FieldNaming::Logical);
    let options = WriteOptions::new(&join_url(&descriptor.url, CHANGE_DATA_DIRECTORY), 0);
    let mut writer = TableWriter::new(storage, &feed_descriptor, &options, &|_| Ok(None), WRITER_MEMORY_BYTES)?;
    for (files, sign, change_type) in sides {
        visit_rows(&reader, files, |batch, digests| {
            let is_changed = digests.iter().map(|digest| {
                let count = count_changes.get_mut(digest).filter(|count| count.signum() == sign);
                Some(count.map(|count| *count -= sign).is_some())
            });
            let rows = filter_record_batch(&batch, &BooleanArray::from_iter(is_changed))?;
            let mut columns = rows.columns().to_vec();
            columns.push(Arc::new(StringArray::from(vec![change_type; rows.num_rows()])));
            if rows.num_rows() == 0 {
                Ok(())
            } else {
                writer.write(&RecordBatch::try_new(feed_schema.clone(), columns)?)
            }
        })?;
    }
    writer.finish()
}

fn visit_rows(
    reader: &DataFileReader<'_>,
    files: &[DataFile],
    mut visit: impl FnMut(RecordBatch, Vec<RowDigest>) -> Result<()>,
) -> Result<()> {
    let sort_fields = reader.schema().fields().iter().map(|field| SortField::new(field.data_type().clone()));
    let converter = RowConverter::new(sort_fields.collect())?;
    files.iter().try_for_each(|file| {
        reader.read_live_rows(file, &[], |batch| {
            let rows = converter.convert_columns(batch.columns())?;
            let digests = rows.iter().map(|row| [0, 1].map(|seed| XxHash64::oneshot(seed, row.as_ref())));
            visit(batch, digests.collect())
        })
    })
}
