//! Shrinks a *chunk*, which is a sequence of batches that are staged or sorted together. A string column that repeats
//! its values is replaced with keys of the type `UInt32`, which no table has, into one dictionary for the chunk.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::datatypes::UInt32Type;
use cupel_common::dictionary::{
    DictionaryEncoder, MIN_DICTIONARY_ROWS, StringDictionary, count_decoded_bytes, create_batch, decode_dictionaries,
    decode_dictionary,
};
use cupel_common::{Error, Result};

/// A column gets no dictionary if more than this percentage of the first batch's values are distinct.
const MAX_DISTINCT_PERCENT_IN_BATCH: usize = 97;
/// Later chunks have no dictionary for a column if more than this percentage of a chunk's values were distinct.
const MAX_DISTINCT_PERCENT_IN_CHUNK: usize = 50;

#[derive(Default)]
pub struct ChunkDictionaries {
    /// Each with the index of its column.
    encoders: Vec<(usize, DictionaryEncoder)>,
    high_cardinality_columns: BTreeSet<usize>,
    /// The size of the current chunk's strings that were replaced with keys.
    pub replaced_bytes: u64,
}

impl ChunkDictionaries {
    /// Selects the columns to encode in the chunk that starts with `batch`.
    pub fn start_chunk(&mut self, batch: &RecordBatch) -> Result<()> {
        self.replaced_bytes = 0;
        for (index, column) in decode_dictionaries(batch)?.columns().iter().enumerate() {
            let Some(strings) = column.as_string_opt::<i32>() else { continue };
            let value_count = strings.len() - strings.null_count();
            if value_count < MIN_DICTIONARY_ROWS || self.high_cardinality_columns.contains(&index) {
                continue;
            }
            let mut encoder = DictionaryEncoder::default();
            encoder.encode(strings);
            if encoder.value_count() * 100 > value_count * MAX_DISTINCT_PERCENT_IN_BATCH {
                self.high_cardinality_columns.insert(index);
            } else {
                self.encoders.push((index, encoder));
            }
        }
        Ok(())
    }

    /// A string column of `batch` can be a [`StringDictionary`]. The result has none.
    pub fn encode_batch(&mut self, batch: &RecordBatch) -> Result<RecordBatch> {
        let mut columns = batch.columns().to_vec();
        for (index, encoder) in &mut self.encoders {
            columns[*index] = match batch.column(*index).as_dictionary_opt() {
                Some(dictionary) => {
                    self.replaced_bytes +=
                        (count_decoded_bytes(dictionary) - dictionary.len() * size_of::<i32>()) as u64;
                    encoder.encode_dictionary(dictionary)?
                }
                None => {
                    let strings: &StringArray = batch.column(*index).as_string();
                    let offsets = strings.value_offsets();
                    self.replaced_bytes += (offsets[strings.len()] - offsets[0]) as u64;
                    Arc::new(encoder.encode(strings))
                }
            };
        }
        let columns = columns.iter().map(decode_dictionary).collect::<Result<_>>()?;
        create_batch(batch.schema_ref(), columns, batch.num_rows())
    }

    pub fn count_allocated_bytes(&self) -> usize {
        self.encoders.iter().map(|(_, encoder)| encoder.count_allocated_bytes()).sum()
    }

    /// Returns the values of each encoded column. The chunk has `row_count` rows.
    pub fn finish_chunk(&mut self, row_count: usize) -> Vec<ArrayRef> {
        let mut dictionaries = Vec::new();
        for (index, encoder) in self.encoders.drain(..) {
            if encoder.value_count() * 100 > row_count * MAX_DISTINCT_PERCENT_IN_CHUNK {
                self.high_cardinality_columns.insert(index);
            }
            dictionaries.push(encoder.finish());
        }
        dictionaries
    }
}

/// Combines each column of keys in `batch` with the next of `dictionaries`.
pub fn attach_dictionaries(batch: RecordBatch, dictionaries: &[ArrayRef]) -> Result<RecordBatch> {
    let mut dictionaries = dictionaries.iter();
    let attach_values = |column: &ArrayRef| -> Result<ArrayRef> {
        let Some(keys) = column.as_primitive_opt::<UInt32Type>() else { return Ok(column.clone()) };
        let values = dictionaries.next().ok_or_else(|| Error::failed("a chunk lacks a dictionary"))?;
        Ok(Arc::new(StringDictionary::try_new(keys.clone(), values.clone())?))
    };
    let columns = batch.columns().iter().map(attach_values).collect::<Result<_>>()?;
    create_batch(batch.schema_ref(), columns, batch.num_rows())
}
