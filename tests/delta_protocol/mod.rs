//! Tables as other engines write them, and what the Delta protocol requires of Cupel there.

mod constraints;
mod features;
mod partition_values;

use chrono::{DateTime, Utc};
use cupel_common::schema::{Field, Type};
use cupel_table::TableMetadata;
use cupel_table::delta::MetadataAction;
use serde_json::{Value, json};

use crate::harness::{TestLake, format_events};

/// Parses `name: type, …`.
fn parse_fields(text: &str) -> Vec<Field> {
    format!("struct<{text}>").parse::<Type>().unwrap().children().to_vec()
}

fn create_metadata(fields: &[Field], partition_columns: &[String]) -> TableMetadata {
    TestLake::in_memory().load_table("silver").plan_creation(fields, partition_columns)
}

/// Writes version 0 of the table `silver`, without Cupel's commit writer.
fn create_table(lake: &TestLake, protocol: Value, metadata: &TableMetadata) {
    let actions =
        format!("{}\n{}\n", json!({"protocol": protocol}), json!({"metaData": MetadataAction::new(metadata, None)}));
    lake.storage.put(&lake.resolve_url(&format!("silver/_delta_log/{:020}.json", 0)), actions.into()).unwrap();
}

fn create_protocol(writer_version: u32) -> Value {
    json!({"minReaderVersion": 1, "minWriterVersion": writer_version})
}

/// Spark keeps a `txn` action only while its `lastUpdated` is within `delta.setTransactionRetentionDuration`.
#[test]
fn transaction_actions_never_expire() {
    let lake = TestLake::local();
    lake.put_source_file("a.jsonl", format_events(["a"]) + "oops\n");
    lake.run_pipeline();
    let year_9000_millis = "9000-01-01T00:00:00Z".parse::<DateTime<Utc>>().unwrap().timestamp_millis();
    for table in ["silver", "silver_dlq", "silver_runs"] {
        let commit = lake.storage.get(&lake.resolve_url(&format!("{table}/_delta_log/{:020}.json", 0))).unwrap();
        let mut actions = serde_json::Deserializer::from_slice(&commit).into_iter::<Value>().map(Result::unwrap);
        let transaction = actions.find_map(|action| action.get("txn").cloned()).unwrap();
        assert!(transaction["lastUpdated"].as_i64() > Some(year_9000_millis), "{table}: {transaction}");
    }
}
