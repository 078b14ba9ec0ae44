//! SQL gives the exact value or an error, in queries and in a pipeline's expressions.

mod aggregates;

use cupel_common::options::SqlOptions;
use serde_json::json;

use crate::harness::TestLake;
use crate::schema::{declare_columns, parse_columns};

/// Has three rows, with values at both ends of each type's range.
fn create_lake() -> TestLake {
    let schema = "id: int, n: bigint, x: double, amount: decimal(18,2), wide: decimal(38,0), fine: decimal(38,18),
        ts: timestamp, wall: timestamp_ntz, day: date, text: string";
    let lake = declare_columns(&TestLake::local(), parse_columns(schema), json!({}));
    let records = [
        json!({"id": 1, "n": 9007199254740993_i64, "x": 1e20, "amount": "1234567890123456.78", "wide": "9".repeat(38),
            "fine": "0.123456789012345678", "ts": "9999-12-31T23:59:59.999999Z", "wall": "9999-12-31T00:00:00",
            "day": "9999-12-31", "text": "9999-12-31 23:59:59.999999"}),
        json!({"id": 2, "n": 9007199254740992_i64, "x": 1, "amount": "-1234567890123456.79",
            "wide": "18446744073709551617", "fine": "90000000000000000000", "ts": "0001-01-01T00:00:00Z",
            "wall": "0001-01-01T12:00:00", "day": "0001-01-01", "text": "0001-01-01"}),
        json!({"id": 3, "n": 3, "x": 1.005, "amount": "1.01", "wide": "-18446744073709551615", "fine": "1.005",
            "ts": "2026-06-30T10:00:00Z", "wall": "2026-06-28T10:00:00", "day": "2026-06-30",
            "text": "2026-06-30T12:00:00+02:00"}),
    ];
    lake.put_source_file("a.jsonl", String::from_iter(records.map(|record| format!("{record}\n"))));
    lake.run_pipeline();
    lake
}

/// Returns the rows as CSV, separated by `|`.
fn run_query(lake: &TestLake, query: &str) -> String {
    let (stdout, _) = lake.run_cli(&["sql", "pipeline.yaml", query, "--format", "csv"], 0);
    Vec::from_iter(stdout.lines().skip(1)).join("|")
}

/// Each case is an expression, and its values in the rows of silver, separated by `|`.
fn assert_values(lake: &TestLake, cases: &[(&str, &str)]) {
    let select_items = cases.iter().enumerate().map(|(index, (expression, _))| format!("{expression} AS c{index}"));
    let query = format!("SELECT {} FROM silver ORDER BY id", Vec::from_iter(select_items).join(", "));
    let output = run_query(lake, &query);
    for (index, (expression, expected)) in cases.iter().enumerate() {
        let values = Vec::from_iter(output.split('|').map(|row| row.split(',').nth(index).unwrap()));
        assert_eq!(values.join("|"), *expected, "{expression}");
    }
}

fn assert_results(lake: &TestLake, cases: &[(&str, &str)]) {
    for (query, expected) in cases {
        assert_eq!(run_query(lake, query), *expected, "{query}");
    }
}

fn assert_errors(lake: &TestLake, cases: &[(&str, &str)]) {
    for (query, expected) in cases {
        let (_, stderr) = lake.run_cli(&["sql", "pipeline.yaml", query], 2);
        assert!(stderr.contains(expected), "{query}: {stderr}");
    }
}

#[test]
fn join_keeps_rows_after_an_order_preserving_repartition() {
    let mut lake = declare_columns(&TestLake::local(), parse_columns("id: bigint, user_id: bigint"), json!({}));
    let records = (0..600).map(|id| format!("{}\n", json!({"id": id, "user_id": id % 60})));
    lake.put_source_file("a.jsonl", String::from_iter(records));
    lake.run_pipeline();
    lake.execution_options.min_task_bytes = 1;
    let users = "SELECT value FROM generate_series(0, 29) UNION SELECT value FROM generate_series(30, 59)";
    for join in ["JOIN", "FULL JOIN"] {
        let query = format!("SELECT id FROM ({users}) users {join} silver ON value = user_id");
        let (result, rows) = lake.run_query(SqlOptions { query, ..SqlOptions::default() }).unwrap();
        assert_eq!(rows.len(), 600, "{}", result.plan);
    }
}

#[test]
fn overflow_is_an_error() {
    let large = "9223372036854775807 - id";
    let sliding_sum = format!("SELECT sum(DISTINCT {large}) OVER (ORDER BY id ROWS 1 PRECEDING) FROM silver");
    assert_errors(
        &create_lake(),
        &[
            ("SELECT sum(wide) FROM silver", "overflow"),
            ("SELECT sum(DISTINCT wide), count(DISTINCT id) FROM silver", "overflow"),
            ("SELECT sum(fine) FROM silver, unnest([1, 2, 3, 4]) GROUP BY id", "overflow"),
            ("SELECT sum(wide) OVER (ORDER BY id) FROM silver", "overflow"),
            (&sliding_sum, "overflow"),
            ("SELECT sum(ts - TIMESTAMP '0001-01-01 00:00:00') FROM silver, range(40)", "overflow"),
            ("SELECT sum(INTERVAL '2000000 hours') FROM silver", "overflow"),
            ("SELECT wide + 1 FROM silver", "overflow"),
            ("SELECT day + 2000000000 FROM silver", "overflow"),
        ],
    );
}

#[test]
fn literals_beside_decimals_are_exact() {
    let lake = create_lake();
    let very_long_comparison = format!("amount > 1.00{}", "9".repeat(100));
    assert_values(
        &lake,
        &[
            ("amount = 1234567890123456.78", "true|false|false"),
            ("amount = -1234567890123456.79", "false|true|false"),
            ("amount BETWEEN 1234567890123456.771 AND 1234567890123456.781", "true|false|false"),
            ("amount IN (1234567890123456.78, 1.01, 7)", "true|false|true"),
            (&very_long_comparison, "true|false|true"),
            ("amount < 1e300", "true|true|true"),
            ("amount = '1.005'", "false|false|false"),
            ("amount = 1 + 0.01", "false|false|true"),
            ("wide IN (18446744073709551617, -18446744073709551615, 0.5)", "false|true|true"),
            ("wide > fine", "true|false|false"),
            ("fine = x", "false|false|true"),
            ("n = 9007199254740992.0", "false|true|false"),
            ("CASE amount WHEN 1234567890123456.78 THEN 1 ELSE 0 END", "1|0|0"),
            (
                "CASE WHEN id < 3 THEN 1234567890123456.79 ELSE amount END",
                "1234567890123456.79|1234567890123456.79|1.01",
            ),
            ("coalesce(nullif(amount, 1234567890123456.78), 0.5)", "0.50|-1234567890123456.79|1.01"),
            ("least(abs(amount), 1234567890123456.77)", "1234567890123456.77|1234567890123456.77|1.01"),
            ("amount - 1234567890123456.77", "0.01|-2469135780246913.56|-1234567890123455.76"),
            ("CAST(x AS DECIMAL(38,2))", "100000000000000000000.00|1.00|1.01"),
            ("trunc(n)", "9007199254740993|9007199254740992|3"),
        ],
    );
    assert_results(
        &lake,
        &[
            (
                "SELECT CAST(1234567890123456.785 AS DECIMAL(18,2)), 18446744073709551617",
                "1234567890123456.79,18446744073709551617",
            ),
            ("SELECT arrow_typeof(7 / 2.0), 2 * 3.14159265358979323846", "Float64,6.283185307179586"),
            ("SELECT id FROM silver JOIN (VALUES (1234567890123456.78), (7)) t(v) ON amount = v", "1"),
            ("SELECT id FROM silver WHERE amount IN (SELECT 1234567890123456.78 UNION SELECT 1.01) ORDER BY 1", "1|3"),
        ],
    );
}

#[test]
fn dates_work_from_year_1_to_9999() {
    let lake = create_lake();
    assert_values(
        &lake,
        &[
            ("ts <= day", "false|true|false"),
            ("wall = day", "true|false|false"),
            ("ts = text", "true|true|true"),
            ("ts > now() + INTERVAL '100 years'", "true|false|false"),
            ("ts IN ('9999-12-31 23:59:59.999999', DATE '0001-01-01')", "true|true|false"),
            ("ts < TIMESTAMP '9999-01-01 00:00:00'", "false|true|true"),
            ("CAST(text AS TIMESTAMP)", "9999-12-31T23:59:59.999999|0001-01-01T00:00:00|2026-06-30T10:00:00"),
            ("date_trunc('quarter', ts)", "9999-10-01T00:00:00Z|0001-01-01T00:00:00Z|2026-04-01T00:00:00Z"),
            ("date_trunc('week', day)", "9999-12-27T00:00:00|0001-01-01T00:00:00|2026-06-29T00:00:00"),
            ("date_bin('7 days', ts, '0001-01-01')", "9999-12-27T00:00:00Z|0001-01-01T00:00:00Z|2026-06-29T00:00:00Z"),
            ("date_bin('3 months', wall, '0001-01-01')", "9999-10-01T00:00:00|0001-01-01T00:00:00|2026-04-01T00:00:00"),
            ("date_part('year', text)", "9999|1|2026"),
            ("to_timestamp(text) = ts", "true|true|true"),
            (
                "to_timestamp(to_char(ts, '%d/%m/%Y %H'), '%F', '%d/%m/%Y %H') = date_trunc('hour', ts)",
                "true|true|true",
            ),
            ("to_unixtime(text)", "253402300799|-62135596800|1782813600"),
            ("to_date(from_unixtime(to_unixtime(day)))", "9999-12-31|0001-01-01|2026-06-30"),
            ("coalesce(nullif(day, '2026-06-30'), '9999-01-01')", "9999-12-31|0001-01-01|9999-01-01"),
            ("CASE WHEN id = 1 THEN day ELSE wall END", "9999-12-31T00:00:00|0001-01-01T12:00:00|2026-06-28T10:00:00"),
            ("day - 1000000 + 1000000", "9999-12-31|0001-01-01|2026-06-30"),
            ("day + INTERVAL '90 minutes'", "9999-12-31T01:30:00|0001-01-01T01:30:00|2026-06-30T01:30:00"),
            ("day + TIME '10:00:00' = ts", "false|false|true"),
            ("ts - wall > INTERVAL '1 day'", "false|false|true"),
            ("ts - DATE '0001-01-01' > INTERVAL '5000 years'", "true|false|false"),
        ],
    );
    let mixed = "SELECT id, CASE WHEN id = 1 THEN day ELSE ts END AS time FROM silver";
    let correlated = format!("SELECT id FROM ({mixed}) a WHERE EXISTS (SELECT 1 FROM silver b WHERE b.wall = a.time)");
    assert_results(
        &lake,
        &[
            ("SELECT count(*) FROM (SELECT day FROM silver UNION SELECT ts FROM silver)", "5"),
            ("SELECT count(*) FROM (SELECT day FROM silver INTERSECT SELECT ts FROM silver)", "1"),
            ("SELECT a.id FROM silver a JOIN silver b ON a.day = b.wall", "1"),
            ("SELECT id FROM silver WHERE ts IN (SELECT day FROM silver)", "2"),
            (&correlated, "1"),
            (
                "VALUES (DATE '9999-12-31'), (TIMESTAMP '0001-01-01 01:00:00')",
                "9999-12-31T00:00:00|0001-01-01T01:00:00",
            ),
        ],
    );
    for format in ["table", "json"] {
        let (stdout, _) =
            lake.run_cli(&["sql", "pipeline.yaml", "SELECT ts, [wall] FROM silver", "--format", format], 0);
        assert!(stdout.contains("9999-12-31T23:59:59.999999Z") && stdout.contains("0001-01-01T12:00:00"), "{stdout}");
    }
}

#[test]
fn number_casts_to_timestamp_as_seconds() {
    let lake = create_lake();
    assert_values(
        &lake,
        &[
            ("TRY_CAST(x AS TIMESTAMP)", "|1970-01-01T00:00:01|1970-01-01T00:00:01.005"),
            ("TRY_CAST(-amount AS TIMESTAMP)", "||1969-12-31T23:59:58.990"),
            ("CAST(id AS TIMESTAMP(3))", "1970-01-01T00:00:01|1970-01-01T00:00:02|1970-01-01T00:00:03"),
            ("TRY_CAST(n AS DATE)", "||1970-01-04"),
        ],
    );
    let query = "SELECT to_timestamp(1779530407123 / 1000.0), CAST(253402300799.999999 AS TIMESTAMP)";
    assert_results(&lake, &[(query, "2026-05-23T10:00:07.123Z,9999-12-31T23:59:59.999999")]);
    assert_errors(
        &lake,
        &[
            ("SELECT CAST(253402300800 AS TIMESTAMP)", "out of range"),
            ("SELECT to_timestamp(x) FROM silver", "out of range"),
            ("SELECT from_unixtime(n) FROM silver", "out of range"),
            ("SELECT CAST(20260630 AS DATE)", "out of range"),
        ],
    );
}

#[test]
fn error_text_is_never_a_value() {
    let lake = create_lake();
    assert_errors(
        &lake,
        &[
            ("SELECT from_unixtime(id, 'yyyy-MM-dd') FROM silver WHERE false", "to_char(from_unixtime(n)"),
            ("SELECT ts AT TIME ZONE 'Mars' FROM silver", "not a time zone"),
            ("SELECT date_format(ts, 'yyyy-MM') FROM silver", "%Y-%m-%d"),
            ("SELECT to_char(ts, '%Q') FROM silver WHERE false", "not a strftime pattern"),
        ],
    );
    for format in ["table", "csv", "json"] {
        let query = "SELECT [arrow_cast(2000000000, 'Date32')] AS days";
        let (stdout, stderr) = lake.run_cli(&["sql", "pipeline.yaml", query, "--format", format], 2);
        assert!(!stdout.contains("ERROR") && stderr.contains("`days`"), "{stdout}{stderr}");
    }
    let day = json!({"name": "day", "type": "string", "expr": "from_unixtime(id, 'yyyy-MM-dd')"});
    let lake = declare_columns(&TestLake::local(), json!([{"name": "id", "type": "bigint"}, day]), json!({}));
    assert!(lake.run_cli(&["check", "pipeline.yaml"], 2).1.contains("not a time zone"));
}

#[test]
fn rules_derived_columns_fixes_and_backfills_are_exact() {
    let mut declared = parse_columns("id: int, amount: decimal(18,2), seconds: double, valid_to: date, ts: timestamp");
    declared[4]["expr"] = json!("date_trunc('day', CAST(seconds AS TIMESTAMP))");
    let rules = json!({"rules": [
        {"name": "OVER_LIMIT", "check": "amount <= 1234567890123456.78"},
        {"name": "EXPIRED", "check": "ts <= coalesce(valid_to, '9999-12-31') AND ts > now()"},
    ]});
    let lake = declare_columns(&TestLake::local(), declared, rules);
    let records = [json!("1234567890123456.78"), json!("1234567890123456.79"), json!(null)].into_iter().enumerate();
    let lines =
        records.map(|(id, amount)| format!("{}\n", json!({"id": id, "amount": amount, "seconds": 253402300799.5})));
    lake.put_source_file("a.jsonl", String::from_iter(lines));
    assert_eq!(lake.run_pipeline().rows.quarantined, 1);
    lake.replay_dlq(&["amount = 1234567890123456.77"]).unwrap();
    lake.apply_schema(&[], &["amount = -1234567890123456.71"]).unwrap();
    assert_eq!(
        run_query(&lake, "SELECT amount, ts FROM silver ORDER BY id"),
        ["1234567890123456.78", "1234567890123456.77", "-1234567890123456.71"]
            .map(|amount| format!("{amount},9999-12-31T00:00:00Z"))
            .join("|")
    );
}

#[test]
fn intervals_are_ordered_by_length() {
    let lake = create_lake();
    let rows = "(VALUES (1, INTERVAL '1 month'), (2, INTERVAL '48 hours'), (3, INTERVAL '40 days'),
        (4, INTERVAL '1 day'), (5, INTERVAL '2 days'), (6, NULL), (7, INTERVAL '-1 month 29 days')) t(id, span)";
    let cases = [
        ("SELECT id FROM {rows} ORDER BY span, id DESC", "7|4|5|2|1|3|6"),
        ("SELECT id FROM {rows} ORDER BY span DESC NULLS LAST LIMIT 2", "3|1"),
        ("SELECT rank() OVER (ORDER BY span) FROM {rows} ORDER BY id", "5|3|6|2|3|7|1"),
        ("SELECT string_agg(id::TEXT, '' ORDER BY span, id) FROM {rows}", "7425136"),
        ("SELECT DISTINCT ON (id % 2) id FROM {rows} WHERE id < 7 ORDER BY id % 2, span", "4|5"),
        ("SELECT DISTINCT ON (span) id FROM {rows} WHERE id < 5 ORDER BY span", "4|2|1|3"),
        ("SELECT min(span), max(span) FROM {rows} WHERE id < 7", "1 days,40 days"),
        ("SELECT min(span) + DATE '2026-03-01' FROM {rows}", "2026-03-02"),
        ("SELECT max(span) FROM {rows} GROUP BY id % 2 ORDER BY 1", "48 hours|40 days"),
        (
            "SELECT max(span) OVER (ORDER BY id ROWS 1 PRECEDING) FROM {rows} ORDER BY id LIMIT 3",
            "1 mons|1 mons|40 days",
        ),
        ("SELECT greatest(span, INTERVAL '1 day', NULL) FROM {rows} WHERE id = 2", "48 hours"),
        ("SELECT least(span, INTERVAL '1 month') FROM {rows} WHERE id = 3", "1 mons"),
    ];
    for (query, expected) in cases {
        assert_results(&lake, &[(&query.replace("{rows}", rows), expected)]);
    }
    assert_errors(&lake, &[("SELECT array_max([INTERVAL '1 day', INTERVAL '48 hours'])", "ordered by length")]);
}

#[test]
fn nan_is_greater_than_every_number_and_equals_itself() {
    let lake = create_lake();
    assert_values(
        &lake,
        &[
            ("0.0 / 0.0 > x", "true|true|true"),
            ("(x - 1) / (x - 1) > 1e300", "false|true|false"),
            ("-((x - 1) / (x - 1)) = 'NaN'::DOUBLE", "false|true|false"),
            ("ln(-x) = '-NaN'::DOUBLE", "true|true|true"),
            ("(x * 0)::FLOAT / 0::FLOAT > 1::FLOAT", "true|true|true"),
            ("least(x * 0 / 0, 5)", "5.0|5.0|5.0"),
            ("sum((id - 1.5) / 0) OVER (ORDER BY id) > 0", "false|true|true"),
        ],
    );
    assert_results(
        &lake,
        &[
            ("SELECT id FROM silver ORDER BY (x - 1) / (x - 1), id", "1|3|2"),
            ("SELECT min((x - 1) / (x - 1)), max((x - 1) / (x - 1)) FROM silver", "1.0,NaN"),
            ("SELECT sum((id - 1.5) / 0) > 0 FROM silver", "true"),
            ("SELECT count(*) FROM (SELECT value * 0.0 / 0.0 FROM range(3) UNION SELECT 'NaN'::DOUBLE)", "1"),
        ],
    );
}

#[test]
fn stored_negative_nan_is_greater_than_every_number() {
    let lake = declare_columns(&TestLake::local(), parse_columns("id: int, x: double"), json!({}));
    lake.put_source_file("a.jsonl", "{\"id\": 1, \"x\": \"-NaN\"}\n{\"id\": 2, \"x\": 5}\n");
    lake.run_pipeline();
    assert_eq!(run_query(&lake, "SELECT id FROM silver WHERE x > 1 ORDER BY x"), "2|1");
}

#[test]
fn shifts_are_exact_or_fail() {
    let lake = create_lake();
    assert_values(
        &lake,
        &[
            ("id << 60", "1152921504606846976|2305843009213693952|3458764513820540928"),
            ("-1 << (60 + id)", "-2305843009213693952|-4611686018427387904|-9223372036854775808"),
            ("-8 >> id", "-4|-2|-1"),
            ("id << NULL", "||"),
        ],
    );
    assert_errors(
        &lake,
        &[
            ("SELECT 1 << 63", "1 << 63 is out of range"),
            ("SELECT n << 10 FROM silver", "overflow"),
            ("SELECT id << 30::INT FROM silver", "out of range for Int32"),
            ("SELECT id << 64 FROM silver", "from 0 to 63"),
            ("SELECT id << -1 FROM silver", "from 0 to 63"),
            ("SELECT id >> 64 FROM silver", "from 0 to 63"),
        ],
    );
}

#[test]
fn result_of_decimals_and_doubles_is_an_exact_double() {
    let lake = create_lake();
    assert_values(
        &lake,
        &[
            ("CASE WHEN id = 3 THEN amount ELSE 1 / x END", "1e-20|1.0|1.01"),
            ("coalesce(CASE WHEN id = 3 THEN amount END, x)", "1e20|1.0|1.01"),
            ("coalesce(CASE WHEN id = 3 THEN amount END, CASE WHEN id = 2 THEN 7 ELSE 1 / x END)", "1e-20|7.0|1.01"),
            ("least(0.5::DECIMAL(38,18), 1 / x)", "1e-20|0.5|0.5"),
        ],
    );
    let amount = "SELECT amount FROM silver WHERE id = 3";
    assert_results(
        &lake,
        &[
            (&format!("{amount} UNION ALL SELECT 1 / x FROM silver WHERE id = 1 ORDER BY 1"), "1e-20|1.01"),
            (&format!("SELECT 7 UNION SELECT 1e-20::DOUBLE UNION {amount} ORDER BY 1"), "1e-20|1.01|7.0"),
            ("VALUES (1.005::DECIMAL(18,2)), (1e-20::DOUBLE), (NULL), (7)", "1.01|1e-20|\"\"|7.0"),
            ("VALUES (1e-20), (1.005::DECIMAL(18,2))", "0.00000000000000000001|1.01000000000000000000"),
            ("VALUES (1.005::DECIMAL(18,2)), (2)", "1.01|2.00"),
        ],
    );
    assert_errors(
        &lake,
        &[
            ("SELECT coalesce(amount, x) FROM silver", "would be rounded"),
            ("SELECT x FROM silver UNION SELECT fine FROM silver", "would be rounded"),
            ("VALUES (1234567890123456.78::DECIMAL(18,2)), (1::DOUBLE)", "would be rounded"),
        ],
    );
}

#[test]
fn rules_and_derived_columns_handle_nans_shifts_intervals_and_mixed_numbers() {
    let mut declared = parse_columns("id: int, x: double, bits: bigint, amount: decimal(18,2), mixed: double");
    declared[4]["expr"] = json!("coalesce(amount, x)");
    let rules = json!({"rules": [
        {"name": "RATIO", "check": "x / x <= 1"},
        {"name": "LIMIT", "check": "x < 100"},
        {"name": "SHIFT", "check": "bits << 62 <> 1"},
        {"name": "SPAN", "check": "greatest(INTERVAL '1 day', INTERVAL '48 hours') > INTERVAL '1 day'"},
    ]});
    let lake = declare_columns(&TestLake::local(), declared, rules);
    let records = [
        json!({"id": 1, "x": 1e-20, "bits": 1}),
        json!({"id": 2, "x": 1, "bits": 1, "amount": "1.01"}),
        json!({"id": 3, "x": 0, "bits": 1}),
        json!({"id": 4, "x": "-NaN", "bits": 1}),
        json!({"id": 5, "x": 1, "bits": 4}),
        json!({"id": 6, "x": 1, "bits": 1, "amount": "1234567890123456.78"}),
    ];
    lake.put_source_file("a.jsonl", String::from_iter(records.map(|record| format!("{record}\n"))));
    assert_eq!(lake.run_pipeline().rows.quarantined, 4);
    assert_eq!(run_query(&lake, "SELECT id, mixed FROM silver ORDER BY id"), "1,1e-20|2,1.01");
}
