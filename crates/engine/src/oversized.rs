//! Stores each record that is too large for a table cell in a file of its own.

use std::io::Write;
use std::ops::ControlFlow;
use std::slice;

use cupel_common::Result;
use cupel_decode::decoder::{DecodedBatch, RawRecords, RecordSink};
use cupel_storage::{ObjectWriter, Storage, display_url, join_url};
use url::Url;
use uuid::Uuid;

/// Passes decoded batches to `on_batch`, and writes oversized records into `directory`.
pub struct OversizedRecordSink<'a, F> {
    storage: &'a Storage,
    /// If `None`, oversized records are discarded.
    directory: Option<&'a Url>,
    open_file: Option<(Url, ObjectWriter)>,
    on_batch: F,
}

impl<'a, F: FnMut(DecodedBatch, &dyn RawRecords) -> Result<()>> OversizedRecordSink<'a, F> {
    pub fn new(storage: &'a Storage, directory: Option<&'a Url>, on_batch: F) -> Self {
        Self { storage, directory, open_file: None, on_batch }
    }
}

impl<F: FnMut(DecodedBatch, &dyn RawRecords) -> Result<()>> RecordSink for OversizedRecordSink<'_, F> {
    fn write_batch(&mut self, decoded: DecodedBatch, raw_records: &dyn RawRecords) -> Result<ControlFlow<()>> {
        (self.on_batch)(decoded, raw_records).map(ControlFlow::Continue)
    }

    fn write_oversized_piece(&mut self, piece: &[u8]) -> Result<()> {
        let Some(directory) = self.directory else { return Ok(()) };
        let (_, writer) = match &mut self.open_file {
            Some(open_file) => open_file,
            empty => {
                let url = join_url(directory, &format!("{}.record", Uuid::new_v4().simple()));
                let writer = self.storage.create(&url)?;
                empty.insert((url, writer))
            }
        };
        Ok(writer.write_all(piece)?)
    }

    fn finish_oversized_record(&mut self) -> Result<Option<String>> {
        let Some((url, mut writer)) = self.open_file.take() else { return Ok(None) };
        writer.finish()?;
        self.storage.sync(slice::from_ref(&url))?;
        Ok(Some(display_url(&url)))
    }
}
