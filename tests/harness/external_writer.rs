//! Table writes that bypass Cupel's pipeline, as another engine's do.

use arrow::array::RecordBatch;
use arrow::json::ReaderBuilder;
use cupel_common::Result;
use cupel_common::schema::{FieldNaming, build_arrow_schema};
use cupel_storage::Storage;
use cupel_table::parquet::{DataFileReader, TableWriter, WriteOptions};
use cupel_table::{CommitOutcome, DataFile, Table, TableCommit};
use serde_json::Value;

const WRITER_MEMORY_BYTES: u64 = 256 << 20;

/// Commits `commit` on top of `table`, and asserts that there was no conflict.
#[track_caller]
pub fn assert_commits(table: &Table, commit: &TableCommit) {
    assert_eq!(table.commit(commit).unwrap(), CommitOutcome::Committed);
}

/// Replaces `old_files` with files that hold their rows for which `keep_row` is true, plus `added_rows`. After a
/// successful commit it deletes `old_files`, as a vacuum without retention would.
pub fn rewrite_files(
    storage: &Storage,
    table: &Table,
    old_files: &[DataFile],
    keep_row: impl Fn(&RecordBatch) -> bool,
    added_rows: &[Value],
) -> Result<CommitOutcome> {
    let descriptor = table.get_descriptor()?.unwrap();
    let write_options = WriteOptions::new(table.url(), 0);
    let mut writer = TableWriter::new(storage, &descriptor, &write_options, &|_| Ok(None), WRITER_MEMORY_BYTES)?;
    let reader = DataFileReader::new(storage, &descriptor, descriptor.list_column_indexes());
    for file in old_files {
        reader.read_live_rows(file, &[], |batch| {
            for row in (0..batch.num_rows()).map(|index| batch.slice(index, 1)).filter(&keep_row) {
                writer.write(&row)?;
            }
            Ok(())
        })?;
    }

    let schema = build_arrow_schema(&descriptor.fields, FieldNaming::Logical);
    let mut decoder = ReaderBuilder::new(schema).build_decoder()?;
    decoder.serialize(added_rows)?;
    if let Some(batch) = decoder.flush()? {
        writer.write(&batch)?;
    }

    let commit = TableCommit { add: writer.finish()?, remove: old_files.to_vec(), ..TableCommit::default() };
    let outcome = table.commit(&commit)?;
    if outcome == CommitOutcome::Committed {
        for file in old_files {
            storage.delete_file(&file.resolve_url(table.url())?)?;
        }
    }
    Ok(outcome)
}
