//! Seeded mutations of valid texts. No input may cause a panic, and no record may depend on where a file is split.

use std::io::Cursor;
use std::ops::Range;

use arrow::array::ArrayRef;
use cupel_common::Result;
use cupel_common::config::{Column, SourceConfig};
use cupel_common::schema::Type;
use cupel_decode::decoder::{DecodedBatch, Decoder, RawRecords, Reader, SplitRange, TextFile, render_value};
use rand::prelude::*;
use serde_json::value::RawValue;
use serde_json::{Value, json};

const ITERATION_COUNT: usize = 3000;

#[derive(Debug, PartialEq)]
struct Row {
    payload: Vec<u8>,
    /// The rendered columns and rescued data, or `None` if the record has an error.
    values: Option<Vec<Value>>,
}

fn create_source(format: &str, mut settings: Value) -> SourceConfig {
    settings["path"] = "".into();
    settings["format"] = format.into();
    serde_json::from_value(settings).unwrap()
}

fn create_decoder(source: &SourceConfig) -> Decoder {
    Decoder::new(&[Column::new("id", Type::String), Column::new("v", Type::String)], |_| true, source).unwrap()
}

/// Returns the rows that start in `range`, and the offset at which they end.
fn read_range(mut decoder: Decoder, bytes: &[u8], range: Range<u64>) -> Result<(Vec<Row>, u64)> {
    let open =
        |range: Range<u64>| -> Result<Reader> { Ok(Box::new(Cursor::new(bytes[range.start as usize..].to_vec()))) };
    let file = TextFile { open: &open, size: bytes.len() as u64, wrap_decompressor: |reader| reader };
    let mut rows = Vec::new();
    let mut sink = |decoded: DecodedBatch, raw_records: &dyn RawRecords| {
        for row in 0..decoded.rescued.len() {
            let render = |column: &ArrayRef| {
                let mut json = Vec::new();
                render_value(column, row, &mut json);
                serde_json::from_slice(&json).unwrap()
            };
            let is_valid = decoded.errors.iter().all(|error| error.row != row);
            let values = is_valid.then(|| decoded.columns.iter().chain([&decoded.rescued]).map(render).collect());
            rows.push(Row { payload: raw_records.bytes(row).into(), values });
        }
        Ok(())
    };
    let coverage = decoder.read_text(&file, &SplitRange { is_aligned: true, ..SplitRange::new(range) }, &mut sink)?;
    Ok((rows, coverage.bytes.end))
}

fn read_all(decoder: Decoder, bytes: &[u8]) -> Result<Vec<Row>> {
    read_range(decoder, bytes, 0..bytes.len() as u64).map(|(rows, _)| rows)
}

fn mutate_text(rng: &mut StdRng, text: &str) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    for _ in 0..rng.random_range(1..4) {
        let index = rng.random_range(0..bytes.len());
        let byte = *b"\"'\\{}[],;:#\t\r\n 1-Nx\xff\xc3".choose(rng).unwrap();
        match rng.random_range(0..10) {
            0..3 => bytes[index] = byte,
            3..6 => bytes.insert(index, byte),
            6..9 if bytes.len() > 1 => drop(bytes.remove(index)),
            _ => bytes.truncate(index + 1),
        }
    }
    bytes
}

#[test]
fn mutated_text_gives_the_same_rows_in_one_split_and_in_two() {
    let csv = "# title\nKey,é\n\nid,v\n1,\"a\\\"b,\\\\é\"\n# note\n2,'c,d'\n3,\"e\nf\"\n4,\"g\"\"\"\n";
    let cases = [
        (create_source("csv", json!({})), csv),
        (create_source("csv", json!({"escape": "\\", "comment": "#"})), csv),
        (create_source("csv", json!({"header": false, "quote": "'"})), csv),
        (create_source("csv", json!({})), "id\tv\tv\n1\t\"a\t\n2\tb\"\t3\n"),
        (
            create_source("jsonl", json!({})),
            "{\"id\":1,\"v\":NaN}{\"id\":2,\"x\":[{\"a\":-Infinity}]} {\"id\":\"}{\"}\n{\"id\":4}{\"id\":5}\n",
        ),
    ];
    let mut rng = StdRng::seed_from_u64(1);
    for (source, text) in cases.iter().cycle().take(cases.len() * ITERATION_COUNT) {
        let bytes = mutate_text(&mut rng, text);
        let size = bytes.len() as u64;
        let boundary = rng.random_range(1..=size);
        let create_landing_decoder = |source: &SourceConfig| Decoder::for_landing(&[], source).unwrap();
        let create = if rng.random() { create_decoder } else { create_landing_decoder };
        let Ok(expected) = read_all(create(source), &bytes) else { continue };
        let (mut rows, end) = read_range(create(source), &bytes, 0..boundary).unwrap();
        if end < size {
            rows.extend(read_range(create(source), &bytes, end..size).unwrap().0);
        }
        assert_eq!(rows, expected, "{}", bytes.escape_ascii());
        for rescued in rows.iter().filter_map(|row| row.values.as_ref()?.last()?.as_str()) {
            assert!(serde_json::from_str::<&RawValue>(rescued).is_ok(), "{rescued}");
        }
    }
}

#[test]
fn records_of_a_mutated_line_cover_all_its_bytes() {
    let source = create_source("jsonl", json!({}));
    let remove_whitespace =
        |bytes: &[u8]| Vec::from_iter(bytes.iter().copied().filter(|byte| !byte.is_ascii_whitespace()));
    let mut rng = StdRng::seed_from_u64(2);
    for _ in 0..ITERATION_COUNT {
        let bytes = mutate_text(&mut rng, r#"{"id":1,"v":{"id":9}}{"id":2,"v":[{"id":9},{"id":9}]}{"id":3}{"id":4}"#);
        let rows = read_all(create_decoder(&source), &bytes).unwrap();
        let payloads = Vec::from_iter(rows.iter().flat_map(|row| row.payload.iter().copied()));
        assert_eq!(remove_whitespace(&payloads), remove_whitespace(&bytes));
    }
}

#[test]
fn mutated_envelope_that_is_valid_json_gives_its_elements() {
    let source = create_source("json", json!({"records_path": "a.b"}));
    let text = r#"{"x":[{"id":9}],"a":{"y":"]}","b":[{"id":1,"v":[{"id":9}]},{"id":"2"},{"id":3}],"z":12},"n":null}"#;
    let mut rng = StdRng::seed_from_u64(3);
    let mut valid_count = 0;
    for _ in 0..3 * ITERATION_COUNT {
        let bytes = mutate_text(&mut rng, text);
        let result = read_all(create_decoder(&source), &bytes);
        let Ok(document) = serde_json::from_slice::<Value>(&bytes) else { continue };
        if let Some(expected) = document["a"]["b"].as_array() {
            let parse_payload = |row: &Row| serde_json::from_slice::<Value>(&row.payload).unwrap();
            assert_eq!(&Vec::from_iter(result.unwrap().iter().map(parse_payload)), expected);
            valid_count += 1;
        }
    }
    assert!(valid_count > 100, "{valid_count}");
}

#[test]
fn escaped_cells_round_trip() {
    let source = create_source("csv", json!({"escape": "\\", "quote": "\""}));
    let mut rng = StdRng::seed_from_u64(4);
    for _ in 0..ITERATION_COUNT {
        let value = String::from_iter(
            (0..rng.random_range(1..8)).map(|_| ['"', '\\', ',', '\n', 'é'].choose(&mut rng).unwrap()),
        );
        let text = format!("id,v\n1,\"{}\"\n", value.replace('\\', "\\\\").replace('"', "\\\""));
        let rows = read_all(create_decoder(&source), text.as_bytes()).unwrap();
        assert_eq!(rows[0].values, Some(vec![json!("1"), json!(value), Value::Null]), "{text}");
    }
}
