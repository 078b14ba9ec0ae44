//! Files as common writers produce them: CSV dialects, compression, JSON envelopes and file names.

use std::fs;
use std::io::Write;
use std::sync::Arc;

use arrow::array::{ArrayRef, Float32Array, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use cupel_common::config::SourceFormat;
use cupel_decode::decoder::MAX_RECORD_BYTES;
use datafusion::parquet::arrow::ArrowWriter;
use niffler::Level;
use niffler::compression::Format;
use serde_json::{Value, json};

use crate::harness::{TestLake, create_row_counts, declare_columns, format_events, parse_columns};

fn create_lake(columns: &str, source: Value) -> TestLake {
    declare_columns(&TestLake::local(), parse_columns(columns), json!({"source": source}))
}

fn compress(format: Format, text: &str) -> Vec<u8> {
    let mut compressed = Vec::new();
    niffler::get_writer(Box::new(&mut compressed), format, Level::One).unwrap().write_all(text.as_bytes()).unwrap();
    compressed
}

/// Drafts a pipeline for a file `name` with `text`, runs it, and returns the draft, its warnings and the lake.
fn run_draft(name: &str, text: &str) -> (String, String, TestLake) {
    let lake = TestLake::local();
    lake.put_source_file(name, text);
    let (draft, warnings) = lake.run_cli(&["init", "bronze"], 0);
    fs::write(lake.resolve_path("draft.yaml"), &draft).unwrap();
    lake.run_cli(&["run", "draft.yaml"], 0);
    (draft, warnings, lake)
}

#[test]
fn init_and_land_detect_each_csv_dialect() {
    let cases: [(&str, [&str; 2], &[&str]); 14] = [
        ("id,v\n1,\"a \\\"b\\\", c\"\n2,\"d\\\\e\"\n", ["id", "v"], &["1 a \"b\", c", "2 d\\e"]),
        ("id,v\n1,\"C:\\\"\n2,\"a\"\"b\"\n", ["id", "v"], &["1 C:\\", "2 a\"b"]),
        ("id\tv\n1\t\"a\n2\tb\n3\tc\"\n", ["id", "v"], &["1 \"a", "2 b", "3 c\""]),
        ("id\tv\n1\t\"a\tb\"\n2\t\"c\"\n", ["id", "v"], &["1 a\tb", "2 c"]),
        ("'id','v'\n1,'a,b'\n2,'it''s'\n", ["id", "v"], &["1 a,b", "2 it's"]),
        ("id,v\n1,'90s\n2,rock 'n' roll\n", ["id", "v"], &["1 '90s", "2 rock 'n' roll"]),
        ("1,a,\n2,b,x\n", ["column_1", "column_2"], &["1 a", "2 b"]),
        ("a,1.5\nb,2.5\n", ["column_1", "column_2"], &["a 1.5", "b 2.5"]),
        ("country,2025,2026\nNO,5,6\nSE,7,8\n", ["country", "2026"], &["NO 6", "SE 8"]),
        ("#,name\n1,a\n2,b\n", ["#", "name"], &["1 a", "2 b"]),
        ("Bank,A\nOwner,B\nIBAN,C\nCurrency,EUR\nid,v,n\n1,a,2\n2,b,3\n", ["id", "v"], &["1 a", "2 b"]),
        ("Sales by region, product, month, year\nid,v\n1,a\n2,b\n", ["id", "v"], &["1 a", "2 b"]),
        ("\"\\\"a\\\" b\";1\n\"c \\\"d\\\"\";2\n", ["column_1", "column_2"], &["\"a\" b 1", "c \"d\" 2"]),
        ("id,v,v\n1,a,b\n", ["v", "v_2"], &["a b"]),
    ];
    for (text, names, expected) in cases {
        let (draft, _, lake) = run_draft("a.csv", text);
        assert_eq!(lake.read_lines("lake/bronze", &names), expected, "{draft}");
        lake.land_files(SourceFormat::Csv).unwrap();
        assert_eq!(lake.read_lines("landed", &names), expected, "{text}");
    }
}

#[test]
fn header_that_is_wider_than_most_rows_is_still_the_header() {
    let lake = TestLake::local();
    lake.put_source_file("a.csv", "id,name,end\n1,a\n2,b\n3,c,2026-06-30\n");
    assert_eq!(lake.land_files(SourceFormat::Csv).unwrap().columns_added, ["id", "name", "end"]);
}

#[test]
fn second_reading_of_a_csv_names_its_setting() {
    for (text, expected) in [
        ("Ann,Oslo\nBo,Bergen\n", "source.header"),
        ("id,v\n1,\"a\\\\b,c\"\n", "source.escape"),
        ("id\tv\n1\t\"a\n2\tb\"\n", "source.quote"),
    ] {
        let (_, warnings, _) = run_draft("a.csv", text);
        assert!(warnings.contains(expected), "{text}: {warnings}");
    }
}

#[test]
fn comments_among_the_rows_are_drafted_only_if_none_could_be_a_row() {
    let (draft, _, lake) = run_draft("a.csv", "id,v\n1,a\n# page 2\n2,b\n");
    assert!(draft.contains("comment: \"#\""), "{draft}");
    assert_eq!(lake.read_rows("lake/bronze").len(), 2);
    let (_, _, lake) = run_draft("a.csv", "tag,n\nred,1\n#fff,2\n");
    assert_eq!(lake.read_lines("lake/bronze", &["tag"]), ["#fff", "red"]);
}

#[test]
fn headerless_rows_are_read_by_position_and_replayed() {
    let lake = create_lake("id: int, day: date, action: string", json!({"format": "csv", "header": false}));
    lake.put_source_file("day=2026-06-30/a.csv", "1;action\nx2;like\n3;a;b\n");
    assert_eq!(lake.run_pipeline().rows, create_row_counts(1, 0, 0, 2));
    assert_eq!(lake.replay_dlq(&["id = replace(raw_value('id'), 'x', '')"]).unwrap().written, 1);
    assert_eq!(lake.read_lines("silver", &["id", "day", "action"]), ["1 2026-06-30 action", "2 2026-06-30 like"]);
}

#[test]
fn data_row_that_names_a_column_is_not_the_header() {
    let lake = create_lake("id: int, action: string, comment: string", json!({"format": "csv"}));
    lake.put_source_file("a.csv", "1,like,\n2,comment,nice\n3,share,\n");
    assert_eq!(lake.run_pipeline().files.failed, 1);
    assert!(lake.has_warning("source.header"));
}

#[test]
fn every_stream_of_each_compression_format_is_read_whatever_the_name() {
    let mut lake = TestLake::local();
    lake.execution_options.min_task_bytes = 64;
    for (index, format) in [Format::Gzip, Format::Zstd, Format::Bzip, Format::Lzma].into_iter().enumerate() {
        let streams =
            [0, 50].map(|start| compress(format, &format_events((start..start + 50).map(|id| 100 * index + id))));
        lake.put_source_file(&format!("{index}.json"), streams.concat());
        lake.put_source_file(&format!("truncated-{index}"), &streams[0][..streams[0].len() - 1]);
    }
    lake.put_source_file("padded", [compress(Format::Gzip, &format_events(["a"])), vec![0; 70_000]].concat());
    lake.put_source_file("garbage", [compress(Format::Gzip, &format_events(["b"])), b"\0\0x".to_vec()].concat());
    lake.put_source_file("plain.jsonl.gz", format_events(["c"]));
    let summary = lake.run_pipeline();
    assert_eq!(summary.rows, create_row_counts(402, 0, 0, 0));
    assert_eq!(summary.files.failed, 5);
}

#[test]
fn text_that_starts_like_bzip2_is_text() {
    let lake = create_lake("BZh9: int", json!({"format": "csv"}));
    lake.put_source_file("a.csv", "BZh9\n1\n");
    assert_eq!(lake.run_pipeline().rows.written, 1);
}

#[test]
fn hidden_data_file_is_reported_and_a_glob_can_name_it() {
    let lake = TestLake::local();
    for (name, id) in [("_a.jsonl", "a"), ("_day=1/b.jsonl", "b"), ("_temporary/c.jsonl", "c"), ("_SUCCESS", "d")] {
        lake.put_source_file(name, format_events([id]));
    }
    lake.put_source_file("app.out.1", format_events(["e"]));
    lake.run_pipeline();
    assert_eq!(lake.read_lines("silver", &["id"]), ["b"]);
    assert!(lake.has_warning(": _a.jsonl. To read"), "{:?}", lake.list_warnings());
    for path in ["bronze/_*.jsonl", "bronze/app.out*"] {
        lake.with_config(json!({"source": {"path": path}})).run_pipeline();
    }
    assert_eq!(lake.read_lines("silver", &["id"]), ["a", "b", "e"]);
}

#[test]
fn file_columns_survive_a_replay() {
    let columns = json!([
        {"name": "id", "type": "int"},
        {"name": "name", "type": "string", "from": "_file.name"},
        {"name": "path", "type": "string", "from": "_file.path"},
        {"name": "modified", "type": "timestamp", "from": "_file.modified", "required": true},
    ]);
    let lake = declare_columns(&TestLake::local(), columns, json!({}));
    lake.put_source_file("x/a.jsonl", "{\"id\":1}\n{\"id\":\"two\"}\n");
    lake.run_pipeline();
    lake.replay_dlq(&["id = 2"]).unwrap();
    let lines = lake.read_lines("silver", &["name", "modified", "path"]);
    assert_eq!(lines[0], lines[1]);
    assert!(lines[0].starts_with("a.jsonl 20") && lines[0].ends_with("bronze/x/a.jsonl"), "{lines:?}");
}

#[test]
fn concatenated_objects_are_landed_once_while_their_line_grows() {
    let lake = TestLake::local();
    let text = r#"{"id":1,"s":"}{"}{"id":2} {"id":3,"s":x}{"id":4}{"id":5}"#;
    for length in [17, 22, 48, text.len()] {
        lake.put_source_file("stream", &text[..length]);
        lake.land_files(SourceFormat::Jsonl).unwrap();
    }
    assert_eq!(lake.read_lines("landed", &["id"]), ["1", "2", "4", "5", "null"]);
}

#[test]
fn line_or_envelope_above_the_record_limit_is_streamed() {
    let padding = "x".repeat(1 << 16);
    let records = Vec::from_iter(
        (0..MAX_RECORD_BYTES / padding.len() + 40).map(|id| json!({"id": id, "s": padding}).to_string()),
    );
    for text in [records.concat(), format!(r#"{{"data":{{"rows":[{}]}},"next":null}}"#, records.join(","))] {
        let (draft, _, lake) = run_draft("a.json", &text);
        assert_eq!(lake.read_lines("lake/bronze", &["id"]).len(), records.len(), "{draft}");
    }
}

#[test]
fn envelope_without_its_records_is_unreadable() {
    let lake = create_lake("id: int", json!({"records_path": "data.items"}));
    let valid = r#"{"n":[{"id":9}],"data":{"items":[{"id":1},{"id":x},{"id":2}],"z":1}} {"data":{"items":null}}"#;
    lake.put_source_file("a.json", valid);
    lake.put_source_file("b.json", r#"{"data":{"items":[{"id":3}]}} {"error":"denied"}"#);
    lake.put_source_file("c.json", r#"{"data":{"items":[{"id":4}"#);
    let summary = lake.run_pipeline();
    assert_eq!(summary.rows, create_row_counts(2, 0, 0, 1));
    assert_eq!(summary.files.failed, 2);
    assert!(lake.has_warning("document 2 has no array") && lake.has_warning("document 1 is truncated"));
}

#[test]
fn record_with_an_array_of_objects_is_not_an_envelope() {
    let (draft, _, _) =
        run_draft("a.json", r#"{"order_id":1,"items":[{"sku":"a","quantity":1},{"sku":"b","quantity":2}]}"#);
    assert!(!draft.contains("records_path"), "{draft}");
}

#[test]
fn bare_non_finite_numbers_are_cast_and_rescued_as_standard_json() {
    let text = "{\"id\":1,\"x\":1.5}\n{\"id\":2,\"x\":NaN,\"y\":[-Infinity,\"NaN I\"]}\n";
    let lake = create_lake("id: int, x: double", json!({}));
    lake.put_source_file("a.jsonl", text);
    assert_eq!(lake.run_pipeline().rows.written, 2);
    assert_eq!(lake.read_lines("silver", &["_rescued_data"]), ["null", r#"{"y":["-Infinity","NaN I"]}"#]);
    assert!(run_draft("a.jsonl", text).0.contains("{name: x, type: double}"));
}

#[test]
fn draft_keeps_values_that_a_type_would_alter() {
    let text =
        "id;build;weight;price;day;due\n1;1.10;5.555;2,50;26-06-30;30-Jun-26\n2;1.1;1,5;3,75;26-07-01;01-Jul-26\n";
    let (draft, _, lake) = run_draft("a.csv", text);
    let lines = lake.read_lines("lake/bronze", &["build", "weight", "price", "day", "due"]);
    assert_eq!(lines, ["1.1 1,5 3.75 26-07-01 2026-07-01", "1.10 5.555 2.5 26-06-30 2026-06-30"], "{draft}");
}

#[test]
fn extended_json_id_is_drafted_as_the_key() {
    let format_record =
        |id: &str| format!("{}\n", json!({"_id": {"$oid": id}, "at": {"$date": "2026-06-30T10:00:00Z"}}));
    let (draft, _, lake) = run_draft("a.json", &["a1", "b2", "a1"].map(format_record).concat());
    assert!(draft.contains("key: [_id]") && draft.contains("type: timestamp"), "{draft}");
    assert_eq!(lake.read_lines("lake/bronze", &["_id", "_rescued_data"]), ["a1 null", "b2 null"]);
}

#[test]
fn leap_second_and_end_of_day_are_the_next_midnight_except_in_a_key() {
    let times = [
        "2016-12-31T23:59:60Z",
        "2016-12-31T24:00:00Z",
        "2016-12-31 24:00",
        "2016-12-31T24:00:01Z",
        "2016-12-31T10:00:60Z",
    ];
    let text =
        String::from_iter(times.iter().zip(0..).map(|(time, id)| format!("{}\n", json!({"id": id, "ts": time}))));
    let lake = create_lake("id: int, ts: timestamp", json!({}));
    lake.put_source_file("a.jsonl", text.clone());
    assert_eq!(lake.run_pipeline().rows.quarantined, 2);
    assert_eq!(lake.read_lines("silver", &["ts"]), ["2017-01-01T00:00:00Z"; 3]);
    let lake = create_lake("ts: timestamp", json!({}));
    lake.put_source_file("a.jsonl", text);
    assert_eq!(lake.run_pipeline().rows, create_row_counts(1, 1, 0, 3));
}

#[test]
fn float16_in_a_parquet_gzip_file_is_landed() {
    let scores: ArrayRef = Arc::new(Float32Array::from(vec![1.5]));
    let batch = RecordBatch::try_from_iter([("score", cast(&scores, &DataType::Float16).unwrap())]).unwrap();
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
    writer.write(&batch).unwrap();
    let lake = TestLake::local();
    lake.put_source_file("a.parquet.gzip", writer.into_inner().unwrap());
    lake.land_files(SourceFormat::Parquet).unwrap();
    assert_eq!(lake.read_lines("landed", &["score", "_rescued_data"]), ["1.5 null"]);
}

#[test]
fn unquoted_decimal_type_in_a_flow_mapping_asks_for_quotes() {
    let lake = TestLake::local();
    fs::write(lake.resolve_path("a.yaml"), "name: a\ncolumns:\n  - {name: total, type: DECIMAL(10,2)}\n").unwrap();
    let (_, stderr) = lake.run_cli(&["check", "a.yaml"], 2);
    assert!(stderr.contains("line 3") && stderr.contains("in quotes"), "{stderr}");
}
