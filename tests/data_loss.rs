//! One test for each way in which the common PySpark implementation of this job loses data.

use cupel_common::options::RunOptions;
use cupel_common::summary::RunStatus;
use serde_json::json;

use crate::harness::store::{Fault, FaultyStore};
use crate::harness::{TestLake, create_row_counts, create_run_options, format_event, format_events};

#[test]
fn bloom_filter_false_positive_drops_no_new_row() {
    let lake = TestLake::local().with_config(json!({"dedup": {"bloom": {"fpp": 0.5}}}));
    lake.put_source_file("a.jsonl", format_events(0..2000));
    lake.run_pipeline();
    lake.put_source_file("b.jsonl", format_events(1990..4000));
    let summary = lake.run_pipeline();
    assert!(summary.bloom.false_positives > 300, "{:?}", summary.bloom);
    assert_eq!(summary.rows, create_row_counts(2000, 0, 10, 0));
    assert_eq!(lake.read_silver_values().len(), 4000);
}

#[test]
fn invalid_duplicate_does_not_replace_a_valid_row() {
    let lake = TestLake::local();
    lake.put_source_file("a.jsonl", format_event("a", 29, 1) + &format_event("a", 30, -1));
    assert_eq!(lake.run_pipeline().rows, create_row_counts(1, 0, 0, 1));
    assert_eq!(lake.read_silver_values()["a"], 1);
}

#[test]
fn duplicate_resolution_is_deterministic() {
    let lake = TestLake::local();
    lake.put_source_file("1.jsonl", format_event("latest", 30, 1) + &format_event("tie", 30, 1));
    lake.put_source_file(
        "2.jsonl",
        format_event("latest", 29, 2) + &format_event("tie", 30, 2) + &format_event("tie", 30, 3),
    );
    lake.run_pipeline();
    assert_eq!(lake.read_lines("silver", &["id", "n"]), ["latest 1", "tie 3"]);
}

#[test]
fn null_key_is_quarantined_and_new_field_is_rescued() {
    let lake = TestLake::local();
    lake.put_source_file(
        "a.jsonl",
        "{\"ts\": \"2026-06-30\"}\n{\"id\": \"a\", \"ts\": \"2026-06-30\", \"campaign\": 7}",
    );
    assert_eq!(lake.run_pipeline().rows, create_row_counts(1, 0, 0, 1));
    assert_eq!(lake.read_lines("silver_dlq", &["error_category"]), ["null_primary_key"]);
    assert_eq!(lake.read_lines("silver", &["_rescued_data"]), ["{\"campaign\":7}"]);
}

#[test]
fn replay_marks_only_recovered_records() {
    let lake = TestLake::local();
    lake.put_source_file("a.jsonl", format_event("a", 30, -1) + "oops");
    lake.run_pipeline();
    lake.replay_dlq(&["n = abs(n)"]).unwrap();
    assert_eq!(
        lake.read_lines("silver_dlq", &["error_category", "replay_status"]),
        ["business_violation replayed", "parse_error pending"]
    );
}

#[test]
fn replaced_file_remains_for_readers_of_the_previous_version() {
    let lake = TestLake::local().with_config(json!({"dedup": {"mode": "upsert"}}));
    lake.put_source_file("a.jsonl", format_event("a", 29, 1));
    lake.run_pipeline();
    let previous_files = lake.load_table("silver").list_files().unwrap();
    lake.put_source_file("b.jsonl", format_event("a", 30, 2));
    assert_eq!(lake.run_pipeline().rows.updated, 1);
    assert!(lake.list_files("silver").contains(&previous_files[0].path));
}

#[test]
fn abort_condition_is_checked_before_any_write() {
    let lake = TestLake::local().with_config(json!({"alerts": {"abort_rate": 0.2}}));
    lake.put_source_file("a.jsonl", format_events(0..70) + &"oops\n".repeat(30));
    assert_eq!(lake.run_pipeline().status, RunStatus::Aborted);
    assert!(!lake.resolve_path("silver").exists());
    assert!(!lake.resolve_path("silver_dlq").exists());
    assert_eq!(
        lake.try_run_pipeline(RunOptions { force: true, ..create_run_options() }).unwrap().rows,
        create_row_counts(70, 0, 0, 30)
    );
}

#[test]
fn lookback_includes_the_dates_of_a_backfill() {
    let lake = TestLake::local().with_config(json!({"dedup": {"lookback": {"column": "day", "days": 3}}}));
    lake.put_source_file(
        "a.jsonl",
        format_event("own date", 1, 1) + &format_event("outside", 5, 1) + &format_event("window", 8, 1),
    );
    lake.run_pipeline();
    lake.put_source_file("b.jsonl", format_event("own date", 1, 2) + &format_event("window", 10, 2));
    let summary =
        lake.try_run_pipeline(RunOptions { date: "2026-06-10".parse().unwrap(), ..create_run_options() }).unwrap();
    assert_eq!(summary.rows, create_row_counts(0, 0, 2, 0));
    assert_eq!(summary.history.files_pruned, 1);
}

#[test]
fn retry_between_the_silver_and_dlq_commits_duplicates_no_dlq_record() {
    let files = Default::default();
    let failing_lake = TestLake::from_store(FaultyStore::from_fn(&files, |operation, path| {
        if operation == "put" && path.starts_with("silver_dlq") { Fault::PermanentError } else { Fault::None }
    }));
    let lake = TestLake::from_store(files);
    lake.put_source_file("a.jsonl", format_events(["a"]) + "oops");
    assert!(failing_lake.try_run_pipeline(create_run_options()).is_err());
    assert_eq!(lake.read_silver_values().len(), 1);
    assert_eq!(lake.read_rows("silver_dlq").len(), 0);
    for _ in 0..2 {
        assert_eq!(lake.run_pipeline().status, RunStatus::NothingNew);
        assert_eq!(lake.read_rows("silver_dlq").len(), 1);
        assert_eq!(lake.read_rows("silver_runs").len(), 1);
    }
}
