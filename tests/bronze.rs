//! `cupel land`, and Delta tables as sources.

use std::fs::File;
use std::sync::Arc;
use std::time::SystemTime;

use arrow::array::{Decimal128Array, RecordBatch};
use cupel_common::config::SourceFormat;
use cupel_common::options::RunOptions;
use cupel_table::parquet::create_parquet_writer;
use cupel_table::{DataFile, TableCommit};
use rand::prelude::*;
use serde_json::{Value, json};

use crate::harness::{
    TestLake, assert_commits, create_row_counts, create_run_options, declare_columns, format_event, format_events,
    parse_columns,
};

fn create_delta_source_config() -> Value {
    json!({"source": {"path": "landed", "format": "delta"}})
}

const JSON_VALUES: [&str; 18] = [
    "1",
    "-7",
    "2.5",
    "0.1234567890123456789",
    "12345678901234567890",
    "1e400",
    "\"007\"",
    "\"\"",
    "\"x\"",
    "true",
    "null",
    "[]",
    "[1,2]",
    "[1,\"a\"]",
    "{}",
    "{\"p\":1}",
    "{\"p\":\"01\",\"q\":[{\"r\":2}]}",
    "{\"p\":2,\"P\":3}",
];

/// Returns 40 records with random fields, and two malformed lines. Batch 0 has one value per field and so fixes
/// bronze's column types. Later batches have values of every type.
fn generate_batch(rng: &mut StdRng, batch_index: u32) -> Vec<u8> {
    let initial_values = ["a", "b b", "c", "d", "e"].map(|name| (name, *JSON_VALUES.choose(rng).unwrap()));
    let mut text = String::new();
    for row_index in 0..40 {
        let mut fields = vec![format!("\"id\":{}", batch_index * 100 + row_index)];
        for (name, initial_value) in &initial_values {
            let value = if batch_index == 0 { initial_value } else { JSON_VALUES.choose(rng).unwrap() };
            fields.push(format!("\"{name}\":{value}"));
        }
        fields.truncate(rng.random_range(2..9));
        text += &format!("{{{}}}\n", fields.join(","));
    }
    text += &format!("{{broken {batch_index}\n");
    [text.as_bytes(), b"\xff\n"].concat()
}

#[test]
fn run_from_bronze_equals_run_from_raw_files() {
    for seed in 0..6 {
        let mut rng = StdRng::seed_from_u64(seed);
        let lake = TestLake::local();
        let schema =
            parse_columns("id: int, a: decimal(38,19), b b: bigint, c: struct<p: bigint>, d: array<int>, e: double");
        let file_pipeline = declare_columns(&lake, schema.clone(), json!({"silver": {"path": "direct"}}));
        let bronze_pipeline = declare_columns(&lake, schema, create_delta_source_config());
        for batch_index in 0..3 {
            lake.put_source_file(&format!("{batch_index}.jsonl"), generate_batch(&mut rng, batch_index));
            assert_eq!(lake.land_files(SourceFormat::Jsonl).unwrap().rows, 42);
            let expected = file_pipeline.run_pipeline();
            let actual = bronze_pipeline.run_pipeline();
            assert_eq!(actual.rows, expected.rows, "seed {seed}");
            assert_eq!(actual.quarantine_by_reason, expected.quarantine_by_reason, "seed {seed}");
        }
        let column_names = ["id", "a", "b b", "c", "d", "e"];
        assert_eq!(lake.read_lines("silver", &column_names), lake.read_lines("direct", &column_names), "seed {seed}");
        assert!(lake.read_lines("silver_dlq", &["raw_payload"]).contains(&"{broken 2".to_owned()));
    }
}

#[test]
fn unsampled_fields_become_columns_up_to_the_column_limit() {
    let lake = TestLake::local();
    let sampled_records = "{\"n\":1,\"padding\":\"................................................\"}\n".repeat(20_000);
    lake.put_source_file("day=7/a.jsonl", sampled_records + "{\"n\":0.5,\"late\":{\"a.b\":1,\"Ü\":\"x\"}}\n");
    let result = lake.land_files(SourceFormat::Jsonl).unwrap();
    assert_eq!(result.rows_rescued, 0);
    assert_eq!(result.columns_added, ["day", "n", "padding", "late"]);
    assert_eq!(lake.read_lines("landed", &["n", "day", "late"])[0], r#"0.5 7 {"a.b":1,"Ü":"x"}"#);
    lake.put_source_file("b.jsonl", String::from_iter((0..3000).map(|id| format!("{{\"field{id}\":{id}}}\n"))));
    let result = lake.land_files(SourceFormat::Jsonl).unwrap();
    assert_eq!(result.columns_added.len() as u64 + result.rows_rescued, 3000);
    assert_eq!(result.columns_added.len(), 994);
    assert!(lake.has_warning("limit of 1000"));
}

#[test]
fn landing_keeps_csv_zeros_and_retries_an_unreadable_file() {
    let lake = TestLake::local();
    lake.put_source_file("a.csv", "Export;;\n\nzip;count;version\n01234;5;1.10\n99999;;2.5\n");
    lake.put_source_file("b.csv.gz", b"\x1f\x8b truncated");
    for expected_row_count in [2, 0] {
        let result = lake.land_files(SourceFormat::Csv).unwrap();
        assert_eq!(result.rows, expected_row_count);
        assert_eq!(result.files.failed, 1);
    }
    assert_eq!(lake.read_rows("landed")[0]["count"], 5);
    assert_eq!(lake.read_lines("landed", &["zip", "version"]), ["01234 1.10", "99999 2.5"]);
    assert_eq!(lake.list_files("landed").iter().filter(|name| name.ends_with(".parquet")).count(), 1);
}

#[test]
fn landing_reads_only_appended_records_and_all_of_a_replaced_file() {
    for (seed, format, header) in [(0, SourceFormat::Jsonl, ""), (1, SourceFormat::Csv, "id,text\n")] {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut lake = TestLake::local();
        lake.execution_options.min_task_bytes = 256;
        // Each record appears twice, and bronze must keep both copies.
        let format_record = |id: usize| match format {
            SourceFormat::Csv => format!("{},\"a\nb\"\n", id / 2),
            _ => format!("{{\"id\":{},\"text\":\"ab\"}}\n", id / 2),
        };
        let land_text = |text: &str| {
            lake.put_source_file("log", format!("{header}{text}"));
            lake.land_files(format).unwrap().rows as usize
        };
        let mut text = String::new();
        let mut record_count = 0;
        for added_count in [0, 1, 0, rng.random_range(100..200), 0, rng.random_range(1..100)] {
            text.extend((record_count..record_count + added_count).map(format_record));
            record_count += added_count;
            assert_eq!(land_text(&text), added_count, "{format:?}");
        }
        // The file is overwritten with the same content, and landed while that copy is incomplete.
        let all_but_last = &text[..text.len() - format_record(record_count - 1).len()];
        assert_eq!(["", all_but_last, &text].map(land_text), [0; 3]);
        // A partially written record lands as it is. The complete record replaces it later.
        assert_eq!(land_text(&(text.clone() + &format_record(record_count)[..2])), 1);
        assert_eq!(land_text(&(text.clone() + &format_record(record_count))), 1);
        assert_eq!(land_text(&text.replacen('0', "9", 1)), record_count);
        assert_eq!(lake.read_rows("landed").len(), 2 * record_count + 1);
    }
}

#[test]
fn parquet_file_lands_again_only_if_its_rows_changed() {
    let lake = TestLake::local();
    for (unscaled_value, scale, expected_row_count) in [(1, 2, 1), (1, 2, 0), (2, 2, 1), (2, 3, 1)] {
        let amounts = Decimal128Array::from(vec![unscaled_value]).with_precision_and_scale(10, scale).unwrap();
        let batch = RecordBatch::try_from_iter([("amount", Arc::new(amounts) as _)]).unwrap();
        let sink = lake.storage.create(&lake.resolve_url("bronze/export.parquet")).unwrap();
        let mut writer = create_parquet_writer(sink, batch.schema(), None).unwrap();
        writer.write(&batch).unwrap();
        writer.finish().unwrap();
        writer.inner_mut().finish().unwrap();
        // Two writes within one tick of the file system's clock would have the same modification time.
        File::open(lake.resolve_path("bronze/export.parquet")).unwrap().set_modified(SystemTime::now()).unwrap();
        assert_eq!(lake.land_files(SourceFormat::Parquet).unwrap().rows, expected_row_count);
    }
}

#[test]
fn numbers_and_objects_round_trip_through_bronze() {
    let lake = declare_columns(
        &TestLake::local(),
        parse_columns("id: string, props: map<string, string>"),
        create_delta_source_config(),
    );
    lake.put_source_file("a.jsonl", "{\"id\":12,\"props\":{\"a\":1}}\n{\"id\":1.5,\"props\":{\"b\":2}}");
    lake.land_files(SourceFormat::Jsonl).unwrap();
    lake.run_pipeline();
    assert_eq!(lake.read_lines("silver", &["id", "props"]), [r#"1.5 {"b":"2"}"#, r#"12 {"a":"1"}"#]);

    let lake = declare_columns(
        &TestLake::local(),
        parse_columns("id: int, qty: double"),
        json!({"source": {"path": "landed", "format": "delta", "decimal_separator": ","}}),
    );
    lake.put_source_file("a.csv", "id;qty\n1;1.234\n");
    lake.land_files(SourceFormat::Csv).unwrap();
    lake.run_pipeline();
    assert_eq!(lake.read_lines("silver", &["qty"]), ["1234.0"]);
}

#[test]
fn rows_added_before_an_overwrite_are_read_with_their_original_schema() {
    let lake = TestLake::local().with_config(create_delta_source_config());
    for name in ["a", "b"] {
        lake.put_source_file(name, format_events([name]));
        lake.land_files(SourceFormat::Jsonl).unwrap();
        if name == "a" {
            lake.run_pipeline();
        }
    }
    let table = lake.load_table("landed");
    let mut metadata = table.metadata().unwrap().clone();
    let mut fields = table.require_descriptor().unwrap().fields;
    fields.retain(|field| field.name != "n");
    table.plan_schema_update(&mut metadata, fields).unwrap();
    let overwrite =
        TableCommit { metadata: Some(metadata), remove: table.list_files().unwrap(), ..TableCommit::default() };
    assert_commits(&table, &overwrite);
    assert_eq!(lake.run_pipeline().rows.written, 1);
    assert_eq!(lake.read_silver_values()["b"], 1);
}

#[test]
fn source_rewrite_or_log_truncation_duplicates_no_row_or_dlq_record() {
    let lake = TestLake::local().with_config(create_delta_source_config());
    let land_file = |name: &str, text: String| {
        lake.put_source_file(name, text);
        lake.land_files(SourceFormat::Jsonl).unwrap();
    };
    land_file("a.jsonl", format_events(["a"]) + &format_event("bad", 30, -1));
    assert_eq!(lake.run_pipeline().rows, create_row_counts(1, 0, 0, 1));
    // The same bad record in a new row is a separate DLQ record.
    land_file("b.jsonl", format_events(["b"]) + &format_event("bad", 30, -1));
    assert_eq!(lake.run_pipeline().rows, create_row_counts(1, 0, 0, 1));
    assert_eq!(lake.read_rows("silver_dlq").len(), 2);

    // Like an UPDATE, this commit copies existing rows into a new file.
    let table = lake.load_table("landed");
    let old_file = table.list_files().unwrap().remove(0);
    lake.storage.copy(&old_file.resolve_url(table.url()).unwrap(), &lake.resolve_url("landed/copy.parquet")).unwrap();
    let copied_file = DataFile { path: "copy.parquet".to_owned(), ..old_file.clone() };
    assert_commits(&table, &TableCommit { add: vec![copied_file], remove: vec![old_file], ..TableCommit::default() });
    assert_eq!(lake.run_pipeline().rows, create_row_counts(0, 0, 1, 1));

    land_file("c.jsonl", "{\"id\":\"c\",\"ts\":\"2026-06-30\",\"n\":1,\"new\":1}".to_owned());
    land_file("d.jsonl", format_events(["d"]));
    lake.load_table("landed").compact_history().unwrap();
    lake.storage
        .delete(&lake.resolve_url("landed/_delta_log"), (0..4).map(|version| format!("{version:020}.json")))
        .unwrap();
    assert_eq!(lake.run_pipeline().rows, create_row_counts(2, 0, 2, 2));
    assert_eq!(
        lake.try_run_pipeline(RunOptions { reprocess: true, ..create_run_options() }).unwrap().rows,
        create_row_counts(0, 0, 4, 2)
    );
    assert_eq!(lake.run_pipeline().rows.read, 0);
    assert_eq!(lake.read_silver_values().len(), 4);
    assert_eq!(lake.read_rows("silver_dlq").len(), 2);
}
