//! Replay, summary and cleanup of DLQ records.

use cupel_common::ErrorKind;
use cupel_common::dlq::DlqPredicate;
use cupel_common::options::RunOptions;
use cupel_common::summary::DlqSummary;
use cupel_proto::request::Command;
use cupel_table::{DataFile, TableCommit};
use serde_json::json;

use crate::harness::{TestLake, assert_commits, create_run_options, format_event};

fn summarize_dlq(lake: &TestLake) -> DlqSummary {
    let predicate = DlqPredicate { pipeline: "events".to_owned(), ..DlqPredicate::default() };
    lake.run_command(Command::DlqSummary(predicate)).unwrap()
}

#[test]
fn fix_can_read_the_payload_and_replay_updates_the_error_category() {
    let lake = TestLake::local();
    let records =
        [r#"{"id": "a", "ts": "2026-06-30", "n": "7 pcs"}"#, r#"{"id": "b", "ts": "2026-06-30", "n": "-7 pcs"}"#];
    lake.put_source_file("a.jsonl", records.join("\n"));
    lake.run_pipeline();
    let replay_counts = lake.replay_dlq(&["n = regexp_match(_raw, '(-?[0-9]+) pcs')[1]"]).unwrap();
    assert_eq!(replay_counts.replayed, 1);
    assert_eq!(replay_counts.still_invalid, 1);
    assert_eq!(lake.read_silver_values()["a"], 7);
    assert_eq!(
        lake.read_lines("silver_dlq", &["error_category", "replay_status", "replay_attempts"]),
        ["business_violation pending 1", "type_error replayed 1"]
    );
}

#[test]
fn large_dlq_batch_is_stored_once_and_an_aborted_run_leaves_no_files() {
    let mut lake = TestLake::local().with_config(json!({"alerts": {"abort_rate": 0.2}}));
    lake.execution_options.min_task_bytes = 1 << 30;
    lake.put_source_file(
        "a.jsonl",
        String::from_iter((0..40_000).map(|id| format_event(id, 30, if id % 3 == 0 { 1 } else { -1 }))),
    );
    for dry_run in [true, false] {
        assert!(lake.try_run_pipeline(RunOptions { dry_run, ..create_run_options() }).unwrap().stopped_by.is_some());
        assert!(!lake.list_files("silver").iter().any(|name| name.ends_with(".parquet")));
    }
    for reprocess in [false, true] {
        let summary = lake.try_run_pipeline(RunOptions { force: true, reprocess, ..create_run_options() }).unwrap();
        assert_eq!(summary.rows.quarantined, 26_666);
        assert_eq!(summarize_dlq(&lake).total, 26_666);
    }
    let ids = lake.read_lines("silver_dlq", &["dlq_id", "pipeline_name", "replay_attempts"]);
    assert_eq!(ids.len(), 26_666);
    assert!(ids.iter().all(|line| line.ends_with(" events 0")));
    assert!(ids.array_windows().all(|[previous, next]| previous != next));
    assert_eq!(lake.read_silver_values().len(), 13_334);
}

#[test]
fn invalid_fix_is_rejected_before_any_write() {
    let lake = TestLake::local();
    for fix in ["n", "m = 1", "n = abs(", "n = m", "n = [1]", "n = 1; DROP TABLE silver"] {
        assert_eq!(lake.replay_dlq(&[fix]).unwrap_err().kind, ErrorKind::Invalid, "{fix}");
    }
    assert!(lake.list_files("").is_empty());
}

#[test]
fn replay_without_latest_by_replaces_no_row() {
    let lake = TestLake::local().with_config(json!({"dedup": {"mode": "upsert", "latest_by": null}}));
    lake.put_source_file("a.jsonl", format_event("a", 30, -5) + &format_event("a", 30, 1));
    lake.run_pipeline();
    assert_eq!(lake.replay_dlq(&["n = -n"]).unwrap().updated, 0);
    assert_eq!(lake.read_silver_values()["a"], 1);
}

#[test]
fn summary_is_equal_with_and_without_file_statistics() {
    let lake = TestLake::local().with_config(json!({"dlq": {"replay_sla_hours": 0}}));
    lake.put_source_file("a.jsonl", format_event("a", 30, -1) + &format_event("", 30, -1) + "oops\noops");
    lake.run_pipeline();
    lake.replay_dlq(&["n = 1"]).unwrap();
    let summary = summarize_dlq(&lake);
    assert_eq!(summary.total, 4);
    assert_eq!(summary.pending, 3);
    assert_eq!(summary.past_sla, 3);
    assert_eq!(summary.by_reason["NULL_ID"], 1);
    let table = lake.load_table("silver_dlq");
    let files_without_statistics = table.list_files().unwrap().iter().map(DataFile::without_statistics).collect();
    assert_commits(&table, &TableCommit { add: files_without_statistics, ..TableCommit::default() });
    assert_eq!(json!(summarize_dlq(&lake)), json!(summary));
}

#[test]
fn cleanup_keeps_the_pending_rows_of_a_rewritten_file() {
    let lake = TestLake::local();
    lake.put_source_file("a.jsonl", format_event("a", 30, -1) + &format_event("b", 30, -9));
    lake.run_pipeline();
    lake.replay_dlq(&["n = n + 5"]).unwrap();
    let run_cleanup = |as_of: &str| {
        lake.run_command::<u64>(Command::Cleanup { as_of: as_of.parse().unwrap(), dry_run: false }).unwrap()
    };
    assert_eq!([run_cleanup("2026-09-28"), run_cleanup("2026-09-29")], [0, 1]);
    assert_eq!(lake.read_lines("silver_dlq", &["replay_status"]), ["pending"]);
}

#[test]
fn record_with_a_transcoding_error_is_never_replayed() {
    let lake = TestLake::local();
    let code_units =
        "\u{feff}{\"ts\": \"2026-06-30\", \"id\": \"".encode_utf16().chain([0xd800]).chain("\"}".encode_utf16());
    lake.put_source_file("a.jsonl", code_units.flat_map(u16::to_le_bytes).collect::<Vec<u8>>());
    lake.run_pipeline();
    assert_eq!(lake.replay_dlq(&[]).unwrap().still_invalid, 1);
}
