//! Decodes the rows of a source table's data files.

use std::ops::{ControlFlow, Range};

use cupel_common::arrival::{Arrival, ArrivalFilter};
use cupel_common::{Error, ErrorKind, Result};
use cupel_decode::decoder::{Decoder, RecordSink};
use cupel_storage::{ObjectVersion, Storage, display_url};
use cupel_table::parquet::{DataFileReader, ScanRange};
use cupel_table::{ChangedFile, TableDescriptor};
use serde::{Deserialize, Serialize};

use crate::reader::SplitReader;
use crate::split::{Opaque, SourceSplit, SplitContent, SplitStatus};

#[derive(Clone, Serialize, Deserialize)]
pub struct TableReader {
    pub descriptor: TableDescriptor,
    pub row_filter: ArrivalFilter,
    /// See `source.apply_deletes`.
    pub reads_deletes: bool,
}

/// The row groups of a data file whose middle lies in `bytes`.
#[derive(Serialize, Deserialize)]
struct TableSplit {
    input: ChangedFile,
    bytes: Range<u64>,
}

impl TableReader {
    pub fn create_split(&self, input: &ChangedFile, bytes: Range<u64>, arrival: Arrival) -> Result<SourceSplit> {
        let input = ChangedFile { file: input.file.without_statistics(), ..input.clone() };
        Ok(SourceSplit {
            // Rows move between a table's files, so dead letters name the table.
            location: display_url(&self.descriptor.url),
            arrival,
            repeated_prefix: None,
            is_reread: false,
            content: SplitContent::Records(Opaque::new(&TableSplit { input, bytes: bytes.clone() })?),
            bytes,
        })
    }
}

impl SplitReader for TableReader {
    fn find_whole_object(&self, records: &Opaque) -> Result<Option<ObjectVersion>> {
        let TableSplit { input: ChangedFile { file, .. }, bytes } = records.parse()?;
        let object = ObjectVersion { url: file.resolve_url(&self.descriptor.url)?, version: None, size: file.size };
        Ok((bytes == (0..file.size)).then_some(object))
    }

    fn read_records(
        &self,
        records: &Opaque,
        storage: &Storage,
        decoder: &mut Decoder,
        sink: &mut dyn RecordSink,
    ) -> Result<SplitStatus> {
        let TableSplit { input, bytes } = records.parse()?;
        let descriptor = input.former_descriptor.as_deref().unwrap_or(&self.descriptor);
        let reader = DataFileReader::new(storage, descriptor, descriptor.list_column_indexes());
        let result = reader.read_range(&input.file, ScanRange { bytes, ..ScanRange::ALL }, &[], |batch, first_row| {
            for (start, batch) in decoder.split_typed_batch(self.row_filter.apply(batch)?) {
                let (decoded, mut rows) = decoder.read_table(&batch, first_row + start as u64, &input.file.path)?;
                if self.reads_deletes {
                    rows.mark_as_changes(input.is_removed);
                }
                if sink.write_batch(decoded, &rows)?.is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
            Ok(ControlFlow::Continue(()))
        });
        match result {
            Ok(_) => Ok(SplitStatus::Complete(Opaque::new(&())?)),
            Err(Error { kind: ErrorKind::Corrupt, message }) => Ok(SplitStatus::Unreadable(message)),
            Err(error) => Err(error),
        }
    }
}
