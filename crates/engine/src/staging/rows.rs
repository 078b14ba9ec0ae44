//! Staged chunks, which hold the rows of a batch between the scan stage and the write stage.

use std::io::Write;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema};
use arrow::ipc::writer::StreamWriter;
use cupel_common::dictionary::decode_dictionaries;
use cupel_common::{Error, Result};
use cupel_dedup::RowId;
use cupel_dedup::key_shuffle::KeyShuffleWriter;
use cupel_storage::ObjectWriter;
use serde::{Deserialize, Serialize};

use super::keys::{BatchKeys, KeyShuffleFile, compute_max_key_buffer_bytes};
use super::store::{StagedFile, Staging};
use crate::dictionaries::{ChunkDictionaries, attach_dictionaries};

/// A chunk is closed once its rows exceed this size. Write tasks are assigned whole chunks.
const TARGET_CHUNK_BYTES: u64 = 128 << 20;
/// A chunk is also closed once its dictionaries take this size, or the task's memory limit divided by the next number.
const MAX_DICTIONARY_BYTES: u64 = 32 << 20;
const DICTIONARY_MEMORY_DIVISOR: u64 = 8;
const ROW_NUMBER_BYTES: u64 = size_of::<u32>() as u64;

/// Consecutive rows of a batch, in one staged file.
///
/// The file holds, in order: the rows as an Arrow IPC stream, their dictionaries, the numbers of the invalid rows, the
/// numbers of the duplicate rows, and the keys. Invalid and duplicate rows stay in the stream, because removing them
/// would copy all the other rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StagedChunk {
    pub file: StagedFile,
    /// The size of the rows without dictionary encoding.
    pub row_bytes: u64,
    /// The positions in the file at which the rows and the dictionaries end.
    rows_end: u64,
    dictionaries_end: u64,
    pub row_count: u32,
    pub invalid_count: u32,
    pub duplicate_count: u32,
    pub keys: Option<KeyShuffleFile>,
}

impl StagedChunk {
    /// Returns a copy without `keys`, which write tasks do not need.
    pub fn without_keys(&self) -> Self {
        Self { file: self.file.clone(), keys: None, ..*self }
    }
}

/// The numbers of the rows of a chunk that the scan stage has excluded from the target table.
pub struct SkippedRows {
    pub invalid: Vec<u32>,
    /// The rows for which the chunk has a preferred row with the same key.
    pub duplicates: Vec<u32>,
}

impl Staging {
    /// Calls `on_batch` with each record batch of `chunk` and the number of that batch's first row in the chunk.
    pub fn read_rows(
        &self,
        chunk: &StagedChunk,
        mut on_batch: impl FnMut(RecordBatch, usize) -> Result<()>,
    ) -> Result<()> {
        self.read_encoded_rows(chunk, |batch, first_row| on_batch(decode_dictionaries(&batch)?, first_row))
    }

    /// Like [`Self::read_rows`], but a string column can be a dictionary, whose values all batches share.
    pub fn read_encoded_rows(
        &self,
        chunk: &StagedChunk,
        mut on_batch: impl FnMut(RecordBatch, usize) -> Result<()>,
    ) -> Result<()> {
        let mut dictionaries = Vec::new();
        if chunk.dictionaries_end > chunk.rows_end {
            for batch in self.read_batches(&chunk.file, chunk.rows_end..chunk.dictionaries_end)? {
                dictionaries.push(batch?.column(0).clone());
            }
        }
        let mut row_count = 0;
        for batch in self.read_batches(&chunk.file, 0..chunk.rows_end)? {
            let batch = attach_dictionaries(batch?, &dictionaries)?;
            let first_row = row_count;
            row_count += batch.num_rows();
            on_batch(batch, first_row)?;
        }
        if row_count != chunk.row_count as usize {
            return Err(Error::failed(format!(
                "the staged chunk in {:?} has {row_count} rows, expected {}",
                chunk.file, chunk.row_count
            )));
        }
        Ok(())
    }

    pub fn read_skipped_rows(&self, chunk: &StagedChunk) -> Result<SkippedRows> {
        let invalid_end = chunk.dictionaries_end + ROW_NUMBER_BYTES * u64::from(chunk.invalid_count);
        let duplicates_end = invalid_end + ROW_NUMBER_BYTES * u64::from(chunk.duplicate_count);
        let buffers =
            self.read_ranges(&chunk.file, &[chunk.dictionaries_end..invalid_end, invalid_end..duplicates_end])?;
        Ok(SkippedRows {
            invalid: bytemuck::pod_collect_to_vec(&buffers[0]),
            duplicates: bytemuck::pod_collect_to_vec(&buffers[1]),
        })
    }
}

/// Writes the rows of a scan task to chunks, in arrival order.
pub struct ChunkWriter<'a> {
    staging: &'a Staging,
    max_key_buffer_bytes: usize,
    max_dictionary_bytes: usize,
    /// Whether all but one row of each key in a chunk are marked as duplicates.
    deduplicates: bool,
    /// The file and writer of the current chunk, to which the next four fields belong.
    open_file: Option<(StagedFile, StreamWriter<ObjectWriter>)>,
    row_count: u32,
    invalid_rows: Vec<u32>,
    key_buffer: KeyShuffleWriter,
    dictionaries: ChunkDictionaries,
    finished_chunks: Vec<StagedChunk>,
}

impl<'a> ChunkWriter<'a> {
    pub fn new(staging: &'a Staging, memory_limit_bytes: u64, deduplicates: bool) -> Self {
        Self {
            staging,
            max_key_buffer_bytes: compute_max_key_buffer_bytes(memory_limit_bytes),
            max_dictionary_bytes: MAX_DICTIONARY_BYTES.min(memory_limit_bytes / DICTIONARY_MEMORY_DIVISOR) as usize,
            deduplicates,
            open_file: None,
            row_count: 0,
            invalid_rows: Vec::new(),
            key_buffer: KeyShuffleWriter::default(),
            dictionaries: ChunkDictionaries::default(),
            finished_chunks: Vec::new(),
        }
    }

    /// Appends `batch`, and the `keys` of its valid rows. `invalid_rows` must be in ascending order.
    pub fn push(&mut self, batch: &RecordBatch, invalid_rows: &[usize], keys: Option<&BatchKeys>) -> Result<()> {
        if self.open_file.is_none() {
            self.dictionaries.start_chunk(batch)?;
        }
        let batch = &self.dictionaries.encode_batch(batch)?;
        let (_, writer) = match &mut self.open_file {
            Some(open_file) => open_file,
            empty => {
                let (file, writer) = self.staging.create_file()?;
                empty.insert((file, StreamWriter::try_new(writer, batch.schema_ref())?))
            }
        };
        writer.write(batch)?;
        let row_bytes = writer.get_ref().position() + self.dictionaries.replaced_bytes;
        if let Some(keys) = keys {
            let mut start = 0;
            for &end in invalid_rows.iter().chain([&batch.num_rows()]) {
                for row in start..end {
                    self.key_buffer.push(keys.get_entry(row, RowId::new(0, self.row_count + row as u32)));
                }
                start = end + 1;
            }
        }
        self.invalid_rows.extend(invalid_rows.iter().map(|&row| self.row_count + row as u32));
        self.row_count += batch.num_rows() as u32;
        if row_bytes > TARGET_CHUNK_BYTES
            || self.key_buffer.buffered_bytes() > self.max_key_buffer_bytes
            || self.dictionaries.count_allocated_bytes() > self.max_dictionary_bytes
        {
            self.finish_chunk()?;
        }
        Ok(())
    }

    fn finish_chunk(&mut self) -> Result<()> {
        let Some((file, stream_writer)) = self.open_file.take() else { return Ok(()) };
        let mut writer = stream_writer.into_inner()?;
        let rows_end = writer.position();
        write_dictionaries(self.dictionaries.finish_chunk(self.row_count as usize), &mut writer)?;
        let dictionaries_end = writer.position();
        let duplicate_rows: Vec<u32> = if self.deduplicates {
            self.key_buffer.remove_duplicates().into_iter().map(RowId::row_index).collect()
        } else {
            Vec::new()
        };
        writer.write_all(bytemuck::cast_slice(&self.invalid_rows))?;
        writer.write_all(bytemuck::cast_slice(&duplicate_rows))?;
        let keys = if self.key_buffer.buffered_bytes() > 0 {
            Some(KeyShuffleFile::write(&mut self.key_buffer, file.clone(), &mut writer)?)
        } else {
            None
        };
        writer.finish()?;
        self.finished_chunks.push(StagedChunk {
            file,
            row_bytes: rows_end + self.dictionaries.replaced_bytes,
            rows_end,
            dictionaries_end,
            row_count: self.row_count,
            invalid_count: self.invalid_rows.len() as u32,
            duplicate_count: duplicate_rows.len() as u32,
            keys,
        });
        self.row_count = 0;
        self.invalid_rows.clear();
        Ok(())
    }

    pub fn finish(mut self) -> Result<Vec<StagedChunk>> {
        self.finish_chunk()?;
        Ok(self.finished_chunks)
    }
}

/// Writes an Arrow IPC stream with one batch for each of `dictionaries`, if there are any.
fn write_dictionaries(dictionaries: Vec<ArrayRef>, output: &mut ObjectWriter) -> Result<()> {
    if dictionaries.is_empty() {
        return Ok(());
    }
    let schema = Arc::new(Schema::new(vec![Field::new("value", DataType::Utf8, false)]));
    let mut writer = StreamWriter::try_new(output, &schema)?;
    for values in dictionaries {
        writer.write(&RecordBatch::try_new(schema.clone(), vec![values])?)?;
    }
    Ok(writer.finish()?)
}
