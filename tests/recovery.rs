//! A malformed byte affects only its record. The DLQ stores that record whole, and a replay recovers it.

use cupel_decode::decoder::MAX_RECORD_BYTES;
use serde_json::{Value, json};

use crate::harness::{TestLake, create_row_counts, declare_columns, format_event, format_events, parse_columns};

fn create_csv_lake(source: Value) -> TestLake {
    declare_columns(&TestLake::local(), parse_columns("id: string, name: string, n: bigint"), json!({"source": source}))
}

#[test]
fn stray_quotes_merge_no_records_unless_quote_is_set() {
    let mut lines = Vec::from_iter((0..300).map(|index| format!("k{index},item,{index}\n")));
    lines[10] = "k10,\"open,10\n".to_owned();
    lines[200] = "k200,close\",200\n".to_owned();
    for (source, expected_count) in [(json!({"format": "csv"}), 300), (json!({"format": "csv", "quote": "\""}), 110)] {
        let mut lake = create_csv_lake(source);
        lake.execution_options.min_task_bytes = 512;
        lake.put_source_file("a.csv", format!("id,name,n\n{}", lines.concat()));
        assert_eq!(lake.run_pipeline().rows.read, expected_count);
    }
}

#[test]
fn quote_character_can_be_changed_or_disabled() {
    for (quote, cell, expected) in [("'", "'a,b'", "a,b"), ("none", "\"a", "\"a")] {
        let lake = create_csv_lake(json!({"format": "csv", "quote": quote}));
        lake.put_source_file("a.csv", format!("id,name,n\nk,{cell},1\n"));
        lake.run_pipeline();
        assert_eq!(lake.read_lines("silver", &["name"]), [expected]);
    }
}

#[test]
fn data_rows_above_the_header_are_replayable() {
    let lake = create_csv_lake(json!({"format": "csv"}));
    lake.put_source_file("a.csv", "Daily export\na,x,1\nb,x,2\nid,name,n\nc,x,3\n");
    assert_eq!(lake.run_pipeline().rows, create_row_counts(1, 0, 0, 2));
    assert_eq!(lake.replay_dlq(&[]).unwrap().written, 2);
    assert_eq!(lake.read_lines("silver", &["id", "n"]), ["a 1", "b 2", "c 3"]);
}

#[test]
fn bytes_that_do_not_transcode_are_kept() {
    let lake = create_csv_lake(json!({"format": "csv", "encoding": "shift_jis"}));
    lake.put_source_file("a.csv", b"id,name,n\na,\x82\xa0,1\nb,\x82\xa0\xff,2\n");
    assert_eq!(lake.run_pipeline().rows, create_row_counts(1, 0, 0, 1));
    assert_eq!(lake.read_lines("silver", &["name"]), ["あ"]);
    assert_eq!(lake.read_lines("silver_dlq", &["raw_bytes"]), ["622c82a0ff2c32"]);
}

#[test]
fn oversized_record_is_stored_whole_beside_the_dlq() {
    let lake = TestLake::local();
    let record = format!("{{\"id\":\"{}\"}}", "x".repeat(MAX_RECORD_BYTES));
    lake.put_source_file("a.jsonl", format!("{}{record}\n{}", format_events(["a"]), format_events(["b"])));
    assert_eq!(lake.run_pipeline().rows, create_row_counts(2, 0, 0, 1));
    let names = Vec::from_iter(lake.list_files("silver_dlq/_cupel/records"));
    let [name] = &names[..] else { panic!("{names:?}") };
    assert!(
        lake.storage.get(&lake.resolve_url(&format!("silver_dlq/_cupel/records/{name}"))).unwrap() == record.as_bytes()
    );
    assert!(lake.read_lines("silver_dlq", &["error_details"])[0].contains(name));
}

#[test]
fn fix_that_gives_null_leaves_the_record_pending_unless_it_is_the_literal() {
    let lake = TestLake::local();
    for (id, n) in [("a", "7 kg"), ("b", "unknown")] {
        lake.put_source_file(&format!("{id}.jsonl"), json!({"id": id, "ts": "2026-06-30", "n": n}).to_string());
    }
    lake.run_pipeline();
    assert_eq!(lake.replay_dlq(&["n = abs(n)"]).unwrap().still_invalid, 2);

    let fix = "n = try_cast(replace(raw_value('n'), ' kg', '') AS bigint)";
    let (preview, _) = lake.run_cli(&["dlq", "replay", "pipeline.yaml", "--fix", fix, "--dry-run"], 0);
    assert!(preview.contains("7 kg"), "{preview}");
    assert!(preview.contains("\"n\":7"), "{preview}");
    assert_eq!(lake.replay_dlq(&[fix]).unwrap().still_invalid, 1);
    assert_eq!(lake.replay_dlq(&["n = NULL"]).unwrap().written, 1);
    assert_eq!(lake.read_lines("silver", &["id", "n"]), ["a 7", "b null"]);
}

#[test]
fn upsert_keeps_the_values_of_undeclared_columns() {
    let upsert = json!({"dedup": {"mode": "upsert", "latest_by": null}});
    let lake =
        declare_columns(&TestLake::local(), parse_columns("id: string, n: bigint, note: string"), upsert.clone());
    lake.put_source_file("1.jsonl", "{\"id\":\"a\",\"n\":1,\"note\":\"kept\"}\n");
    lake.run_pipeline();
    let lake = declare_columns(&lake, parse_columns("id: string, n: bigint"), upsert);
    lake.put_source_file("2.jsonl", "{\"id\":\"a\",\"n\":2}\n{\"id\":\"b\",\"n\":3}\n");
    lake.run_pipeline();
    assert_eq!(lake.read_lines("silver", &["id", "n", "note"]), ["a 2 kept", "b 3 null"]);
}

#[test]
fn reason_counts_once_per_record() {
    let lake = TestLake::local().with_config(json!({"rules": [{"name": "NULL_TS", "check": "ts IS NOT NULL"}]}));
    lake.put_source_file("a.jsonl", format_event("a", 30, 1) + "{\"id\":\"b\"}\n");
    assert_eq!(json!(lake.run_pipeline().quarantine_by_reason), json!({"NULL_TS": 1}));
}

#[test]
fn source_path_selects_an_array_element() {
    let columns = json!([{"name": "id", "type": "string"}, {"name": "sku", "type": "string", "from": "items[1].sku"}]);
    let lake = declare_columns(&TestLake::local(), columns, json!({}));
    let records = [json!({"id": "a", "items": [{"sku": "x"}, {"sku": "y"}]}), json!({"id": "b", "items": []})];
    lake.put_source_file("a.jsonl", records.map(|record| record.to_string()).join("\n"));
    lake.run_pipeline();
    assert_eq!(lake.read_lines("silver", &["id", "sku"]), ["a y", "b null"]);
}
