use std::io::{Cursor, Write};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryArray, Float64Array, Int32Array, RecordBatch, TimestampNanosecondArray, UInt64Array,
};
use cupel_common::config::{Column, SourceConfig, SourceFormat};
use cupel_common::{ErrorKind, Result};
use flate2::write::GzEncoder;
use rand::prelude::*;
use serde_json::{Map, Value, json};

use super::*;

#[derive(Debug, PartialEq)]
struct Row {
    offset: u64,
    /// A JSON array of the columns, followed by the rescued data.
    values: Value,
    errors: Vec<DecodeErrorKind>,
}

/// `columns` has each column's name and type.
fn create_decoder(format: SourceFormat, columns: &[(&str, &str)]) -> Decoder {
    create_decoder_for_source(&SourceConfig::new("", format), columns)
}

fn create_decoder_for_source(source: &SourceConfig, columns: &[(&str, &str)]) -> Decoder {
    let columns: Vec<Column> = columns.iter().map(|(name, ty)| Column::new(*name, ty.parse().unwrap())).collect();
    Decoder::new(&columns, |_| true, source).unwrap()
}

fn collect_rows(decoded: &DecodedBatch, get_offset: impl Fn(usize) -> u64) -> Vec<Row> {
    let to_json = |array: &ArrayRef, row| {
        array.to_data().validate_full().unwrap();
        let mut json = Vec::new();
        render_value(array, row, &mut json);
        serde_json::from_slice::<Value>(&json).unwrap()
    };
    let create_row = |row| Row {
        offset: get_offset(row),
        values: decoded.columns.iter().chain([&decoded.rescued]).map(|array| to_json(array, row)).collect(),
        errors: decoded.errors.iter().filter(|error| error.row == row).map(|error| error.kind).collect(),
    };
    (0..decoded.rescued.len()).map(create_row).collect()
}

/// Returns the rows of `split`, and the bytes that they cover.
fn read_split(decoder: &mut Decoder, bytes: &[u8], split: &SplitRange) -> Result<(Vec<Row>, Range<u64>)> {
    let open = |range: Range<u64>| -> Result<Reader> {
        Ok(Box::new(Cursor::new(bytes[bytes.len().min(range.start as usize)..].to_vec())))
    };
    let file = TextFile { open: &open, size: bytes.len() as u64, wrap_decompressor: |reader| reader };
    let mut rows = Vec::new();
    let mut sink = |decoded: DecodedBatch, raw_records: &dyn RawRecords| {
        rows.extend(collect_rows(&decoded, |row| raw_records.offset(row)));
        Ok(())
    };
    let coverage = decoder.read_text(&file, split, &mut sink)?;
    Ok((rows, coverage.bytes))
}

fn try_read_rows(decoder: &mut Decoder, bytes: &[u8]) -> Result<Vec<Row>> {
    read_split(decoder, bytes, &SplitRange::new(0..bytes.len() as u64)).map(|(rows, _)| rows)
}

fn read_rows(decoder: &mut Decoder, text: &str) -> Vec<Row> {
    try_read_rows(decoder, text.as_bytes()).unwrap()
}

/// Returns a JSON array with each row's values, or its errors as a string.
fn summarize_rows(rows: &[Row]) -> Value {
    let summarize_row =
        |row: &Row| if row.errors.is_empty() { row.values.clone() } else { format!("{:?}", row.errors).into() };
    rows.iter().map(summarize_row).collect()
}

fn read_values(decoder: &mut Decoder, text: &str) -> Value {
    summarize_rows(&read_rows(decoder, text))
}

fn generate_json(rng: &mut StdRng, max_depth: u32) -> Value {
    const CHARACTERS: [char; 11] = ['a', 'b', ' ', '"', '\\', '\n', 'é', '𠮷', '{', ',', ':'];
    match rng.random_range(0..if max_depth == 0 { 5 } else { 7 }) {
        0 => Value::Null,
        1 => rng.random::<bool>().into(),
        2 => rng.random_range(-1000..100_000).into(),
        3 => (f64::from(rng.random_range(-999..999)) / 8.0).into(),
        4 => String::from_iter((0..rng.random_range(0..40)).map(|_| *CHARACTERS.choose(rng).unwrap())).into(),
        5 => (0..rng.random_range(0..4)).map(|_| generate_json(rng, max_depth - 1)).collect(),
        _ => (0..rng.random_range(0..4))
            .map(|_| (["a", "b", "c"].choose(rng).unwrap().to_string(), generate_json(rng, max_depth - 1)))
            .collect(),
    }
}

fn mutate_bytes(rng: &mut StdRng, bytes: &mut Vec<u8>) {
    let index = rng.random_range(0..bytes.len());
    let byte = *b"\"\\{}[],: \t01e-.nx\xff\x01".choose(rng).unwrap();
    match rng.random_range(0..4) {
        0 => bytes[index] = byte,
        1 => bytes.insert(index, byte),
        2 => drop(bytes.remove(index)),
        _ => bytes.truncate(index + 1),
    }
}

#[test]
fn json_decoding_matches_serde_json() {
    let mut rng = StdRng::seed_from_u64(1);
    let mut decoder = create_decoder(SourceFormat::Jsonl, &[("first", "string"), ("second", "string")]);
    let mut valid_count = 0;
    let mut invalid_count = 0;
    for _ in 0..20_000 {
        let record = json!({"first": generate_json(&mut rng, 2), "second": generate_json(&mut rng, 2)});
        let mut line = serde_json::to_vec(&record).unwrap();
        if rng.random() {
            mutate_bytes(&mut rng, &mut line);
        }
        decoder.push_payload(&line, None);
        let row = collect_rows(&decoder.finish(), |_| 0).remove(0);
        let text = String::from_utf8_lossy(&line);
        match serde_json::from_slice::<Map<String, Value>>(&line) {
            Ok(fields) if fields.contains_key("first") && fields.contains_key("second") => {
                for (index, expected) in [&fields["first"], &fields["second"]].into_iter().enumerate() {
                    let actual = if expected.is_string() || expected.is_null() {
                        row.values[index].clone()
                    } else {
                        serde_json::from_str(row.values[index].as_str().unwrap()).unwrap()
                    };
                    assert_eq!(&actual, expected, "{text}");
                }
                valid_count += 1;
            }
            Ok(_) => assert_eq!(row.errors, [], "{text}"),
            // Only a numeric cast checks a number's range, and these columns are strings.
            Err(error) if error.to_string().contains("out of range") => {}
            Err(_) => {
                assert_eq!(row.errors.len(), 1, "{text}");
                invalid_count += 1;
            }
        }
    }
    assert!(valid_count > 5000 && invalid_count > 5000);
}

#[test]
fn nested_columns_stay_aligned_after_failed_casts() {
    let columns = [
        ("a", "struct<a: array<int>, b: map<string, struct<c: boolean>>>"),
        ("b", "array<struct<a: double, c: string>>"),
        ("c", "map<int, array<string>>"),
    ];
    let mut rng = StdRng::seed_from_u64(2);
    let mut decoder = create_decoder(SourceFormat::Jsonl, &columns);
    let lines = Vec::from_iter((0..300).map(|_| {
        json!({"a": generate_json(&mut rng, 3), "b": generate_json(&mut rng, 3), "c": generate_json(&mut rng, 2)})
            .to_string()
    }));
    let single_rows = Vec::from_iter(lines.iter().flat_map(|line| read_rows(&mut decoder, line)));
    assert_eq!(read_values(&mut decoder, &lines.join("\n")), summarize_rows(&single_rows));
}

#[test]
fn every_unmatched_value_is_rescued() {
    let mut decoder = create_decoder(SourceFormat::Jsonl, &[("id", "int"), ("items", "array<struct<n: int>>")]);
    let rows =
        read_rows(&mut decoder, r#"{"ID": 2, "id": 1, "items": [{"n": 1, "x": "p"}, {"x": "q"}], "more": null}"#);
    let rescued: Value = serde_json::from_str(rows[0].values[2].as_str().unwrap()).unwrap();
    assert_eq!(rescued, json!({"ID": 2, "more": null, "items[0].x": "p", "items[1].x": "q"}));
    assert_eq!(decoder.count_new_fields()["items.x"], 1);
}

#[test]
fn splits_cover_a_file_exactly_once_for_any_boundaries() {
    let csv_lines = ["1,x\n", "2,\"a\nb,c\n3,d\"\n", "\n", "4,\"open\n", "5,\"q\"\"q\"\r\n", "6\n", ",\n"];
    let json_lines =
        ["{\"id\":1}\n", "{\"id\":3}{\"id\":4} {\"id\":x}{\"id\":5}", "\n", "oops\r\n", "{\"id\":2,\"v\":\"a\\nb\"}\n"];
    let cases =
        [(SourceFormat::Csv, "\u{feff}A title\n\nid,v\n", &csv_lines[..]), (SourceFormat::Jsonl, "", &json_lines[..])];
    let mut rng = StdRng::seed_from_u64(3);
    for (format, preamble, lines) in cases.into_iter().cycle().take(300) {
        let mut text = preamble.to_owned();
        for _ in 0..rng.random_range(1..30) {
            text += lines.choose(&mut rng).unwrap();
        }
        let size = text.len() as u64;
        let mut decoder = create_decoder(format, &[("id", "int"), ("v", "string")]);
        let mut read = |split| read_split(&mut decoder, text.as_bytes(), &split).unwrap();
        let mut rows = Vec::new();
        let mut split_start = 0;
        let mut covered_end = 0;
        while split_start < size {
            let split_end = size.min(split_start + rng.random_range(1..25));
            let (mut split_rows, mut covered) = read(SplitRange::new(split_start..split_end));
            if covered.start != covered_end {
                let bytes = covered_end..split_end.max(covered_end);
                (split_rows, covered) = read(SplitRange { is_aligned: true, ..SplitRange::new(bytes) });
            }
            assert_eq!(covered.start, covered_end, "{text:?}");
            rows.extend(split_rows);
            split_start = split_end;
            covered_end = covered.end;
        }
        assert_eq!(covered_end, size, "{text:?}");
        assert_eq!(rows, read_rows(&mut decoder, &text), "{text:?}");
    }
}

#[test]
fn unmatched_quote_invalidates_only_its_line() {
    let mut decoder = create_decoder(SourceFormat::Csv, &[("id", "int"), ("v", "string")]);
    let text = "id,v\n1,\"open\n2,5\" nail\n3, \"a,b\"\nid,v\n4,\"never\n5,x,,\n6\n";
    let error = "[MalformedCsv]";
    let expected = json!([error, [2, "5\" nail", null], [3, "a,b", null], error, [5, "x", null], error]);
    assert_eq!(read_values(&mut decoder, text), expected);
}

#[test]
fn quotes_are_stray_only_around_three_or_more_lines_with_the_header_cell_count() {
    let count_rows = |source: &SourceConfig, body: &str| {
        let mut decoder = create_decoder_for_source(source, &[("id", "int"), ("v", "string"), ("n", "int")]);
        read_rows(&mut decoder, &format!("id,v,n\n{body}\n")).len()
    };
    let source = SourceConfig::new("", SourceFormat::Csv);
    let regular_lines = "2,b,2\n".repeat(30);
    for (body, expected_count) in [
        ("1,\"a,1\n2,b,2\n3,c\",3", 3),
        (&format!("1,\"a,1\n{regular_lines}3,c\",3"), 32),
        // The cell spans only two lines.
        ("1,\"a,1\n3,c\",3", 1),
        // The first, a middle or the last line has another cell count.
        ("1,\"a\n2,b,2\n3,c\",3", 1),
        ("1,\"a,1\n2,b\n3,c\",3", 1),
        ("1,\"a,1\n2,b,2\nc\",3", 1),
    ] {
        assert_eq!(count_rows(&source, body), expected_count, "{body:?}");
    }

    let quoted_source = serde_json::from_value(json!({"path": "", "format": "csv", "quote": "\""})).unwrap();
    assert_eq!(count_rows(&quoted_source, "1,\"a,1\n2,b,2\n3,c\",3"), 1);
}

#[test]
fn stray_quotes_around_twenty_or_more_lines_tolerate_one_irregular_line_in_ten() {
    let mut decoder = create_decoder(SourceFormat::Csv, &[("id", "int"), ("v", "string"), ("n", "int")]);
    for (line_count, irregular_lines, expected_count) in [
        (19, "2,b\n", 1),
        (20, "2,b\n", 20),
        (20, "2,b\n2,b,2,2\n", 20),
        (20, "2,b\n2,b\n2,b\n", 1),
        // A blank line is not a record.
        (3000, "\n", 2999),
    ] {
        let regular_lines = "2,b,2\n".repeat(line_count - 2 - irregular_lines.lines().count());
        let text = format!("id,v,n\n1,\"a,1\n{irregular_lines}{regular_lines}3,c\",3\n");
        assert_eq!(read_rows(&mut decoder, &text).len(), expected_count, "{line_count} lines, {irregular_lines:?}");
    }
}

#[test]
fn sparse_data_row_above_the_header_is_rejected_and_titles_are_skipped() {
    let columns = [("k", "string"), ("v", "int"), ("a", "string"), ("b", "string")];
    let mut decoder = create_decoder(SourceFormat::Csv, &columns);
    let mut read_with_first_line = |line: &str| read_values(&mut decoder, &format!("{line}\nk,v,a,b\ny,2,,\n"));
    let data_row = json!(["y", 2, null, null, null]);
    assert_eq!(read_with_first_line("x,1,,"), json!(["[MalformedCsv]", data_row]));
    for title in ["Report,,,", "Report,June", "# x,1,,"] {
        assert_eq!(read_with_first_line(title), json!([data_row]), "{title}");
    }
}

#[test]
fn spaces_after_a_delimiter_are_text_unless_the_header_has_them_too() {
    let mut decoder = create_decoder(SourceFormat::Csv, &[("id", "int"), ("v", "string"), ("w", "string")]);
    let mut read_with_header =
        |header: &str| read_values(&mut decoder, &format!("{header}\n1;  a ; \" b\"\n2; ; \r\n"));
    assert_eq!(read_with_header("id; v; \"w\""), json!([[1, "a ", " b", null], [2, null, null, null]]));
    assert_eq!(read_with_header("id; v;w"), json!([[1, "  a ", " b", null], [2, " ", " ", null]]));
}

#[test]
fn json_format_reads_arrays_and_concatenated_values() {
    let mut decoder = create_decoder(SourceFormat::Json, &[("id", "int")]);
    assert_eq!(
        read_values(&mut decoder, "[\n {\"id\": 1},\n \"a,]\", {\n\"id\":\n2}]"),
        json!([[1, null], "[MalformedJson]", [2, null]])
    );
    assert_eq!(
        read_values(&mut decoder, "{\"id\": 1, \"x\": \"cut\n{\"id\": 2\n{\"id\": 3}{\"id\": 4}"),
        json!(["[MalformedJson]", "[MalformedJson]", [3, null], [4, null]])
    );
    let error = try_read_rows(&mut decoder, b"[{\"id\": 1}, {\"id\"").unwrap_err();
    assert!(error.message.contains("closing"));
}

#[test]
fn record_above_a_limit_affects_no_other_record() {
    let deep_record = format!("{{\"x\":{}{}}}", "[".repeat(MAX_DEPTH), "]".repeat(MAX_DEPTH));
    let large_record = format!("{{\"x\":\"{}\"}}", "x".repeat(2 * MAX_RECORD_BYTES));
    let text = format!("{deep_record}\n{large_record}\n{{\"id\":1}}");
    for format in [SourceFormat::Jsonl, SourceFormat::Json] {
        let mut decoder = create_decoder(format, &[("id", "int")]);
        assert_eq!(read_values(&mut decoder, &text), json!(["[TooLarge]", "[TooLarge]", [1, null]]));
    }
}

#[test]
fn truncated_gzip_file_is_corrupt() {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(b"{\"id\":1}\n").unwrap();
    let compressed = encoder.finish().unwrap();
    let mut decoder = create_decoder(SourceFormat::Jsonl, &[("id", "int")]);
    assert_eq!(try_read_rows(&mut decoder, &compressed).unwrap().len(), 1);
    let error = try_read_rows(&mut decoder, &compressed[..compressed.len() - 3]).unwrap_err();
    assert_eq!(error.kind, ErrorKind::Corrupt);
}

#[test]
fn typed_rows_and_their_payloads_decode_to_the_same_values() {
    let batch = RecordBatch::try_from_iter([
        ("n", Arc::new(UInt64Array::from(vec![1, u64::MAX])) as ArrayRef),
        ("ratio", Arc::new(Float64Array::from(vec![f64::NAN, 0.1]))),
        ("price", Arc::new(Float64Array::from(vec![1.005, 2.0]))),
        ("at", Arc::new(TimestampNanosecondArray::from(vec![-1, 1_500]))),
        ("name", Arc::new(BinaryArray::from_vec(vec![b" x", b"\xff"]))),
        ("raw", Arc::new(BinaryArray::from_vec(vec![b"\xff\x00", b"\\x41"]))),
        ("extra", Arc::new(Int32Array::from(vec![Some(7), None]))),
    ])
    .unwrap();
    let columns = [
        ("n", "bigint"),
        ("ratio", "double"),
        ("price", "decimal(9,2)"),
        ("at", "timestamp"),
        ("name", "string"),
        ("raw", "binary"),
    ];
    let mut decoder = create_decoder(SourceFormat::Parquet, &columns);
    let typed_rows = collect_rows(&decoder.read_typed(&batch).unwrap(), |_| 0);
    let first_row = json!([1, "NaN", 1.01, "1969-12-31T23:59:59.999999Z", " x", {"\\x": "ff00"}, "{\"extra\":7}"]);
    assert_eq!(summarize_rows(&typed_rows), json!([first_row, "[Cast(0), Cast(4)]"]));

    let raw_records = TypedRows { batch: &batch, first_row: 0 };
    for row in 0..batch.num_rows() {
        decoder.push_payload(&raw_records.bytes(row), None);
    }
    assert_eq!(collect_rows(&decoder.finish(), |_| 0), typed_rows);
}

/// Any of `source.null_values` turns the fast paths of the column builders off.
#[test]
fn fast_paths_give_the_values_of_the_casts() {
    let mut rng = StdRng::seed_from_u64(0);
    let mut generate_text =
        |parts: &[&[&str]]| String::from_iter(parts.iter().map(|part| *part.choose(&mut rng).unwrap()));
    let mut text = String::new();
    for _ in 0..5000 {
        let number = generate_text(&[
            &["", "-"],
            &["0", "7", "9007199254740993", "9223372036854775808"],
            &["", "", ".0", ".25", ".1234567890123"],
            &["", "", "", "e2", "E-400"],
        ]);
        let timestamp = generate_text(&[
            &["2026-06-30", "2024-02-29", "2026-02-29", "0000-01-01", "9999-12-31"],
            &["T", "T", " "],
            &["10:00:59", "23:59:60", "24:00:00", "10:60:00"],
            &["", ".", ".5", ",123456", ".1234567", ".123456789"],
            &["Z", "Z", "", "+01:00", "+01Z"],
        ]);
        text += &format!(r#"{{"a":{number},"b":"{number}","c":{number},"d":"{timestamp}","e":null}}"#);
        text.push('\n');
    }
    let columns = [("a", "bigint"), ("b", "bigint"), ("c", "double"), ("d", "timestamp"), ("e", "struct<x: int>")];
    let fields = columns.map(|(name, ty)| Column::new(name, ty.parse().unwrap()).to_field());
    let [fast_rows, slow_rows] = [Vec::new(), vec!["unused".to_owned()]].map(|null_values| {
        let source = SourceConfig { null_values, ..SourceConfig::new("", SourceFormat::Jsonl) };
        let mut exact_decoder = create_decoder_for_source(&source, &columns);
        for column_index in 0..columns.len() {
            exact_decoder.set_rounding(column_index, Rounding::Reject);
        }
        [create_decoder_for_source(&source, &columns), exact_decoder, Decoder::for_landing(&fields, &source).unwrap()]
            .map(|mut decoder| read_rows(&mut decoder, &text))
    });
    assert!(fast_rows[0].iter().filter(|row| row.errors.is_empty()).count() > 100);
    for (fast_row, slow_row) in fast_rows.iter().flatten().zip(slow_rows.iter().flatten()) {
        assert_eq!(fast_row, slow_row);
    }
}
