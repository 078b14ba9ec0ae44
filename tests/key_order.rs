//! Which record of a key is stored, and which keys are equal.

use cupel_common::config::SourceFormat;
use cupel_common::evolution::Migration;
use cupel_common::options::{RunOptions, SchemaOptions};
use cupel_common::{ErrorKind, Result};
use cupel_proto::request::Command;
use serde_json::{Value, json};

use crate::harness::{TestLake, create_row_counts, create_run_options, format_event};
use crate::schema::{declare_columns, parse_columns};

fn create_upsert_lake() -> TestLake {
    TestLake::local().with_config(json!({"dedup": {"mode": "upsert", "latest_by": null}}))
}

#[test]
fn last_arrival_wins_through_parallel_landing_and_compaction() {
    let mut lake = create_upsert_lake();
    lake.config_overrides["source"] = json!({"path": "landed", "format": "delta"});
    lake.execution_options.min_task_bytes = 256;
    for file_index in 0..3 {
        let versions = (0..100).map(|index| format_event(index % 10, 30, file_index * 100 + index));
        // File names descend, so that their order is not that of arrival.
        lake.put_source_file(&format!("{}.jsonl", 9 - file_index), String::from_iter(versions));
        lake.land_files(SourceFormat::Jsonl).unwrap();
    }
    lake.run_cli(&["maintain", "pipeline.yaml", "--table", "bronze=landed"], 0);
    lake.run_pipeline();
    assert_eq!(Vec::from_iter(lake.read_silver_values().into_values()), Vec::from_iter(290..300));
}

#[test]
fn replay_replaces_only_rows_that_arrived_earlier() {
    let lake = create_upsert_lake();
    lake.put_source_file("1.jsonl", format_event("a", 30, 1) + &format_event("b", 30, -1) + &format_event("c", 30, -1));
    lake.run_pipeline();
    lake.put_source_file("2.jsonl", format_event("a", 30, -2) + &format_event("b", 30, 2) + &format_event("c", 30, -2));
    lake.run_pipeline();
    assert_eq!(lake.replay_dlq(&["n = abs(n)"]).unwrap().replayed, 4);
    assert_eq!(lake.read_lines("silver", &["id", "n"]), ["a 2", "b 2", "c 2"]);
}

#[test]
fn reprocessed_date_replaces_no_later_arrival() {
    let mut lake = create_upsert_lake();
    lake.config_overrides["source"] = json!({"path": "bronze/{date}"});
    let create_options = |day| RunOptions { date: format!("2026-06-{day}").parse().unwrap(), ..create_run_options() };
    for day in [29, 30] {
        lake.put_source_file(&format!("2026-06-{day}/a.jsonl"), format_event("a", 30, day));
        lake.try_run_pipeline(create_options(day)).unwrap();
    }
    lake.try_run_pipeline(RunOptions { reprocess: true, ..create_options(29) }).unwrap();
    assert_eq!(lake.read_silver_values()["a"], 30);
}

#[test]
fn latest_by_compares_nanoseconds_within_and_across_runs() {
    let lake = TestLake::local().with_config(json!({"dedup": {"mode": "upsert"}}));
    let build_record = |nanoseconds: u32| {
        format!("{}\n", json!({"id": "a", "ts": format!("2026-06-30T10:00:00.{nanoseconds:09}Z"), "n": nanoseconds}))
    };
    for (index, (values, expected)) in [(&[500, 100][..], 500), (&[300], 500), (&[900], 900)].into_iter().enumerate() {
        lake.put_source_file(&format!("{index}.jsonl"), String::from_iter(values.iter().copied().map(build_record)));
        lake.run_pipeline();
        assert_eq!(lake.read_silver_values()["a"], expected);
    }
}

#[test]
fn upsert_finds_a_row_older_than_lookback() {
    let lake =
        TestLake::local().with_config(json!({"dedup": {"mode": "upsert", "lookback": {"column": "day", "days": 1}}}));
    for day in [1, 30] {
        lake.put_source_file(&format!("{day}.jsonl"), format_event("a", day, day.into()));
        lake.run_pipeline();
    }
    assert_eq!(lake.read_silver_values()["a"], 30);
}

#[test]
fn key_that_its_type_would_round_is_a_dead_letter() {
    let cases: [(&str, Value, Value); 5] = [
        ("timestamp", json!("2026-06-30T10:00:00Z"), json!("2026-06-30T10:00:00.000000100Z")),
        ("double", json!(1u64 << 53), json!((1u64 << 53) + 1)),
        ("float", json!(16_777_216), json!(16_777_217)),
        ("decimal(10,2)", json!("1.2500"), json!("1.251")),
        ("decimal(10,0)", json!(1), json!(1.2)),
    ];
    for (key_type, exact_key, inexact_key) in cases {
        let lake = declare_columns(&TestLake::local(), json!([{"name": "id", "type": key_type}]), json!({}));
        lake.put_source_file("a.jsonl", format!("{}\n{}\n", json!({"id": exact_key}), json!({"id": inexact_key})));
        assert_eq!(lake.run_pipeline().rows, create_row_counts(1, 0, 0, 1), "{key_type}");
    }
}

#[test]
fn whole_row_key_keeps_rows_that_differ_below_a_microsecond() {
    let lake = declare_columns(
        &TestLake::local(),
        parse_columns("ts: timestamp"),
        json!({"dedup": {"key": "*", "latest_by": null}}),
    );
    let build_record = |nanoseconds: u32| format!("{{\"ts\":\"2026-06-30T10:00:00.{nanoseconds:09}Z\"}}\n");
    lake.put_source_file("a.jsonl", String::from_iter([100, 200, 200].map(build_record)));
    assert_eq!(lake.run_pipeline().rows, create_row_counts(2, 1, 0, 0));
}

fn recompute_key(lake: &TestLake) -> Result<Migration> {
    lake.run_command(Command::Schema(SchemaOptions { recomputes: vec!["id".to_owned()], ..SchemaOptions::default() }))
}

#[test]
fn changed_key_expression_needs_a_recompute_without_collisions() {
    let lake = declare_columns(&TestLake::local(), parse_columns("id: string"), json!({}));
    lake.put_source_file("a.jsonl", "{\"id\":\"A1\"}\n{\"id\":\"A2\"}\n");
    lake.run_pipeline();
    lake.put_source_file("b.jsonl", "{\"id\":\"A1\"}\n");
    let with_expression =
        |sql| declare_columns(&lake, json!([{"name": "id", "type": "string", "expr": sql}]), json!({}));

    let error = recompute_key(&with_expression("left(id, 1)")).unwrap_err();
    assert_eq!(error.kind, ErrorKind::Invalid, "{error}");
    assert_eq!(lake.read_lines("silver", &["id"]), ["A1", "A2"]);

    let lake = with_expression("lower(id)");
    assert!(lake.try_run_pipeline(create_run_options()).unwrap_err().message.contains("--recompute id"));
    recompute_key(&lake).unwrap();
    assert_eq!(lake.run_pipeline().rows, create_row_counts(0, 0, 1, 0));
    assert_eq!(lake.read_lines("silver", &["id"]), ["a1", "a2"]);
}
