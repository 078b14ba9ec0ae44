//! `cupel maintain` and `cupel verify`.

use std::fs::File;
use std::time::{Duration, SystemTime};

use cupel_common::config::SourceFormat;
use cupel_common::options::{HASH_MASK, MaintainOptions};
use cupel_table::{CommitOutcome, DataFile, StatValue, TableCommit};
use serde_json::json;

use crate::harness::external_writer::rewrite_files;
use crate::harness::{
    TestLake, assert_commits, create_row_counts, declare_columns, format_event, format_events, parse_columns,
};

#[test]
fn z_order_narrows_the_statistics_of_both_columns_with_one_or_many_tasks() {
    for min_task_bytes in [1 << 20, 256] {
        let mut lake = declare_columns(
            &TestLake::local(),
            parse_columns("id: int, x: int, y: string"),
            json!({"silver": {"target_file_size": "64KiB"}}),
        );
        let format_record =
            |id: u32| format!("{}\n", json!({"id": id, "x": id % 331, "y": format!("{:03}", id * 7 % 317)}));
        lake.put_source_file("a.jsonl", String::from_iter((0..100_000).map(format_record)));
        lake.run_pipeline();
        let original_rows = lake.read_lines("silver", &["id", "x", "y"]);
        lake.execution_options.min_task_bytes = min_task_bytes;
        lake.maintain_tables(MaintainOptions {
            zorder: vec!["x".to_owned(), "y".to_owned()],
            ..MaintainOptions::default()
        })
        .unwrap();
        let descriptor = lake.load_table("silver").require_descriptor().unwrap();
        let files = lake.load_table("silver").list_files().unwrap();
        for (column_index, value) in [(1, StatValue::Number(20)), (2, StatValue::Text("020".to_owned()))] {
            let may_contain_value = |file: &&DataFile| {
                let statistics = file.get_column_statistics(&descriptor, column_index);
                statistics.range.is_none_or(|(min, max)| (min..=max).contains(&value))
            };
            let matching_count = files.iter().filter(may_contain_value).count();
            assert!(
                3 * matching_count <= 2 * files.len(),
                "column {column_index}: {matching_count} of {} files",
                files.len()
            );
        }
        // `assert_eq!` would print 100,000 rows.
        assert!(lake.read_lines("silver", &["id", "x", "y"]) == original_rows, "the Z-order changed the rows");
        let verification = lake.verify_tables();
        assert_eq!(verification.findings.len(), 0);
        assert_eq!(verification.files_unindexed, 0);
        assert!(lake.list_files("silver/_cupel/scratch").is_empty());
    }
}

#[test]
fn rewrites_keep_strings_whose_dictionaries_and_encodings_differ_between_files() {
    for zorder in [vec![], vec!["text".to_owned(), "id".to_owned()]] {
        let lake = declare_columns(&TestLake::local(), parse_columns("id: int, text: string, note: string"), json!({}));
        let formatters: [fn(u32) -> Option<String>; 5] = [
            |id| (id % 3 > 0).then(|| format!("a long repeated value {}", id % 7)),
            |_| None,
            |id| Some(format!("unique {id}")),
            |id| Some("é".repeat(id as usize % 11)),
            |id| Some(format!("a long repeated value {}", id % 13)),
        ];
        for index in 0..formatters.len() {
            let (format_text, format_note) = (formatters[index], formatters[(index + 1) % formatters.len()]);
            let ids = (0..9000).map(|row| index as u32 * 9000 + row);
            let lines =
                ids.map(|id| format!("{}\n", json!({"id": id, "text": format_text(id), "note": format_note(id)})));
            lake.put_source_file(&format!("{index}.jsonl"), String::from_iter(lines));
            lake.run_pipeline();
        }
        let original_rows = lake.read_lines("silver", &["id", "text", "note"]);
        let results = lake.maintain_tables(MaintainOptions { zorder, ..MaintainOptions::default() }).unwrap();
        assert!(results[0].files_rewritten >= 5);
        assert!(lake.read_lines("silver", &["id", "text", "note"]) == original_rows, "the rewrite changed the rows");
        assert_eq!(lake.verify_tables().findings.len(), 0);
    }
}

#[test]
fn compacting_bronze_makes_its_reader_repeat_no_row() {
    let lake = TestLake::local().with_config(json!({"source": {"path": "landed", "format": "delta"}}));
    for name in ["a", "b", "c"] {
        lake.put_source_file(name, format_events([name]));
        lake.land_files(SourceFormat::Jsonl).unwrap();
        if name == "a" {
            lake.run_pipeline();
        }
    }
    let maintain_extra_table = |path| {
        lake.maintain_tables(MaintainOptions {
            tables: vec![("other".to_owned(), lake.resolve_url(path))],
            ..Default::default()
        })
    };
    let report = maintain_extra_table("landed").unwrap().pop().unwrap();
    assert_eq!(report.table.as_str(), "other");
    assert_eq!(report.files_rewritten, 3);
    assert_eq!(report.files_written, 1);
    assert_eq!(lake.run_pipeline().rows, create_row_counts(2, 0, 0, 0));
    assert_eq!(lake.land_files(SourceFormat::Jsonl).unwrap().rows, 0);
    assert!(maintain_extra_table("silver").is_err());
    assert!(maintain_extra_table("absent").is_err());
}

#[test]
fn vacuum_deletes_only_files_removed_over_a_week_ago() {
    let lake = TestLake::local();
    for name in ["a", "b"] {
        lake.put_source_file(name, format_events([name]));
        lake.run_pipeline();
    }
    let backdate_files = || {
        for name in lake.list_files("silver") {
            let file = File::open(lake.resolve_path(&format!("silver/{name}"))).unwrap();
            file.set_modified(SystemTime::now() - Duration::from_hours(8 * 24)).unwrap();
        }
    };
    let run_vacuum = || lake.maintain_tables(MaintainOptions::default()).unwrap()[0].files_vacuumed;
    let put_untracked_file =
        |name: &str| lake.storage.put(&lake.resolve_url(&format!("silver/{name}")), "".into()).unwrap();
    for name in ["notes.parquet", "backup/part-0.parquet", "inner/_delta_log/0.json", "inner/part-1.parquet"] {
        put_untracked_file(name);
    }
    backdate_files();
    // The two data files are old, but this compaction only now removes them from the table.
    assert_eq!(run_vacuum(), 0);
    assert_eq!(lake.load_table("silver").list_files().unwrap().len(), 1);
    backdate_files();
    put_untracked_file("part-of-a-running-writer.parquet");
    assert_eq!(run_vacuum(), 2);
    assert_eq!(run_vacuum(), 0);
    assert_eq!(lake.read_silver_values().len(), 2);
    lake.put_source_file("c", format_events(["a", "c"]));
    assert_eq!(lake.run_pipeline().rows, create_row_counts(1, 0, 1, 0));
}

#[test]
fn verify_finds_duplicate_keys_a_corrupt_index_and_wrong_counts_despite_hash_collisions() {
    for hash_mask in [HASH_MASK, 0b11 << 62] {
        let mut lake = TestLake::local();
        lake.execution_options.hash_mask = hash_mask;
        lake.put_source_file("a.jsonl", format_events(0..50) + &format_event("lone", 29, 1));
        lake.run_pipeline();
        assert_eq!(lake.verify_tables().rows, 51);
        assert_eq!(lake.verify_tables().findings.len(), 0);

        let silver = lake.load_table("silver");
        let mut files = silver.list_files().unwrap();
        files.sort_by_key(|file| file.row_count());
        lake.storage
            .copy(&files[0].resolve_url(silver.url()).unwrap(), &lake.resolve_url("silver/copy.parquet"))
            .unwrap();
        let copied_file = DataFile { path: "copy.parquet".to_owned(), ..files[0].clone() };
        assert_commits(&silver, &TableCommit { add: vec![copied_file], ..TableCommit::default() });
        let index_file = lake.list_files("silver/_cupel/index").pop_first().unwrap();
        lake.storage.put(&lake.resolve_url(&format!("silver/_cupel/index/{index_file}")), "damaged".into()).unwrap();
        let inconsistent_run = json!({"pipeline_name": "events", "run_id": "odd", "total_records": 1});
        let outcome = rewrite_files(&lake.storage, &lake.load_table("silver_runs"), &[], |_| true, &[inconsistent_run]);
        assert_eq!(outcome.unwrap(), CommitOutcome::Committed);

        let verification = lake.verify_tables();
        let findings =
            Vec::from_iter(verification.findings.iter().map(|finding| (finding.check.as_str(), finding.count)));
        assert_eq!(findings, vec![("keys_unique", 1), ("run_counts", 1), ("index", 1)]);
        assert_eq!(verification.files_unindexed, 1);
        assert_eq!(
            [&verification.findings[0].samples[0], &verification.findings[1].samples[0]],
            ["id = \"lone\"", "odd"]
        );
    }
}
