//! Prepares the strings of a row group for the Parquet writer, which is fastest on one long dictionary array: it then
//! hashes and compares each distinct value once.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray, UInt32Array};
use arrow::compute::concat;
use cupel_common::Result;
use cupel_common::dictionary::{DictionaryEncoder, MIN_DICTIONARY_ROWS, StringDictionary, decode_dictionary};

use super::encoding::MAX_DICTIONARY_PAGE_BYTES;
use super::memory_size::estimate_array_bytes;

/// The Parquet writer ends the pages of a dictionary array only after thousands of rows, whatever their size.
const MAX_AVERAGE_VALUE_BYTES: usize = 512;

/// Returns arrays with the same strings as `arrays`, each of which is either plain or a [`StringDictionary`].
/// `has_dictionary` is whether the Parquet column has one.
pub fn prepare_strings(arrays: &[ArrayRef], has_dictionary: bool) -> Result<Vec<ArrayRef>> {
    let has_short_values = |array: &ArrayRef| estimate_array_bytes(array) <= array.len() * MAX_AVERAGE_VALUE_BYTES;
    if has_dictionary && arrays.iter().all(has_short_values) {
        merge_into_dictionaries(arrays)
    } else {
        arrays.iter().map(decode_dictionary).collect()
    }
}

fn merge_into_dictionaries(arrays: &[ArrayRef]) -> Result<Vec<ArrayRef>> {
    let get_values = |array: &ArrayRef| array.as_any_dictionary_opt().map(|array| Arc::as_ptr(array.values()).addr());
    let mut merged = Vec::new();
    for run in arrays.chunk_by(|left, right| get_values(left) == get_values(right)) {
        if let Some(first) = run[0].as_any_dictionary_opt() {
            let keys = Vec::from_iter(run.iter().map(|array| array.as_any_dictionary().keys()));
            merged.push(create_dictionary(&keys, first.values().clone())?);
        } else if run.iter().map(|array| array.len() - array.null_count()).sum::<usize>() < MIN_DICTIONARY_ROWS {
            merged.extend_from_slice(run);
        } else {
            encode_strings(run, &mut merged)?;
        }
    }
    Ok(merged)
}

/// Appends `arrays` to `output`. They stay plain from where the Parquet writer abandons its dictionary too.
fn encode_strings(arrays: &[ArrayRef], output: &mut Vec<ArrayRef>) -> Result<()> {
    let mut encoder = DictionaryEncoder::default();
    let mut keys = Vec::new();
    for strings in arrays.iter().map(|array| array.as_string::<i32>()) {
        keys.push(match repeats_one_string(strings) {
            true => UInt32Array::from_value(encoder.encode(&strings.slice(0, 1)).value(0), strings.len()),
            false => encoder.encode(strings),
        });
        if encoder.count_value_bytes() > MAX_DICTIONARY_PAGE_BYTES {
            break;
        }
    }
    output.push(create_dictionary(&Vec::from_iter(keys.iter().map(|keys| keys as &dyn Array)), encoder.finish())?);
    output.extend_from_slice(&arrays[keys.len()..]);
    Ok(())
}

fn create_dictionary(keys: &[&dyn Array], values: ArrayRef) -> Result<ArrayRef> {
    Ok(Arc::new(StringDictionary::try_new(concat(keys)?.as_primitive().clone(), values)?))
}

/// This is the case for a run id, and takes only one comparison of the array with itself.
fn repeats_one_string(strings: &StringArray) -> bool {
    if strings.is_empty() || strings.null_count() > 0 {
        return false;
    }
    let offsets = strings.value_offsets();
    let bytes = &strings.value_data()[offsets[0] as usize..offsets[strings.len()] as usize];
    let length = strings.value(0).len();
    bytes[length..] == bytes[..bytes.len() - length]
        && strings.offsets().lengths().all(|other_length| other_length == length)
}

#[cfg(test)]
mod tests {
    use cupel_common::dictionary::concat_decoded;

    use super::*;

    #[test]
    fn only_equal_strings_count_as_repeated() {
        let is_repeated = |values: &[Option<&str>]| repeats_one_string(&StringArray::from(values.to_vec()));
        assert!(is_repeated(&[Some("ab"); 3]));
        assert!(!is_repeated(&[Some("ab"), Some("a"), Some("bab")]));
        assert!(!is_repeated(&[Some("ab"), Some("ab"), Some("ac")]));
        assert!(!is_repeated(&[Some(""), None]));
    }

    #[test]
    fn merged_arrays_keep_their_strings() {
        let create_strings = |format: &dyn Fn(usize) -> Option<String>| -> ArrayRef {
            Arc::new(StringArray::from_iter((0..3000).map(format)))
        };
        let constant = create_strings(&|_| Some("run".to_owned()));
        let sparse = create_strings(&|row| (row % 3 > 0).then(|| format!("{}", row % 7)));
        let long = create_strings(&|row| Some(format!("{row:01000}")));
        let create_keys = |values: &ArrayRef| {
            create_dictionary(&[&UInt32Array::from(vec![Some(2), None, Some(1)])], values.clone()).unwrap()
        };
        let arrays = [
            create_keys(&sparse),
            create_keys(&sparse),
            create_keys(&long),
            sparse.clone(),
            constant,
            long.clone(),
            sparse.clone(),
        ];
        let merged = merge_into_dictionaries(&arrays).unwrap();
        assert_eq!(Vec::from_iter(merged.iter().map(|array| array.len())), [6, 3, 9000, 3000]);
        assert!(prepare_strings(&arrays, true).unwrap().iter().all(|array| array.as_string_opt::<i32>().is_some()));
        assert!(concat_decoded(&merged).unwrap() == concat_decoded(&arrays).unwrap());
    }
}
