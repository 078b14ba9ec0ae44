//! The merged key index: segments, copies of other writers' keys, and the cache.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use cupel_common::options::ExecutionOptions;
use cupel_common::summary::{IndexResult, RunSummary};
use cupel_proto::request::Command;
use cupel_storage::DiskCache;
use cupel_table::{CommitOutcome, DataFile, TableCommit};
use futures::executor::{block_on, block_on_stream};
use object_store::memory::InMemory;
use object_store::{ObjectStore, ObjectStoreExt};
use rand::rngs::StdRng;
use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};

use crate::harness::external_writer::rewrite_files;
use crate::harness::store::{Fault, FaultyStore};
use crate::harness::{TestLake, assert_commits, create_row_counts, format_event, format_events};

const INDEX_DIRECTORY: &str = "silver/_cupel/index";

fn merge_eagerly(mut lake: TestLake) -> TestLake {
    lake.execution_options.min_index_merge_bytes = 0;
    lake
}

/// The ranges of any two sets of ids overlap, so statistics prune nothing.
fn format_id(number: u32) -> String {
    format!("{:08x}", number.wrapping_mul(0x9e37_79b9))
}

fn run_ids(lake: &TestLake, name: impl ToString, numbers: impl IntoIterator<Item = u32>) -> RunSummary {
    let events = numbers.into_iter().map(|number| format_event(format_id(number), 10 + number % 3, 1));
    lake.put_source_file(&format!("{}.jsonl", name.to_string()), String::from_iter(events));
    lake.run_pipeline()
}

fn list_index_files(lake: &TestLake, directory: &str) -> Vec<String> {
    let paths = lake.list_files(INDEX_DIRECTORY).into_iter().filter(|path| path.contains(directory));
    paths.map(|path| format!("{INDEX_DIRECTORY}/{path}")).collect()
}

fn build_index(lake: &TestLake) -> IndexResult {
    lake.run_command(Command::Index).unwrap()
}

fn flip_bit(lake: &TestLake, path: &str, rng: &mut StdRng) {
    let mut bytes = lake.storage.get(&lake.resolve_url(path)).unwrap().to_vec();
    let offset = rng.random_range(0..bytes.len());
    bytes[offset] ^= 1 << rng.random_range(0..8);
    lake.storage.put(&lake.resolve_url(path), bytes.into()).unwrap();
}

#[test]
fn runs_keep_few_segments_and_probe_only_the_latest_files() {
    let lake = merge_eagerly(TestLake::local());
    for batch in 0..24 {
        let summary = run_ids(&lake, batch, (batch * 100..batch * 100 + 100).chain([0, batch * 50]));
        assert_eq!(summary.rows.written, 100);
        assert!(summary.bloom.probed <= 100, "batch {batch} probed {} keys", summary.bloom.probed);
        assert_eq!(summary.history.files_indexed, 0);
        assert!(list_index_files(&lake, "manifests").len() <= 3, "batch {batch}");
    }
    let verification = lake.verify_tables();
    assert!(verification.findings.is_empty());
    assert_eq!(verification.files_unindexed, 0);
    assert_eq!(build_index(&lake).keys, 2400);
}

#[test]
fn damaged_segments_and_other_writers_change_no_result() {
    for seed in 0..3 {
        let mut rng = StdRng::seed_from_u64(seed);
        let lake = merge_eagerly(TestLake::local());
        let mut stored = BTreeSet::new();
        for batch in 0..8 {
            let numbers = BTreeSet::from_iter((0..400).map(|_| rng.random_range(0..4000)));
            let repeated_count = numbers.intersection(&stored).count() as u64;
            let expected = create_row_counts(numbers.len() as u64 - repeated_count, 0, repeated_count, 0);
            assert_eq!(run_ids(&lake, batch, numbers.clone()).rows, expected, "seed {seed}, batch {batch}");
            stored.extend(numbers);
            let path = list_index_files(&lake, "/").into_iter().choose(&mut rng).unwrap();
            match rng.random_range(0..4) {
                0 => flip_bit(&lake, &path, &mut rng),
                1 => lake.storage.delete_file(&lake.resolve_url(&path)).unwrap(),
                2 => {
                    let table = lake.load_table("silver");
                    let outcome =
                        rewrite_files(&lake.storage, &table, &table.list_files().unwrap()[..1], |_| false, &[]);
                    assert_eq!(outcome.unwrap(), CommitOutcome::Committed);
                    let ids = lake.read_silver_values();
                    stored.retain(|&number| ids.contains_key(&format_id(number)));
                }
                _ => {}
            }
        }
        build_index(&lake);
        assert!(lake.verify_tables().findings.is_empty(), "seed {seed}");
    }
}

#[test]
fn verify_reports_a_damaged_segment_and_index_replaces_it() {
    let lake = merge_eagerly(TestLake::local());
    run_ids(&lake, "a", 0..600);
    build_index(&lake);
    flip_bit(&lake, &list_index_files(&lake, "segments")[0], &mut StdRng::seed_from_u64(0));
    assert_eq!(lake.verify_tables().findings[0].check, "index");
    assert_eq!(build_index(&lake).files_indexed, 3);
    assert!(lake.verify_tables().findings.is_empty());
}

/// Gives silver's files names that another engine might, and returns their paths.
fn rename_data_files(lake: &TestLake) -> Vec<String> {
    let table = lake.load_table("silver");
    let old_files = table.list_files().unwrap();
    let mut new_files = Vec::new();
    for (index, file) in old_files.iter().enumerate() {
        let new_file = DataFile { path: format!("part-{index}.parquet"), ..file.without_statistics() };
        let urls = [file, &new_file].map(|file| file.resolve_url(table.url()).unwrap());
        lake.storage.copy(&urls[0], &urls[1]).unwrap();
        new_files.push(new_file);
    }
    let paths = new_files.iter().map(|file| format!("silver/{}", file.path)).collect();
    assert_commits(&table, &TableCommit { add: new_files, remove: old_files, ..TableCommit::default() });
    paths
}

#[test]
fn keys_of_another_writer_are_compared_without_its_data_files() {
    for builds_index in [true, false] {
        let lake = merge_eagerly(TestLake::local());
        run_ids(&lake, "a", 0..600);
        let paths = rename_data_files(&lake);
        if builds_index {
            build_index(&lake);
        } else {
            assert_eq!(run_ids(&lake, "indexes", 0..9).rows, create_row_counts(0, 0, 9, 0));
            assert_eq!(run_ids(&lake, "copies", 0..10).rows, create_row_counts(0, 0, 10, 0));
        }
        flip_bit(&lake, &list_index_files(&lake, "keys")[0], &mut StdRng::seed_from_u64(0));
        assert_eq!(run_ids(&lake, "repairs", 0..600).rows, create_row_counts(0, 0, 600, 0));
        for path in paths {
            lake.storage.put(&lake.resolve_url(&path), "unreadable".into()).unwrap();
        }
        assert_eq!(run_ids(&lake, "b", 590..610).rows, create_row_counts(10, 0, 10, 0));
    }
}

#[test]
fn upsert_pairs_copied_keys_with_their_stored_versions() {
    let lake = merge_eagerly(TestLake::local().with_config(serde_json::json!({"dedup": {"mode": "upsert"}})));
    let format_rows = |get_minute: fn(u32) -> u32, n: u32| {
        let format_row =
            |id| format!("{{\"id\": \"k{id}\", \"ts\": \"2026-06-30T10:{:02}:00Z\", \"n\": {n}}}\n", get_minute(id));
        String::from_iter((0..600).map(format_row))
    };
    lake.put_source_file("a.jsonl", format_rows(|id| id % 3 * 20, 1));
    lake.run_pipeline();
    rename_data_files(&lake);
    build_index(&lake);
    assert!(!list_index_files(&lake, "keys").is_empty());
    lake.put_source_file("b.jsonl", format_rows(|_| 10, 2));
    assert_eq!(lake.run_pipeline().rows.updated, 200);
    let expected = (0..600).map(|id| (format!("k{id}"), if id % 3 == 0 { 2 } else { 1 }));
    assert_eq!(lake.read_silver_values(), expected.collect());
}

/// Returns a lake of 600 keys whose index segments are in the cache at `cache_directory`.
fn create_cached_lake(cache_directory: &std::path::Path) -> TestLake {
    let mut lake = merge_eagerly(TestLake::from_store(Arc::new(object_store::memory::InMemory::new())));
    lake.storage = lake.storage.with_cache(Some(DiskCache::new(cache_directory.to_owned(), 1 << 20)));
    run_ids(&lake, "a", 0..600);
    build_index(&lake);
    run_ids(&lake, "fills_cache", 0..600);
    lake
}

#[test]
fn cached_segment_is_not_read_from_the_store_again() {
    let directory = tempfile::tempdir().unwrap();
    let lake = create_cached_lake(directory.path());
    for path in list_index_files(&lake, "segments") {
        lake.storage.delete_file(&lake.resolve_url(&path)).unwrap();
    }
    lake.put_source_file("b.jsonl", format_events([format_id(7), "8".to_owned()]));
    let summary = lake.run_pipeline();
    assert_eq!(summary.rows, create_row_counts(1, 0, 1, 0));
    assert_eq!(summary.history.files_indexed, 0);
}

#[test]
fn purge_clears_its_own_cache_at_once_and_another_on_its_next_use() {
    let lake = merge_eagerly(TestLake::in_memory());
    let directories = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let list_entries = |index: usize| {
        let paths = std::fs::read_dir(&directories[index]).unwrap().map(|entry| entry.unwrap().path());
        BTreeSet::from_iter(paths.filter(|path| path.extension().is_none()))
    };
    run_ids(&lake, "a", 0..600);
    build_index(&lake);
    let [purging_lake, other_lake] = [0, 1].map(|index| {
        let mut lake = lake.clone();
        lake.storage = lake.storage.with_cache(Some(DiskCache::new(directories[index].path().to_owned(), 1 << 20)));
        run_ids(&lake, format!("fills_cache_{index}"), 0..600);
        assert!(!list_entries(index).is_empty());
        lake
    });
    purging_lake.erase_value("id", format_id(7), true).unwrap();
    assert!(list_entries(0).is_empty());
    other_lake.run_pipeline();
    assert!(list_entries(1).is_empty());

    build_index(&lake);
    run_ids(&other_lake, "fills_cache_again", 0..600);
    other_lake.run_pipeline();
    assert!(!list_entries(1).is_empty(), "one purge clears a cache once");
}

#[test]
fn damaged_cache_entry_is_replaced_and_the_stored_segment_stays() {
    let directory = tempfile::tempdir().unwrap();
    let lake = create_cached_lake(directory.path());
    let manifests = list_index_files(&lake, "manifests");
    for entry in std::fs::read_dir(directory.path()).unwrap() {
        std::fs::write(entry.unwrap().path(), "damaged").unwrap();
    }
    let summary = run_ids(&lake, "b", 0..600);
    assert_eq!((summary.rows.duplicates_in_history, summary.history.files_indexed), (600, 0));
    assert_eq!(list_index_files(&lake, "manifests"), manifests);
}

/// A purge deletes the index, which must not come back from the memory of a merge.
#[test]
fn merge_stores_nothing_if_the_index_is_deleted_meanwhile() {
    let store = Arc::new(InMemory::new());
    let inner_store = store.clone();
    let is_purge_due = AtomicBool::new(true);
    let lake = merge_eagerly(TestLake::from_store(FaultyStore::from_fn(&store, move |operation, path| {
        let is_shard = path.contains("/segments/") && !path.ends_with("/merge");
        if operation == "put" && is_shard && is_purge_due.swap(false, SeqCst) {
            for object in block_on_stream(inner_store.list(Some(&INDEX_DIRECTORY.into()))) {
                block_on(inner_store.delete(&object.unwrap().location)).unwrap();
            }
        }
        Fault::None
    })));
    run_ids(&lake, "first", 0..30);
    build_index(&lake);
    assert_eq!(list_index_files(&lake, ""), [""; 0]);
    assert_eq!(run_ids(&lake, "second", 0..31).rows.written, 1);
}

#[test]
fn watcher_runs_merge_the_indexes_of_other_writers_files() {
    let mut lake = TestLake::local();
    run_ids(&lake, "first", 0..300);
    rename_data_files(&lake);
    lake.execution_options.is_watcher = true;
    lake.execution_options.min_index_merge_bytes = 64 << 10;
    for batch in 0..2 {
        assert_eq!(run_ids(&lake, batch, 0..300).rows.written, 0);
    }
    assert_eq!(list_index_files(&lake, "manifests").len(), 1);
}

#[test]
fn watcher_finds_stored_keys_through_its_shard_filters_and_reads_no_shard_for_most_new_keys() {
    let shard_read_count = Arc::new(AtomicUsize::new(0));
    let counter = shard_read_count.clone();
    let store = FaultyStore::from_fn(&Arc::new(InMemory::new()), move |operation, path| {
        counter.fetch_add(usize::from(operation == "get" && path.contains("/segments/")), SeqCst);
        Fault::None
    });
    let mut lake = merge_eagerly(TestLake::from_store(store));
    run_ids(&lake, "history", 0..1000);
    build_index(&lake);
    lake.execution_options = ExecutionOptions { is_watcher: true, ..ExecutionOptions::default() };
    for batch in 0..6 {
        assert_eq!(run_ids(&lake, batch, 0..1001 + batch).rows.written, 1);
    }
    assert!(shard_read_count.swap(0, SeqCst) > 0);
    for number in 2000..2010 {
        assert_eq!(run_ids(&lake, number, [number]).rows.written, 1);
    }
    assert!(shard_read_count.load(SeqCst) < 5);
}
