//! Broker errors, storage faults and concurrent runs. Each message has to end up in the tables exactly once.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{cmp, thread};

use cupel_common::summary::RunStatus;
use object_store::ObjectStore;
use object_store::memory::InMemory;
use rand::prelude::*;
use rdkafka::types::RDKafkaApiKey;
use rdkafka::types::RDKafkaRespErr::{self, *};
use serde_json::{Value, json};

use super::broker::{BROKER_COUNT, TOPIC, TestBroker};
use crate::harness::store::{Fault, FaultyStore};
use crate::harness::{TestLake, create_run_options, format_event, format_events};
use crate::schedules::DeterministicScheduler;

const PARTITION_COUNT: i32 = 20;
const WAIT_TIMEOUT: Duration = Duration::from_secs(90);
const INJECTED_ERRORS: [(RDKafkaApiKey, RDKafkaRespErr); 9] = [
    (RDKafkaApiKey::Fetch, RD_KAFKA_RESP_ERR__TRANSPORT),
    (RDKafkaApiKey::Fetch, RD_KAFKA_RESP_ERR_NOT_LEADER_FOR_PARTITION),
    (RDKafkaApiKey::Fetch, RD_KAFKA_RESP_ERR_KAFKA_STORAGE_ERROR),
    (RDKafkaApiKey::Fetch, RD_KAFKA_RESP_ERR_OFFSET_OUT_OF_RANGE),
    (RDKafkaApiKey::Fetch, RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED),
    (RDKafkaApiKey::ListOffsets, RD_KAFKA_RESP_ERR_LEADER_NOT_AVAILABLE),
    (RDKafkaApiKey::ListOffsets, RD_KAFKA_RESP_ERR__TRANSPORT),
    (RDKafkaApiKey::Metadata, RD_KAFKA_RESP_ERR__TRANSPORT),
    (RDKafkaApiKey::OffsetCommit, RD_KAFKA_RESP_ERR_GROUP_AUTHORIZATION_FAILED),
];

/// What the tables must hold after an upsert of the messages so far.
#[derive(Default)]
struct ExpectedContents {
    values_by_id: BTreeMap<String, i64>,
    message_count: u64,
    bad_message_count: usize,
}

impl ExpectedContents {
    /// Sends up to `max_count` messages to each of some partitions. Like a keyed producer's, an id has one partition.
    fn send_random_messages(&mut self, broker: &TestBroker, max_count: usize, rng: &mut StdRng) {
        for partition in (0..PARTITION_COUNT).sample(rng, PARTITION_COUNT as usize - 2) {
            for _ in 0..rng.random_range(0..=max_count) {
                broker.enqueue_value(partition, self.create_value(partition, rng).as_deref());
            }
        }
        broker.flush_messages();
    }

    fn create_value(&mut self, partition: i32, rng: &mut StdRng) -> Option<String> {
        self.message_count += 1;
        match rng.random_range(0..10) {
            0 => None,
            1 => {
                self.bad_message_count += 1;
                Some("oops".to_owned())
            }
            _ => {
                let id = format!("{partition}-{}", rng.random_range(0..5));
                self.values_by_id.insert(id.clone(), self.message_count as i64);
                Some(format_event(id, 30, self.message_count as i64))
            }
        }
    }

    #[track_caller]
    fn assert_matches(&self, lake: &TestLake, case: &str) {
        assert_eq!(lake.read_silver_values(), self.values_by_id, "{case}");
        assert_eq!(lake.read_rows("silver_dlq").len(), self.bad_message_count, "{case}");
        let runs = lake.read_rows("silver_runs");
        assert_eq!(
            runs.iter().map(|run| run["total_records"].as_u64().unwrap()).sum::<u64>(),
            self.message_count,
            "{case}"
        );
    }
}

fn create_upsert_config(broker: &TestBroker, source_settings: Value) -> Value {
    let mut config = broker.create_config(source_settings);
    config["dedup"] = json!({"mode": "upsert", "latest_by": null});
    config
}

#[test]
fn broker_errors_lose_and_repeat_no_message() {
    for (seed, max_batch_bytes, min_task_bytes) in [(0, None, 1), (1, Some("6KiB"), 1 << 20)] {
        let rng = &mut StdRng::seed_from_u64(seed);
        let broker = TestBroker::start(PARTITION_COUNT);
        let config = create_upsert_config(&broker, json!({"max_batch_bytes": max_batch_bytes}));
        let mut lake = TestLake::in_memory().with_config(config);
        lake.execution_options.min_task_bytes = min_task_bytes;
        let mut expected = ExpectedContents::default();
        for (api_key, error) in INJECTED_ERRORS {
            let case = format!("seed {seed}, {error:?}");
            expected.send_random_messages(&broker, 20, rng);
            let leader = Some(rng.random_range(1..=BROKER_COUNT));
            broker.cluster.partition_leader(TOPIC, rng.random_range(0..PARTITION_COUNT), leader).unwrap();
            let success_count = rng.random_range(0..2);
            broker
                .cluster
                .request_errors(api_key, &[&[RD_KAFKA_RESP_ERR_NO_ERROR][..success_count], &[error; 2]].concat());
            let result = lake.try_run_pipeline(create_run_options());
            broker.cluster.clear_request_errors(api_key);
            match result {
                Ok(summary) => assert_eq!(summary.status, RunStatus::Committed, "{case}"),
                Err(error) => {
                    assert_eq!(error.exit_code(), 1, "{case}: {error}");
                    lake.run_pipeline();
                }
            }
            expected.assert_matches(&lake, &case);
        }
    }
}

#[test]
fn run_waits_for_a_leader_election() {
    let broker = TestBroker::start(1);
    broker.send_lines(0, &format_events(0..2));
    broker.cluster.request_errors(RDKafkaApiKey::ListOffsets, &[RD_KAFKA_RESP_ERR_LEADER_NOT_AVAILABLE; 2]);
    assert_eq!(broker.create_lake().run_pipeline().rows.written, 2);
}

#[test]
fn rejected_group_commit_is_only_a_warning() {
    let broker = TestBroker::start(1);
    let lake = broker.create_lake();
    broker.send_lines(0, &format_events(0..2));
    broker.cluster.request_errors(RDKafkaApiKey::OffsetCommit, &[RD_KAFKA_RESP_ERR_GROUP_AUTHORIZATION_FAILED]);
    assert_eq!(lake.run_pipeline().rows.written, 2);
    assert!(lake.has_warning("the group cupel-events lacks them"));
    assert_eq!(lake.run_pipeline().status, RunStatus::NothingNew);
}

#[test]
fn run_recovers_from_each_storage_fault() {
    let rng = &mut StdRng::seed_from_u64(1);
    let broker = TestBroker::start(PARTITION_COUNT);
    let config = create_upsert_config(&broker, json!({}));
    let create_lake = |store: Arc<dyn ObjectStore>| TestLake::from_store(store).with_config(config.clone());
    let initial_files = Arc::new(InMemory::new());
    let mut expected = ExpectedContents::default();
    expected.send_random_messages(&broker, 3, rng);
    create_lake(initial_files.clone()).run_pipeline();
    expected.send_random_messages(&broker, 3, rng);

    for failing_index in 0.. {
        let files = Arc::new(initial_files.fork());
        let operation_count = Arc::new(AtomicUsize::new(0));
        let counter = operation_count.clone();
        let store = FaultyStore::from_fn(&files, move |_, _| match counter.fetch_add(1, SeqCst).cmp(&failing_index) {
            cmp::Ordering::Less => Fault::None,
            cmp::Ordering::Equal => Fault::LostResponse,
            // Every second case is a crash.
            cmp::Ordering::Greater => [Fault::PermanentError, Fault::None][failing_index % 2],
        });
        let _ = create_lake(store).try_run_pipeline(create_run_options());
        let lake = create_lake(files);
        lake.run_pipeline();
        expected.assert_matches(&lake, &format!("operation {failing_index}"));
        if operation_count.load(SeqCst) <= failing_index {
            assert!(failing_index > 0, "the run must use the store");
            break;
        }
    }
}

#[test]
fn concurrent_runs_with_crashes_read_each_message_once() {
    const ACTOR_COUNT: usize = 3;
    let broker = TestBroker::start(PARTITION_COUNT);
    let config = create_upsert_config(&broker, json!({"max_batch_bytes": "2KiB"}));
    let files = Arc::new(InMemory::new());
    let mut expected = ExpectedContents::default();
    for seed in 0..5 {
        let rng = &mut StdRng::seed_from_u64(seed);
        expected.send_random_messages(&broker, 6, rng);
        let scheduler = &Arc::new(DeterministicScheduler::new(ACTOR_COUNT, seed));
        thread::scope(|scope| {
            for actor in 0..ACTOR_COUNT {
                let crash_index = rng.random_bool(0.5).then(|| rng.random_range(0..150));
                let injector = scheduler.create_injector(actor, crash_index);
                let store = Arc::new(FaultyStore { inner: files.clone(), injector });
                let lake = TestLake::from_store(store).with_config(config.clone());
                scope.spawn(move || {
                    let result = lake.try_run_pipeline(create_run_options());
                    scheduler.finish_actor(actor);
                    assert!(result.is_ok() || crash_index.is_some(), "seed {seed}: {result:?}");
                });
            }
        });
        let lake = TestLake::from_store(files.clone()).with_config(config.clone());
        lake.run_pipeline();
        expected.assert_matches(&lake, &format!("seed {seed}"));
    }
}

#[track_caller]
fn wait_until(description: &str, mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    while !is_done() {
        assert!(Instant::now() < deadline, "timed out waiting for {description}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// A child process that is killed on drop.
struct Watcher(std::process::Child);

impl Drop for Watcher {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn watcher_outlasts_an_outage_and_compacts_its_files() {
    const BATCH_COUNT: usize = 24;
    let broker = TestBroker::start(2);
    let lake = broker.create_lake();
    lake.run_cli(&["check", "pipeline.yaml"], 0);
    let [stdout_path, stderr_path] = ["stdout", "stderr"].map(|name| lake.resolve_path(name));
    fs::write(lake.resolve_path("kafka.properties"), "socket.timeout.ms = 2000\n").unwrap();
    let mut command = lake.create_process_command(env!("CARGO_BIN_EXE_cupel"));
    command.args(["run", "pipeline.yaml", "--watch", "10ms"]).env("CUPEL_KAFKA_CONFIG", "kafka.properties");
    command
        .stdin(Stdio::null())
        .stdout(File::create(&stdout_path).unwrap())
        .stderr(File::create(&stderr_path).unwrap());
    let _watcher = Watcher(command.spawn().unwrap());

    for index in 0..BATCH_COUNT {
        if index == 2 {
            // A child process inherits the mock's sockets, so `broker_down` would not close them.
            broker.cluster.broker_round_trip_time(-1, WAIT_TIMEOUT).unwrap();
            wait_until("the error", || fs::read_to_string(&stderr_path).unwrap().contains("Still watching"));
            broker.cluster.broker_round_trip_time(-1, Duration::ZERO).unwrap();
        }
        broker.send_lines(index as i32 % 2, &format_events([index]));
        wait_until("the commit", || fs::read_to_string(&stdout_path).unwrap().lines().count() > index);
    }
    for table_path in ["silver", "silver_runs"] {
        wait_until(table_path, || lake.load_table(table_path).list_files().unwrap().len() <= BATCH_COUNT / 2);
    }
    assert_eq!(lake.read_silver_values().len(), BATCH_COUNT);
    assert_eq!(lake.read_rows("silver_dlq").len(), 0);
    assert!(lake.verify_tables().findings.is_empty());
}
