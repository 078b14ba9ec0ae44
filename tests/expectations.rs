//! Drop rules, lookups, sensitive columns, data alerts, and the selection of dead letters.

use std::fs;

use cupel_common::config::SourceFormat;
use cupel_common::options::{RunOptions, SqlOptions};
use cupel_common::summary::{AlertLevel, DataAlertKind, RunSummary};
use serde_json::{Value, json};

use crate::harness::{TestLake, create_run_options, declare_columns, format_event, format_events, parse_columns};

const EMAIL: &str = "private@example.com";

fn format_lines(records: Value) -> String {
    records.as_array().unwrap().iter().map(|record| format!("{record}\n")).collect()
}

fn run_on_day(lake: &TestLake, day: u32) -> RunSummary {
    let date = format!("2026-06-{day:02}").parse().unwrap();
    lake.try_run_pipeline(RunOptions { date, ..create_run_options() }).unwrap()
}

fn list_alert_kinds(summary: &RunSummary) -> Vec<DataAlertKind> {
    summary.data_alerts.iter().map(|alert| alert.kind).collect()
}

#[test]
fn drop_rule_excludes_a_record_unless_its_input_failed_a_cast() {
    let rules = json!([
        {"name": "FATAL", "check": "id <> 2", "action": "fail"},
        {"name": "INTERNAL", "check": "n IS NOT NULL AND 10 / n > 0", "action": "drop"},
    ]);
    let lake = declare_columns(&TestLake::local(), parse_columns("id: int, n: int, m: int"), json!({"rules": rules}));
    let records =
        json!([{"id": 1, "n": 1}, {"id": 2, "n": -1, "m": "x"}, {"id": 3, "n": "x"}, {"id": 4, "n": 0}, {"n": -1}]);
    lake.put_source_file("a.jsonl", format_lines(records) + "oops\n");
    let rows = lake.run_pipeline().rows;
    assert_eq!([rows.written, rows.filtered, rows.quarantined], [1, 2, 3]);
    assert_eq!(lake.read_lines("silver_runs", &["filtered_records"]), ["2"]);
    assert!(lake.verify_tables().findings.is_empty());
    let counts = lake.replay_dlq(&["n = -1"]).unwrap();
    assert_eq!([counts.replayed, counts.filtered, counts.written, counts.still_invalid], [2, 2, 0, 1]);
}

/// Returns a lake with the lookup table `customers`, and one record for each `customer` in 10, 20, 30 and null.
fn create_lookup_lake(check: &str) -> TestLake {
    let lake = TestLake::local();
    let customers = json!([{"id": 10, "country": "NO", "active": true}, {"id": 20, "country": "SE", "active": false}, {"country": "DK"}]);
    lake.put_source_file("customers.jsonl", format_lines(customers));
    lake.land_files(SourceFormat::Jsonl).unwrap();
    let orders = json!([{"id": 1, "customer": 10, "country": "NO"}, {"id": 2, "customer": 20, "country": "NO"}, {"id": 3, "customer": 30}, {"id": 4}]);
    lake.put_source_file("orders.jsonl", format_lines(orders));
    let overrides = json!({
        "source": {"path": "bronze/orders.jsonl"},
        "lookups": {"customers": "landed"},
        "rules": [{"name": "UNKNOWN", "check": check}],
    });
    declare_columns(&lake, parse_columns("id: int, customer: int, country: string"), overrides)
}

#[test]
fn lookup_rules_follow_the_null_semantics_of_sql() {
    for (check, expected_ids) in [
        ("customer IN (SELECT id FROM customers WHERE id IS NOT NULL)", "1 2 4"),
        ("customer IN (SELECT id FROM customers)", "1 2 3 4"),
        ("customer NOT IN (SELECT DISTINCT c.id FROM Customers AS c WHERE active)", "2 3 4"),
        ("customer IN (SELECT id FROM customers WHERE country = 'XX')", ""),
        ("customer * 1.0::DECIMAL(3,1) IN (SELECT id FROM customers WHERE active) OR id = 3", "1 3 4"),
        ("EXISTS (SELECT 1 FROM customers c WHERE c.id = customer AND silver.country = c.country)", "1"),
        ("NOT EXISTS (SELECT * FROM customers WHERE id = customer AND NOT active) AND id < 4", "1 3"),
    ] {
        let lake = create_lookup_lake(check);
        lake.run_pipeline();
        assert_eq!(lake.read_lines("silver", &["id"]).join(" "), expected_ids, "{check}");
    }
}

#[test]
fn unsupported_subquery_is_refused() {
    let lake = create_lookup_lake("true");
    for (check, expected) in [
        ("customer IN (SELECT id FROM customer)", "did you mean `customers`"),
        ("customer IN (SELECT id FROM customers LIMIT 1)", "must have the form"),
        ("customer IN (SELECT country FROM customers)", "CAST one of them"),
        ("customer = (SELECT max(id) FROM customers)", "must have the form"),
        ("EXISTS (SELECT count(*) FROM customers WHERE id = customer)", "must have the form"),
        ("EXISTS (SELECT 1 FROM customers c WHERE c.id = id)", "silver.a"),
        ("EXISTS (SELECT 1 FROM customers WHERE id > customer)", "only by `=`"),
    ] {
        let mut config = lake.config_overrides.clone();
        config["rules"][0]["check"] = check.into();
        let error = lake.with_config(config).try_run_pipeline(create_run_options()).unwrap_err();
        assert!(error.exit_code() == 2 && error.message.contains(expected), "{check}: {error}");
    }
}

#[test]
fn replay_sees_the_current_lookup_table() {
    let lake = create_lookup_lake("EXISTS (SELECT 1 FROM customers WHERE id = customer)");
    lake.run_pipeline();
    assert!(lake.read_lines("silver_dlq", &["error_details"])[0].ends_with("but customer is 30"));
    fs::remove_file(lake.resolve_path("bronze/orders.jsonl")).unwrap();
    lake.put_source_file("more.jsonl", "{\"id\": 30}\n");
    lake.land_files(SourceFormat::Jsonl).unwrap();
    assert_eq!(lake.replay_dlq(&[]).unwrap().written, 1);
}

#[test]
fn sensitive_value_is_masked_in_every_output() {
    let columns = json!([
        {"name": "id", "type": "int"},
        {"name": "note", "type": "string"},
        {"name": "user", "type": "struct<email: string>"},
        {"name": "email", "type": "string", "from": "user.email", "sensitive": true},
        {"name": "phone", "type": "bigint", "sensitive": true},
        {"name": "login", "type": "string", "expr": "lower(email)"},
    ]);
    let rules = json!([{"name": "SHORT", "check": "length(login) < 5 OR id IS NULL"}]);
    let lake = declare_columns(&TestLake::local(), columns, json!({"rules": rules}));
    let records = json!([
        {"id": 1, "user": {"email": EMAIL}, "note": format!("from {EMAIL}")},
        {"id": 2, "phone": EMAIL, "note": "visible"},
        {"id": "x", "emial": EMAIL},
    ]);
    lake.put_source_file("a.jsonl", format_lines(records) + &format!("{{\"email\": \"{EMAIL}\n"));
    let replay = ["dlq", "replay", "pipeline.yaml", "--dry-run"];
    let commands: [&[&str]; 6] = [
        &["run", "pipeline.yaml"],
        &["dlq", "show", "pipeline.yaml"],
        &["dlq", "show", "pipeline.yaml", "--json"],
        &replay,
        &[&replay[..], &["--fix", "login = 'a'", "--fix", "id = 7"]].concat(),
        &["report", "pipeline.yaml"],
    ];
    let outputs = commands.map(|args| <[String; 2]>::from(lake.run_cli(args, 0)).concat());
    assert!(outputs[1].contains("visible") && outputs[1].contains("id is \"x\""), "{}", outputs[1]);
    for output in outputs.iter().chain([&fs::read_to_string(lake.resolve_path("report.html")).unwrap()]) {
        assert!(!output.contains(EMAIL), "{output}");
    }
    assert!(lake.run_cli(&["dlq", "show", "pipeline.yaml", "--reveal"], 0).0.contains(EMAIL));
}

#[test]
fn sensitive_value_is_masked_where_a_command_cites_a_stored_row() {
    let declare = |key: &str, added_columns: Value| {
        let mut columns =
            json!([{"name": "id", "type": "int"}, {"name": "email", "type": "string", "sensitive": true}]);
        columns.as_array_mut().unwrap().extend_from_slice(added_columns.as_array().unwrap());
        let is_added = added_columns[0]["name"] == "note";
        let rules =
            if is_added { json!([{"name": "SHORT", "check": "length(note) < 5 OR email = ''"}]) } else { json!([]) };
        json!({"columns": columns, "dedup": {"key": [key]}, "rules": rules})
    };
    let lake = declare_columns(&TestLake::local(), parse_columns("id: int"), declare("id", json!([])));
    let records = json!([{"id": 1, "email": EMAIL, "phone": EMAIL}, {"id": 2, "email": EMAIL}, {"email": EMAIL}]);
    lake.put_source_file("a.jsonl", format_lines(records));
    lake.run_pipeline();
    let apply = |backfill| vec!["schema", "apply", "pipeline.yaml", "--backfill", backfill];
    let add_column = |name: &str, ty: &str| json!([{"name": name, "type": ty, "sensitive": name == "phone"}]);
    for (config, args, exit_code, expected) in [
        (declare("email", json!([])), vec!["verify", "pipeline.yaml"], 3, "email = ***"),
        (
            declare("id", json!([])),
            vec!["dlq", "replay", "pipeline.yaml", "--dry-run", "--fix", "id = email"],
            0,
            "CAST_ID",
        ),
        (declare("id", add_column("note", "string")), apply("note=email"), 2, "note = ***"),
        (declare("id", add_column("n", "int")), apply("n=email"), 2, "a sensitive value"),
        (declare("id", add_column("n", "int")), apply("n=CAST(email AS INT)"), 2, "a sensitive value"),
        (declare("id", add_column("phone", "int")), apply("phone"), 0, "a sensitive value"),
    ] {
        let lake = declare_columns(&lake, parse_columns("id: int"), config);
        let output = <[String; 2]>::from(lake.run_cli(&args, exit_code)).concat();
        assert!(output.contains(expected) && !output.contains(EMAIL), "{args:?}: {output}");
    }
}

#[test]
fn sensitive_partition_value_is_masked_where_an_error_names_a_data_file() {
    let columns = json!([{"name": "id", "type": "int"}, {"name": "login", "type": "string", "sensitive": true}]);
    let config = json!({"columns": columns, "silver": {"partition_by": ["login"]}});
    let lake = declare_columns(&TestLake::local(), parse_columns("id: int"), config);
    lake.put_source_file("a.jsonl", format_lines(json!([{"id": 1, "login": "hunter2"}])));
    lake.run_pipeline();
    let data_file = &lake.load_table("silver").list_files().unwrap()[0];
    std::fs::write(lake.resolve_path("silver").join(&data_file.path), "truncated").unwrap();
    for args in [&["verify", "pipeline.yaml"][..], &["sql", "pipeline.yaml", "SELECT id FROM silver"]] {
        let output = <[String; 2]>::from(lake.run_cli(args, 1)).concat();
        assert!(output.contains("/login=***/") && !output.contains("hunter2"), "{args:?}: {output}");
    }
}

#[test]
fn column_that_turns_null_is_a_warning_unless_it_was_sparse() {
    let lake = declare_columns(&TestLake::local(), parse_columns("id: int, amount: int, coupon: int"), json!({}));
    for day in 1..=3 {
        let create_record = |index: u32| json!({"id": 1000 * day + index, "amount": (day < 3).then_some(1)});
        lake.put_source_file(&format!("{day}.jsonl"), format_lines((0..100).map(create_record).collect()));
        let summary = run_on_day(&lake, day);
        let columns = Vec::from_iter(summary.data_alerts.iter().filter_map(|alert| alert.column.as_deref()));
        assert_eq!(columns, if day < 3 { &[][..] } else { &["amount"] });
        assert_eq!(summary.alert == AlertLevel::Warning, day == 3);
    }
}

#[test]
fn date_with_few_records_is_a_warning() {
    let lake = TestLake::local().with_config(json!({"alerts": {"volume_ratio": 0.5}}));
    for (day, record_count, is_low) in
        [(1, 10, false), (2, 10, false), (3, 5, false), (4, 4, true), (4, 2, false), (5, 0, true)]
    {
        if record_count > 0 {
            let ids = (0..record_count).map(|index| format!("{day}-{record_count}-{index}"));
            lake.put_source_file(&format!("{day}-{record_count}.jsonl"), format_events(ids));
        }
        let expected = Vec::from_iter(is_low.then_some(DataAlertKind::Volume));
        assert_eq!(list_alert_kinds(&run_on_day(&lake, day)), expected, "day {day}");
    }
}

#[test]
fn stale_source_is_a_warning_that_is_committed_once() {
    let lake = TestLake::local().with_config(json!({"alerts": {"max_staleness": "1h"}}));
    lake.put_source_file("a.jsonl", format_events(["a"]));
    lake.run_pipeline();
    assert_eq!(lake.run_pipeline().alert, AlertLevel::Ok);
    let lake = lake.with_config(json!({"alerts": {"max_staleness": "1us"}}));
    for _ in 0..2 {
        let summary = lake.run_pipeline();
        assert_eq!(list_alert_kinds(&summary), [DataAlertKind::Staleness]);
        assert_eq!(summary.alert, AlertLevel::Warning);
        assert_eq!(lake.load_table("silver").version(), Some(1));
    }
}

#[test]
fn dlq_commands_change_only_the_selected_records() {
    let lake = TestLake::local();
    for run_id in ["first", "second"] {
        let lines = [-1, -2, -3].map(|n| format_event(format!("{run_id}{n}"), 30, n));
        lake.put_source_file(&format!("{run_id}.jsonl"), lines.concat());
        lake.run_cli(&["run", "pipeline.yaml", "--run-id", run_id], 0);
    }
    let run_command = |args: &[&str]| -> Value {
        let args = [&["dlq", args[0], "pipeline.yaml", "--json"], &args[1..]].concat();
        serde_json::from_str(&lake.run_cli(&args, 0).0).unwrap()
    };
    let condition = "get_json_object(raw_payload, '$.n') = '-2'";
    assert_eq!(run_command(&["summary", "--run-id", "first"])["total"], 3);
    assert_eq!(run_command(&["summary", "--where", condition])["total"], 2);
    assert_eq!(run_command(&["replay", "--run-id", "first", "--where", condition, "--fix", "n = 2"])["written"], 1);
    let shown = run_command(&["show", "--run-id", "second", "--where", "source_offset = 0"]);
    assert_eq!(run_command(&["discard", "--id", shown[0]["dlq_id"].as_str().unwrap()])["discarded"], 1);
    assert_eq!(run_command(&["discard", "--where", "false"])["discarded"], 0);
    assert_eq!(
        lake.read_lines("silver_dlq", &["run_id", "replay_status"]),
        ["first pending", "first pending", "first replayed", "second discarded", "second pending", "second pending"]
    );
    assert!(lake.run_cli(&["dlq", "show", "pipeline.yaml", "--where", "statu = 1"], 2).1.contains("--where"));

    lake.run_cli(&["report", "pipeline.yaml"], 0);
    let report = fs::read_to_string(lake.resolve_path("report.html")).unwrap();
    for expected in ["Recovered by replays</small><b>1<", "<small>second</small>", "<b>6</b></i>", "<b>100.00%</b></i>"]
    {
        assert!(report.contains(expected), "{expected}");
    }
}

#[test]
fn sql_reads_the_audit_table() {
    let lake = TestLake::local().with_config(json!({"dedup": {"audit_path": "duplicates"}}));
    let count_rows = || {
        let options = SqlOptions { query: "SELECT count(id) AS n FROM audit".to_owned(), ..SqlOptions::default() };
        lake.run_query(options).unwrap().1[0]["n"].clone()
    };
    assert_eq!(count_rows(), 0);
    lake.put_source_file("a.jsonl", format_events(["a", "a"]));
    lake.run_pipeline();
    assert_eq!(count_rows(), 1);
}

#[test]
fn summary_keeps_the_advice_after_a_long_value() {
    let lake = TestLake::local();
    lake.put_source_file("a.jsonl", format_lines(json!([{"id": "a", "ts": "x".repeat(500)}])));
    let (stdout, _) = lake.run_cli(&["run", "pipeline.yaml"], 0);
    assert!(stdout.contains("set the column's `format`"), "{stdout}");
}

#[test]
fn value_that_a_spark_expression_derives_from_a_sensitive_one_is_masked() {
    let columns = json!([
        {"name": "id", "type": "bigint"},
        {"name": "name", "type": "string", "sensitive": true},
        {"name": "code", "type": "int", "expr": r"CAST(concat('\'', name, '\'') AS INT)"},
    ]);
    let lake = declare_columns(&TestLake::local(), columns, json!({"dialect": "spark"}));
    lake.put_source_file("a.jsonl", format_lines(json!([{"id": 1, "name": "private"}])));
    let (stdout, _) = lake.run_cli(&["run", "pipeline.yaml"], 0);
    assert!(stdout.contains("CAST_CODE") && !stdout.contains("private"), "{stdout}");
}
