//! Wide tables, and runs and queries that exceed the memory limit.

use cupel_common::options::SqlOptions;
use serde_json::{Value, json};

use crate::harness::{TestLake, declare_columns, parse_columns};

const ROW_COUNT: usize = 40_000;
/// Gives each task a memory pool of 2.4 MiB.
const SMALL_MEMORY_BYTES: u64 = 12 << 20;

/// Returns a lake whose silver decodes to about 5 MiB.
fn create_lake() -> TestLake {
    let columns = parse_columns("id: bigint, label: string, value: bigint");
    let lake = declare_columns(&TestLake::local(), columns, json!({"source": {"format": "csv"}}));
    let format_row = |id: usize| {
        let value = if id.is_multiple_of(9) { String::new() } else { (id * 7919 % 30_011).to_string() };
        format!("{id},{:0100},{value}\n", id % 50)
    };
    lake.put_source_file("a.csv", format!("id,label,value\n{}", String::from_iter((0..ROW_COUNT).map(format_row))));
    lake.run_pipeline();
    lake
}

/// Returns the query's plan and its rows.
fn run_query(lake: &TestLake, memory_limit_bytes: Option<u64>, query: &str) -> (String, Vec<Value>) {
    let mut lake = lake.clone();
    lake.memory_limit_bytes = memory_limit_bytes;
    let options = SqlOptions { query: query.to_owned(), ..SqlOptions::default() };
    let (result, rows) = lake.run_query(options).unwrap_or_else(|error| panic!("{query}: {error}"));
    (result.plan, rows)
}

#[test]
fn spilling_plan_gives_the_rows_of_the_fastest_plan() {
    let lake = create_lake();
    for (operator, query) in [
        (
            "SortMergeJoinExec",
            "SELECT count(*), count(a.id), count(b.id) FROM silver a FULL JOIN silver b \
             ON a.id = b.value AND a.label > b.label",
        ),
        // The join partitions by `b.id`, which has the name of the grouping key.
        (
            "UnnestExec",
            "SELECT count(*), sum(x), sum(y), sum(z) FROM (\
                SELECT a.id, count(DISTINCT b.id) x, count(DISTINCT b.label) y, count(a.id) z \
                FROM (SELECT id % 100 AS id, value, label FROM silver) a JOIN silver b \
                ON a.value = b.id AND a.label >= b.label GROUP BY a.id)",
        ),
        ("LocalLimitExec", "SELECT id, label FROM silver ORDER BY value, id LIMIT 2 OFFSET 30000"),
        (
            "UnnestExec",
            "SELECT id % 2 AS parity, count(DISTINCT label || id), sum(DISTINCT value) FILTER (WHERE id > 5), \
             count(*), avg(value), count(DISTINCT value) FILTER (WHERE id < 0) FROM silver GROUP BY 1 ORDER BY 1",
        ),
        (
            "UnnestExec",
            "SELECT * FROM (SELECT count(DISTINCT label || id) a, count(DISTINCT value) b FROM silver), \
             (SELECT count(DISTINCT id) c, count(DISTINCT value) d, count(*) e, max(id) f FROM silver WHERE id % 2 = 2)",
        ),
    ] {
        let (fastest_plan, expected) = run_query(&lake, None, query);
        let (spilling_plan, actual) = run_query(&lake, Some(SMALL_MEMORY_BYTES), query);
        assert!(!fastest_plan.contains(operator) && spilling_plan.contains(operator), "{spilling_plan}");
        assert_eq!(actual, expected, "{query}");
    }
}

#[test]
fn negative_zero_in_a_composite_join_key_matches_under_any_memory_limit() {
    let mut lake = create_lake();
    let rows = "SELECT round(CAST(id % 2 AS DOUBLE) * 0.4 - 0.2) AS zero, id, label FROM silver";
    let query = format!(
        "SELECT count(*) AS n FROM ({rows}) a JOIN ({rows}) b ON a.zero = -b.zero AND a.id = b.id AND a.label >= b.label"
    );
    assert_eq!(run_query(&lake, None, &query).1, [json!({"n": ROW_COUNT})]);
    lake.memory_limit_bytes = Some(SMALL_MEMORY_BYTES);
    match lake.run_query(SqlOptions { query, ..SqlOptions::default() }) {
        Ok((_, rows)) => assert_eq!(rows, [json!({"n": ROW_COUNT})]),
        Err(error) => assert!(error.message.contains("needs more than --memory"), "{error}"),
    }
}

#[test]
fn window_aggregates_equal_grouped_aggregates_whether_or_not_they_spill() {
    let lake = create_lake();
    let format_query = |rows: String| format!("SELECT count(*), sum(total * (id % 7)), max(label) FROM ({rows})");
    for key in ["id / 30000", "id / 100"] {
        let total = "sum(value) FILTER (WHERE id % 3 = 0)";
        let window_query =
            format_query(format!("SELECT id, label, {total} OVER (PARTITION BY {key}) total FROM silver"));
        let join_query = format_query(format!(
            "SELECT id, label, total FROM silver JOIN (SELECT {key} k, {total} total FROM silver GROUP BY 1) ON k = {key}"
        ));
        let (_, expected) = run_query(&lake, None, &join_query);
        for memory_limit_bytes in [None, Some(SMALL_MEMORY_BYTES)] {
            assert_eq!(run_query(&lake, memory_limit_bytes, &window_query).1, expected, "{key}");
        }
    }
}

#[test]
fn window_that_cannot_spill_reports_the_memory_limit() {
    let mut lake = create_lake();
    lake.memory_limit_bytes = Some(SMALL_MEMORY_BYTES);
    let query = "SELECT label, ntile(4) OVER () FROM silver".to_owned();
    let error = lake.run_query(SqlOptions { query, ..SqlOptions::default() }).unwrap_err();
    assert!(error.message.contains("needs more than --memory"), "{error}");
}

#[test]
fn wide_rows_are_returned_in_small_batches() {
    let lake = declare_columns(&TestLake::local(), parse_columns("id: int, body: string"), json!({}));
    let format_record = |id| format!("{}\n", json!({"id": id, "body": format!("{id:05000}")}));
    lake.put_source_file("a.jsonl", String::from_iter((0..1000).map(format_record)));
    lake.run_pipeline();
    let query = "SELECT id, body FROM silver WHERE id % 10 > 0 ORDER BY id DESC";
    let (_, rows) = run_query(&lake, Some(SMALL_MEMORY_BYTES), query);
    assert!(rows.len() == 900 && rows == run_query(&lake, None, query).1);
}

#[test]
fn rows_of_many_partitions_spill_instead_of_making_more_files() {
    const PARTITION_COUNT: usize = 50;
    // The larger batch exceeds the limit of spill files.
    for (row_count, files_per_partition) in [(40_000, 1..=1), (400_000, 2..=3)] {
        let columns = parse_columns("id: int, part: int, label: string, tags: array<int>");
        let mut lake = declare_columns(&TestLake::local(), columns, json!({"silver": {"partition_by": ["part"]}}));
        lake.memory_limit_bytes = Some(SMALL_MEMORY_BYTES);
        lake.execution_options.min_task_bytes = 1 << 30;
        let format_record = |id: usize| {
            let part = id * id / 7 % PARTITION_COUNT;
            format!("{{\"id\":{id},\"part\":{part},\"label\":\"{:0200}\",\"tags\":[{id}]}}\n", id % 90)
        };
        lake.put_source_file("a.jsonl", String::from_iter((0..row_count).map(format_record)));
        lake.run_pipeline();

        let file_count = lake.load_table("silver").list_files().unwrap().len();
        assert!(files_per_partition.contains(&file_count.div_ceil(PARTITION_COUNT)), "{file_count} files");
        let query = format!(
            "SELECT count(*) AS total, count(DISTINCT id) FILTER (WHERE tags[1] = id AND CAST(label AS INT) = id % 90 \
             AND part = CAST(id AS BIGINT) * id / 7 % {PARTITION_COUNT}) AS intact FROM silver"
        );
        assert_eq!(run_query(&lake, None, &query).1, [json!({"total": row_count, "intact": row_count})]);
        assert!(lake.verify_tables().findings.is_empty());
    }
}

#[test]
fn wide_table_keeps_each_value_in_its_column() {
    let create_column = |index| json!({"name": format!("c{index}"), "type": "bigint", "required": "no"});
    let lake = declare_columns(&TestLake::local(), (0..600).map(create_column).collect(), json!({}));
    let records = [json!({"c0": 1, "c255": 2, "c256": 3}), json!({"c0": 4, "c599": 5})];
    lake.put_source_file("a.jsonl", String::from_iter(records.map(|record| format!("{record}\n"))));
    lake.run_pipeline();
    assert_eq!(lake.read_lines("silver", &["c0", "c255", "c256", "c599"]), ["1 2 3 null", "4 null null 5"]);
}
