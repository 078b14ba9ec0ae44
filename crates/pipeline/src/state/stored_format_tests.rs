//! Checks each stored type against the JSON that release 0.2.0 wrote. `tests/lakes/write-stored-formats` generates it.
//!
//! A renamed `Option` field deserializes as `None` without an error, so each document is also serialized again.

use cupel_common::dlq::{DlqGroupCount, StatusFilter};
use cupel_common::evolution::{SchemaChange, SchemaRevision};
use cupel_common::summary::RunSummary;
use cupel_decode::decoder::DecodeErrorKind;
use growable_bloom_filter::GrowableBloom;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::checkpoint::PipelineCheckpoint;
use super::outbox::Outbox;

fn load_golden_documents(type_name: &str) -> Vec<Value> {
    let path = format!("{}/../../tests/lakes/0.2.0-golden/{type_name}.jsonl", env!("CARGO_MANIFEST_DIR"));
    let text = std::fs::read_to_string(&path).unwrap();
    let documents: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(!documents.is_empty(), "{path} is empty");
    documents
}

/// Returns the `content` of each golden state file.
fn load_golden_state(type_name: &str) -> Vec<Value> {
    load_golden_documents(type_name).into_iter().map(|mut file| file["content"].take()).collect()
}

/// Asserts that `actual` has every key and value of `expected`. Its objects may have more keys.
fn assert_contains(actual: &Value, expected: &Value, path: &str) {
    match (actual, expected) {
        (Value::Object(actual), Value::Object(expected)) => {
            for (key, expected_value) in expected {
                let actual_value = actual.get(key).unwrap_or_else(|| panic!("the key {path}.{key} is missing"));
                assert_contains(actual_value, expected_value, &format!("{path}.{key}"));
            }
        }
        (Value::Array(actual), Value::Array(expected)) if actual.len() == expected.len() => {
            for (index, (actual_value, expected_value)) in actual.iter().zip(expected).enumerate() {
                assert_contains(actual_value, expected_value, &format!("{path}[{index}]"));
            }
        }
        _ => assert_eq!(actual, expected, "at {path}"),
    }
}

fn assert_round_trip<T: Serialize + DeserializeOwned>(documents: &[Value]) {
    for document in documents {
        let value = T::deserialize(document).unwrap_or_else(|error| panic!("{error} in {document}"));
        assert_contains(&serde_json::to_value(value).unwrap(), document, "$");
    }
}

#[test]
fn checkpoint_keeps_its_stored_keys() {
    assert_round_trip::<PipelineCheckpoint>(&load_golden_state("manifest"));
}

/// Covers `PendingCommit`, `RunRecord`, `DlqEdit`, `DlqPredicate` and `StatusFilter` too.
#[test]
fn outbox_keeps_its_stored_keys() {
    assert_round_trip::<Outbox>(&load_golden_state("outbox"));
    // No command stores this variant.
    assert_round_trip::<StatusFilter>(&[json!("Any")]);
}

#[test]
fn summary_keeps_its_stored_keys() {
    assert_round_trip::<RunSummary>(&load_golden_documents("summary"));
}

#[test]
fn dlq_file_tag_keeps_its_stored_keys() {
    assert_round_trip::<Vec<DlqGroupCount>>(&load_golden_documents("groups"));
}

#[test]
fn schema_revision_keeps_its_stored_keys() {
    assert_round_trip::<SchemaRevision>(&load_golden_documents("revision"));
    assert_round_trip::<SchemaChange>(&load_golden_documents("change"));
}

/// The record's own type is private to the decoder, so `tests/releases.rs` checks its other keys.
#[test]
fn corrupt_record_keeps_its_error_kind_names() {
    let records = load_golden_documents("corrupt_record");
    let error_kinds: Vec<Value> = records.into_iter().map(|mut record| record["_corrupt_problem"].take()).collect();
    assert_round_trip::<DecodeErrorKind>(&error_kinds);
    // `land` rescues a value that fails its cast, so no golden record has this variant.
    assert_round_trip::<DecodeErrorKind>(&[json!({"cast": 3})]);
}

/// The membership checks fail if the library changes its hash function.
#[test]
fn seen_fields_keep_their_encoding_and_members() {
    let documents = load_golden_state("fields");
    assert_round_trip::<GrowableBloom>(&documents);
    let seen_fields: GrowableBloom = serde_json::from_value(documents.last().unwrap().clone()).unwrap();
    assert_eq!(["extra", "other", "unseen"].map(|name| seen_fields.contains(name)), [true, true, false]);
}
