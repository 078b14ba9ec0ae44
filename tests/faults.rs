//! Fault injection. Each store operation of a job fails in turn: before it takes effect, after it does, and as a crash.
//! After a retry, the tables must equal those of a job without faults.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{cmp, thread};

use cupel_common::Result;
use cupel_common::config::{SourceFormat, TableFormat};
use cupel_common::dlq::DlqPredicate;
use cupel_common::options::{MaintainOptions, RunOptions};
use cupel_common::schema::Type;
use cupel_proto::request::Command;
use cupel_table::TableCommit;
use object_store::ObjectStore;
use object_store::memory::InMemory;
use serde_json::{Value, json};

use crate::harness::store::{Fault, FaultyStore};
use crate::harness::{TestLake, assert_commits, create_run_options, format_event, format_events, parse_columns};

/// The state that must be equal after a job without faults and after a retried job.
#[derive(Debug, PartialEq)]
struct LakeContents {
    silver: Vec<String>,
    dlq: Vec<String>,
    runs: Vec<String>,
    audit: Vec<String>,
    bronze: Vec<String>,
    silver_schema: Option<String>,
    audit_schema: Option<String>,
    silver_file_count: usize,
}

impl LakeContents {
    fn read(lake: &TestLake) -> Self {
        let read_schema = |table_path| {
            let descriptor = lake.load_table(table_path).get_descriptor().unwrap();
            descriptor.map(|descriptor| Type::Struct(descriptor.fields).to_string())
        };
        Self {
            silver: lake.read_lines("silver", &["id", "n", "day"]),
            dlq: lake.read_lines("silver_dlq", &["dlq_id", "error_reasons", "replay_status", "replay_attempts"]),
            runs: lake
                .read_lines("silver_runs", &["status", "total_records", "written_records", "quarantined_records"]),
            audit: lake.read_lines("audit", &["id", "n"]),
            bronze: lake.read_lines("landed", &["id", "n", "_rescued_data"]),
            silver_schema: read_schema("silver"),
            audit_schema: read_schema("audit"),
            silver_file_count: lake.load_table("silver").list_files().unwrap().len(),
        }
    }
}

fn create_lake(store: Arc<dyn ObjectStore>) -> TestLake {
    TestLake::from_store(store).with_config(json!({"dedup": {"audit_path": "audit", "mode": "upsert"}}))
}

/// Runs `job` on a copy of `initial_files`, with the fault that `select_fault` returns for each operation index. If it
/// fails, it is retried without faults. Returns the resulting lake and the operation count of the first attempt.
fn run_with_faults(
    format: TableFormat,
    initial_files: &InMemory,
    job: impl Fn(&TestLake) -> Result<()>,
    select_fault: impl Fn(usize) -> Fault + Send + Sync + 'static,
) -> (TestLake, usize) {
    let files = Arc::new(initial_files.fork());
    let operation_count = Arc::new(AtomicUsize::new(0));
    let counter = operation_count.clone();
    let store = FaultyStore::from_fn(&files, move |_, _| select_fault(counter.fetch_add(1, SeqCst)));
    let first_result = job(&create_lake(store).with_format(format));
    let lake = create_lake(files).with_format(format);
    if first_result.is_err() {
        job(&lake).unwrap();
    }
    (lake, operation_count.load(SeqCst))
}

/// Asserts that silver has no orphan files, at the latest after the next run, which completes a failed cleanup.
fn assert_orphans_are_removed(lake: &TestLake, case: &str) {
    // The files of `maintain` belong to no transaction. Only a later vacuum deletes them.
    let list_orphans =
        || Vec::from_iter(lake.list_orphan_files().into_iter().filter(|name| !name.contains("cupel-0-")));
    if !list_orphans().is_empty() {
        lake.put_source_file("next.jsonl", format_events(["next"]));
        lake.run_pipeline();
        assert_eq!(list_orphans(), [""; 0], "{case}");
    }
}

/// Each is the fault of one operation, and the fault of all operations after it. The last one simulates a crash.
const FAULT_CASES: [(Fault, Fault); 3] = [
    (Fault::PermanentError, Fault::None),
    (Fault::LostResponse, Fault::None),
    (Fault::LostResponse, Fault::PermanentError),
];

/// Consecutive operations take turns, unless `CUPEL_TEST_ALL_FAULTS` is set.
fn select_fault_cases(operation_index: usize) -> Vec<(Fault, Fault)> {
    match std::env::var_os("CUPEL_TEST_ALL_FAULTS") {
        Some(_) => FAULT_CASES.to_vec(),
        None => vec![FAULT_CASES[operation_index % FAULT_CASES.len()]],
    }
}

fn assert_recovers_from_each_fault(prepare: impl Fn(&TestLake), job: impl Fn(&TestLake) -> Result<()>) {
    for format in [TableFormat::Iceberg, TableFormat::Delta] {
        assert_format_recovers_from_each_fault(format, &prepare, &job);
    }
}

fn assert_format_recovers_from_each_fault(
    format: TableFormat,
    prepare: impl Fn(&TestLake),
    job: impl Fn(&TestLake) -> Result<()>,
) {
    let initial_files = Arc::new(InMemory::new());
    prepare(&create_lake(initial_files.clone()).with_format(format));
    let (fault_free_lake, operation_count) = run_with_faults(format, &initial_files, &job, |_| Fault::None);
    let expected = LakeContents::read(&fault_free_lake);
    assert_ne!(expected, LakeContents::read(&create_lake(initial_files.clone())), "the job must change a table");
    for failing_index in 0..operation_count {
        for (fault, subsequent_fault) in select_fault_cases(failing_index) {
            let (lake, _) =
                run_with_faults(format, &initial_files, &job, move |index| match index.cmp(&failing_index) {
                    cmp::Ordering::Less => Fault::None,
                    cmp::Ordering::Equal => fault,
                    cmp::Ordering::Greater => subsequent_fault,
                });
            let case = format!(
                "{format}, operation {failing_index} of {operation_count}: {fault:?}, then {subsequent_fault:?}"
            );
            assert_eq!(LakeContents::read(&lake), expected, "{case}");
            assert_orphans_are_removed(&lake, &case);
        }
    }
}

fn put_first_batch(lake: &TestLake) {
    lake.put_source_file(
        "a.jsonl",
        format_event("a", 29, 1)
            + &format_event("b", 29, 1)
            + &format_event("b", 29, 2)
            + &format_event("c", 29, -1)
            + "oops\n",
    );
}

fn run_first_batch(lake: &TestLake) {
    put_first_batch(lake);
    lake.run_pipeline();
}

fn run_job(lake: &TestLake) -> Result<()> {
    lake.try_run_pipeline(create_run_options()).map(drop)
}

fn run_maintenance(lake: &TestLake) -> Result<()> {
    lake.maintain_tables(MaintainOptions::default()).map(drop)
}

fn discard_negative_records(lake: &TestLake) -> Result<()> {
    let predicate = DlqPredicate { reason: Some("NEGATIVE".to_owned()), ..DlqPredicate::default() };
    lake.run_command::<u64>(Command::Discard { predicate, dry_run: false }).map(drop)
}

#[test]
fn first_run_recovers_from_each_fault() {
    assert_recovers_from_each_fault(put_first_batch, run_job);
}

#[test]
fn run_of_a_changed_file_recovers_from_each_fault() {
    let prepare = |lake: &TestLake| {
        run_first_batch(lake);
        lake.put_source_file(
            "a.jsonl",
            format_event("a", 30, 5) + &format_event("b", 29, 5) + &format_event("d", 30, 5) + "oops\nnew oops\n",
        );
    };
    assert_recovers_from_each_fault(prepare, run_job);
}

#[test]
fn replay_recovers_from_each_fault() {
    let predicate = DlqPredicate { category: Some("business_violation".to_owned()), ..DlqPredicate::default() };
    let replay = Command::Replay { predicate, fixes: vec!["n = -n".to_owned()], dry_run: false };
    assert_recovers_from_each_fault(run_first_batch, |lake| lake.run_command::<Value>(replay.clone()).map(drop));
}

#[test]
fn run_with_deletes_recovers_from_each_fault() {
    let prepare = |lake: &TestLake| {
        run_first_batch(lake);
        lake.put_source_file(
            "b.jsonl",
            format_event("a", 30, 0) + &format_event("d", 30, 0) + &format_event("b", 30, 7),
        );
    };
    assert_recovers_from_each_fault(prepare, |lake| {
        run_job(&lake.with_config(json!({"dedup": {"audit_path": "audit", "mode": "upsert", "delete_when": "n = 0"}})))
    });
}

#[test]
fn erase_recovers_from_each_fault() {
    let prepare = |lake: &TestLake| {
        lake.put_source_file("0.jsonl", format_event("b", 28, -1));
        run_first_batch(lake);
    };
    assert_recovers_from_each_fault(prepare, |lake| lake.erase_value("id", "b", false).map(drop));
}

#[test]
fn rollback_recovers_from_each_fault() {
    let prepare = |lake: &TestLake| {
        run_first_batch(lake);
        lake.put_source_file("b.jsonl", format_event("a", 30, 5) + "new oops\n");
        lake.try_run_pipeline(RunOptions { run_id: Some("bad".to_owned()), ..create_run_options() }).unwrap();
    };
    assert_recovers_from_each_fault(prepare, |lake| lake.roll_back_run("bad").map(drop));
}

#[test]
fn discard_recovers_from_each_fault() {
    assert_recovers_from_each_fault(run_first_batch, discard_negative_records);
}

#[test]
fn cleanup_recovers_from_each_fault() {
    let prepare = |lake: &TestLake| {
        run_first_batch(lake);
        discard_negative_records(lake).unwrap();
    };
    assert_recovers_from_each_fault(prepare, |lake| {
        lake.run_command::<u64>(Command::Cleanup { as_of: "2027-06-30".parse().unwrap(), dry_run: false }).map(drop)
    });
}

fn run_two_batches(lake: &TestLake) {
    run_first_batch(lake);
    lake.put_source_file(
        "b.jsonl",
        format_event("d", 29, 1) + "{\"id\":\"e\",\"ts\":\"2026-06-29\",\"n\":1,\"m\":2}\nagain\n",
    );
    lake.run_pipeline();
}

/// Adds and backfills the column `m`, which the default pipeline does not declare.
fn add_column(lake: &TestLake) -> Result<()> {
    let mut extended_lake = lake.clone();
    extended_lake.config_overrides["columns"] =
        parse_columns("id: string, ts: timestamp, n: bigint, day: date, m: int");
    extended_lake.apply_schema(&[], &["m"]).map(drop)
}

#[test]
fn schema_change_recovers_from_each_fault() {
    assert_recovers_from_each_fault(run_two_batches, add_column);
}

#[test]
fn landing_recovers_from_each_fault() {
    assert_recovers_from_each_fault(put_first_batch, |lake| lake.land_files(SourceFormat::Jsonl).map(drop));
}

#[test]
fn maintenance_recovers_from_each_fault() {
    let prepare = |lake: &TestLake| {
        for name in ["a", "b"] {
            lake.put_source_file(name, format_events([name]));
            lake.with_config(json!({})).run_pipeline();
        }
    };
    assert_recovers_from_each_fault(prepare, run_maintenance);
}

/// Runs `job` on a new thread, because a fault injector runs inside a Tokio runtime and cannot block on another.
fn run_outside_runtime(job: impl FnOnce() + Send) {
    thread::scope(|scope| drop(scope.spawn(job)));
}

/// The inner job runs to completion just before the outer job commits to silver.
#[test]
fn run_schema_change_and_maintenance_resolve_commit_conflicts() {
    let jobs: [fn(&TestLake) -> Result<()>; 3] = [run_job, add_column, run_maintenance];
    for (outer, inner) in [(0, 1), (1, 0), (0, 2), (2, 0), (1, 2), (2, 1)] {
        let files = Arc::new(InMemory::new());
        let lake = create_lake(files.clone());
        run_two_batches(&lake);
        lake.put_source_file(
            "c.jsonl",
            format_event("a", 30, 9) + &format_event("b", 1, 9) + &format_event("f", 30, 9),
        );
        let has_inner_run = Arc::new(AtomicBool::new(false));
        let inner_flag = has_inner_run.clone();
        let inner_lake = lake.clone();
        let outer_lake = create_lake(FaultyStore::from_fn(&files, move |operation, path| {
            if operation == "put" && path.starts_with("silver/_delta_log") && !inner_flag.swap(true, SeqCst) {
                run_outside_runtime(|| jobs[inner](&inner_lake).unwrap());
            }
            Fault::None
        }));
        // Files that maintenance wrote with the old schema cannot be committed under the new one.
        let should_succeed = (outer, inner) != (2, 1);
        assert_eq!(jobs[outer](&outer_lake).is_ok(), should_succeed);
        assert!(has_inner_run.load(SeqCst));
        for job in jobs {
            job(&lake).unwrap();
        }
        assert_eq!(
            lake.read_lines("silver", &["id", "n", "m"]),
            ["a 9 null", "b 2 null", "d 1 null", "e 1 2", "f 9 null"],
            "{outer} and {inner}"
        );
    }
}

#[test]
fn append_only_dlq_is_rejected_before_a_replay_commits() {
    let lake = TestLake::local();
    run_first_batch(&lake);
    let mut metadata = lake.load_table("silver_dlq").metadata().unwrap().clone();
    metadata.properties.insert("delta.appendOnly".to_owned(), "true".to_owned());
    assert_commits(&lake.load_table("silver_dlq"), &TableCommit { metadata: Some(metadata), ..TableCommit::default() });
    assert!(lake.replay_dlq(&["n = -n"]).unwrap_err().message.contains("appendOnly"));
    assert!(discard_negative_records(&lake).is_err());
    assert_eq!(lake.load_table("silver").version(), Some(0));
}

#[test]
fn tables_can_be_in_different_stores() {
    let lake = TestLake::in_memory();
    let local_lake = TestLake::local();
    run_first_batch(&lake.with_config(json!({"dlq": {"path": local_lake.resolve_path("dlq")}})));
    assert_eq!(local_lake.read_rows("dlq").len(), 2);
}

#[test]
fn transient_error_is_retried_and_permanent_error_names_its_path() {
    let files = Arc::new(InMemory::new());
    let read_count = Arc::new(AtomicUsize::new(0));
    put_first_batch(&TestLake::from_store(files.clone()));
    let create_store = |fault, failure_count| {
        let read_count = read_count.clone();
        read_count.store(0, SeqCst);
        FaultyStore::from_fn(&files, move |operation, path| {
            if (operation, path) == ("get", "bronze/a.jsonl") && read_count.fetch_add(1, SeqCst) < failure_count {
                fault
            } else {
                Fault::None
            }
        })
    };
    let error = TestLake::from_store(create_store(Fault::PermanentError, 99))
        .try_run_pipeline(create_run_options())
        .unwrap_err();
    assert!(error.message.contains("s3://lake/bronze/a.jsonl"), "{error}");
    assert_eq!(read_count.load(SeqCst), 1, "{error}");
    assert_eq!(TestLake::from_store(create_store(Fault::TransientError, 2)).run_pipeline().rows.written, 2);
}

#[test]
fn store_without_conditional_puts_is_rejected_before_any_write() {
    let lake = TestLake::from_store(FaultyStore::from_fn(&Arc::default(), |_, _| Fault::IgnoredPrecondition));
    put_first_batch(&lake);
    assert!(lake.try_run_pipeline(create_run_options()).unwrap_err().message.contains("conditional puts"));
    assert_eq!(Vec::from_iter(lake.list_files("")), ["bronze/a.jsonl"]);
}

#[test]
fn run_restarts_when_a_concurrent_run_deletes_its_transaction_marker() {
    let files = Arc::new(InMemory::new());
    let has_concurrent_run = AtomicBool::new(false);
    let concurrent_lake = TestLake::from_store(files.clone());
    put_first_batch(&concurrent_lake);
    let restarting_lake = TestLake::from_store(FaultyStore::from_fn(&files, move |operation, path| {
        if operation == "get" && path.ends_with("/claim") && !has_concurrent_run.swap(true, SeqCst) {
            run_outside_runtime(|| drop(concurrent_lake.run_pipeline()));
        }
        Fault::None
    }));
    assert_eq!(restarting_lake.run_pipeline().rows.read, 0);
    assert_eq!(restarting_lake.read_silver_values().len(), 2);
}

fn copy_directory(source: &TestLake, target: &TestLake, directory: &str) {
    for name in source.list_files(directory) {
        let path = format!("{directory}/{name}");
        source.storage.copy(&source.resolve_url(&path), &target.resolve_url(&path)).unwrap();
    }
}

#[test]
fn restoring_silver_from_a_backup_loses_and_duplicates_no_dlq_record() {
    let lake = TestLake::local();
    let backup = TestLake::local();
    run_first_batch(&lake);
    copy_directory(&lake, &backup, "silver");
    for name in ["b", "c", "d"] {
        lake.put_source_file(name, "oops");
        if name == "d" {
            lake.storage.delete_directory(&lake.resolve_url("silver")).unwrap();
            copy_directory(&backup, &lake, "silver");
        }
        lake.run_pipeline();
    }
    assert_eq!(lake.read_rows("silver_dlq").len(), 5);
    assert_eq!(lake.read_rows("silver_runs").len(), 4);
}

#[test]
fn lake_moved_after_a_crash_recovers_at_its_new_location() {
    let reject_copy = |operation: &str, _: &str| if operation == "copy" { Fault::PermanentError } else { Fault::None };
    let crashed_lake = TestLake::from_store(FaultyStore::from_fn(&Arc::default(), reject_copy));
    put_first_batch(&crashed_lake);
    assert!(run_job(&crashed_lake).is_err());
    let moved_lake = TestLake::local();
    moved_lake.put_source_file("_SUCCESS", "");
    copy_directory(&crashed_lake, &moved_lake, "silver");
    moved_lake.run_pipeline();
    assert_eq!(moved_lake.read_rows("silver_dlq").len(), 2);
    assert_eq!(crashed_lake.read_rows("silver_dlq").len(), 0);
}
