//! New partition values are unambiguous, and a rewrite keeps the meaning of stored ones.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use cupel_common::options::{MaintainOptions, SqlOptions, SqlOutput};
use cupel_table::parquet::create_parquet_writer;
use cupel_table::{DataFile, FileStatistics, TableCommit};
use serde_json::{Value, json};

use super::{create_metadata, create_protocol, create_table, parse_fields};
use crate::harness::{TestLake, assert_commits, declare_columns, parse_columns};

const LOCAL_TIME: &str = "2026-06-30 10:00:00";
/// As release 0.2.0 serialized [`UTC_TIME`].
const OLD_UTC_TIME: &str = "2026-06-30 10:00:00.000000";
const UTC_TIME: &str = "2026-06-30T10:00:00.000000Z";

/// Returns a lake whose empty `silver` is partitioned by the column `shard`.
fn create_partitioned_lake(shard_type: &str, overrides: Value) -> TestLake {
    let schema = format!("id: bigint, n: bigint, shard: {shard_type}");
    let lake = declare_columns(&TestLake::local(), parse_columns(&schema), overrides);
    let protocol = if shard_type == "timestamp_ntz" {
        let features = ["timestampNtz"];
        json!({"minReaderVersion": 3, "minWriterVersion": 7, "readerFeatures": features, "writerFeatures": features})
    } else {
        create_protocol(2)
    };
    create_table(&lake, protocol, &create_metadata(&parse_fields(&schema), &["shard".to_owned()]));
    lake
}

/// Commits the file `path` to `silver`, with these `ids` and the partition value `shard`.
fn add_file(lake: &TestLake, path: &str, ids: &[i64], shard: Option<&str>) {
    let batch = RecordBatch::try_from_iter([("id", Arc::new(Int64Array::from(ids.to_vec())) as ArrayRef)]).unwrap();
    let sink = lake.storage.create(&lake.resolve_url(&format!("silver/{path}"))).unwrap();
    let mut writer = create_parquet_writer(sink, batch.schema(), None).unwrap();
    writer.write(&batch).unwrap();
    let file = DataFile {
        path: path.to_owned(),
        size: writer.into_inner().unwrap().finish().unwrap(),
        partition_values: [("shard".to_owned(), shard.map(str::to_owned))].into(),
        statistics: FileStatistics { row_count: Some(ids.len() as u64), ..FileStatistics::default() },
        ..DataFile::default()
    };
    assert_commits(&lake.load_table("silver"), &TableCommit { add: vec![file], ..TableCommit::default() });
}

/// Returns `shard: row count` for each file of `silver`, sorted.
fn list_partitions(lake: &TestLake) -> Vec<String> {
    let describe_file = |file: &DataFile| {
        let shard = file.partition_values.get("shard").cloned().flatten();
        format!("{}: {}", shard.as_deref().unwrap_or("null"), file.row_count().unwrap())
    };
    let mut partitions: Vec<String> =
        lake.load_table("silver").list_files().unwrap().iter().map(describe_file).collect();
    partitions.sort();
    partitions
}

#[test]
fn new_values_follow_the_protocol() {
    for (shard_type, value, expected) in [
        ("timestamp", "2026-06-30T12:00:00+02:00", UTC_TIME),
        ("timestamp_ntz", "2026-06-30T10:00:00", OLD_UTC_TIME),
        ("binary", "\u{1}é/", "\u{1}é/"),
    ] {
        let lake = create_partitioned_lake(shard_type, json!({}));
        lake.put_source_file("a.jsonl", json!({"id": 1, "shard": value}).to_string());
        lake.run_pipeline();
        assert_eq!(list_partitions(&lake), [format!("{expected}: 1")]);
    }
}

#[test]
fn compaction_keeps_the_meaning_of_each_type() {
    for (shard_type, stored, expected) in [
        ("timestamp", LOCAL_TIME, LOCAL_TIME),
        ("timestamp", "2026-06-30T10:00:00.5", "2026-06-30T10:00:00.5"),
        ("timestamp", "2026-06-30T12:00:00+02:00", UTC_TIME),
        ("timestamp", "0001-01-01T00:00:00Z", "0001-01-01T00:00:00.000000Z"),
        ("timestamp_ntz", LOCAL_TIME, OLD_UTC_TIME),
        ("binary", "ab", "ab"),
        ("binary", r"\u0001\u00FF", r"\u0001\u00FF"),
        ("string", " inf ", " inf "),
        ("string", "", ""),
        ("date", "0001-01-01", "0001-01-01"),
        ("boolean", "true", "true"),
        ("bigint", "-9223372036854775808", "-9223372036854775808"),
        ("decimal(20,10)", "1.00E-8", "0.0000000100"),
        ("decimal(20,10)", "0E-10", "0.0000000000"),
        ("double", "1.0E10", "10000000000.0"),
        ("double", "-Infinity", "-Infinity"),
        ("float", "NaN", "NaN"),
        ("float", "0.1", "0.1"),
    ] {
        let lake = create_partitioned_lake(shard_type, json!({}));
        add_file(&lake, "part-1.parquet", &[1], Some(stored));
        add_file(&lake, "part-2.parquet", &[2], Some(stored));
        add_file(&lake, "part-3.parquet", &[3], None);
        lake.maintain_tables(MaintainOptions::default()).unwrap();
        let mut expected = [format!("{expected}: 2"), "null: 1".to_owned()];
        expected.sort();
        assert_eq!(list_partitions(&lake), expected, "{shard_type}");
    }
}

#[test]
fn timestamp_without_an_offset_stays_verbatim_through_every_rewrite() {
    let mut lake = create_partitioned_lake("timestamp", json!({"dedup": {"mode": "upsert"}}));
    add_file(&lake, "part-1.parquet", &Vec::from_iter(1..=1000), Some(OLD_UTC_TIME));
    add_file(&lake, "part-2.parquet", &[1001, 1002], Some(UTC_TIME));

    lake.put_source_file("a.jsonl", format!("{}\n{}\n", json!({"id": 1}), json!({"id": 1001})));
    assert_eq!(lake.run_pipeline().rows.updated, 2);
    let expected = [format!("{OLD_UTC_TIME}: 999"), format!("{UTC_TIME}: 1"), "null: 2".to_owned()];
    assert_eq!(list_partitions(&lake), expected, "after an upsert");

    assert_eq!(lake.apply_schema(&[], &["n = id"]).unwrap().rows_filled, 1002);
    assert_eq!(list_partitions(&lake), expected, "after a backfill");

    lake.maintain_tables(MaintainOptions { rewrite: true, ..MaintainOptions::default() }).unwrap();
    assert_eq!(list_partitions(&lake), expected, "after a compaction");

    let zorder = MaintainOptions { zorder: vec!["n".to_owned()], ..MaintainOptions::default() };
    lake.maintain_tables(zorder.clone()).unwrap();
    assert_eq!(list_partitions(&lake), expected, "after a Z-order in one task");

    lake.execution_options.min_task_bytes = 16;
    lake.maintain_tables(zorder).unwrap();
    let partitions = list_partitions(&lake);
    let row_counts = partitions.iter().filter_map(|line| line.strip_prefix(&format!("{OLD_UTC_TIME}: ")));
    let row_counts: Vec<u64> = row_counts.map(|count| count.parse().unwrap()).collect();
    assert!(row_counts.len() > 1, "the Z-order used one task: {partitions:?}");
    assert_eq!(row_counts.iter().sum::<u64>(), 999, "after a Z-order across tasks");
    assert_eq!(lake.verify_tables().files_unindexed, 0);
}

#[test]
fn timestamp_from_release_0_2_compacts_with_new_values() {
    let lake = create_partitioned_lake("timestamp", json!({}));
    add_file(&lake, "cupel-0-1.parquet", &[1], Some(OLD_UTC_TIME));
    lake.put_source_file("a.jsonl", json!({"id": 2, "shard": UTC_TIME}).to_string());
    lake.run_pipeline();
    lake.maintain_tables(MaintainOptions::default()).unwrap();
    assert_eq!(list_partitions(&lake), [format!("{UTC_TIME}: 2")]);
}

#[test]
fn query_result_replaces_a_partition_in_any_serialization() {
    let lake = create_partitioned_lake("timestamp", json!({"silver": {"path": "other"}}));
    add_file(&lake, "cupel-0-1.parquet", &[1], Some(OLD_UTC_TIME));
    add_file(&lake, "part-2.parquet", &[2], Some(LOCAL_TIME));
    add_file(&lake, "part-3.parquet", &[3], None);
    let query = format!("SELECT 4 AS id, 4 AS n, TIMESTAMP '{UTC_TIME}' AS shard");
    let output = SqlOutput::Table { url: lake.resolve_url("silver"), partition_by: Vec::new(), format: None };
    lake.run_query(SqlOptions { query, output, ..SqlOptions::default() }).unwrap();
    assert_eq!(list_partitions(&lake), [format!("{UTC_TIME}: 1"), "null: 1".to_owned()]);
}

#[test]
fn binary_value_that_is_not_utf8_is_never_stored() {
    let overrides = json!({"columns": [
        {"name": "id", "type": "bigint"},
        {"name": "shard", "type": "binary", "format": "base64"},
    ]});
    let lake = create_partitioned_lake("binary", overrides);
    lake.put_source_file("a.jsonl", json!({"id": 1, "shard": "/w=="}).to_string());
    assert_eq!(lake.run_pipeline().quarantine_by_reason["CAST_SHARD"], 1);
    assert!(list_partitions(&lake).is_empty());
}
