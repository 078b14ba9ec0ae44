//! Deterministic interleavings of concurrent runs, a second pipeline, a replay and an external writer, with crashes.
//!
//! Only one actor at a time can use the store, and the seed selects the operations at which another actor continues.
//! `CUPEL_SCHEDULES=5000..5001` sets the range of seeds.

use std::collections::BTreeSet;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::{cmp, env, iter, thread};

use arrow::array::RecordBatch;
use cupel_common::Result;
use cupel_common::dlq::get_string_column;
use cupel_table::parquet::DataFileReader;
use cupel_table::{Catalog, CommitOutcome, DataFile, PathCatalog, Table, TableFormat};
use object_store::memory::InMemory;
use rand::prelude::*;
use serde_json::json;
use tokio::sync::watch;

use crate::harness::external_writer::rewrite_files;
use crate::harness::store::{Fault, FaultInjector, FaultyStore};
use crate::harness::{TestLake, create_run_options, format_event, format_events};

const SWITCH_PROBABILITY_AT_COMMIT: f64 = 0.6;
const SWITCH_PROBABILITY: f64 = 0.08;
const CRASH_PROBABILITY: f64 = 0.4;
/// The index of the operation after which an actor crashes is drawn from this range.
const CRASH_INDEXES: Range<usize> = 0..110;
/// A schedule mostly waits, so several run in parallel.
const PARALLEL_SCHEDULE_COUNT: usize = 4;

/// Serializes the store operations of concurrent actors in an order that depends only on a seed.
pub struct DeterministicScheduler {
    /// The only actor whose operations can proceed.
    current_actor: watch::Sender<usize>,
    state: Mutex<SchedulerState>,
}

struct SchedulerState {
    running_actors: Vec<usize>,
    rng: StdRng,
}

impl DeterministicScheduler {
    pub fn new(actor_count: usize, seed: u64) -> Self {
        let state = SchedulerState { running_actors: (0..actor_count).collect(), rng: StdRng::seed_from_u64(seed) };
        Self { current_actor: watch::Sender::new(0), state: Mutex::new(state) }
    }

    /// With `probability`, makes a random running actor the current one.
    fn switch_actor(&self, probability: f64) {
        let SchedulerState { running_actors, rng } = &mut *self.state.lock().unwrap();
        if rng.random_bool(probability)
            && let Some(&next_actor) = running_actors.choose(rng)
        {
            self.current_actor.send_replace(next_actor);
        }
    }

    pub fn finish_actor(&self, actor: usize) {
        self.state.lock().unwrap().running_actors.retain(|&other| other != actor);
        self.switch_actor(1.0);
    }

    /// Returns an injector that delays each operation until `actor` is current. The actor crashes just after its
    /// operation `crash_index` takes effect.
    pub fn create_injector(self: &Arc<Self>, actor: usize, crash_index: Option<usize>) -> FaultInjector {
        let scheduler = self.clone();
        let operation_count = Arc::new(AtomicUsize::new(0));
        Arc::new(move |operation, path| {
            let scheduler = scheduler.clone();
            let operation_count = operation_count.clone();
            Box::pin(async move {
                if !scheduler.state.lock().unwrap().running_actors.contains(&actor) {
                    return Fault::PermanentError;
                }
                if *scheduler.current_actor.borrow() == actor {
                    let is_commit =
                        operation == "put" && (path.contains("_delta_log") || path.ends_with(".metadata.json"));
                    scheduler.switch_actor(if is_commit { SWITCH_PROBABILITY_AT_COMMIT } else { SWITCH_PROBABILITY });
                }
                let _ = scheduler.current_actor.subscribe().wait_for(|&current| current == actor).await;
                let index = operation_count.fetch_add(1, SeqCst);
                match crash_index.map(|crash_index| index.cmp(&crash_index)) {
                    None | Some(cmp::Ordering::Less) => Fault::None,
                    Some(cmp::Ordering::Equal) => Fault::LostResponse,
                    Some(cmp::Ordering::Greater) => Fault::PermanentError,
                }
            })
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    Run,
    OtherPipelineRun,
    Replay,
    ExternalWriter,
}

#[derive(Clone, Copy, PartialEq)]
enum ExternalWrite {
    InsertSharedKey,
    DeleteOldKey,
    CompactSilver,
    CompactDlq,
}

const EXTERNAL_WRITES: [ExternalWrite; 4] = [
    ExternalWrite::InsertSharedKey,
    ExternalWrite::DeleteOldKey,
    ExternalWrite::CompactSilver,
    ExternalWrite::CompactDlq,
];

fn get_first_id(batch: &RecordBatch) -> String {
    get_string_column(batch, "id").value(0).to_owned()
}

fn read_ids(lake: &TestLake, table: &Table, files: &[DataFile]) -> Result<BTreeSet<String>> {
    let descriptor = table.get_descriptor()?.unwrap();
    let reader = DataFileReader::new(&lake.storage, &descriptor, vec![0]);
    let mut ids = BTreeSet::new();
    for file in files {
        reader.read_live_rows(file, &[], |batch| {
            ids.extend((0..batch.num_rows()).map(|index| get_first_id(&batch.slice(index, 1))));
            Ok(())
        })?;
    }
    Ok(ids)
}

/// Executes `write`, or compacts the table if `write` does not apply to its rows. Returns whether it deleted the key
/// `old` after the batch that contains that key again was committed.
fn execute_external_write(lake: &TestLake, write: ExternalWrite) -> Result<bool> {
    let table_path = if write == ExternalWrite::CompactDlq { "silver_dlq" } else { "silver" };
    let table = PathCatalog.load_table(&lake.storage, &lake.resolve_url(table_path))?;
    let files = table.list_files()?;
    let ids = match write {
        ExternalWrite::InsertSharedKey | ExternalWrite::DeleteOldKey => read_ids(lake, &table, &files)?,
        ExternalWrite::CompactSilver | ExternalWrite::CompactDlq => BTreeSet::new(),
    };
    match write {
        ExternalWrite::InsertSharedKey if !ids.contains("shared") => {
            let row = json!({"id": "shared", "n": 9, "day": "2026-06-01"});
            rewrite_files(&lake.storage, &table, &[], |_| true, &[row]).map(|_| false)
        }
        ExternalWrite::DeleteOldKey if ids.contains("old") => {
            let outcome = rewrite_files(&lake.storage, &table, &files, |row| get_first_id(row) != "old", &[])?;
            Ok(outcome == CommitOutcome::Committed && ids.contains("mine"))
        }
        _ => rewrite_files(&lake.storage, &table, &files, |_| true, &[]).map(|_| false),
    }
}

fn select_main_pipeline(lake: &TestLake) -> TestLake {
    lake.with_config(json!({"source": {"path": "bronze/ours"}}))
}

fn select_other_pipeline(lake: &TestLake) -> TestLake {
    lake.with_config(json!({"name": "theirs", "source": {"path": "bronze/theirs"}}))
}

fn replay_main_pipeline(lake: &TestLake) -> Result<()> {
    select_main_pipeline(lake).replay_dlq(&["n = abs(n)"]).map(drop)
}

/// Returns a run and one to three random roles. An external writer needs existing tables.
fn choose_roles(rng: &mut StdRng, has_history: bool) -> Vec<Role> {
    let all_roles = [Role::Run, Role::OtherPipelineRun, Role::Replay, Role::ExternalWriter, Role::ExternalWriter];
    let candidates = if has_history { &all_roles[..] } else { &all_roles[..3] };
    let random_roles = (0..rng.random_range(1..4)).map(|_| candidates[rng.random_range(0..candidates.len())]);
    iter::once(Role::Run).chain(random_roles).collect()
}

/// Runs one actor for each of `roles`. Returns whether the key `old` must be absent afterwards.
fn run_actors(
    files: &Arc<InMemory>,
    format: TableFormat,
    roles: &[Role],
    scheduler: &Arc<DeterministicScheduler>,
    rng: &mut StdRng,
) -> bool {
    let is_old_key_deleted = &AtomicBool::new(false);
    thread::scope(|scope| {
        for (actor, &role) in roles.iter().enumerate() {
            let should_crash = role != Role::ExternalWriter && rng.random_bool(CRASH_PROBABILITY);
            let crash_index = should_crash.then(|| rng.random_range(CRASH_INDEXES));
            let write = EXTERNAL_WRITES[rng.random_range(0..EXTERNAL_WRITES.len())];
            let injector = scheduler.create_injector(actor, crash_index);
            let lake =
                TestLake::from_store(Arc::new(FaultyStore { inner: files.clone(), injector })).with_format(format);
            scope.spawn(move || {
                let outcome = catch_unwind(AssertUnwindSafe(|| match role {
                    Role::Run => select_main_pipeline(&lake).try_run_pipeline(create_run_options()).map(drop),
                    Role::OtherPipelineRun => {
                        select_other_pipeline(&lake).try_run_pipeline(create_run_options()).map(drop)
                    }
                    Role::Replay => replay_main_pipeline(&lake),
                    Role::ExternalWriter => {
                        // The external writer does not retry, so a concurrent commit can make it fail.
                        is_old_key_deleted.fetch_or(execute_external_write(&lake, write).unwrap_or(false), SeqCst);
                        Ok(())
                    }
                }));
                scheduler.finish_actor(actor);
                let result = outcome.unwrap();
                assert!(result.is_ok() || should_crash, "{role:?} failed without a crash: {result:?}");
            });
        }
    });
    is_old_key_deleted.load(SeqCst)
}

fn assert_final_tables(lake: &TestLake, has_history: bool, is_old_key_deleted: bool) {
    let key_presence = [
        ("kept", has_history),
        ("mended", true),
        ("mine", true),
        ("old", !is_old_key_deleted),
        ("shared", true),
        ("yours", true),
    ];
    let expected_ids = Vec::from_iter(key_presence.into_iter().filter_map(|(id, is_present)| is_present.then_some(id)));
    assert_eq!(Vec::from_iter(lake.read_silver_values().into_keys()), expected_ids);

    let mut expected_dlq_records =
        vec!["events business_violation replayed", "events parse_error pending", "theirs parse_error pending"];
    let mut expected_runs = vec!["events 5", "theirs 3"];
    if has_history {
        expected_dlq_records.insert(1, "events parse_error pending");
        expected_runs.insert(0, "events 3");
    }
    assert_eq!(
        lake.read_lines("silver_dlq", &["pipeline_name", "error_category", "replay_status"]),
        expected_dlq_records
    );
    assert_eq!(lake.read_lines("silver_runs", &["pipeline_name", "total_records"]), expected_runs);
}

fn run_schedule(format: TableFormat, seed: u64, history: &InMemory) {
    let mut rng = StdRng::seed_from_u64(seed);
    let has_history = !rng.random_bool(0.2);
    let files = Arc::new(if has_history { history.fork() } else { InMemory::new() });
    let lake = TestLake::from_store(files.clone()).with_format(format);
    lake.put_source_file(
        "ours/new.jsonl",
        format_events(["old", "mine", "shared"]) + &format_event("mended", 30, -1) + "oops\n",
    );
    lake.put_source_file("theirs/new.jsonl", format_events(["shared", "yours"]) + "oops\n");

    let roles = choose_roles(&mut rng, has_history);
    let scheduler = Arc::new(DeterministicScheduler::new(roles.len(), !seed));
    let is_old_key_deleted = run_actors(&files, format, &roles, &scheduler, &mut rng);

    select_main_pipeline(&lake).run_pipeline();
    select_other_pipeline(&lake).run_pipeline();
    replay_main_pipeline(&lake).unwrap();
    assert_final_tables(&lake, has_history, is_old_key_deleted);
}

fn get_seed_range() -> Range<usize> {
    let text = env::var("CUPEL_SCHEDULES").unwrap_or_else(|_| "0..30".to_owned());
    let (start, end) = text.split_once("..").expect("CUPEL_SCHEDULES has the form START..END");
    start.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn every_interleaving_gives_the_tables_of_serial_runs() {
    run_schedules(TableFormat::Delta);
}

#[test]
fn every_interleaving_gives_the_iceberg_tables_of_serial_runs() {
    run_schedules(TableFormat::Iceberg);
}

fn run_schedules(format: TableFormat) {
    let history = Arc::new(InMemory::new());
    let lake = select_main_pipeline(&TestLake::from_store(history.clone()).with_format(format));
    lake.put_source_file("ours/old.jsonl", format_events(["old", "kept"]) + "old oops\n");
    lake.run_pipeline();

    let seeds = get_seed_range();
    let next_seed = AtomicUsize::new(seeds.start);
    let run_remaining_schedules = || {
        for seed in iter::repeat_with(|| next_seed.fetch_add(1, SeqCst)).take_while(|&seed| seed < seeds.end) {
            if catch_unwind(AssertUnwindSafe(|| run_schedule(format, seed as u64, &history))).is_err() {
                next_seed.store(seeds.end, SeqCst);
                panic!("the schedule with seed {seed} failed");
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..PARALLEL_SCHEDULE_COUNT {
            scope.spawn(run_remaining_schedules);
        }
    });
}
