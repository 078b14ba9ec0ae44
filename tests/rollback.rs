//! `cupel rollback`, `cupel history` and time travel.

use cupel_common::options::RunOptions;

use crate::harness::{TestLake, create_run_options, format_events};

fn run_with_id(lake: &TestLake, run_id: &str) {
    lake.put_source_file(&format!("{run_id}.jsonl"), format_events([run_id]));
    lake.try_run_pipeline(RunOptions { run_id: Some(run_id.to_owned()), ..create_run_options() }).unwrap();
}

#[test]
fn rollback_needs_force_if_the_input_is_gone() {
    let lake = TestLake::local();
    for run_id in ["first", "second", "third"] {
        run_with_id(&lake, run_id);
    }
    lake.storage.delete_file(&lake.resolve_url("bronze/second.jsonl")).unwrap();
    let args = ["rollback", "pipeline.yaml", "--run-id", "second"];
    assert!(lake.run_cli(&args, 2).1.contains("second.jsonl no longer exists"));
    assert!(lake.run_cli(&[&args[..], &["--force"]].concat(), 0).0.contains("2 runs (second, third)"));
    assert_eq!(lake.read_lines("silver", &["id"]), ["first"]);
    lake.run_pipeline();
    assert_eq!(lake.read_lines("silver", &["id"]), ["first", "third"]);
}

#[test]
fn history_lists_the_versions_that_time_travel_reads() {
    let lake = TestLake::local();
    run_with_id(&lake, "first");
    run_with_id(&lake, "second");
    lake.roll_back_run("first").unwrap();
    let (history, _) = lake.run_cli(&["history", "pipeline.yaml"], 0);
    let operations = Vec::from_iter(history.lines().skip(1).map(|line| line.rsplit_once(':').unwrap().1[2..].trim()));
    assert_eq!(operations, ["rollback of first", "run second  1 written", "run first  1 written"]);

    let query_count = |options: [&str; 2], exit_code| {
        let args = ["sql", "pipeline.yaml", "SELECT count(*) AS n FROM silver", "--format", "csv"];
        lake.run_cli(&[&args[..], &options].concat(), exit_code).0.lines().nth(1).map(str::to_owned)
    };
    assert_eq!(query_count(["--version", "1"], 0).as_deref(), Some("2"));
    assert_eq!(query_count(["--as-of", "2999-01-01"], 0).as_deref(), Some("0"));
    assert_eq!(query_count(["--version", "9"], 2), None);
    assert_eq!(query_count(["--as-of", "2001-01-01"], 2), None);
}

#[test]
fn only_the_last_hundred_transactions_keep_their_state_and_can_be_undone() {
    let lake = TestLake::in_memory();
    for index in 0..103 {
        run_with_id(&lake, &index.to_string());
    }
    assert_eq!(lake.list_files("silver/_cupel/state").iter().filter(|name| name.ends_with(".json")).count(), 101);
    assert!(lake.roll_back_run("2").unwrap_err().message.contains("last 100 transactions"));
    assert_eq!(lake.roll_back_run("3").unwrap().runs_undone.len(), 100);
    assert_eq!(lake.run_pipeline().rows.written, 100);
}
