//! Compares the filter's measured and expected false-positive rates: `cargo bench --bench false_positives`.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::Int64Array;
use cupel_common::BATCH_ROWS;
use cupel_common::options::HASH_MASK;
use cupel_dedup::Keys;
use cupel_dedup::bloom_filter::{BloomFilter, compute_block_count, compute_expected_fpr};

const PROBE_COUNT: i64 = 20_000_000;
const FPP: f64 = 0.001;
const MAX_FILTER_BYTES: u64 = 512 << 20;

/// Returns the hashes of `keys` in batches. Consecutive integers are the keys most likely to expose a weak hash.
fn hash_keys(keys: Range<i64>) -> impl Iterator<Item = Vec<u64>> {
    keys.clone().step_by(BATCH_ROWS).map(move |start| {
        let column = Int64Array::from_iter_values(start..keys.end.min(start + BATCH_ROWS as i64));
        Keys::new(&[Arc::new(column)], true).compute_hashes(HASH_MASK)
    })
}

fn main() {
    for key_count in [1000, 100_000, 10_000_000, 200_000_000] {
        let block_count = compute_block_count(key_count as u64, FPP, MAX_FILTER_BYTES, 1);
        let mut filter = BloomFilter::new(block_count);
        for hashes in hash_keys(0..key_count) {
            filter.insert(hashes.into_iter());
        }
        let mut false_positive_count = 0;
        for hashes in hash_keys(key_count..key_count + PROBE_COUNT) {
            filter.probe(&hashes, |hash| hash, |_| false_positive_count += 1);
        }
        let measured = f64::from(false_positive_count) / PROBE_COUNT as f64;
        let expected = compute_expected_fpr(key_count as u64, block_count);
        println!("{key_count:>11} keys: measured {measured:.5}, expected {expected:.5}");
    }
}
