use bytes::Bytes;
use cupel_common::options::HASH_MASK;
use cupel_common::{ErrorKind, Result};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

fn write_shard(layout: SegmentLayout, shard: u32, entries: &[SegmentEntry]) -> Bytes {
    let mut writer = ShardWriter::new(Vec::new(), layout, shard);
    for &entry in entries.iter().filter(|(hash, _)| layout.find_shard(*hash) == shard) {
        writer.push(entry).unwrap();
    }
    writer.finish().unwrap().into()
}

fn open_shard(layout: SegmentLayout, shard: u32, file: &Bytes, buffer_bytes: u64) -> ShardReader<'_> {
    let clamp = |offset: u64| (offset as usize).min(file.len());
    let read_ranges: ReadRanges<'_> = Box::new(move |ranges| {
        Ok(ranges.iter().map(|range| file.slice(clamp(range.start)..clamp(range.end))).collect())
    });
    ShardReader::new(layout, shard, read_ranges, buffer_bytes)
}

fn scan_all(mut scanner: ShardScanner<'_>) -> Result<Vec<SegmentEntry>> {
    std::iter::from_fn(|| scanner.read_entry().transpose()).collect()
}

fn generate_entries(rng: &mut StdRng, row_count: u32, mask: u64) -> Vec<SegmentEntry> {
    let mut entries = Vec::from_iter((0..row_count).map(|ordinal| (rng.random::<u64>() & mask, ordinal)));
    entries.sort_unstable();
    entries
}

#[test]
fn lookups_and_scans_match_a_sorted_list() {
    for seed in 0..60 {
        let mut rng = StdRng::seed_from_u64(seed);
        // The narrow masks repeat hashes, and crowd them into few blocks.
        let mask = [HASH_MASK, HASH_MASK, !0 << 60, 0xff << 10, !0 << 62 | 0xf << 10][seed as usize % 5];
        let row_count = rng.random_range(0..6000);
        let entries = generate_entries(&mut rng, row_count, mask);
        let layout = SegmentLayout::new(seed.into(), row_count.into(), rng.random_range(500..8000));
        for shard in 0..layout.count_shards() {
            let file = write_shard(layout, shard, &entries);
            let hit_rate = [0.001, 0.05, 1.0][rng.random_range(0..3)];
            let mut hashes = Vec::from_iter(entries.iter().map(|entry| entry.0).filter(|_| rng.random_bool(hit_rate)));
            hashes.extend((0..20).map(|_| rng.random::<u64>() & HASH_MASK));
            hashes.retain(|&hash| layout.find_shard(hash) == shard);
            hashes.sort_unstable();
            hashes.dedup();
            let buffer_bytes = rng.random_range(0..20_000);
            let mut ordinals = Vec::new();
            open_shard(layout, shard, &file, buffer_bytes).look_up_hashes(&hashes, |row| ordinals.push(row)).unwrap();
            let expected = entries.iter().filter(|entry| hashes.binary_search(&entry.0).is_ok()).map(|entry| entry.1);
            assert_eq!(ordinals, Vec::from_iter(expected), "seed {seed}");

            let filter = ShardFilter::build(open_shard(layout, shard, &file, buffer_bytes)).unwrap();
            let mut stored_hashes = Vec::from_iter(entries.iter().map(|entry| entry.0));
            stored_hashes.retain(|&hash| layout.find_shard(hash) == shard);
            assert_eq!(filter.select_hashes(&stored_hashes), stored_hashes, "seed {seed}");

            let finer_layout = SegmentLayout { shard_bits: layout.shard_bits + 2, ..layout };
            let range = finer_layout.get_hash_range(shard * 4 + rng.random_range(0..4));
            let scanned = scan_all(open_shard(layout, shard, &file, buffer_bytes).scan_range(range.clone())).unwrap();
            assert_eq!(scanned, Vec::from_iter(entries.iter().copied().filter(|entry| range.contains(&entry.0))));
        }
    }
}

#[test]
fn changed_moved_or_missing_block_is_detected() {
    let mut rng = StdRng::seed_from_u64(1);
    let layout = SegmentLayout::new(7, 1000, 1000);
    let entries = generate_entries(&mut rng, 1000, HASH_MASK);
    let file = write_shard(layout, 0, &entries);
    assert!(file.len() < 12 * entries.len());
    let mut damaged_files = vec![
        file.slice(..file.len() - 1),
        file.slice(BLOCK_BYTES..),
        vec![0; file.len()].into(),
        write_shard(SegmentLayout { id: 8, ..layout }, 0, &entries),
    ];
    for _ in 0..200 {
        let mut bytes = file.to_vec();
        bytes[rng.random_range(0..file.len())] ^= 1 << rng.random_range(0..8);
        damaged_files.push(bytes.into());
    }
    for file in &damaged_files {
        let error = scan_all(open_shard(layout, 0, file, 4096).scan_range(0..=u64::MAX)).unwrap_err();
        assert_eq!(error.kind, ErrorKind::Corrupt);
        assert!(ShardFilter::build(open_shard(layout, 0, file, 4096)).is_err());
    }
}

#[test]
fn shard_filter_rejects_most_absent_hashes() {
    let mut rng = StdRng::seed_from_u64(2);
    let layout = SegmentLayout::new(7, 80_000, 5000);
    let file = write_shard(layout, 3, &generate_entries(&mut rng, 80_000, HASH_MASK));
    let filter = ShardFilter::build(open_shard(layout, 3, &file, 4096)).unwrap();
    let absent_hashes = Vec::from_iter((0..10_000).map(|_| rng.random_range(layout.get_hash_range(3)) & HASH_MASK));
    assert!(filter.select_hashes(&absent_hashes).len() < 500);
}

#[test]
fn manifest_survives_a_round_trip_and_no_damage() {
    let manifest = SegmentManifest { layout: SegmentLayout::new(u128::MAX, 30, 10), files: vec![(5, 10), (6, 20)] };
    let bytes = manifest.encode();
    assert_eq!(SegmentManifest::decode(&bytes).unwrap(), manifest);
    assert!((0..bytes.len()).all(|length| SegmentManifest::decode(&bytes[..length]).is_err()));
}
