//! Random inserts, updates, deletes, replays, erasures and rollbacks, in shuffled order, against a model.

use std::collections::{BTreeMap, BTreeSet};

use cupel_common::config::TableFormat;
use cupel_common::options::MaintainOptions;
use rand::prelude::*;
use serde_json::{Value, json};

use crate::harness::{TestLake, declare_columns, parse_columns};

const KEY_COUNT: u32 = 16;
const STEP_COUNT: usize = 24;

/// Ordered as the pipeline orders the events of a key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Event {
    key: u32,
    version: [u32; 2],
    is_delete: bool,
    /// An invalid event is applied only by a replay.
    is_valid: bool,
}

impl Event {
    fn generate(rng: &mut StdRng) -> Self {
        let is_delete = rng.random_bool(0.25);
        let version = [rng.random_range(0..5), rng.random_range(0..3)];
        Self { key: rng.random_range(0..KEY_COUNT), version, is_delete, is_valid: is_delete || rng.random_bool(0.8) }
    }

    fn format_line(&self) -> String {
        let Self { key, version: [major, minor], is_delete, is_valid } = *self;
        let amount = if is_valid && !is_delete { 1 } else { -1 };
        let record = json!({"id": key, "major": major, "minor": minor, "is_delete": is_delete, "amount": amount, "shard": major % 2});
        format!("{record}\n")
    }
}

/// What a rollback restores.
#[derive(Clone, Default)]
struct PipelineState {
    read_count: usize,
    applied: Vec<Event>,
    pending: Vec<Event>,
}

#[derive(Default)]
struct Model {
    events: Vec<Event>,
    state: PipelineState,
    /// The id of each run that can be undone, and the state before it.
    runs: Vec<(String, PipelineState)>,
    erased_keys: BTreeSet<u32>,
}

impl Model {
    fn run_pipeline(&mut self, lake: &TestLake) {
        let summary = lake.run_pipeline();
        let unread_events = &self.events[self.state.read_count..];
        assert_eq!(summary.rows.read, unread_events.len() as u64);
        self.runs.push((summary.run_id, self.state.clone()));
        self.state.applied.extend(unread_events.iter().filter(|event| event.is_valid));
        self.state.pending.extend(unread_events.iter().filter(|event| !event.is_valid));
        self.state.read_count = self.events.len();
    }

    fn apply_step(&mut self, lake: &TestLake, step: usize, rng: &mut StdRng) {
        match rng.random_range(0..12) {
            0 => {
                lake.replay_dlq(&["amount = 1"]).unwrap();
                self.state.applied.append(&mut self.state.pending);
            }
            1 | 2 if !self.runs.is_empty() => {
                let (run_id, state) = self.runs.drain(rng.random_range(0..self.runs.len())..).next().unwrap();
                lake.roll_back_run(&run_id).unwrap();
                self.state = state;
            }
            3 if !self.runs.is_empty() => {
                let (key, purges) = (rng.random_range(0..KEY_COUNT), rng.random_bool(0.3));
                let was_stored = self.list_rows().iter().any(|row| row.starts_with(&format!("{key} ")));
                assert_eq!(lake.erase_value("id", key, purges).unwrap().rows_deleted, u64::from(was_stored));
                self.erased_keys.insert(key);
                self.runs.retain(|_| !purges);
            }
            4 if !self.runs.is_empty() => _ = lake.maintain_tables(MaintainOptions::default()).unwrap(),
            _ => {
                let events = Vec::from_iter((0..rng.random_range(1..12)).map(|_| Event::generate(rng)));
                lake.put_source_file(
                    &format!("{step:03}.jsonl"),
                    String::from_iter(events.iter().map(Event::format_line)),
                );
                self.events.extend(events);
                self.run_pipeline(lake);
            }
        }
    }

    fn list_rows(&self) -> Vec<String> {
        let sorted_events =
            BTreeSet::from_iter(self.state.applied.iter().filter(|event| !self.erased_keys.contains(&event.key)));
        let latest_events = BTreeMap::from_iter(sorted_events.into_iter().map(|event| (event.key, event)));
        let format_row = |event: &Event| format!("{} {} {}", event.key, event.version[0], event.version[1]);
        let rows: BTreeSet<String> =
            latest_events.into_values().filter(|event| !event.is_delete).map(format_row).collect();
        rows.into_iter().collect()
    }
}

fn check_against_model(format: TableFormat, properties: &Value, seed: u64) {
    let columns = parse_columns("id: bigint, major: int, minor: int, is_delete: boolean, amount: int, shard: int");
    let overrides = json!({
        "silver": {"properties": properties, "partition_by": ["shard"]},
        "dedup": {"mode": "upsert", "latest_by": ["major", "minor"], "delete_when": "is_delete"},
        "rules": [{"name": "NEGATIVE", "check": "amount > 0"}],
    });
    let mut lake = declare_columns(&TestLake::local().with_format(format), columns, overrides);
    if seed % 2 == 1 {
        lake.execution_options.min_task_bytes = 1;
        lake.execution_options.min_index_merge_bytes = 0;
    }
    let mut rng = StdRng::seed_from_u64(seed);
    let mut model = Model::default();
    for step in 0..STEP_COUNT {
        model.apply_step(&lake, step, &mut rng);
        assert_eq!(lake.read_lines("silver", &["id", "major", "minor"]), model.list_rows(), "seed {seed}, step {step}");
        let pending_count = model.state.pending.iter().filter(|event| !model.erased_keys.contains(&event.key)).count();
        let statuses = lake.read_lines("silver_dlq", &["replay_status"]);
        assert_eq!(
            statuses.iter().filter(|status| *status == "pending").count(),
            pending_count,
            "seed {seed}, step {step}"
        );
    }
    let findings = lake.verify_tables().findings;
    assert!(findings.is_empty(), "seed {seed}: {findings:?}");
}

#[test]
fn delta_table_matches_the_model() {
    let with_vectors = json!({"delta.enableDeletionVectors": true, "delta.enableChangeDataFeed": true});
    for (seed, properties) in (0..).zip([json!({}), json!({}), with_vectors.clone(), with_vectors]) {
        check_against_model(TableFormat::Delta, &properties, seed);
    }
}

#[test]
fn iceberg_table_matches_the_model() {
    let with_deletes = json!({"write.merge.mode": "merge-on-read"});
    for (seed, properties) in (4..).zip([json!({}), with_deletes.clone(), with_deletes]) {
        check_against_model(TableFormat::Iceberg, &properties, seed);
    }
}
