//! Schema changes, and `on_new_columns: add`.

use cupel_common::evolution::SchemaChangeKind;
use serde_json::json;

use crate::harness::{TestLake, create_row_counts, format_event};
pub use crate::harness::{declare_columns, parse_columns};

#[test]
fn backfill_moves_rescued_values_that_fit_the_new_column() {
    let lake = declare_columns(&TestLake::local(), parse_columns("id: int, device: struct<os: string>"), json!({}));
    lake.put_source_file(
        "a.jsonl",
        "{\"id\":1,\"n\":\"7\",\"x\":1,\"device\":{\"build\":3}}\n{\"id\":2,\"n\":\"many\"}",
    );
    lake.run_pipeline();
    lake.put_source_file("b.jsonl", "{\"id\":3}");
    lake.run_pipeline();
    let lake = declare_columns(
        &lake,
        parse_columns("id: int, device: struct<os: string, build: int>, n: int, twice: int"),
        json!({}),
    );
    let backfills = ["n", "device.build", "twice = 2 * CAST(get_json_object(_rescued_data, '$.x') AS INT)"];
    let migration = lake.apply_schema(&[], &backfills).unwrap();
    assert!(lake.has_warning("n is \"many\""));
    assert_eq!(migration.files_rewritten, 1);
    assert_eq!(migration.rows_filled, 1);
    assert_eq!(
        lake.read_lines("silver", &["id", "n", "twice", "device", "_rescued_data"]),
        [r#"1 7 2 {"build":3} {"x":1}"#, r#"2 null null null {"n":"many"}"#, "3 null null null null"]
    );
    assert_eq!(lake.apply_schema(&[], &backfills).unwrap().committed_version, None);
}

#[test]
fn backfill_that_fails_or_violates_a_rule_changes_nothing() {
    let lake = declare_columns(&TestLake::local(), parse_columns("id: int"), json!({}));
    lake.put_source_file("a.jsonl", "{\"id\":1,\"n\":-1}");
    lake.run_pipeline();
    let lake = declare_columns(
        &lake,
        parse_columns("id: int, n: int"),
        json!({"rules": [{"name": "NEGATIVE", "check": "n >= 0"}]}),
    );
    for (backfill, expected_cause) in
        [("n", "NEGATIVE"), ("n = id / 0", "zero"), ("n = 1.5", "fraction"), ("id = 1", "key"), ("m", "`m`")]
    {
        let error = lake.apply_schema(&[], &[backfill]).unwrap_err();
        assert_eq!(error.exit_code(), 2, "{error}");
        assert!(error.message.contains(expected_cause), "{error}");
    }
    assert_eq!(lake.load_table("silver").version(), Some(0));
    assert_eq!(lake.list_orphan_files().len(), 0);
}

#[test]
fn change_that_breaks_a_rule_consumer_or_partition_is_rejected() {
    let lake = TestLake::local();
    lake.put_source_file("a.jsonl", format_event("a", 30, 1));
    lake.run_pipeline();
    let mut renamed_columns = parse_columns("id: string, ts: timestamp, day: date, count: bigint");
    renamed_columns[3]["renamed_from"] = "n".into();
    for (overrides, expected_cause) in [
        (json!({"rules": [{"name": "NEGATIVE", "check": "n >= 0"}]}), "rules[0]"),
        (json!({"consumers": ["SELECT sum(n) FROM silver"]}), "consumers[0]"),
    ] {
        let lake = declare_columns(&lake, renamed_columns.clone(), overrides);
        assert!(lake.apply_schema(&[], &[]).unwrap_err().message.contains(expected_cause));
        let (diff, _) = lake.run_cli(&["schema", "diff", "pipeline.yaml"], 0);
        assert!(diff.contains("n → count"), "{diff}");
        assert!(diff.contains("touches the "), "{diff}");
        assert!(diff.contains(expected_cause), "{diff}");
        lake.run_cli(&["schema", "apply", "pipeline.yaml", "--dry-run"], 2);
    }
    let lake = declare_columns(&lake, parse_columns("id: string"), json!({}));
    for (column, expected_cause) in [("day", "partitions"), ("_batch_id", "needs"), ("m", "no column")] {
        assert!(lake.apply_schema(&[column], &[]).unwrap_err().message.contains(expected_cause), "{column}");
    }
    assert_eq!(lake.load_table("silver").version(), Some(0));
}

#[test]
fn key_index_stays_valid_after_a_rename() {
    let lake = declare_columns(&TestLake::local(), parse_columns("id: string"), json!({}));
    lake.put_source_file("a.jsonl", "{\"id\":\"a\"}\n{\"id\":\"c\"}");
    lake.run_pipeline();
    let lake = declare_columns(&lake, json!([{"name": "key", "type": "string", "renamed_from": "id"}]), json!({}));
    assert!(lake.apply_schema(&[], &[]).unwrap().enables_column_mapping);
    lake.put_source_file("b.jsonl", "{\"key\":\"b\"}");
    let summary = lake.run_pipeline();
    assert_eq!(summary.bloom.probed, 2);
    assert_eq!(summary.history.files_read, 0);
}

#[test]
fn duplicate_is_detected_after_its_key_widens_or_gains_a_column() {
    for (old_columns, new_columns, key) in [
        ("id: float", "id: double", "id"),
        ("id: decimal(3,1)", "id: decimal(20,4)", "id"),
        ("id: double", "id: double, n: int", "*"),
    ] {
        let lake = TestLake::local();
        let overrides = json!({"dedup": {"key": [key]}});
        lake.put_source_file("a.jsonl", "{\"id\":0.1,\"n\":1}");
        declare_columns(&lake, parse_columns(old_columns), overrides.clone()).run_pipeline();
        let lake = declare_columns(&lake, parse_columns(new_columns), overrides);
        lake.apply_schema(&[], &[]).unwrap();
        lake.put_source_file("b.jsonl", "{\"id\":0.1,\"n\":1}");
        assert_eq!(lake.run_pipeline().rows, create_row_counts(0, 0, 1, 0), "{new_columns}");
    }
}

#[test]
fn added_columns_support_unusual_names_nested_fields_and_whole_row_keys() {
    let overrides = json!({"on_new_columns": "add", "dedup": {"key": ["*"], "audit_path": "audit"}});
    let lake =
        declare_columns(&TestLake::local(), parse_columns("number: int, device: struct<system: string>"), overrides);
    lake.put_source_file("a.jsonl", "{\"number\":1}\n{\"number\":1}");
    lake.run_pipeline();
    let record = json!({
        "number": 1, "Page Title": "x", "page title": "y", "a.b.c.d": 1, "город": "Осло", "device": {"build": 7},
    });
    lake.put_source_file(
        "b.jsonl",
        format!("{record}\n{record}\n{{\"number\":1}}\n{{\"number\":1,\"город\":\"Рим\"}}"),
    );
    let summary = lake.run_pipeline();
    assert_eq!(summary.rows, create_row_counts(2, 1, 1, 0));
    assert_eq!(summary.columns_added.len(), 4);
    assert_eq!(
        lake.read_lines("silver", &["город", "Page Title", "a.b.c.d", "device", "_rescued_data"]),
        ["null null null null null", r#"Осло x 1 {"build":"7"} {"page title":"y"}"#, "Рим null null null null"]
    );
    assert!(lake.list_warnings().iter().any(|warning| warning.starts_with("`page title` stays rescued")));
    assert_eq!(lake.read_rows("audit").len(), 3);
    let revisions = lake.load_table("silver").metadata().unwrap().list_revisions().unwrap();
    assert_eq!(revisions[0].changes[0].kind, SchemaChangeKind::Add);
}

#[test]
fn whole_row_key_ignores_rescued_field_order_and_a_switch_to_add() {
    let lake = declare_columns(&TestLake::local(), parse_columns("number: int"), json!({"dedup": {"key": ["*"]}}));
    lake.put_source_file("a.jsonl", "{\"number\":1,\"first\":1,\"second\":2}\n{\"second\":2,\"first\":1,\"number\":1}");
    assert_eq!(lake.run_pipeline().rows, create_row_counts(1, 1, 0, 0));
    let mut adding_lake = lake.clone();
    adding_lake.config_overrides["on_new_columns"] = "add".into();
    adding_lake.put_source_file("b.jsonl", "{\"second\":2,\"number\":1,\"first\":1}");
    assert_eq!(adding_lake.run_pipeline().rows, create_row_counts(0, 0, 1, 0));
}
