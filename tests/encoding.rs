//! The shortcuts between decoding and the data files: string dictionaries, and the copying of row groups.

use std::collections::BTreeMap;
use std::ops::Range;

use cupel_common::options::MaintainOptions;
use cupel_table::{DataFile, TableFormat};
use datafusion::parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetMetaDataReader};
use rand::prelude::*;
use serde_json::{Value, json};

use crate::harness::{TestLake, declare_columns, parse_columns};

const LARGE_FILE_ROWS: usize = 40_000;

fn format_lines(records: &[Value]) -> String {
    records.iter().map(|record| format!("{record}\n")).collect()
}

fn load_footers(lake: &TestLake) -> Vec<ParquetMetaData> {
    let table = lake.load_table("silver");
    let load_footer = |file: &DataFile| {
        let bytes = lake.storage.get(&file.resolve_url(table.url()).unwrap()).unwrap();
        ParquetMetaDataReader::new().with_page_index_policy(PageIndexPolicy::Required).parse_and_finish(&bytes).unwrap()
    };
    table.list_files().unwrap().iter().map(load_footer).collect()
}

fn list_row_group_sizes(lake: &TestLake) -> Vec<Vec<usize>> {
    let list_sizes =
        |footer: &ParquetMetaData| footer.row_groups().iter().map(|group| group.num_rows() as usize).collect();
    load_footers(lake).iter().map(list_sizes).collect()
}

/// A key column, a partition column and the inputs of rules repeat their strings. `label` stops repeating halfway.
#[test]
fn repeated_strings_give_the_rows_of_a_model() {
    for (table_format, mode, seed) in [(TableFormat::Delta, "insert", 0), (TableFormat::Iceberg, "upsert", 1)] {
        let names = ["tenant", "id", "n", "region", "label", "code"];
        let mut lake = declare_columns(
            &TestLake::local().with_format(table_format),
            parse_columns("tenant: string, id: int, n: int, region: string, label: string, code: string"),
            json!({
                "silver": {"partition_by": ["region"]},
                "dedup": {"key": ["tenant", "id"], "latest_by": "n", "mode": mode},
                "rules": [
                    {"name": "NO_CODE", "check": "code IS NOT NULL"},
                    {"name": "LARGE_CODE", "check": "CAST(code AS INT) < 99"},
                    {"name": "NEGATIVE_CODE", "check": "code NOT LIKE '-%'"},
                ],
            }),
        );
        lake.memory_limit_bytes = Some(256 << 20);
        let mut rng = StdRng::seed_from_u64(seed);
        let mut expected_rows = BTreeMap::new();
        for run in 0..2 {
            let mut latest_rows = BTreeMap::new();
            let mut records = Vec::new();
            let mut invalid_count = 0;
            for row in 0..60_000 {
                let code = match rng.random_range(-1..101) {
                    100 => None,
                    _ if row % 20_000 == 7 => Some("x".to_owned()),
                    number => Some(number.to_string()),
                };
                let is_valid = code.as_ref().is_some_and(|code| code.parse().is_ok_and(|code: u32| code < 99));
                let key = (format!("tenant-é-{:012}", rng.random_range(0..9)), rng.random_range(0..20_000));
                let region = rng.random_range(0..20);
                let label_length = if row < 30_000 { rng.random_range(0..40) } else { 300 };
                let label = format!("{:label_length$}", if row < 30_000 { 0 } else { row });
                let record = json!({
                    "tenant": key.0, "id": key.1, "n": run * 60_000 + row, "code": code,
                    "region": (region > 0).then(|| format!("r{region}")),
                    "label": (label_length > 0).then_some(label),
                });
                invalid_count += u64::from(!is_valid);
                if is_valid {
                    let format_value = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                    latest_rows.insert(key, names.map(|name| format_value(&record[name])).join(" "));
                }
                records.push(record);
            }
            lake.put_source_file(&format!("{run}.jsonl"), format_lines(&records));
            assert_eq!(lake.run_pipeline().rows.quarantined, invalid_count);
            latest_rows.retain(|key, _| mode == "upsert" || !expected_rows.contains_key(key));
            expected_rows.extend(latest_rows);
        }
        let mut expected_lines = Vec::from_iter(expected_rows.into_values());
        expected_lines.sort();
        assert!(lake.read_lines("silver", &names) == expected_lines, "{mode}");
        assert_eq!(lake.verify_tables().findings.len(), 0);
    }
}

#[test]
fn nested_column_has_a_dictionary_only_if_it_repeats_its_values() {
    let columns = json!([{"name": "id", "type": "int"}, {"name": "a", "type": "array<struct<b: bigint, c: bigint>>"}]);
    let lake = declare_columns(&TestLake::local(), columns, json!({}));
    let records = Vec::from_iter((0..5000).map(|id| json!({"id": id, "a": [{"b": id, "c": id % 5}]})));
    lake.put_source_file("a.jsonl", format_lines(&records));
    lake.run_pipeline();
    let footers = load_footers(&lake);
    let has_dictionary = |leaf| footers[0].row_group(0).column(leaf).dictionary_page_offset().is_some();
    assert_eq!([1, 2].map(has_dictionary), [false, true]);
}

/// Each run writes one file with the keys of `ids`.
fn run_on_ids(lake: &TestLake, ids: Range<usize>) {
    let records = Vec::from_iter(ids.clone().map(|id| json!({"id": id, "day": "d", "text": format!("t{}", id % 7)})));
    lake.put_source_file(&format!("{}-{}.jsonl", ids.start, ids.end), format_lines(&records));
    lake.run_pipeline();
}

fn create_single_task_lake(table_format: TableFormat, columns: &str, silver: Value) -> TestLake {
    let lake = TestLake::in_memory().with_format(table_format);
    let mut lake = declare_columns(&lake, parse_columns(columns), json!({"silver": silver}));
    lake.execution_options.min_task_bytes = 1 << 30;
    lake
}

#[test]
fn compaction_copies_large_row_groups_and_merges_small_ones() {
    for table_format in [TableFormat::Delta, TableFormat::Iceberg] {
        let lake = create_single_task_lake(
            table_format,
            "id: int, day: string, text: string",
            json!({"partition_by": ["day"]}),
        );
        let mut row_count = 0;
        for file_rows in [LARGE_FILE_ROWS, 10, 20, LARGE_FILE_ROWS + 1, 40] {
            run_on_ids(&lake, row_count..row_count + file_rows);
            row_count += file_rows;
        }
        let expected_lines = lake.read_lines("silver", &["id", "day", "text"]);
        lake.maintain_tables(MaintainOptions::default()).unwrap();

        let mut sizes = list_row_group_sizes(&lake).concat();
        sizes.retain(|&size| size >= LARGE_FILE_ROWS);
        sizes.sort_unstable();
        assert_eq!(sizes, [LARGE_FILE_ROWS, LARGE_FILE_ROWS + 1]);
        let [footer] = &load_footers(&lake)[..] else { panic!("expected one file") };
        assert!(footer.num_row_groups() <= 4);
        assert!(footer.row_groups().iter().all(|group| group.column(0).bloom_filter_offset().is_some()));
        assert!(lake.read_lines("silver", &["id", "day", "text"]) == expected_lines);
        let verification = lake.verify_tables();
        assert_eq!((verification.findings.len(), verification.files_unindexed), (0, 0));
        // Finding these keys takes the index, the statistics and the page offsets of the new file.
        run_on_ids(&lake, row_count - 100..row_count + 1);
        assert_eq!(lake.read_rows("silver").len(), row_count + 1);
    }
}

#[test]
fn compaction_encodes_files_that_lack_a_column_or_a_bloom_filter() {
    for (columns, silver) in [
        ("id: int, text: string, day: string", json!({})),
        ("id: int, text: string", json!({"bloom_columns": ["text"]})),
    ] {
        let lake = create_single_task_lake(TableFormat::Delta, "id: int, text: string", json!({}));
        run_on_ids(&lake, 0..LARGE_FILE_ROWS);
        run_on_ids(&lake, LARGE_FILE_ROWS..2 * LARGE_FILE_ROWS);
        let lake = declare_columns(&lake, parse_columns(columns), json!({"silver": silver}));
        lake.apply_schema(&[], &[]).unwrap();
        lake.maintain_tables(MaintainOptions::default()).unwrap();
        assert_eq!(list_row_group_sizes(&lake), [[2 * LARGE_FILE_ROWS]], "{columns}");
    }
}
