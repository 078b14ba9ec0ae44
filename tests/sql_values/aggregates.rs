//! Aggregate and window functions give the exact value or an error.

use super::{assert_results, assert_values, create_lake, run_query};

#[test]
fn sums_are_exact_where_only_a_partial_sum_overflows() {
    let lake = create_lake();
    assert_results(
        &lake,
        &[
            (
                "SELECT sum(wide * sign) FROM silver, (VALUES (1), (1), (1), (-1), (-1)) t(sign) WHERE id = 1",
                &"9".repeat(38),
            ),
            (
                "SELECT avg(ts - TIMESTAMP '0001-01-01 00:00:00') FROM silver, range(40) WHERE id = 1",
                "PT315537897599.999999S",
            ),
            ("SELECT sum(INTERVAL '1 day') FROM silver GROUP BY id % 2 ORDER BY 1", "1 days|2 days"),
            ("SELECT (SELECT sum(amount) FROM silver b WHERE b.id = a.id) FROM silver a WHERE id = 3", "1.01"),
        ],
    );
    assert_values(
        &lake,
        &[
            (
                "sum(DISTINCT amount) OVER (ORDER BY id ROWS 1 PRECEDING)",
                "1234567890123456.78|-0.01|-1234567890123455.78",
            ),
            ("sum(DISTINCT id / 2) OVER (ORDER BY id ROWS 1 PRECEDING)", "0|1|1"),
            ("sum(x) OVER (ORDER BY id ROWS 1 PRECEDING)", "1e20|1e20|2.005"),
            ("avg(x) OVER (ORDER BY id ROWS 1 PRECEDING)", "1e20|5e19|1.0025"),
            ("var_pop(floor(x) * id) OVER (ORDER BY id ROWS 1 PRECEDING) = 0.25", "false|false|true"),
            ("stddev(floor(x)) OVER (ORDER BY id ROWS 1 PRECEDING) = 0", "|false|true"),
        ],
    );
}

#[test]
fn average_of_wide_decimal_is_stored_as_decimal() {
    let lake = create_lake();
    lake.run_cli(&["sql", "pipeline.yaml", "SELECT avg(fine) AS mean FROM silver WHERE id = 3", "--into", "gold"], 0);
    assert_eq!(lake.load_table("gold").require_descriptor().unwrap().fields[0].ty.to_string(), "decimal(38,22)");
}

#[test]
fn sliding_statistics_equal_those_of_the_frame_alone() {
    let lake = create_lake();
    let rows = "(VALUES (1, 1e20, -1e18), (2, 1.0, 4.0), (3, NULL, 9.0), (4, 2.0, 7.0), (5, 4.0, 5.0), (6, 4.0, 5.0),
        (7, 4.0, NULL), (8, NULL, NULL), (9, 1.0, NULL)) t(id, y, x)";
    let regressions = ["slope", "intercept", "r2", "avgx", "avgy", "sxx", "syy", "sxy", "count"];
    let mut functions = Vec::from(regressions.map(|name| format!("regr_{name}")));
    functions.extend(["corr", "covar_samp", "covar_pop"].map(String::from));
    let format_calls = |suffix: &str| {
        let format_call = |function: &String| format!("round({function}(y, x) {suffix}, 9) + 0.0 AS {function}");
        Vec::from_iter(functions.iter().map(format_call)).join(", ")
    };
    let windows = format!("SELECT id, {} FROM {rows}", format_calls("OVER (ORDER BY id ROWS 2 PRECEDING)"));
    let frames = format!("{rows} JOIN generate_series(4, 9) ON id BETWEEN value - 2 AND value");
    assert_eq!(
        run_query(&lake, &format!("SELECT * FROM ({windows}) WHERE id >= 4 ORDER BY id")),
        run_query(&lake, &format!("SELECT value, {} FROM {frames} GROUP BY value ORDER BY value", format_calls("")))
    );
}

#[test]
fn running_totals_in_opposite_orders_lose_no_digits() {
    assert_values(
        &create_lake(),
        &[
            ("sum(floor(x)) OVER (ORDER BY id)", "1e20|1e20|1e20"),
            ("sum(floor(x)) OVER (ORDER BY id DESC)", "1e20|2.0|1.0"),
            ("sum(floor(x)) OVER (ORDER BY 0 - id)", "1e20|2.0|1.0"),
            ("sum(floor(x)) OVER (ORDER BY 0 - id DESC)", "1e20|1e20|1e20"),
        ],
    );
}

#[test]
fn grouped_distinct_counts_skip_nulls_and_filtered_rows() {
    let counts = "count(DISTINCT value % 1000), count(DISTINCT nullif(id, 1)), count(DISTINCT n) FILTER (WHERE id > 2)";
    let rows = "silver, range(5000)";
    assert_results(
        &create_lake(),
        &[
            (&format!("SELECT {counts} FROM {rows} GROUP BY id % 2 ORDER BY 3"), "1000,1,0|1000,1,1"),
            (&format!("SELECT {counts} FROM {rows} GROUP BY ROLLUP (id) ORDER BY 2 DESC LIMIT 1"), "1000,2,1"),
            (&format!("SELECT {counts} FROM {rows} WHERE id > 3"), "0,0,0"),
            // With this many groups, DataFusion skips the partial aggregation.
            (
                "SELECT sum(a), sum(b) FROM (SELECT count(DISTINCT value) a, count(DISTINCT value % 2) b
                FROM range(600000) GROUP BY value % 299999)",
                "600000,599998",
            ),
        ],
    );
}
