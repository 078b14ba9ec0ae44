//! Dictionary encoding of strings. Most string columns of events repeat a few values, which are then staged, checked
//! against rules and hashed by the Parquet writer once, and not for each row.

use std::hash::BuildHasher;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, DictionaryArray, RecordBatch, RecordBatchOptions, StringArray, UInt32Array,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{concat, take};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt32Type};
use hashbrown::{DefaultHashBuilder, HashMap, HashTable};

use crate::Result;

pub type StringDictionary = DictionaryArray<UInt32Type>;

/// Fewer rows don't repay the setup of a dictionary.
pub const MIN_DICTIONARY_ROWS: usize = 1024;
const WORD_BYTES: usize = size_of::<u128>();
/// A value of this length and the length itself fit in one word.
const MAX_SHORT_VALUE_BYTES: usize = WORD_BYTES - 1;
/// 2^64 divided by the golden ratio.
pub const FIBONACCI_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// Assigns a key to each distinct string of successive arrays. After a hash collision, a string can have several keys.
pub struct DictionaryEncoder {
    hasher: DefaultHashBuilder,
    short_keys: HashMap<u128, u32>,
    /// The hash and the key of each long value.
    long_keys: HashTable<(u32, u32)>,
    offsets: Vec<i32>,
    bytes: Vec<u8>,
    /// The values of the last dictionary that was encoded, and the key of each. Consecutive batches share them.
    last_dictionary: Option<(ArrayRef, UInt32Array)>,
}

impl Default for DictionaryEncoder {
    fn default() -> Self {
        Self {
            hasher: DefaultHashBuilder::default(),
            short_keys: HashMap::new(),
            long_keys: HashTable::new(),
            offsets: vec![0],
            bytes: Vec::new(),
            last_dictionary: None,
        }
    }
}

impl DictionaryEncoder {
    /// Returns the key of each of `strings`. The caller has to stop before the distinct values reach 2 GiB.
    pub fn encode(&mut self, strings: &StringArray) -> UInt32Array {
        let data = strings.value_data();
        let ranges = || strings.value_offsets().array_windows().map(|&[start, end]| start as usize..end as usize);
        let mut has_long_values = false;
        let mut keys = Vec::with_capacity(strings.len());
        for range in ranges() {
            if range.len() <= MAX_SHORT_VALUE_BYTES {
                keys.push(self.find_short_key(&data[range.start..], range.len()));
            } else {
                has_long_values = true;
                keys.push(self.find_long_key(&data[range]));
            }
        }
        // In a loop of their own, the cache misses of these comparisons overlap.
        if has_long_values {
            for (key, range) in keys.iter_mut().zip(ranges()) {
                if self.get_value(*key) != &data[range.clone()] {
                    *key = self.push_value(&data[range]);
                }
            }
        }
        UInt32Array::new(keys.into(), strings.nulls().cloned())
    }

    /// Like [`Self::encode`], but hashes each value of `dictionary` once, whether or not a row has it.
    pub fn encode_dictionary(&mut self, dictionary: &StringDictionary) -> Result<ArrayRef> {
        let values = dictionary.values();
        let value_keys = match self.last_dictionary.take() {
            Some((last_values, value_keys)) if Arc::ptr_eq(&last_values, values) => value_keys,
            _ => self.encode(values.as_string()),
        };
        let keys = take(&value_keys, dictionary.keys(), None)?;
        self.last_dictionary = Some((values.clone(), value_keys));
        Ok(keys)
    }

    /// The value is the first `length` bytes of `data`. A load of a fixed size has no branch on `length`.
    #[inline]
    fn find_short_key(&mut self, data: &[u8], length: usize) -> u32 {
        let chunk = data.first_chunk().copied().unwrap_or_else(|| {
            let mut padded = [0; WORD_BYTES];
            padded[..length].copy_from_slice(&data[..length]);
            padded
        });
        let value_bits = u128::from_le_bytes(chunk) & !(u128::MAX << (length * 8));
        let word = value_bits | (length as u128) << (MAX_SHORT_VALUE_BYTES * 8);
        if let Some(&key) = self.short_keys.get(&word) {
            return key;
        }
        let key = self.push_value(&data[..length]);
        self.short_keys.insert(word, key);
        key
    }

    /// Returns the key of a value with the same hash as `value`.
    #[inline]
    fn find_long_key(&mut self, value: &[u8]) -> u32 {
        let widen_hash = |hash: u32| u64::from(hash).wrapping_mul(FIBONACCI_MULTIPLIER);
        let hash = self.hasher.hash_one(value) as u32;
        if let Some(&(_, key)) = self.long_keys.find(widen_hash(hash), |&(other_hash, _)| other_hash == hash) {
            return key;
        }
        let key = self.push_value(value);
        self.long_keys.insert_unique(widen_hash(hash), (hash, key), |&(hash, _)| widen_hash(hash));
        key
    }

    #[inline]
    fn get_value(&self, key: u32) -> &[u8] {
        &self.bytes[self.offsets[key as usize] as usize..self.offsets[key as usize + 1] as usize]
    }

    fn push_value(&mut self, value: &[u8]) -> u32 {
        let key = self.value_count() as u32;
        self.bytes.extend_from_slice(value);
        self.offsets.push(self.bytes.len() as i32);
        key
    }

    pub fn value_count(&self) -> usize {
        self.offsets.len() - 1
    }

    /// Returns the size of the values with their offsets.
    pub fn count_value_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(&self.offsets[..])
    }

    pub fn count_allocated_bytes(&self) -> usize {
        let table_bytes = self.short_keys.allocation_size() + self.long_keys.allocation_size();
        table_bytes + self.bytes.capacity() + self.offsets.capacity() * size_of::<i32>()
    }

    /// Returns the value of each key.
    pub fn finish(self) -> ArrayRef {
        Arc::new(StringArray::new(OffsetBuffer::new(self.offsets.into()), self.bytes.into(), None))
    }
}

/// Returns the values of `array` if it is a dictionary, and otherwise `array` itself.
pub fn decode_dictionary(array: &ArrayRef) -> Result<ArrayRef> {
    match array.as_any_dictionary_opt() {
        Some(dictionary) => Ok(take(dictionary.values(), dictionary.keys(), None)?),
        None => Ok(array.clone()),
    }
}

/// Applies [`decode_dictionary`] to each column of `batch`.
pub fn decode_dictionaries(batch: &RecordBatch) -> Result<RecordBatch> {
    let columns = batch.columns().iter().map(decode_dictionary).collect::<Result<_>>()?;
    create_batch(batch.schema_ref(), columns, batch.num_rows())
}

/// Concatenates `arrays`, any of which can be a dictionary, into a plain array.
pub fn concat_decoded(arrays: &[ArrayRef]) -> Result<ArrayRef> {
    let decoded = arrays.iter().map(decode_dictionary).collect::<Result<Vec<_>>>()?;
    Ok(concat(&Vec::from_iter(decoded.iter().map(|array| array as &dyn Array)))?)
}

/// Returns a batch with the fields of `schema`. A string column can be plain, a dictionary, or the keys of one.
pub fn create_batch(schema: &SchemaRef, columns: Vec<ArrayRef>, row_count: usize) -> Result<RecordBatch> {
    let holds_strings =
        |data_type: &DataType| matches!(data_type, DataType::Utf8 | DataType::UInt32 | DataType::Dictionary(..));
    let retype_field = |(field, column): (&Arc<Field>, &ArrayRef)| {
        let (old_type, new_type) = (field.data_type(), column.data_type());
        if old_type != new_type && holds_strings(old_type) && holds_strings(new_type) {
            Arc::new(Field::clone(field).with_data_type(new_type.clone()))
        } else {
            field.clone()
        }
    };
    let iter_fields = || schema.fields().iter().zip(&columns);
    let schema = if iter_fields().all(|(field, column)| field.data_type() == column.data_type()) {
        schema.clone()
    } else {
        Arc::new(Schema::new_with_metadata(Vec::from_iter(iter_fields().map(retype_field)), schema.metadata().clone()))
    };
    Ok(RecordBatch::try_new_with_options(schema, columns, &RecordBatchOptions::new().with_row_count(Some(row_count)))?)
}

/// Returns the size that `dictionary` has once it is decoded.
pub fn count_decoded_bytes(dictionary: &StringDictionary) -> usize {
    let offsets = dictionary.values().as_string::<i32>().value_offsets();
    // The key of a null can be any number.
    let get_length = |&key: &u32| offsets.get(key as usize + 1).map_or(0, |end| (end - offsets[key as usize]) as usize);
    dictionary.keys().values().iter().map(get_length).sum::<usize>() + dictionary.len() * size_of::<i32>()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::prelude::*;

    use super::*;

    fn assert_round_trip(arrays: &[StringArray]) -> usize {
        let mut encoder = DictionaryEncoder::default();
        let keys = Vec::from_iter(arrays.iter().map(|strings| encoder.encode(strings)));
        let values = encoder.finish();
        for (keys, strings) in keys.into_iter().zip(arrays) {
            let dictionary: ArrayRef = Arc::new(StringDictionary::new(keys, values.clone()));
            assert_eq!(decode_dictionary(&dictionary).unwrap().as_string::<i32>(), strings);
        }
        values.len()
    }

    #[test]
    fn sliced_arrays_round_trip_with_one_key_for_each_value() {
        let mut rng = StdRng::seed_from_u64(0);
        for _ in 0..200 {
            let mut generate_value = |_| {
                let tokens = ["\0", "a", "é", "0123456"];
                let text = String::from_iter((0..rng.random_range(0..5)).map(|_| *tokens.choose(&mut rng).unwrap()));
                rng.random_bool(0.9).then_some(text)
            };
            let strings = StringArray::from_iter((0..300).map(&mut generate_value));
            let distinct_values = BTreeSet::from_iter(strings.iter().map(Option::unwrap_or_default));
            let value_count =
                assert_round_trip(&[strings.slice(0, 100), strings.slice(100, 0), strings.slice(100, 200)]);
            // Two long values can have equal hashes.
            assert!(value_count - distinct_values.len() < 10, "{value_count} keys for {distinct_values:?}");
        }
    }

    /// So many values have about 30 collisions of their 32-bit hashes.
    #[test]
    fn values_with_equal_hashes_stay_distinct() {
        let strings = StringArray::from_iter_values((0..500_000).map(|index| format!("{index:020}")));
        assert_eq!(assert_round_trip(&[strings]), 500_000);
    }
}
