use std::slice;
use std::sync::Arc;

use arrow::array::{ArrayRef, Decimal128Array, Float32Array, Float64Array, Int32Array, Int64Array, StringArray};
use cupel_common::Result;
use cupel_common::options::HASH_MASK;
use rand::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use crate::bloom_filter::{BLOCK_BYTES, BloomFilter, compute_block_count, compute_expected_fpr};
use crate::index::{self, IndexWriter};
use crate::key::Keys;

const PARTITION_COUNT: u64 = 4;
const INDEX_IDENTITY: u128 = 7;

fn generate_hashes(seed: u64, count: usize) -> Vec<u64> {
    StdRng::seed_from_u64(seed).random_iter::<u64>().take(count).map(|hash| hash & HASH_MASK).collect()
}

fn build_filter(hashes: &[u64], fpp: f64) -> BloomFilter {
    let mut filter = BloomFilter::new(compute_block_count(hashes.len() as u64, fpp, u64::MAX >> 16, PARTITION_COUNT));
    filter.insert(hashes.iter().copied());
    filter
}

fn count_blocks(filter: &BloomFilter) -> u64 {
    size_of_val(filter.words()) as u64 / BLOCK_BYTES
}

fn find_matches(filter: &BloomFilter, hashes: &[u64]) -> Vec<usize> {
    let mut matches = Vec::new();
    filter.probe(hashes, |hash| hash, |index| matches.push(index));
    matches
}

#[test]
fn filter_has_no_false_negatives_and_the_expected_false_positive_rate() {
    let absent_hashes = generate_hashes(2, 300_000);
    for (key_count, fpp) in [(1000, 0.01), (50_000, 0.001)] {
        let hashes = generate_hashes(1, key_count);
        let filter = build_filter(&hashes, fpp);
        assert_eq!(find_matches(&filter, &hashes).len(), key_count);
        let measured = find_matches(&filter, &absent_hashes).len() as f64 / absent_hashes.len() as f64;
        let expected = compute_expected_fpr(key_count as u64, count_blocks(&filter));
        assert!(expected <= fpp, "expected {expected}, fpp {fpp}");
        assert!(measured < 1.5 * expected && measured > expected / 1.5, "measured {measured}, expected {expected}");
    }
}

#[test]
fn simd_probe_matches_portable_probe() {
    let filter = build_filter(&generate_hashes(1, 5000), 0.3);
    let probe_hashes = generate_hashes(2, 50_001);
    let mut expected = Vec::new();
    filter.probe_portable(&probe_hashes, |hash| hash, |index| expected.push(index));
    assert!(expected.len() > 5000);
    assert_eq!(find_matches(&filter, &probe_hashes), expected);
}

#[test]
fn partial_filters_merge_by_concatenation() {
    let hashes = generate_hashes(1, 10_000);
    let complete_filter = build_filter(&hashes, 0.01);
    let mut merged_words = Vec::new();
    for index in 0..PARTITION_COUNT {
        let mut partial_filter = BloomFilter::new_partial(count_blocks(&complete_filter), index, PARTITION_COUNT);
        partial_filter.insert(hashes.iter().copied().filter(|hash| hash >> (64 - PARTITION_COUNT.ilog2()) == index));
        merged_words.extend_from_slice(partial_filter.words());
    }
    assert_eq!(merged_words, complete_filter.words());
}

fn write_index(hashes: &[u64]) -> Vec<u8> {
    let mut writer = IndexWriter::new(Vec::new(), INDEX_IDENTITY).unwrap();
    for chunk in hashes.chunks(9999) {
        writer.push(chunk).unwrap();
    }
    writer.finish().unwrap()
}

/// Returns the hashes in row order.
fn read_index(bytes: &[u8], identity: u128) -> Result<Vec<u64>> {
    let mut entries = Vec::new();
    index::probe_index(bytes, identity, &BloomFilter::new_saturated(), |matches| {
        entries.extend_from_slice(matches);
        Ok(())
    })?;
    entries.sort_unstable_by_key(|&(_, row)| row);
    assert!(entries.iter().enumerate().all(|(expected, &(_, row))| row as usize == expected));
    Ok(entries.into_iter().map(|(hash, _)| hash).collect())
}

#[test]
fn index_round_trips_each_rows_hash() {
    for hashes in [vec![], vec![0; 70_000], generate_hashes(1, 1000), generate_hashes(2, (1 << 20) + 5)] {
        assert_eq!(read_index(&write_index(&hashes), INDEX_IDENTITY).unwrap(), hashes);
    }
}

#[test]
fn index_corruption_is_detected_at_every_byte() {
    let valid_bytes = write_index(&generate_hashes(1, 50));
    assert!(read_index(&valid_bytes, INDEX_IDENTITY + 1).is_err());
    for offset in 0..valid_bytes.len() {
        let mut corrupt_bytes = valid_bytes.clone();
        corrupt_bytes[offset] ^= 1 << (offset % 8);
        assert!(read_index(&corrupt_bytes, INDEX_IDENTITY).is_err(), "bit flip at byte {offset}");
        assert!(read_index(&valid_bytes[..offset], INDEX_IDENTITY).is_err(), "truncation at byte {offset}");
    }
}

#[test]
fn key_encoding_ignores_types_and_preserves_column_boundaries() {
    let encode_key = |columns: &[ArrayRef]| Keys::new(columns, true).get(0).to_vec();
    let create_string = |value: Option<&str>| Arc::new(StringArray::from(vec![value])) as ArrayRef;
    let create_decimal = |digits, scale| {
        Arc::new(Decimal128Array::from(vec![digits]).with_precision_and_scale(10, scale).unwrap()) as ArrayRef
    };
    assert_eq!(
        encode_key(&[Arc::new(Int32Array::from(vec![-5]))]),
        encode_key(&[Arc::new(Int64Array::from(vec![-5]))])
    );
    assert_eq!(
        encode_key(&[Arc::new(Float32Array::from(vec![-0.0]))]),
        encode_key(&[Arc::new(Float64Array::from(vec![0.0]))])
    );
    assert_eq!(encode_key(&[create_decimal(150, 2)]), encode_key(&[create_decimal(15, 1)]));
    assert_eq!(encode_key(&[create_string(Some("\u{a0}a "))]), encode_key(&[create_string(Some("a"))]));
    assert_ne!(encode_key(&[create_string(None)]), encode_key(&[create_string(Some(" "))]));
    assert_ne!(
        encode_key(&[create_string(Some("x")), create_string(Some("yz"))]),
        encode_key(&[create_string(Some("xy")), create_string(Some("z"))])
    );
}

/// Stored indexes contain these hashes, so they must not change within an index version.
#[test]
fn hashes_are_stable() {
    let strings: ArrayRef = Arc::new(StringArray::from(vec!["key"]));
    let numbers: ArrayRef = Arc::new(Int64Array::from(vec![42]));
    let hash_key = |columns: &[ArrayRef]| Keys::new(columns, true).compute_hashes(HASH_MASK)[0];
    let hash_bytes = |bytes: &[u8]| xxh3_64(bytes) >> 10 << 10;
    assert_eq!(hash_key(slice::from_ref(&strings)), hash_bytes(b"key"));
    assert_eq!(hash_key(&[strings, numbers]), hash_bytes(b"\x01\x03\0\0\0key\x01\x2a\0\0\0\0\0\0\0"));
}
