//! What keeps a table with very many commits as fast as a new one.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use cupel_common::options::MaintainOptions;
use cupel_table::{DataFile, Table, TableCommit, TableFormat};
use rand::prelude::*;

use crate::harness::store::{Fault, FaultyStore};
use crate::harness::{TestLake, assert_commits, format_event, format_events};

/// A Delta log of this length is probed instead of listed.
const LONG_LOG_VERSION: u64 = 210;

fn create_silver(table_format: TableFormat) -> (TestLake, Table) {
    let lake = TestLake::local().with_format(table_format);
    lake.put_source_file("a.jsonl", format_events(["a"]));
    lake.run_pipeline();
    let table = lake.load_table("silver");
    (lake, table)
}

fn format_commit_path(version: u64) -> String {
    format!("silver/_delta_log/{version:020}.json")
}

fn add_empty_commits(lake: &TestLake, versions: impl IntoIterator<Item = u64>) {
    for version in versions {
        fs::write(lake.resolve_path(&format_commit_path(version)), r#"{"commitInfo": {}}"#).unwrap();
    }
}

fn create_long_log() -> (TestLake, Table) {
    let (lake, table) = create_silver(TableFormat::Delta);
    add_empty_commits(&lake, 1..=LONG_LOG_VERSION);
    table.compact_history().unwrap();
    let table = lake.load_table("silver");
    (lake, table)
}

#[test]
fn long_delta_log_is_not_listed() {
    let (lake, table) = create_long_log();
    // A listing would fail on the gap before this commit.
    add_empty_commits(&lake, [LONG_LOG_VERSION + 1000]);
    assert_eq!(table.refresh().unwrap().version(), Some(LONG_LOG_VERSION));
    add_empty_commits(&lake, LONG_LOG_VERSION + 1..=LONG_LOG_VERSION + 12);
    assert!(table.refresh().unwrap().is_history_compaction_due());
    table.compact_history().unwrap();
    for latest in [table.refresh().unwrap(), lake.load_table("silver")] {
        assert_eq!((latest.version(), latest.list_files().unwrap().len()), (Some(LONG_LOG_VERSION + 12), 1));
        assert!(!latest.is_history_compaction_due());
    }
}

#[test]
fn refresh_never_stops_at_a_gap_in_a_long_delta_log() {
    let (lake, table) = create_long_log();
    let last_version = LONG_LOG_VERSION + 30;
    add_empty_commits(&lake, LONG_LOG_VERSION + 2..=last_version);
    assert!(table.refresh().is_err());

    // An interrupted cleanup leaves a gap of any length before a checkpoint.
    add_empty_commits(&lake, [LONG_LOG_VERSION + 1]);
    table.compact_history().unwrap();
    for version in LONG_LOG_VERSION + 1..last_version {
        fs::remove_file(lake.resolve_path(&format_commit_path(version))).unwrap();
    }
    assert_eq!(table.refresh().unwrap().version(), Some(last_version));
}

#[test]
fn refreshed_delta_snapshot_equals_a_loaded_one() {
    let (lake, mut table) = create_silver(TableFormat::Delta);
    let template = table.list_files().unwrap().remove(0);
    let describe_table = |table: &Table| {
        let describe_file = |file: DataFile| (file.row_count(), file.path, file.size, file.partition_values);
        let versions = ["a", "b"].map(|id| table.get_transaction_version(id).unwrap());
        (BTreeSet::from_iter(table.list_files().unwrap().into_iter().map(describe_file)), versions)
    };
    let mut rng = StdRng::seed_from_u64(1);
    let mut earlier_tables = Vec::new();
    for step in 0..40 {
        let writer = lake.load_table("silver");
        let mut remove = writer.list_files().unwrap();
        remove.retain(|_| rng.random_bool(0.3));
        // A path comes back after its removal, and can be added again while it is live.
        let added_file =
            DataFile { path: format!("{}.parquet", rng.random_range(0..8)), size: step, ..template.clone() };
        let add = Vec::from_iter(remove.iter().all(|file| file.path != added_file.path).then_some(added_file));
        let transaction = ["a", "b"].get(rng.random_range(0..3)).map(|&id| (id.to_owned(), step as i64));
        assert_commits(&writer, &TableCommit { add, remove, transaction, ..TableCommit::default() });
        if step % 9 == 0 {
            writer.compact_history().unwrap();
        }
        if rng.random_bool(0.7) {
            table = table.refresh().unwrap();
            let expected = describe_table(&lake.load_table("silver"));
            assert_eq!(describe_table(&table), expected, "step {step}");
            earlier_tables.push((table.clone(), expected));
        }
    }
    for (table, expected) in earlier_tables {
        assert_eq!(describe_table(&table), expected);
    }
}

#[test]
fn refresh_notices_a_commit_that_a_restore_has_replaced() {
    let (lake, table) = create_silver(TableFormat::Delta);
    let files = table.list_files().unwrap();
    assert_commits(&table, &TableCommit { remove: files, ..TableCommit::default() });
    assert!(table.refresh().unwrap().list_files().unwrap().is_empty());
    add_empty_commits(&lake, [1]);
    assert_eq!(table.refresh().unwrap().list_files().unwrap().len(), 1);
}

#[test]
fn superseded_delta_checkpoints_are_thinned_out() {
    let (lake, table) = create_silver(TableFormat::Delta);
    let old_time = SystemTime::now() - Duration::from_hours(48);
    for version in 1..=5 {
        add_empty_commits(&lake, [version]);
        table.compact_history().unwrap();
        let path = lake.resolve_path(&format!("silver/_delta_log/{version:020}.checkpoint.parquet"));
        File::open(path).unwrap().set_modified(if version <= 4 { old_time } else { SystemTime::now() }).unwrap();
    }
    table.refresh().unwrap().expire_history().unwrap();
    let names = lake.list_files("silver/_delta_log");
    let versions = names.iter().filter_map(|name| name.strip_suffix(".checkpoint.parquet")?.parse::<u64>().ok());
    // A reader may still use the fourth, whose successor is new.
    assert_eq!(Vec::from_iter(versions), [1, 4, 5]);
    assert_eq!(table.load_version(3).unwrap().list_files().unwrap().len(), 1);
}

#[test]
fn watcher_compaction_leaves_one_of_two_cores_free() {
    let read_partitions = Arc::new(Mutex::new(Vec::new()));
    let recorder = read_partitions.clone();
    let lake = TestLake::from_store(FaultyStore::from_fn(&Arc::default(), move |operation, path| {
        if let ("get", Some(rest)) = (operation, path.strip_prefix("silver/day=")) {
            recorder.lock().unwrap().push(rest[..10].to_owned());
        }
        Fault::None
    }));
    for run in 0..8 {
        let events = (1..=4).map(|day| format_event(format!("{run}-{day}"), day, 1));
        lake.put_source_file(&format!("{run}.jsonl"), String::from_iter(events));
        lake.run_pipeline();
    }
    read_partitions.lock().unwrap().clear();
    lake.maintain_tables(MaintainOptions { is_incremental: true, ..MaintainOptions::default() }).unwrap();
    // Concurrent tasks would interleave their reads.
    let mut partitions = read_partitions.lock().unwrap().clone();
    partitions.dedup();
    assert_eq!(partitions, ["2026-06-01", "2026-06-02", "2026-06-03", "2026-06-04"]);
}

#[test]
fn watcher_merges_indexes_in_its_maintenance_and_not_in_its_runs() {
    let mut lake = TestLake::local();
    lake.execution_options.is_watcher = true;
    lake.execution_options.min_index_merge_bytes = 256 << 10;
    let count_segments =
        || lake.list_files("silver/_cupel/index").iter().filter(|name| name.contains("/manifests/")).count();
    for id in 0..6 {
        lake.put_source_file(&format!("{id}.jsonl"), format_events([0, id + 1, 9]));
        lake.run_pipeline();
    }
    assert_eq!(count_segments(), 0);
    lake.maintain_tables(MaintainOptions { is_incremental: true, ..MaintainOptions::default() }).unwrap();
    assert_eq!(count_segments(), 1);
    lake.put_source_file("all.jsonl", format_events(0..10));
    assert_eq!(lake.run_pipeline().rows.written, 2);
}

#[test]
fn watcher_maintenance_deletes_the_old_indexes_of_compacted_files() {
    let lake = TestLake::local();
    for id in 0..8 {
        lake.put_source_file(&format!("{id}.jsonl"), format_events([id]));
        lake.run_pipeline();
    }
    let maintain_and_list_indexes = || {
        let options = MaintainOptions { is_incremental: true, expires_history: true, ..MaintainOptions::default() };
        lake.maintain_tables(options).unwrap();
        lake.list_files("silver/_cupel/index")
    };
    let names = maintain_and_list_indexes();
    assert_eq!(names.len(), 9);
    for name in names {
        let file = File::open(lake.resolve_path(&format!("silver/_cupel/index/{name}"))).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_hours(1)).unwrap();
    }
    assert_eq!(maintain_and_list_indexes().len(), 1);
}

#[test]
fn watcher_of_files_compacts_its_tables() {
    for table_format in [TableFormat::Delta, TableFormat::Iceberg] {
        let lake = TestLake::local().with_format(table_format);
        let mut watcher = lake.spawn_cli(&["run", "pipeline.yaml", "--watch", "20ms"]);
        let count_files = |path| lake.load_table(path).list_files().unwrap().len();
        for id in 1..=8 {
            lake.put_source_file(&format!("{id}.jsonl"), format_events([id]));
            while lake.read_rows("silver_runs").len() < id {
                watcher.wait_for_log("job ended");
            }
        }
        while count_files("silver_runs") > 1 {
            watcher.wait_for_log("job ended");
        }
        watcher.send_signal("TERM");
        assert_eq!(watcher.wait_for_exit_code(), Some(0));
        assert_eq!((count_files("silver"), lake.read_silver_values().len()), (1, 8));
    }
}
