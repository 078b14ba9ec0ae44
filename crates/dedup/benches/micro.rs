//! Benchmarks of key hashing, the Bloom filter and the key index: `cargo bench --bench micro`.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, StringArray};
use cupel_common::BATCH_ROWS;
use cupel_common::options::HASH_MASK;
use cupel_dedup::bloom_filter::{BloomFilter, compute_block_count};
use cupel_dedup::index::IndexWriter;
use cupel_dedup::{Keys, index};
use divan::Bencher;
use divan::counter::ItemsCount;
use rand::prelude::*;

const PROBE_COUNT: usize = 1 << 20;
const FPP: f64 = 0.001;
const MAX_FILTER_BYTES: u64 = 1 << 30;

fn main() {
    divan::main();
}

#[divan::bench(args = ["uuid", "bigint", "both"])]
fn hash_keys(bencher: Bencher, key_type: &str) {
    let uuids: ArrayRef = Arc::new(StringArray::from_iter_values((0..BATCH_ROWS).map(|id| format!("{id:036}"))));
    let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values(0..BATCH_ROWS as i64));
    let columns = match key_type {
        "uuid" => vec![uuids],
        "bigint" => vec![numbers],
        _ => vec![uuids, numbers],
    };
    bencher.counter(ItemsCount::new(BATCH_ROWS)).bench_local(|| Keys::new(&columns, true).compute_hashes(HASH_MASK));
}

fn generate_hashes(seed: u64, count: usize) -> impl Iterator<Item = u64> {
    SmallRng::seed_from_u64(seed).random_iter::<u64>().take(count).map(|hash| hash & HASH_MASK)
}

fn build_filter(key_count: usize) -> BloomFilter {
    let mut filter = BloomFilter::new(compute_block_count(key_count as u64, FPP, MAX_FILTER_BYTES, 1));
    filter.insert(generate_hashes(1, key_count));
    filter
}

#[divan::bench(args = [10_000, 2_500_000, 25_000_000], consts = [true, false], sample_count = 20)]
fn probe_filter<const USE_SIMD: bool>(bencher: Bencher, key_count: usize) {
    let filter = build_filter(key_count);
    let hashes = Vec::from_iter(generate_hashes(2, PROBE_COUNT));
    let mut match_count = 0;
    bencher.counter(ItemsCount::new(PROBE_COUNT)).bench_local(|| {
        if USE_SIMD {
            filter.probe(&hashes, |hash| hash, |_| match_count += 1);
        } else {
            filter.probe_portable(&hashes, |hash| hash, |_| match_count += 1);
        }
        match_count
    });
}

#[divan::bench(args = [10_000, 2_500_000, 25_000_000], sample_count = 20)]
fn probe_index(bencher: Bencher, key_count: usize) {
    let filter = build_filter(key_count);
    let mut writer = IndexWriter::new(Vec::new(), 0).unwrap();
    writer.push(&Vec::from_iter(generate_hashes(2, PROBE_COUNT))).unwrap();
    let bytes = writer.finish().unwrap();
    let bencher = bencher.counter(ItemsCount::new(PROBE_COUNT));
    bencher.bench_local(|| index::probe_index(&bytes[..], 0, &filter, |_| Ok(())).unwrap());
}
