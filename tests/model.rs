//! Compares runs of random batches with an in-memory reference model.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;

use cupel_common::options::HASH_MASK;
use cupel_common::summary::RowCounts;
use cupel_table::TableFormat;
use rand::prelude::*;
use serde_json::json;

use crate::harness::{TestLake, format_event};

#[derive(Clone, Copy)]
struct Row {
    /// The day of the month in `ts`.
    day: u32,
    /// The value of `n`, which is unique to each record.
    sequence_number: i64,
}

#[derive(Default)]
struct Model {
    is_upsert: bool,
    has_latest_by: bool,
    key_count: i32,
    last_sequence_number: i64,
    stored_rows: BTreeMap<String, Row>,
    /// The latest row of each key in the current batch.
    batch_rows: BTreeMap<String, Row>,
    batch_counts: RowCounts,
}

impl Model {
    /// Adds one random record to the current batch, and returns its line.
    fn generate_record(&mut self, rng: &mut StdRng) -> String {
        let id = rng.random_range(0..self.key_count).to_string();
        let day = rng.random_range(26..=30);
        self.last_sequence_number += 1;
        let sequence_number = self.last_sequence_number;
        self.batch_counts.read += 1;
        if rng.random_bool(0.1) {
            self.batch_counts.quarantined += 1;
            return if rng.random() {
                format_event(id, 30, -sequence_number)
            } else {
                format!("{{broken {sequence_number}\n")
            };
        }
        let previous_row = self.batch_rows.get(&id);
        self.batch_counts.duplicates_in_batch += u64::from(previous_row.is_some());
        if previous_row.is_none_or(|previous| !self.has_latest_by || day >= previous.day) {
            self.batch_rows.insert(id.clone(), Row { day, sequence_number });
        }
        format_event(id, day, sequence_number)
    }

    /// Merges the current batch into `stored_rows`, and returns the expected counts of its run.
    fn commit_batch(&mut self) -> RowCounts {
        let mut counts = mem::take(&mut self.batch_counts);
        for (id, row) in mem::take(&mut self.batch_rows) {
            match self.stored_rows.get(&id) {
                None => counts.written += 1,
                Some(stored) if self.is_upsert && (!self.has_latest_by || row.day > stored.day) => counts.updated += 1,
                Some(_) => {
                    counts.duplicates_in_history += 1;
                    continue;
                }
            }
            self.stored_rows.insert(id, row);
        }
        counts
    }

    fn create_lake(&self, has_bloom_filter: bool) -> TestLake {
        TestLake::local().with_config(json!({"dedup": {
            "mode": if self.is_upsert { "upsert" } else { "insert" },
            "latest_by": self.has_latest_by.then_some("ts"),
            "bloom": {"enabled": has_bloom_filter},
            "audit_path": "audit",
        }}))
    }
}

fn assert_runs_match_model(format: TableFormat, seeds: Range<u64>, hash_mask: u64, has_bloom_filter: bool) {
    for seed in seeds {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut model = Model {
            is_upsert: seed % 2 == 1,
            has_latest_by: rng.random_bool(0.7),
            key_count: rng.random_range(20..900),
            ..Model::default()
        };
        let mut lake = model.create_lake(has_bloom_filter).with_format(format);
        lake.execution_options.hash_mask = hash_mask;
        lake.execution_options.min_task_bytes = 1 << rng.random_range(4..16);
        if seed % 4 > 0 {
            lake.execution_options.min_index_merge_bytes = 0;
        }

        let mut total = RowCounts::default();
        for batch_index in 0..4 {
            for file_index in 0..rng.random_range(1..4) {
                let record_count = rng.random_range(1..200);
                let text: String = (0..record_count).map(|_| model.generate_record(&mut rng)).collect();
                lake.put_source_file(&format!("{batch_index}-{file_index}.jsonl"), text);
            }
            if rng.random_bool(0.3) {
                let index_path =
                    if format == TableFormat::Delta { "silver/_cupel/index" } else { "_cupel/silver/index" };
                lake.storage.delete_directory(&lake.resolve_url(index_path)).unwrap();
            }
            let expected = model.commit_batch();
            assert_eq!(lake.run_pipeline().rows, expected, "seed {seed}, batch {batch_index}");
            total.add(&expected);
        }

        let expected_values = model.stored_rows.into_iter().map(|(id, row)| (id, row.sequence_number)).collect();
        assert_eq!(lake.read_silver_values(), expected_values, "seed {seed}");
        assert_eq!(lake.read_rows("silver_dlq").len() as u64, total.quarantined, "seed {seed}");
        let duplicate_count = total.duplicates_in_batch + total.duplicates_in_history;
        assert_eq!(lake.read_rows("audit").len() as u64, duplicate_count, "seed {seed}");
        assert_eq!(lake.list_orphan_files(), [""; 0], "seed {seed}");
    }
}

#[test]
fn runs_match_the_model() {
    assert_runs_match_model(TableFormat::Delta, 0..6, HASH_MASK, true);
}

#[test]
fn runs_match_the_model_without_a_bloom_filter() {
    assert_runs_match_model(TableFormat::Delta, 6..10, HASH_MASK, false);
}

#[test]
fn runs_match_the_model_with_a_two_bit_hash() {
    assert_runs_match_model(TableFormat::Delta, 10..14, 0b11 << 62, true);
}

#[test]
fn iceberg_runs_match_the_model() {
    assert_runs_match_model(TableFormat::Iceberg, 14..20, HASH_MASK, true);
}
