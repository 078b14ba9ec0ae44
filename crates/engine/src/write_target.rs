//! The table into which a stage writes data files.

use cupel_common::Result;
use cupel_common::schema::{CHANGE_TYPE, Field, Type};
use cupel_storage::join_url;
use cupel_table::parquet::{FileWriteListener, TableWriter, WriteOptions};
use cupel_table::{CHANGE_DATA_DIRECTORY, DataFile, TableDescriptor};
use serde::{Deserialize, Serialize};

use crate::dlq_stats_tag::DlqStatsListener;
use crate::key_index::{KeyColumns, TableKey};
use crate::stage::TaskContext;

#[derive(Clone, Serialize, Deserialize)]
pub struct WriteTarget {
    pub descriptor: TableDescriptor,
    pub options: WriteOptions,
    pub sink: SinkKind,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum SinkKind {
    /// Ordinary rows. If key columns are given, a key index is written for each file.
    Rows(Option<KeyColumns>),
    /// DLQ records. Each file is tagged with its record counts.
    DlqRecords,
    /// The rows that deduplication drops, instead of those that it keeps.
    Duplicates,
    /// The deletes among the kept rows, with values only in the columns at these indexes.
    Tombstones(Vec<usize>),
    /// The rows of a change data feed, whose last column is their change type.
    ChangeFeed,
}

impl WriteTarget {
    /// Returns the target for the change data feed of the same table.
    pub fn to_change_feed(&self) -> Self {
        let mut descriptor = self.descriptor.clone();
        descriptor.fields.push(Field::new(CHANGE_TYPE, Type::String));
        let options = WriteOptions::new(&join_url(&descriptor.url, CHANGE_DATA_DIRECTORY), self.options.transaction_id);
        Self { descriptor, options, sink: SinkKind::ChangeFeed }
    }

    /// Calls `write_rows` with a writer for the table, and returns the data files that were written.
    pub fn write_files(
        &self,
        context: &TaskContext<'_>,
        write_rows: impl FnOnce(&mut TableWriter<'_>) -> Result<()>,
    ) -> Result<Vec<DataFile>> {
        let files = self.write_unsynced_files(context, write_rows)?;
        self.options.sync_files(context.storage, &files)?;
        Ok(files)
    }

    /// Like [`Self::write_files`], but the caller has to call [`WriteOptions::sync_files`].
    pub fn write_unsynced_files(
        &self,
        context: &TaskContext<'_>,
        write_rows: impl FnOnce(&mut TableWriter<'_>) -> Result<()>,
    ) -> Result<Vec<DataFile>> {
        let TaskContext { storage, memory_limit_bytes, .. } = *context;
        let key = match &self.sink {
            SinkKind::Rows(Some(columns)) => {
                Some(TableKey { descriptor: self.descriptor.clone(), columns: columns.clone() })
            }
            _ => None,
        };
        let create_listener = |file: &DataFile| -> Result<Option<Box<dyn FileWriteListener>>> {
            match (&key, &self.sink) {
                (Some(key), _) => key.create_index_listener(storage, file).map(Some),
                (None, SinkKind::DlqRecords) => Ok(Some(Box::new(DlqStatsListener::default()))),
                (None, _) => Ok(None),
            }
        };
        let mut writer =
            TableWriter::new(storage, &self.descriptor, &self.options, &create_listener, memory_limit_bytes)?
                .with_spill_directory(context.staging.get_spill_directory());
        write_rows(&mut writer)?;
        writer.finish_unsynced()
    }
}
