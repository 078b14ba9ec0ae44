//! Input is read exactly once, however its files are named, split or modified.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use cupel_common::options::RunOptions;
use cupel_common::summary::{AlertLevel, RunStatus};
use cupel_proto::request::Command;
use futures::executor::block_on;
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use serde_json::json;

use crate::harness::store::{Fault, FaultyStore};
use crate::harness::{TestLake, create_row_counts, create_run_options, format_events};

#[test]
fn csv_with_quoted_line_breaks_is_split_across_tasks() {
    let columns = json!([{"name": "id", "type": "int"}, {"name": "note", "type": "string"}]);
    let mut lake = TestLake::local().with_config(json!({
        "source": {"format": "csv"},
        "silver": {"partition_by": []},
        "columns": columns,
        "dedup": {"latest_by": null},
        "rules": [],
    }));
    lake.execution_options.min_task_bytes = 16;
    // At every split offset, the following text parses as rows.
    lake.put_source_file("a.csv", format!("id,note\n1,\"{}\"\n2,x\n", "9,inside\n".repeat(500)));
    assert_eq!(lake.run_pipeline().rows, create_row_counts(2, 0, 0, 0));
    assert_eq!(lake.read_lines("silver", &["id"]), ["1", "2"]);
}

#[test]
fn object_replaced_during_the_scan_is_left_for_the_next_run() {
    let files = Arc::new(InMemory::new());
    let is_replaced = AtomicBool::new(false);
    let store = files.clone();
    let lake = TestLake::from_store(FaultyStore::from_fn(&files, move |operation, path| {
        if (operation, path) == ("get", "bronze/b.jsonl") && !is_replaced.swap(true, SeqCst) {
            block_on(store.put(&path.into(), format_events(["new"]).into())).unwrap();
        }
        Fault::None
    }));
    lake.put_source_file("a.jsonl", format_events(["a"]));
    lake.put_source_file("b.jsonl", format_events(["old"]));
    assert_eq!(lake.run_pipeline().files.read, 1);
    assert_eq!(lake.read_lines("silver", &["id"]), ["a"]);
    assert!(lake.list_warnings()[0].contains("b.jsonl changed"));
    lake.run_pipeline();
    assert_eq!(lake.read_lines("silver", &["id"]), ["a", "new"]);
}

#[test]
fn local_file_rewritten_during_the_scan_is_left_for_the_next_run() {
    let lake = TestLake::local();
    lake.put_source_file("a.jsonl", format_events(["old"]).repeat(1_000_000));
    let mut process = lake.spawn_cli(&["run", "pipeline.yaml"]);
    process.wait_for_log("step started");
    fs::write(lake.resolve_path("bronze/a.jsonl"), format_events(["new"])).unwrap();
    process.wait_for_log("changed while it was read");
    assert_eq!(process.wait_for_exit_code(), Some(0));
    assert_eq!(lake.run_pipeline().rows, create_row_counts(1, 0, 0, 0));
    assert_eq!(lake.read_lines("silver", &["id"]), ["new"]);
}

#[test]
fn unreadable_file_has_one_pending_dlq_record_until_it_is_read() {
    let lake = TestLake::local().with_config(json!({"source": {"format": "csv"}}));
    lake.put_source_file("good.csv", "id,ts\na,2026-06-30");
    for content in ["no,header", "still,none"] {
        lake.put_source_file("bad.csv", content);
        let summary = lake.run_pipeline();
        assert_eq!(summary.files.failed, 1);
        assert_eq!(summary.alert, AlertLevel::Critical);
        assert_eq!(lake.run_pipeline().status, RunStatus::NothingNew);
        assert_eq!(lake.read_lines("silver_dlq", &["error_category", "replay_status"]), ["file_error pending"]);
    }
    assert_eq!(lake.replay_dlq(&[]).unwrap().found, 0);
    lake.run_command::<u64>(Command::Discard { predicate: Default::default(), dry_run: false }).unwrap();
    lake.put_source_file("bad.csv", "broken,again");
    lake.run_pipeline();
    lake.put_source_file("bad.csv", "id,ts\nb,2026-06-30");
    lake.run_pipeline();
    assert_eq!(lake.read_lines("silver_dlq", &["replay_status"]), ["discarded", "replayed"]);
    assert_eq!(lake.read_rows("silver").len(), 2);
}

#[test]
fn listing_applies_globs_and_skips_hidden_files_and_other_formats() {
    for lake in [TestLake::local(), TestLake::in_memory()] {
        for name in
            ["x=1/a [1].jsonl", "x=1/b#2%20.ndjson", "x=2/c.jsonl", "x=1/_d.jsonl", ".e/f.jsonl", "x=2/notes.md"]
        {
            lake.put_source_file(name, format_events([name]));
        }
        let count_files_read =
            |path: &str| lake.with_config(json!({"source": {"path": path}})).run_pipeline().files.read;
        assert_eq!(
            ["bronze/x=1/a [1].jsonl", "bronze/*/*.jsonl", "bronze/x=[1]", "bronze"].map(count_files_read),
            [1, 1, 1, 0]
        );
        assert!(lake.list_warnings().concat().contains("notes.md"));
    }
}

#[test]
fn date_that_was_empty_is_searched_for_late_files() {
    let lake = TestLake::local().with_config(json!({"source": {"path": "bronze/{date}"}}));
    lake.put_source_file("2026-06-29/_SUCCESS", "");
    let summary =
        lake.try_run_pipeline(RunOptions { date: "2026-06-29".parse().unwrap(), ..create_run_options() }).unwrap();
    assert_eq!(summary.status, RunStatus::NothingNew);
    lake.put_source_file("2026-06-29/late.jsonl", format_events(["late"]));
    lake.put_source_file("2026-06-30/a.jsonl", format_events(["a"]));
    assert_eq!(lake.run_pipeline().rows.written, 2);
}

#[test]
fn source_log_is_compacted_and_its_loss_is_reported() {
    let lake = TestLake::local();
    for index in 0..20 {
        lake.put_source_file(&format!("{index}.jsonl"), format_events([index]) + "oops");
        assert_eq!(lake.run_pipeline().files.read, 1);
    }
    // A purge deletes the state files that only a rollback would need.
    lake.erase_value("id", "absent", true).unwrap();
    assert!(lake.list_files("silver/_cupel/state").len() <= 9);
    lake.storage.delete_directory(&lake.resolve_url("silver/_cupel/state")).unwrap();
    assert!(lake.try_run_pipeline(create_run_options()).unwrap_err().message.contains("--reprocess"));
    assert_eq!(
        lake.try_run_pipeline(RunOptions { reprocess: true, ..create_run_options() }).unwrap().rows,
        create_row_counts(0, 0, 20, 20)
    );
    assert_eq!(lake.run_pipeline().status, RunStatus::NothingNew);
    assert_eq!(lake.read_rows("silver_dlq").len(), 20);
}

#[test]
fn expressions_ignore_case_and_fail_per_record() {
    let columns = json!([
        {"name": "id", "type": "string", "expr": "lower(ID)"},
        {"name": "Twice", "type": "int", "expr": "half * 4"},
        {"name": "half", "type": "bigint", "expr": "user / 2"},
        {"name": "user", "type": "bigint"},
        {"name": "ts", "type": "timestamp"},
    ]);
    let rules = json!([{"name": "FUTURE", "check": "TS <= now()"}]);
    let lake =
        TestLake::local().with_config(json!({"columns": columns, "silver": {"partition_by": []}, "rules": rules}));
    let records = [
        json!({"id": "A", "user": 4}),
        json!({"id": "b", "user": i64::MAX}),
        json!({"id": "c", "user": 1i64 << 40}),
        json!({"id": "d", "ts": "9999-12-31"}),
    ];
    lake.put_source_file("a.jsonl", records.map(|record| record.to_string()).join("\n"));
    lake.run_pipeline();
    assert_eq!(lake.read_lines("silver", &["id", "Twice"]), ["a 8"]);
    assert_eq!(
        lake.read_lines("silver_dlq", &["error_reasons"]),
        ["[\"CAST_TWICE\"]", "[\"CAST_TWICE\"]", "[\"FUTURE\"]"]
    );
}

#[test]
fn listing_handles_control_characters_symlink_loops_and_directory_markers() {
    let local = TestLake::local();
    let remote = TestLake::in_memory();
    local.put_source_file("tab\tline\nslash\\ .jsonl", format_events(["a"]));
    symlink(".", local.resolve_path("bronze/loop")).unwrap();
    remote.put_source_file("hour=10", "");
    remote.put_source_file("hour=10/a.jsonl", format_events(["a"]));
    for lake in [local, remote] {
        let summary = lake.run_pipeline();
        assert_eq!(summary.files.read, 1);
        assert_eq!(summary.rows.written, 1);
    }
}

#[test]
fn failed_cast_does_not_also_report_a_null_derived_key() {
    let lake = TestLake::local().with_config(json!({"dedup": {"key": ["id", "day"]}}));
    lake.put_source_file("a.jsonl", "{\"id\": \"a\", \"ts\": \"soon\"}");
    lake.run_pipeline();
    assert_eq!(lake.read_lines("silver_dlq", &["error_reasons"]), ["[\"CAST_TS\"]"]);
}

#[test]
fn whole_row_keys_are_equal_only_if_every_value_is() {
    let lake = TestLake::local().with_config(json!({"dedup": {"key": "*"}}));
    let rows = [json!({"id": "a"}), json!({"id": "a"}), json!({"id": " a"}), json!({"id": "a", "extra": 1}), json!({})];
    let lines = rows.map(|mut row| {
        row["ts"] = "2026-06-30".into();
        format!("{row}\n")
    });
    lake.put_source_file("a.jsonl", lines.concat());
    assert_eq!(lake.run_pipeline().rows, create_row_counts(4, 1, 0, 0));
    assert_eq!(
        lake.try_run_pipeline(RunOptions { reprocess: true, ..create_run_options() }).unwrap().rows,
        create_row_counts(0, 1, 4, 0)
    );
}
