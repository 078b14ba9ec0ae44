//! `source.max_batch_bytes`: a backlog is committed in several batches, with the result of one.

use cupel_common::config::SourceFormat;
use cupel_common::options::RunOptions;
use cupel_common::summary::RunStatus;
use rand::prelude::*;
use serde_json::json;

use crate::harness::{TestLake, create_row_counts, create_run_options, format_event, format_events};

fn limit_batches(lake: &TestLake, max_bytes: usize) -> TestLake {
    let mut lake = lake.clone();
    lake.config_overrides["source"]["max_batch_bytes"] = json!(format!("{max_bytes}B"));
    lake
}

#[test]
fn random_batch_sizes_give_the_rows_of_one_batch() {
    for seed in 0..4 {
        let mut rng = StdRng::seed_from_u64(seed);
        let is_csv = seed % 2 == 0;
        let format = if is_csv { "csv" } else { "jsonl" };
        let settings = json!({"source": {"format": format}, "dedup": {"mode": "upsert", "latest_by": null}});
        let expected = TestLake::local().with_config(settings.clone());
        let lake = limit_batches(&TestLake::local().with_config(settings), rng.random_range(300..600));
        for file_index in 0..3 {
            let mut text = String::from(if is_csv { "id,ts,n,note\n" } else { "" });
            for _ in 0..rng.random_range(10..25) {
                let id = rng.random_range(0..20);
                let n = rng.random_range(-1..9);
                text += &if is_csv { format!("{id},2026-06-30,{n},\"a\nb\"\n") } else { format_event(id, 30, n) };
            }
            lake.put_source_file(&format!("{file_index}.{format}"), text.clone());
            expected.put_source_file(&format!("{file_index}.{format}"), text);
        }
        let summary = lake.run_pipeline();
        let expected_rows = expected.run_pipeline().rows;
        assert_eq!((summary.rows.read, summary.rows.quarantined), (expected_rows.read, expected_rows.quarantined));
        assert_eq!(lake.read_silver_values(), expected.read_silver_values(), "seed {seed}");
        assert!(lake.read_rows("silver_runs").len() > 1, "seed {seed}");
        assert_eq!(lake.run_pipeline().status, RunStatus::NothingNew);
    }
}

#[test]
fn aborted_batch_keeps_the_progress_of_earlier_ones() {
    let first_file = format_events(["a", "b"]);
    let lake = limit_batches(
        &TestLake::local().with_config(json!({"alerts": {"abort_rate": 0.5, "abort_min_records": 1}})),
        first_file.len(),
    );
    lake.put_source_file("1.jsonl", first_file);
    lake.put_source_file("2.jsonl", format_event("c", 30, -1));
    let summary = lake.run_pipeline();
    assert_eq!((summary.status, summary.rows), (RunStatus::Aborted, create_row_counts(2, 0, 0, 1)));
    assert_eq!(lake.read_lines("silver", &["id"]), ["a", "b"]);
    assert_eq!(
        lake.try_run_pipeline(RunOptions { force: true, ..create_run_options() }).unwrap().rows,
        create_row_counts(0, 0, 0, 1)
    );
}

#[test]
fn reprocessing_reads_each_file_once_and_a_repeated_run_id_returns_the_sum() {
    let lake = limit_batches(&TestLake::local(), 1);
    for id in ["a", "b", "c"] {
        lake.put_source_file(&format!("{id}.jsonl"), format_events([id]));
    }
    for _ in 0..2 {
        let summary =
            lake.try_run_pipeline(RunOptions { run_id: Some("daily".to_owned()), ..create_run_options() }).unwrap();
        assert_eq!(summary.rows, create_row_counts(3, 0, 0, 0));
    }
    assert_eq!(
        lake.try_run_pipeline(RunOptions { reprocess: true, ..create_run_options() }).unwrap().rows,
        create_row_counts(0, 0, 3, 0)
    );
}

#[test]
fn table_source_is_read_one_file_at_a_time() {
    let lake =
        limit_batches(&TestLake::local().with_config(json!({"source": {"path": "landed", "format": "delta"}})), 1);
    for (ids, expected_batch_count) in [(["a", "b"], 2), (["c", "d"], 4)] {
        for id in ids {
            lake.put_source_file(&format!("{id}.jsonl"), format_events([id]));
            lake.land_files(SourceFormat::Jsonl).unwrap();
        }
        assert_eq!(lake.run_pipeline().rows, create_row_counts(2, 0, 0, 0));
        assert_eq!(lake.read_rows("silver_runs").len(), expected_batch_count);
    }
    assert_eq!(lake.run_pipeline().status, RunStatus::NothingNew);
}
