//! Generated queries give the rows that single-process DataFusion gives, embedded and on two executors.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use arrow::json::ArrayWriter;
use datafusion::prelude::{SessionConfig, SessionContext};
use rand::prelude::*;
use serde_json::{Map, Value, json};

use crate::harness::{RUNTIME, TestLake, declare_columns, parse_columns};

const QUERY_COUNT: u64 = 24;
const TABLES: [(&str, i64); 3] = [("large", 1500), ("medium", 400), ("small", 30)];
const FILES_PER_TABLE: usize = 3;

/// Returns rows with a unique `id`, and with repeated values and nulls in `k` and `s`.
fn generate_table(rng: &mut StdRng, row_count: i64) -> RecordBatch {
    let mut generate_values =
        |end: i64| Vec::from_iter((0..row_count).map(|_| (!rng.random_bool(0.05)).then(|| rng.random_range(0..end))));
    let numbers = Int64Array::from(generate_values(200));
    let texts = StringArray::from_iter(generate_values(4).into_iter().map(|value| Some(format!("s{}", value?))));
    let columns: [(&str, ArrayRef); 3] = [
        ("id", Arc::new(Int64Array::from_iter_values(0..row_count))),
        ("k", Arc::new(numbers)),
        ("s", Arc::new(texts)),
    ];
    RecordBatch::try_from_iter(columns).unwrap()
}

fn convert_to_json(batches: &[RecordBatch]) -> Vec<Map<String, Value>> {
    let mut writer = ArrayWriter::new(Vec::new());
    writer.write_batches(&Vec::from_iter(batches)).unwrap();
    writer.finish().unwrap();
    serde_json::from_slice(&writer.into_inner()).unwrap()
}

fn write_table(lake: &TestLake, name: &str, batch: &RecordBatch) {
    let overrides = json!({"source": {"path": format!("bronze/{name}")}, "silver": {"path": name}});
    let lake = declare_columns(lake, parse_columns("id: bigint, k: bigint, s: string"), overrides);
    let rows = convert_to_json(std::slice::from_ref(batch));
    for (file_index, chunk) in rows.chunks(rows.len() / FILES_PER_TABLE + 1).enumerate() {
        let lines = String::from_iter(chunk.iter().map(|row| format!("{}\n", json!(row))));
        lake.put_source_file(&format!("{name}/{file_index}.jsonl"), lines);
        lake.run_pipeline();
    }
}

fn choose<'a>(rng: &mut StdRng, options: &[&'a str]) -> &'a str {
    options.choose(rng).unwrap()
}

/// Returns a query with the columns `id`, `k` and `s`, whose operators nest `depth` deep.
fn generate_query(rng: &mut StdRng, depth: u32) -> String {
    if depth == 0 {
        let table = TABLES.choose(rng).unwrap().0;
        let filter =
            choose(rng, &["true", "k < 120", "s <> 's1'", "id % 3 = 0 OR k IS NULL", "k IN (3, 50, 77) OR id > 9"]);
        return format!("SELECT id, k, s FROM {table} WHERE {filter}");
    }
    let left = generate_query(rng, depth - 1);
    let right_depth = rng.random_range(0..depth);
    let right = generate_query(rng, right_depth);
    let condition = choose(rng, &["a.id = b.k", "a.k = b.id AND a.s = b.s", "a.k = b.id AND a.id > b.k"]);
    match rng.random_range(0..12) {
        0..3 => {
            let join_type = choose(rng, &["INNER", "LEFT", "RIGHT", "FULL"]);
            format!(
                "SELECT a.id, b.k, coalesce(a.s, b.s) AS s FROM ({left}) a {join_type} JOIN ({right}) b ON {condition}"
            )
        }
        3 => {
            let operator = choose(rng, &["EXISTS", "NOT EXISTS"]);
            format!("SELECT * FROM ({left}) a WHERE {operator} (SELECT 1 FROM ({right}) b WHERE {condition})")
        }
        4 => {
            let operator = choose(rng, &["IN", "NOT IN"]);
            format!("SELECT * FROM ({left}) a WHERE k {operator} (SELECT id FROM ({right}) b WHERE id < 90)")
        }
        5 => format!("({left}) {} ({right})", choose(rng, &["UNION ALL", "UNION", "INTERSECT", "EXCEPT"])),
        6 => {
            let aggregate = choose(rng, &["sum(id)", "count(DISTINCT id)", "max(id)", "count(*)"]);
            format!("SELECT {aggregate} AS id, k, s FROM ({left}) a GROUP BY k, s")
        }
        7 => format!("SELECT count(*) OVER (PARTITION BY s ORDER BY id) AS id, k, s FROM ({left}) a"),
        8 => format!("SELECT * FROM ({left}) a ORDER BY id, k, s LIMIT 40"),
        9 => {
            let join_type = choose(rng, &["INNER", "LEFT", "FULL"]);
            let few_rows = format!("SELECT * FROM ({right}) c ORDER BY k, id, s LIMIT 3");
            format!("SELECT a.id, b.k, a.s FROM ({left}) a {join_type} JOIN ({few_rows}) b ON a.k < b.id")
        }
        // The count does not depend on which rows the limit takes, unless tasks take different ones.
        10 => format!(
            "SELECT count(DISTINCT b.id) AS id, a.k, a.s FROM ({left}) a, (SELECT id FROM large LIMIT 4) b GROUP BY a.k, a.s"
        ),
        _ => format!("SELECT * FROM ({left}) a ORDER BY k DESC, id, s LIMIT 300 OFFSET 7"),
    }
}

fn sort_rows(rows: Vec<Map<String, Value>>) -> Vec<String> {
    let format_row = |row: &Map<String, Value>| json!(["id", "k", "s"].map(|name| row.get(name))).to_string();
    let mut lines = Vec::from_iter(rows.iter().map(format_row));
    lines.sort();
    lines
}

#[test]
fn generated_queries_match_single_process_datafusion() {
    let lake = TestLake::local();
    let oracle = SessionContext::new_with_config(SessionConfig::new().with_target_partitions(1));
    let mut table_args = Vec::new();
    for (seed, (name, row_count)) in (0..).zip(TABLES) {
        let batch = generate_table(&mut StdRng::seed_from_u64(seed), row_count);
        write_table(&lake, name, &batch);
        oracle.register_batch(name, batch).unwrap();
        table_args.push(format!("--table={name}={name}"));
    }
    let scheduler = lake.spawn_cli(&["scheduler", "--listen", "127.0.0.1:0"]);
    let address = scheduler.wait_for_log("listens on");
    let executors = [(); 2].map(|()| lake.spawn_cli(&["executor", "--scheduler", &address, "--cores", "1"]));
    for _ in &executors {
        scheduler.wait_for_log("an executor joined");
    }

    let mut non_empty_count = 0;
    let query_count = std::env::var("CUPEL_TEST_QUERIES").map_or(QUERY_COUNT, |count| count.parse().unwrap());
    for seed in 0..query_count {
        let query = generate_query(&mut StdRng::seed_from_u64(seed), 2);
        let batches = RUNTIME.block_on(async { oracle.sql(&query).await?.collect().await }).unwrap();
        let expected = sort_rows(convert_to_json(&batches));
        non_empty_count += u64::from(!expected.is_empty());
        for cluster_args in [["--cores", "2"], ["--cluster", &address]] {
            let mut args = vec!["sql", "pipeline.yaml", &query, "--json"];
            args.extend(table_args.iter().map(String::as_str).chain(cluster_args));
            let actual = sort_rows(serde_json::from_str(&lake.run_cli(&args, 0).0).unwrap());
            assert!(actual == expected, "{} rows, expected {}: {args:?}", actual.len(), expected.len());
        }
    }
    assert!(non_empty_count > query_count / 2, "only {non_empty_count} queries have rows");
}
