//! The Spark dialect against the results of PySpark in `tests/spark`, and in each place that takes SQL.

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::compute::concat_batches;
use arrow::ipc::reader::StreamReader;
use cupel_common::Result;
use cupel_common::config::Dialect;
use cupel_common::options::SqlOptions;
use cupel_common::schema::{Field, Type};
use cupel_common::summary::QueryResult;
use cupel_engine::Expression;
use cupel_proto::request::Command;
use serde_json::{Value, json};

use crate::harness::TestLake;
use crate::schema::{declare_columns, parse_columns};

const TABLE: &str = include_str!("spark/table.json");
const RESULTS: &str = include_str!("spark/results.jsonl");
const MIN_EXPRESSION_COUNT: usize = 400;
const MIN_SUPPORTED_PERCENT: usize = 95;
/// Java and Rust may round these functions differently in the last bit.
const TRANSCENDENTAL_FUNCTIONS: [&str; 10] =
    ["cbrt", "cos", "exp", "hypot", "ln", "log", "pow", "sin", "tan", "radians"];
const REFUSAL: &str = "is not supported in Spark SQL";

fn create_lake() -> TestLake {
    let table: Value = serde_json::from_str(TABLE).unwrap();
    let mut columns = Vec::from_iter(table["columns"].as_object().unwrap().iter());
    columns.sort_by_key(|(name, _)| *name != "id");
    let columns = columns.into_iter().map(|(name, data_type)| json!({"name": name, "type": data_type})).collect();
    let lake = declare_columns(&TestLake::local(), columns, json!({"dialect": "spark"}));
    let rows = table["rows"].as_array().unwrap();
    lake.put_source_file("a.jsonl", String::from_iter(rows.iter().map(|row| format!("{row}\n"))));
    assert_eq!(lake.run_pipeline().rows.written, rows.len() as u64, "{:?}", lake.read_rows("silver_dlq"));
    lake
}

/// Returns the recorded results that have `key`.
fn list_results(key: &str) -> Vec<Value> {
    let results = RESULTS.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    results.filter(|result| result.get(key).is_some()).collect()
}

fn query_batch(lake: &TestLake, query: &str) -> Result<RecordBatch> {
    let job = lake.create_job(Command::Sql(SqlOptions { query: query.to_owned(), ..SqlOptions::default() }))?;
    let mut batches = Vec::new();
    let mut schema = None;
    lake.submit_job::<QueryResult>(job, |stream| {
        let reader = StreamReader::try_new(stream, None).unwrap();
        schema.get_or_insert(reader.schema());
        batches.extend(reader.map(Result::unwrap));
    })?;
    Ok(concat_batches(&schema.unwrap(), &batches)?)
}

/// Returns the value of the string expression `sql` for each row of `batch`, or `{"error": message}`.
fn evaluate_strings(sql: &str, batch: &RecordBatch) -> Result<Vec<Value>> {
    let schema = batch.schema();
    let fields = schema.fields().iter().map(|field| Field::new(field.name(), Type::from_arrow(field.data_type())));
    let expression = Expression::compile(sql, Dialect::Spark, &Vec::from_iter(fields), chrono::Utc::now())?;
    let mut errors = Vec::new();
    let strings = expression.evaluate(batch, &mut |row, message| errors.push((row, message)))?;
    let mut values = Vec::from_iter(strings.as_string::<i32>().iter().map(Value::from));
    for (row, message) in errors {
        values[row] = json!({"error": message});
    }
    Ok(values)
}

fn is_same_value(sql: &str, actual: &Value, expected: &Value) -> bool {
    let parse_double = |value: &Value| value.as_str()?.parse::<f64>().ok();
    let is_close = parse_double(actual).zip(parse_double(expected)).is_some_and(|(actual, expected)| {
        TRANSCENDENTAL_FUNCTIONS.iter().any(|name| sql.contains(name)) && (actual / expected - 1.0).abs() < 1e-15
    });
    actual == expected || (actual.is_object() && expected.is_object()) || is_close
}

#[derive(Debug)]
enum Outcome {
    Same,
    Refused,
    Different(String),
}

fn compare_expression(result: &Value, batch: &RecordBatch) -> Outcome {
    let sql = result["expression"].as_str().unwrap();
    let expected = result["values"].as_array().unwrap();
    let actual = match evaluate_strings(&format!("CAST({sql} AS STRING)"), batch) {
        Ok(values) => values,
        Err(_) if expected.iter().all(Value::is_object) => return Outcome::Same,
        Err(error) if error.message.contains(REFUSAL) => return Outcome::Refused,
        Err(error) => return Outcome::Different(format!("{sql}: {error}")),
    };
    let is_refusal = |value: &Value| value["error"].as_str().is_some_and(|message| message.contains(REFUSAL));
    let mut pairs = actual.iter().zip(expected);
    if let Some((actual, expected)) =
        pairs.find(|(actual, expected)| !is_refusal(actual) && !is_same_value(sql, actual, expected))
    {
        return Outcome::Different(format!("{sql}: {actual}, but Spark gives {expected}"));
    }
    let actual_type = evaluate_strings(&format!("typeof({sql})"), batch).unwrap().remove(0);
    if actual_type != result["type"] && !result["type"].is_null() {
        return Outcome::Different(format!("{sql}: the type {actual_type}, but Spark gives {}", result["type"]));
    }
    if actual.iter().any(is_refusal) { Outcome::Refused } else { Outcome::Same }
}

#[test]
fn expressions_match_pyspark_in_pipelines_and_queries() {
    let lake = create_lake();
    let batch = query_batch(&lake, "SELECT * FROM silver ORDER BY id").unwrap();
    let results = list_results("expression");
    let mut differences = Vec::new();
    let mut refusals = Vec::new();
    let mut infallible_results = Vec::new();
    for result in &results {
        match compare_expression(result, &batch) {
            Outcome::Different(difference) => differences.push(difference),
            Outcome::Refused => refusals.push(&result["expression"]),
            Outcome::Same if result["values"].as_array().unwrap().iter().any(Value::is_object) => {}
            Outcome::Same => infallible_results.push(result),
        }
    }
    for chunk in infallible_results.chunks(25) {
        differences.extend(compare_in_query(&lake, chunk));
    }
    assert!(differences.is_empty(), "{}\nRefused: {refusals:?}", differences.join("\n"));
    assert!(results.len() >= MIN_EXPRESSION_COUNT);
    assert!(refusals.len() * 100 <= results.len() * (100 - MIN_SUPPORTED_PERCENT), "{refusals:?}");
    println!("{} expressions, refused: {refusals:?}", results.len());
}

/// Runs the expressions of `results` as one query, whose plan is optimized and sent to an executor.
fn compare_in_query(lake: &TestLake, results: &[&Value]) -> Vec<String> {
    let expressions = Vec::from_iter(results.iter().map(|result| result["expression"].as_str().unwrap()));
    let items = expressions.iter().enumerate().map(|(index, sql)| format!("CAST({sql} AS STRING) AS c{index}"));
    let batch = match query_batch(lake, &format!("SELECT {} FROM silver ORDER BY id", Vec::from_iter(items).join(", ")))
    {
        Ok(batch) => batch,
        Err(error) if results.len() == 1 => return vec![format!("in a query, {}: {error}", expressions[0])],
        Err(_) => {
            return results.chunks(results.len().div_ceil(2)).flat_map(|half| compare_in_query(lake, half)).collect();
        }
    };
    let mut differences = Vec::new();
    for ((sql, result), column) in expressions.iter().zip(results).zip(batch.columns()) {
        let actual = Vec::from_iter(column.as_string::<i32>().iter().map(Value::from));
        if !actual.iter().zip(result["values"].as_array().unwrap()).all(|(left, right)| is_same_value(sql, left, right))
        {
            differences.push(format!("in a query, {sql}: {actual:?}"));
        }
    }
    differences
}

/// Returns the columns and the rows of `query` as `record.py` stores them.
fn record_query(lake: &TestLake, query: &str) -> Result<(Value, Value)> {
    let batch = query_batch(lake, query)?;
    let mut columns = Vec::new();
    let mut rows = vec![Vec::new(); batch.num_rows()];
    for (field, values) in batch.schema().fields().iter().zip(batch.columns()) {
        let data_type = Type::from_arrow(values.data_type());
        let column = RecordBatch::try_from_iter_with_nullable([("v", values.clone(), true)])?;
        columns.push(json!([field.name(), data_type.to_string().replace(' ', "")]));
        rows.iter_mut().zip(evaluate_strings("CAST(v AS STRING)", &column)?).for_each(|(row, value)| row.push(value));
    }
    Ok((columns.into(), json!(rows)))
}

#[test]
fn queries_match_pyspark() {
    let lake = create_lake();
    let mut differences = Vec::new();
    for result in list_results("query") {
        let query = result["query"].as_str().unwrap();
        match record_query(&lake, query) {
            Ok((columns, rows)) if columns == result["columns"] && rows == result["rows"] => {}
            Ok((columns, rows)) => differences.push(format!("{columns} {rows}, but Spark gives {result}")),
            Err(error) if result["rows"].is_null() && error.message.contains("out of range") => {}
            Err(error) => differences.push(format!("{query}: {error}")),
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn results_are_recorded_for_every_statement() {
    for (key, text) in
        [("expression", include_str!("spark/expressions.sql")), ("query", include_str!("spark/queries.sql"))]
    {
        let recorded = Vec::from_iter(list_results(key).into_iter().map(|mut result| result[key].take()));
        assert_eq!(recorded, Vec::from_iter(text.lines().filter(|line| !line.starts_with("--"))), "run record.py");
    }
}

#[test]
fn refusal_names_the_construct_and_its_replacement() {
    let lake = create_lake();
    let deep_expression = format!("{}i{}", "nullif(".repeat(20), ", 1)".repeat(20));
    let long_sum = ["i"; 900].join(" + ");
    for (expression, expected) in [
        ("approx_count_distinct(i)", "`approx_count_distinct(int)` is not supported in Spark SQL; use count(DISTINCT"),
        ("to_unixtime(ts)", "the function `to_unixtime(timestamp)` is not supported"),
        ("date_fromat(ts, 'yyyy')", "did you mean `date_format`?"),
        ("year(i)", "`year(int)` is not supported in Spark SQL; it takes (date)"),
        ("date_format(ts, 'YYYY')", "`YYYY` in the pattern 'YYYY'"),
        ("s RLIKE '(?=a)'", "replace the lookahead"),
        ("d > 'soon'", "'soon' is not a valid date"),
        ("`exact add`()", "is not supported"),
        ("s FROM silver UNION SELECT i", "a UNION of string and int"),
        ("* FROM silver PIVOT (count(id) FOR k IN (1)) UNION SELECT 1", "PIVOT is not supported"),
        ("explode(m)", "add AS (key, value)"),
        (&deep_expression, "nested this deeply"),
        (&long_sum, "out of range|overflow"),
    ] {
        let error = query_batch(&lake, &format!("SELECT {expression} FROM silver")).unwrap_err();
        assert!(
            expected.split('|').any(|part| error.message.contains(part) || error.message.to_lowercase().contains(part)),
            "{expected}: {error}"
        );
    }
}

#[test]
fn dialect_governs_rules_columns_fixes_and_backfills() {
    let mut columns = parse_columns("id: int, code: string, n: int");
    let declare = |lake: &TestLake, columns: &Value| {
        let rules = json!([{"name": "BAD_CODE", "check": r#"`code` RLIKE "^\\w-\\d$""#}]);
        declare_columns(lake, columns.clone(), json!({"dialect": "spark", "rules": rules}))
    };
    columns.as_array_mut().unwrap().push(json!({"name": "half", "type": "double", "expr": "n / 2"}));
    let lake = declare(&TestLake::local(), &columns);
    lake.put_source_file(
        "a.jsonl",
        "{\"id\": 1, \"code\": \"a-1\", \"n\": 7}\n{\"id\": 2, \"code\": \"b'2\", \"n\": \"3x\"}\n",
    );
    assert_eq!(lake.run_pipeline().rows.written, 1);
    lake.replay_dlq(&[
        r#"code = replace(raw_value("code"), '\'', "-")"#,
        r"n = regexp_replace(raw_value('n'), '\\D', '')",
    ])
    .unwrap();
    columns.as_array_mut().unwrap().push(json!({"name": "suffix", "type": "string"}));
    let lake = declare(&lake, &columns);
    lake.apply_schema(&[], &["suffix=substring(code, -1)"]).unwrap();
    let rows = query_batch(&lake, "SELECT concat_ws(' ', code, half, suffix) AS line FROM silver ORDER BY id").unwrap();
    assert_eq!(Vec::from_iter(rows["line"].as_string::<i32>().iter().flatten()), ["a-1 3.5 1", "b-2 1.5 2"]);
}

#[test]
fn dialect_change_of_a_computed_key_needs_a_recompute() {
    let columns =
        json!([{"name": "bucket", "type": "string", "expr": "CAST(n / 2 AS STRING)"}, {"name": "n", "type": "int"}]);
    let lake = declare_columns(&TestLake::local(), columns.clone(), json!({}));
    lake.put_source_file("a.jsonl", r#"{"n": 7}"#);
    lake.run_pipeline();
    let lake = declare_columns(&lake, columns, json!({"dialect": "spark"}));
    lake.put_source_file("b.jsonl", r#"{"n": 7}"#);
    assert!(lake.run_cli(&["run", "pipeline.yaml"], 2).1.contains("--recompute bucket"));
    lake.run_cli(&["schema", "apply", "pipeline.yaml", "--recompute", "bucket"], 0);
    assert_eq!(lake.run_pipeline().rows.written, 0);
}

#[test]
fn ddl_types_are_enforced_and_described() {
    let columns = json!([
        {"name": "id", "type": "BIGINT"},
        {"name": "code", "type": "VARCHAR(2) NOT NULL"},
        {"name": "item", "type": "STRUCT<sku STRING, price NUMERIC(5,2)>"},
    ]);
    let lake = declare_columns(&TestLake::local(), columns, json!({"dialect": "spark"}));
    lake.put_source_file("a.jsonl", "{\"id\": 1, \"code\": \"ab\"}\n{\"id\": 2, \"code\": \"abc\"}\n{\"id\": 3}\n");
    assert_eq!(lake.run_pipeline().rows.written, 1);
    let description = query_batch(&lake, "DESCRIBE silver").unwrap();
    let types = Vec::from_iter(description["data_type"].as_string::<i32>().iter().flatten().take(3));
    assert_eq!(types, ["bigint", "string", "struct<sku:string,price:decimal(5,2)>"]);
}

#[test]
fn gold_table_takes_a_wider_result_only_if_its_values_fit() {
    let lake = create_lake();
    let write_gold = |items: &str, exit_code| {
        let query = format!("SELECT {items} FROM silver WHERE id < 5");
        lake.run_cli(&["sql", "pipeline.yaml", &query, "--into", "gold"], exit_code).1
    };
    write_gold("CAST(1 AS DECIMAL(4,2)) AS revenue, 1 AS total", 0);
    write_gold("sum(price) AS revenue, count(*) AS total", 0);
    write_gold("sum(price) * 10 AS revenue, count(*) AS total", 2);
    write_gold("sum(price) AS revenue, count(*) * 3000000000 AS total", 2);
    assert!(write_gold("avg(price) AS revenue, count(*) AS total", 2).contains("decimal(4,2)"));
    assert_eq!(lake.read_lines("gold", &["revenue", "total"]), ["19.94 4"]);
}
