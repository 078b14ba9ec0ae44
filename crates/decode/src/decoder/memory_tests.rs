//! Records whose rows are far larger than their text.

use std::io::Cursor;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use cupel_common::config::{Column, SourceConfig, SourceFormat};
use cupel_common::{BATCH_ROWS, Result};

use super::{DecodeErrorKind, DecodedBatch, Decoder, RawRecords, Reader, SplitRange, TextFile};

fn create_decoder(format: SourceFormat, type_text: &str) -> Decoder {
    let columns = [Column::new("a", type_text.parse().unwrap())];
    Decoder::new(&columns, |_| true, &SourceConfig::new("", format)).unwrap()
}

/// Returns a struct type that takes 16,000 bytes in each row.
fn format_wide_struct() -> String {
    format!("struct<{}>", Vec::from_iter((0..1000).map(|index| format!("f{index}: decimal(20,0)"))).join(", "))
}

/// Returns the row count of each batch.
fn list_batch_rows(mut decoder: Decoder, text: &str) -> Vec<usize> {
    let open =
        |range: Range<u64>| -> Result<Reader> { Ok(Box::new(Cursor::new(text[range.start as usize..].to_owned()))) };
    let size = text.len() as u64;
    let file = TextFile { open: &open, size, wrap_decompressor: |reader| reader };
    let mut row_counts = Vec::new();
    let mut sink = |decoded: DecodedBatch, _: &dyn RawRecords| {
        row_counts.push(decoded.rescued.len());
        Ok(())
    };
    decoder.read_text(&file, &SplitRange::new(0..size), &mut sink).unwrap();
    row_counts
}

#[test]
fn batches_shrink_only_for_rows_that_can_expand() {
    let records = "{}\n".repeat(BATCH_ROWS);
    assert_eq!(list_batch_rows(create_decoder(SourceFormat::Jsonl, "int"), &records), [BATCH_ROWS]);

    let mut decoder = create_decoder(SourceFormat::Jsonl, "int");
    decoder.reserve_violations(1024);
    assert_eq!(list_batch_rows(decoder, &"{}\n".repeat(200)), [127, 73]);

    let decoder = create_decoder(SourceFormat::Jsonl, &format_wide_struct());
    assert_eq!(list_batch_rows(decoder, &"{}\n".repeat(2100)), [2097, 3]);

    let decoder = create_decoder(SourceFormat::Jsonl, &format!("array<{}>", format_wide_struct()));
    assert_eq!(list_batch_rows(decoder, &format!("{{\"a\":[{}]}}\n", ["{}"; 1100].join(",")).repeat(3)), [2, 1]);

    let csv = format!("a,{}\n{}", "b".repeat(256 << 10), "x\n".repeat(200));
    assert_eq!(list_batch_rows(create_decoder(SourceFormat::Csv, "int"), &csv), [127, 73]);
}

#[test]
fn typed_batch_is_split_for_a_wide_table() {
    let batch = RecordBatch::try_from_iter([("b", Arc::new(Int64Array::new_null(2100)) as ArrayRef)]).unwrap();
    let slices = create_decoder(SourceFormat::Parquet, &format_wide_struct()).split_typed_batch(batch);
    assert_eq!(Vec::from_iter(slices.map(|(start, slice)| (start, slice.num_rows()))), [(0, 2097), (2097, 3)]);
}

#[test]
fn record_with_quadratic_rescued_data_is_rejected_alone() {
    let mut decoder = create_decoder(SourceFormat::Jsonl, "map<string, struct<x: int>>");
    let fields = Vec::from_iter((0..100).map(|index| format!("\"f{index}\":0"))).join(",");
    decoder.push_payload(format!(r#"{{"a":{{"{}":{{{fields}}}}}}}"#, "k".repeat(1 << 20)).as_bytes(), None);
    decoder.push_payload(br#"{"a":{"k":{"y":1}}}"#, None);
    let decoded = decoder.finish();
    assert_eq!(
        Vec::from_iter(decoded.errors.iter().map(|error| (error.row, error.kind))),
        [(0, DecodeErrorKind::TooLarge)]
    );
    assert!(decoded.rescued.is_null(0) && decoded.rescued.is_valid(1));
}

#[test]
fn elements_past_the_limit_fail_their_cast() {
    let mut decoder = create_decoder(SourceFormat::Jsonl, "array<bigint>");
    decoder.context.element_bytes = super::limits::MAX_ELEMENT_BYTES - 8;
    decoder.push_payload(br#"{"a":[1,2]}"#, None);
    decoder.push_payload(br#"{"a":[3,4]}"#, None);
    let decoded = decoder.finish();
    assert_eq!(
        Vec::from_iter(decoded.errors.iter().map(|error| (error.row, error.kind))),
        [(0, DecodeErrorKind::Cast(0))]
    );
    let mut json = Vec::new();
    super::render_value(&decoded.columns[0], 1, &mut json);
    assert_eq!(json, b"[3,4]");
}
