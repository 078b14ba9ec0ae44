//! Malformed and extreme Avro and Protobuf data. `interop/test_kafka_formats.py` checks values against other encoders.

use cupel_common::config::{SourceConfig, SourceFormat};
use cupel_decode::decoder::{DecodedBatch, Decoder, RawRecords};
use cupel_decode::transcoder::{AvroSchema, ProtobufSchema, read_avro_container};
use rand::prelude::*;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

const PROTOBUF_SCHEMA: &str = r#"
    syntax = "proto3";
    import "google/protobuf/struct.proto";
    import "google/protobuf/timestamp.proto";
    import "confluent/type/decimal.proto";
    message Event {
        Event parent = 1;
        google.protobuf.Timestamp time = 2;
        confluent.type.Decimal amount = 3;
        map<int32, bytes> parts = 4;
        google.protobuf.Value extra = 5;
        repeated float scores = 6;
    }"#;

fn create_record_schema(field_type: &Value) -> String {
    json!({"type": "record", "name": "Event", "fields": [{"name": "value", "type": field_type}]}).to_string()
}

fn transcode_avro(field_type: &Value, datum: &[u8]) -> Result<String, String> {
    let mut json = Vec::new();
    AvroSchema::parse(&create_record_schema(field_type), [])?.transcode_message(datum, &mut json)?;
    Ok(String::from_utf8(json).unwrap())
}

fn encode_long(value: i64) -> Vec<u8> {
    let mut bits = (value << 1 ^ value >> 63) as u64;
    let mut bytes = Vec::new();
    while bits >= 0x80 {
        bytes.push(bits as u8 | 0x80);
        bits >>= 7;
    }
    bytes.push(bits as u8);
    bytes
}

fn encode_bytes(bytes: &[u8]) -> Vec<u8> {
    [&encode_long(bytes.len() as i64), bytes].concat()
}

fn create_logical_type(ty: &str, logical_type: &str) -> Value {
    json!({"type": ty, "logicalType": logical_type, "precision": 10, "scale": 2})
}

#[test]
fn extreme_avro_values_are_exact() {
    let big_decimal = encode_bytes(&[encode_bytes(&[12]), encode_long(-3)].concat());
    for (field_type, datum, expected) in [
        (json!("long"), encode_long(i64::MIN), "-9223372036854775808"),
        (json!("double"), f64::NEG_INFINITY.to_le_bytes().into(), r#""-inf""#),
        (json!({"type": "array", "items": "int"}), vec![3, 4, 2, 4, 2, 6, 0], "[1,2,3]"),
        (create_logical_type("bytes", "decimal"), encode_bytes(&[0xff; 40]), "-0.01"),
        (create_logical_type("bytes", "big-decimal"), big_decimal, "12e3"),
        (create_logical_type("long", "timestamp-nanos"), encode_long(-1), r#""1969-12-31T23:59:59.999999999Z""#),
        (create_logical_type("int", "date"), encode_long(i32::MAX.into()), r#""2147483647 as date""#),
        (create_logical_type("long", "unknown"), encode_long(7), "7"),
    ] {
        assert_eq!(transcode_avro(&field_type, &datum).unwrap(), format!(r#"{{"value":{expected}}}"#));
    }
}

#[test]
fn malformed_avro_is_rejected_with_its_cause() {
    for (field_type, datum, expected) in [
        (json!("long"), vec![0xff; 11], "more than 64 bits"),
        (json!("int"), encode_long(1 << 31), "more than 32 bits"),
        (json!("int"), vec![2, 2], "followed by 1 more bytes"),
        (json!("boolean"), vec![2], "found the byte 2"),
        (json!("string"), encode_long(i64::MAX), "ends in the middle"),
        (json!("string"), encode_long(-1), "negative"),
        (json!("string"), encode_bytes(&[0xff]), "not UTF-8"),
        (json!(["null", "int"]), encode_long(2), "union index below 2"),
        (json!({"type": "array", "items": "null"}), encode_long(i64::MAX), "more than 16777216 bytes"),
        (json!("Event"), Vec::new(), "more than 128 levels"),
        (json!("Missing"), Vec::new(), "undefined type `Missing`"),
        (create_logical_type("bytes", "decimal"), encode_bytes(&[1; 33]), "more than 256 bits"),
    ] {
        let error = transcode_avro(&field_type, &datum).unwrap_err();
        assert!(error.contains(expected), "{field_type}: {error}");
    }
}

#[test]
fn random_bytes_give_valid_json_or_an_error() {
    let logical_types = [("bytes", "decimal"), ("long", "timestamp-millis"), ("long", "time-micros"), ("int", "date")];
    let mut branches = Vec::from(logical_types.map(|(ty, logical_type)| create_logical_type(ty, logical_type)));
    branches.extend([json!("Event"), json!("float"), json!("bytes"), json!({"type": "map", "values": "Event"})]);
    let avro_schema = AvroSchema::parse(&create_record_schema(&branches.into()), []).unwrap();
    let protobuf_type = ProtobufSchema::parse(PROTOBUF_SCHEMA, []).unwrap().read_message_type(&mut &[0][..]).unwrap();
    let rng = &mut StdRng::seed_from_u64(0);
    let mut valid_counts = [0; 2];
    for _ in 0..50_000 {
        let length = rng.random_range(1..10);
        let create_byte = |_| {
            if rng.random_bool(0.8) { *[0, 2, 4, 8, 10, 14, 18, 26, 34, 42].choose(rng).unwrap() } else { rng.random() }
        };
        let input = Vec::from_iter((0..length).map(create_byte));
        let mut outputs = [Vec::new(), Vec::new()];
        let results = [
            avro_schema.transcode_message(&input, &mut outputs[0]),
            protobuf_type.transcode_message(&input, &mut outputs[1]),
        ];
        for index in (0..2).filter(|&index| results[index].is_ok()) {
            assert!(serde_json::from_slice::<IgnoredAny>(&outputs[index]).is_ok(), "{input:?}");
            valid_counts[index] += 1;
        }
    }
    assert!(valid_counts.iter().all(|&count| count > 500), "{valid_counts:?}");
}

#[test]
fn truncated_container_is_corrupt_unless_it_ends_after_a_block() {
    let sync_marker = [7; 16];
    let schema = encode_bytes(create_record_schema(&json!("int")).as_bytes());
    let header = [&b"Obj\x01\x02"[..], &encode_bytes(b"avro.schema"), &schema, &[0], &sync_marker].concat();
    let block = [&encode_long(2)[..], &encode_bytes(&[2, 4]), &sync_marker].concat();
    let file = [&header[..], &block, &block].concat();
    let count_rows = |bytes: &[u8]| {
        let mut decoder = Decoder::for_landing(&[], &SourceConfig::new("", SourceFormat::Avro)).unwrap();
        let mut row_count = 0;
        let mut sink = |decoded: DecodedBatch, _: &dyn RawRecords| {
            row_count += decoded.rescued.len();
            Ok(())
        };
        read_avro_container(bytes, 0, &mut decoder, &mut sink).ok().map(|()| row_count)
    };
    let readable = (0..=file.len()).filter_map(|length| Some((length, count_rows(&file[..length])?)));
    assert_eq!(Vec::from_iter(readable), [(header.len(), 0), (header.len() + block.len(), 2), (file.len(), 4)]);
}
