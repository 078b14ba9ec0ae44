//! Holds the rows of the partitions that have no open file, so that each partition gets few files.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufReader, Read};
use std::mem;

use arrow::array::RecordBatch;
use arrow::compute::interleave_record_batch;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use cupel_common::dictionary::decode_dictionaries;
use cupel_common::{BATCH_ROWS, Error, Result};
use cupel_storage::{Storage, display_url, join_url};
use url::Url;
use uuid::Uuid;

use super::memory_size::estimate_batch_bytes;

/// An entry of [`PartitionBuffer::rows_by_partition`], with the spare capacity of its vector.
const ROW_OVERHEAD_BYTES: usize = 24;
/// All spill files are open at once while they are merged.
const MAX_SPILL_FILES: usize = 32;
/// A merge holds one batch of each spill file. Together they take at most a quarter of the buffer's size.
const BATCHES_PER_SPILL_FILE: usize = 4 * MAX_SPILL_FILES;

/// A local directory for temporary files.
#[derive(Clone)]
pub struct SpillDirectory {
    pub storage: Storage,
    pub url: Url,
}

/// An external sort of rows by partition id. The rows of a partition keep their order.
#[derive(Default)]
pub struct PartitionBuffer {
    batches: Vec<RecordBatch>,
    /// By partition id, each row's index into `batches` and its index in that batch.
    rows_by_partition: BTreeMap<usize, Vec<(usize, usize)>>,
    memory_bytes: u64,
    spill_files: Vec<SpillFile>,
}

impl PartitionBuffer {
    pub fn memory_bytes(&self) -> u64 {
        self.memory_bytes
    }

    /// `rows_by_partition` selects the rows of `batch` to keep.
    pub fn push(&mut self, batch: &RecordBatch, rows_by_partition: BTreeMap<usize, Vec<u32>>) -> Result<()> {
        for (id, rows) in rows_by_partition {
            let rows = rows.into_iter().map(|row| (self.batches.len(), row as usize));
            self.rows_by_partition.entry(id).or_default().extend(rows);
        }
        self.memory_bytes += (estimate_batch_bytes(batch) + batch.num_rows() * ROW_OVERHEAD_BYTES) as u64;
        self.batches.push(decode_dictionaries(batch)?);
        Ok(())
    }

    pub fn can_spill(&self) -> bool {
        self.spill_files.len() < MAX_SPILL_FILES
    }

    /// Moves the rows in memory, of which there must be at least one, to a new file in `directory`.
    pub fn spill(&mut self, directory: &SpillDirectory) -> Result<()> {
        let batches = mem::take(&mut self.batches);
        let rows_by_partition = mem::take(&mut self.rows_by_partition);
        self.memory_bytes = 0;
        let url = join_url(&directory.url, &format!("spill-{}", Uuid::new_v4().simple()));
        let row_counts = rows_by_partition.iter().map(|(&id, rows)| (id, rows.len())).collect();
        let sorted_rows = Vec::from_iter(rows_by_partition.into_values().flatten());
        let batch_rows = batches.iter().map(RecordBatch::num_rows).sum::<usize>().div_ceil(BATCHES_PER_SPILL_FILE);
        let batch_refs = Vec::from_iter(&batches);
        let mut writer = StreamWriter::try_new(directory.storage.create(&url)?, batches[0].schema_ref())?;
        for rows in sorted_rows.chunks(batch_rows.min(BATCH_ROWS)) {
            writer.write(&interleave_record_batch(&batch_refs, rows)?)?;
        }
        writer.into_inner()?.finish()?;
        self.spill_files.push(SpillFile {
            storage: directory.storage.clone(),
            url,
            row_counts,
            reader: None,
            unread_rows: RecordBatch::new_empty(batches[0].schema()),
        });
        Ok(())
    }

    /// Returns the ids of the partitions that have rows.
    pub fn list_partitions(&self) -> BTreeSet<usize> {
        let spilled_ids = self.spill_files.iter().flat_map(|file| file.row_counts.keys());
        spilled_ids.chain(self.rows_by_partition.keys()).copied().collect()
    }

    /// Passes the rows of the partition `id` to `emit`. Call it for each of [`Self::list_partitions`], in order.
    pub fn read_partition(&mut self, id: usize, mut emit: impl FnMut(&RecordBatch) -> Result<()>) -> Result<()> {
        for file in &mut self.spill_files {
            file.read_partition(id, &mut emit)?;
        }
        let batches = Vec::from_iter(&self.batches);
        let rows = self.rows_by_partition.remove(&id).unwrap_or_default();
        rows.chunks(BATCH_ROWS).try_for_each(|rows| emit(&interleave_record_batch(&batches, rows)?))
    }
}

/// An Arrow IPC stream of rows in the order of their partition ids. It is deleted on drop.
struct SpillFile {
    storage: Storage,
    url: Url,
    /// By partition id.
    row_counts: BTreeMap<usize, usize>,
    reader: Option<StreamReader<BufReader<Box<dyn Read + Send>>>>,
    /// The rest of the last batch of `reader`.
    unread_rows: RecordBatch,
}

impl SpillFile {
    fn read_partition(&mut self, id: usize, mut emit: impl FnMut(&RecordBatch) -> Result<()>) -> Result<()> {
        let mut remaining_count = self.row_counts.get(&id).copied().unwrap_or(0);
        while remaining_count > 0 {
            if self.unread_rows.num_rows() == 0 {
                self.unread_rows = self.read_batch()?;
            }
            let row_count = remaining_count.min(self.unread_rows.num_rows());
            emit(&self.unread_rows.slice(0, row_count))?;
            self.unread_rows = self.unread_rows.slice(row_count, self.unread_rows.num_rows() - row_count);
            remaining_count -= row_count;
        }
        Ok(())
    }

    fn read_batch(&mut self) -> Result<RecordBatch> {
        let reader = match &mut self.reader {
            Some(reader) => reader,
            empty => {
                let stream = self.storage.open(&self.url, None)?.create_stream(0..u64::MAX);
                empty.insert(StreamReader::try_new_buffered(stream, None)?)
            }
        };
        let batch = reader.next().transpose()?;
        batch.ok_or_else(|| Error::failed(format!("the spill file {} is truncated", display_url(&self.url))))
    }
}

impl Drop for SpillFile {
    fn drop(&mut self) {
        // The owner of the directory removes what is left.
        let _ = self.storage.delete_file(&self.url);
    }
}
