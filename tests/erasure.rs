//! `cupel erase`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use cupel_common::config::{SourceFormat, TableFormat};
use object_store::memory::InMemory;
use serde_json::json;

use crate::harness::store::{Fault, FaultyStore};
use crate::harness::{TestLake, declare_columns, format_event, format_events, parse_columns};

/// It is the greatest id, so statistics hold it. Compression would not shorten it.
const ERASED_ID: &str = "zq7Xw3Kp9Lm2";

fn configure_lake(lake: &TestLake, format: TableFormat) -> TestLake {
    let properties = match format {
        TableFormat::Delta => json!({"delta.enableDeletionVectors": true, "delta.enableChangeDataFeed": true}),
        TableFormat::Iceberg => json!({"write.merge.mode": "merge-on-read"}),
    };
    let dedup = json!({"mode": "upsert", "delete_when": "n = 0", "audit_path": "audit"});
    lake.with_format(format).with_config(json!({"silver": {"properties": properties}, "dedup": dedup}))
}

/// Leaves the id in a replaced row, a deleted row, a tombstone, the audit table and two dead letters.
fn populate_tables(lake: &TestLake) {
    let first_batch = format_event("kept", 28, 1) + &format_event(ERASED_ID, 28, 1).repeat(2);
    let bad_records = format_event(ERASED_ID, 28, -1) + &format!("{{\"id\": \"{ERASED_ID}\"\n") + "other\n";
    let batches = [first_batch + &bad_records, format_event(ERASED_ID, 29, 0), format_event(ERASED_ID, 30, 2)];
    for (index, batch) in batches.into_iter().enumerate() {
        lake.put_source_file(&format!("{index}.jsonl"), batch);
        lake.run_pipeline();
    }
}

fn list_files_with_id(lake: &TestLake) -> BTreeSet<String> {
    let has_id = |path: &String| {
        let bytes = lake.storage.get(&lake.resolve_url(path)).unwrap();
        !path.starts_with("bronze/") && bytes.windows(ERASED_ID.len()).any(|window| window == ERASED_ID.as_bytes())
    };
    lake.list_files("").into_iter().filter(has_id).collect()
}

#[test]
fn purge_leaves_the_value_in_no_file_even_after_a_crash() {
    for format in [TableFormat::Delta, TableFormat::Iceberg] {
        let initial_files = Arc::new(InMemory::new());
        let initial_lake = configure_lake(&TestLake::from_store(initial_files.clone()), format);
        populate_tables(&initial_lake);
        assert!(list_files_with_id(&initial_lake).len() > 5);
        for crash_index in (0..).step_by(13) {
            let files = Arc::new(initial_files.fork());
            let operation_count = AtomicUsize::new(0);
            let store = FaultyStore::from_fn(&files, move |_, _| {
                if operation_count.fetch_add(1, SeqCst) < crash_index { Fault::None } else { Fault::PermanentError }
            });
            let result = configure_lake(&TestLake::from_store(store), format).erase_value("id", ERASED_ID, true);
            let lake = configure_lake(&TestLake::from_store(files), format);
            lake.erase_value("id", ERASED_ID, true).unwrap();
            assert_eq!(list_files_with_id(&lake), BTreeSet::new(), "{format}, operation {crash_index}");
            assert_eq!(lake.read_lines("silver", &["id"]), ["kept"]);
            assert_eq!(lake.read_lines("silver_dlq", &["raw_payload"]), ["other"]);
            if let Ok(result) = result {
                assert_eq!((result.rows_deleted, result.dead_letters_deleted, result.audit_rows_deleted), (1, 2, 1));
                break;
            }
        }
    }
}

#[test]
fn erased_value_is_filtered_from_later_input_but_similar_values_are_not() {
    let lake = TestLake::local();
    lake.put_source_file("a.jsonl", format_events(["42", "142"]));
    lake.run_pipeline();
    assert_eq!(lake.erase_value("id", "42", false).unwrap().rows_deleted, 1);
    lake.put_source_file(
        "b.jsonl",
        format_events([" 42 "]) + &format_event("other", 30, 42) + "broken 42\nbroken 420\n",
    );
    let rows = lake.run_pipeline().rows;
    assert_eq!((rows.filtered, rows.written, rows.quarantined), (2, 1, 1));
    assert_eq!(lake.read_lines("silver", &["id"]), ["142", "other"]);
}

#[test]
fn command_reads_a_values_file_and_erases_from_other_tables() {
    let lake = TestLake::local();
    lake.put_source_file("a.jsonl", format_events(["a", "b", "c"]) + "broken b\n");
    lake.run_pipeline();
    lake.land_files(SourceFormat::Jsonl).unwrap();
    std::fs::write(lake.resolve_path("ids.txt"), "\u{feff}a\r\n\r\nb \r\n").unwrap();
    let args = ["erase", "pipeline.yaml", "--column", "id", "--values-file", "ids.txt", "--table", "bronze=landed"];
    let (stdout, _) = lake.run_cli(&[&args[..], &["--dry-run"]].concat(), 0);
    assert_eq!(stdout.trim_end(), "Would erase 2 rows of silver and 1 dead letter.\n  bronze: 3 rows");
    assert_eq!(lake.read_rows("silver").len(), 3);
    lake.run_cli(&args, 0);
    assert_eq!([lake.read_lines("silver", &["id"]), lake.read_lines("landed", &["id"])], [["c"], ["c"]]);

    let (_, stderr) = lake.run_cli(&["erase", "pipeline.yaml", "--column", "n", "--value", "secret"], 2);
    assert!(stderr.contains("value 1 is not a bigint") && !stderr.contains("secret"), "{stderr}");
}

#[test]
fn value_in_another_field_of_a_parsed_record_erases_nothing() {
    let lake = declare_columns(
        &TestLake::local(),
        parse_columns("id: int, customer: int"),
        json!({"dedup": {"audit_path": "audit"}}),
    );
    lake.put_source_file(
        "a.jsonl",
        "{\"id\": 1, \"customer\": 8, \"count\": 7}\n".repeat(2) + "{\"id\": 7, \"customer\": \"x\"}\n",
    );
    lake.run_pipeline();
    let result = lake.erase_value("customer", 7, false).unwrap();
    assert_eq!((result.rows_deleted, result.dead_letters_deleted, result.audit_rows_deleted), (0, 0, 0));
}

#[test]
fn purge_removes_a_partition_value_from_logs_and_directory_names() {
    for format in [TableFormat::Delta, TableFormat::Iceberg] {
        let overrides =
            json!({"silver": {"partition_by": ["id"]}, "dedup": {"mode": "upsert", "delete_when": "n = 0"}});
        let lake = TestLake::local().with_format(format).with_config(overrides);
        populate_tables(&lake);
        lake.erase_value("id", ERASED_ID, true).unwrap();
        assert_eq!(list_files_with_id(&lake), BTreeSet::new(), "{format}");
        let paths = lake.create_process_command("find").output().unwrap().stdout;
        assert!(!String::from_utf8(paths).unwrap().contains(ERASED_ID), "{format}");
        assert_eq!(lake.read_lines("silver", &["id"]), ["kept"]);
    }
}
