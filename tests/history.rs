//! Which of silver's files a run reads: the key index and pruning.

use cupel_common::config::{PipelineFile, SourceFormat};
use cupel_common::options::RunOptions;
use cupel_common::summary::{IndexResult, RunReport};
use cupel_datagen::{ExpectedCounts, Workload};
use cupel_proto::request::{Command, Job};
use serde_json::json;

use crate::harness::{TestLake, create_row_counts, format_event, format_events};

/// Loads 1,000 rows into silver, 100 in each of ten partitions.
fn load_history(lake: &TestLake, format_id: impl Fn(u32) -> String) {
    lake.put_source_file(
        "history.jsonl",
        (0..1000).map(|index| format_event(format_id(index), 10 + index / 100, 1)).collect::<String>(),
    );
    lake.run_pipeline();
}

/// Permutes `0..1000`, so that the id ranges of all partitions overlap.
fn format_shuffled_id(index: u32) -> String {
    (index * 7919 % 1000).to_string()
}

#[test]
fn key_index_skips_files_without_a_batch_key_and_is_rebuilt_when_lost() {
    let lake = TestLake::local();
    load_history(&lake, format_shuffled_id);
    let run_batch = |name: &str| {
        lake.put_source_file(name, format_events(["0", "999x"]));
        let summary = lake.run_pipeline();
        assert!(summary.rows.duplicates_in_history > 0);
        (summary.history.files_read, summary.history.files_indexed)
    };
    assert_eq!(run_batch("a.jsonl"), (1, 0));
    lake.storage.delete_directory(&lake.resolve_url("silver/_cupel/index")).unwrap();
    assert_eq!([run_batch("b.jsonl"), run_batch("c.jsonl")], [(11, 11), (2, 0)]);
    let index_file = lake.list_files("silver/_cupel/index").pop_first().unwrap();
    lake.storage.put(&lake.resolve_url(&format!("silver/_cupel/index/{index_file}")), "junk".into()).unwrap();
    let result: IndexResult = lake.run_command(Command::Index).unwrap();
    assert_eq!(result.files, 11);
    assert_eq!(result.files_indexed, 1);
    assert_eq!(result.keys, 1001);
}

#[test]
fn ordered_ids_are_pruned_by_statistics() {
    let lake = TestLake::local();
    load_history(&lake, |index| format!("{index:04}"));
    lake.put_source_file("a.jsonl", format_events(["0899", "1000"]));
    let summary = lake.run_pipeline();
    assert_eq!(summary.rows, create_row_counts(1, 0, 1, 0));
    assert_eq!(summary.history.files_pruned, 8);
}

#[test]
fn only_partition_columns_in_the_key_prune_files() {
    for (key, expected, expected_pruned_count) in
        [(json!(["id", "day"]), create_row_counts(1, 0, 1, 0), 8), (json!(["id"]), create_row_counts(0, 0, 2, 0), 0)]
    {
        let lake = TestLake::local().with_config(json!({"dedup": {"key": key}}));
        load_history(&lake, format_shuffled_id);
        lake.put_source_file("a.jsonl", format_event("0", 10, 1) + &format_event("919", 19, 1));
        let summary = lake.run_pipeline();
        assert_eq!(summary.rows, expected);
        assert_eq!(summary.history.files_pruned, expected_pruned_count);
    }
}

#[test]
fn generated_workloads_have_their_expected_counts() {
    for (format, lean) in [(SourceFormat::Jsonl, false), (SourceFormat::Csv, true), (SourceFormat::Parquet, false)] {
        let lake = TestLake::local();
        let workload = Workload {
            history_row_count: 5001,
            day_count: 4,
            batch_row_count: 3000,
            batch_count: 2,
            files_per_batch: 3,
            format,
            lean,
            late_rate: 0.03,
            bad_rate: 0.04,
            skew: 0.5,
            drift_rate: 0.1,
            ordered_ids: lean,
            builds_index: lean,
            ..Workload::default()
        };
        let expected_counts: ExpectedCounts =
            lake.submit_job(Job::Generate(lake.root.clone(), workload.clone()), |_| ()).unwrap();
        let config = PipelineFile::parse(&workload.format_pipeline_file(), "", lake.root.clone(), &|_| None).unwrap();
        for batch in expected_counts.batches {
            let command = Command::Run(RunOptions { date: batch.date, ..RunOptions::default() });
            let job = Job::Pipeline(Box::new(config.clone()), command);
            let report: RunReport = lake.submit_job(job, |_| ()).unwrap();
            assert_eq!(report.summary.rows, batch.rows, "{format:?}");
            assert!(batch.rows.duplicates_in_history > 100);
            assert!(report.summary.new_fields["campaign"] > 200);
        }
    }
}
