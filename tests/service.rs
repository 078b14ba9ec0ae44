//! A long-running cluster: detached and queued jobs, `--watch`, storage roots and the HTTP port.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::symlink;

use cupel_table::{DataFile, TableCommit};
use serde_json::{Value, json};

use crate::harness::process::Process;
use crate::harness::{TestLake, assert_commits, format_events};

/// Returns the scheduler's process and its gRPC address.
fn start_scheduler(lake: &TestLake, extra_args: &[&str]) -> (Process, String) {
    let process = lake.spawn_cli(&[&["scheduler", "--listen", "127.0.0.1:0"], extra_args].concat());
    let address = process.wait_for_log("listens on");
    (process, address)
}

/// Returns the whole response, with its status line.
pub fn send_get_request(address: &str, path: &str) -> String {
    let mut stream = TcpStream::connect(address).unwrap();
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    response
}

#[test]
fn detached_runs_are_queued_and_can_be_awaited_or_cancelled() {
    let lake = TestLake::local().with_config(json!({"name": "ev\"ents"}));
    let (scheduler, address) = start_scheduler(&lake, &["--http", "127.0.0.1:0"]);
    let scheduler_http = scheduler.wait_for_log("status page listens on");
    let run_json_command = |args: &[&str], expected_exit_code| {
        let (stdout, _) = lake.run_cli(&[args, &["--json", "--cluster", &address]].concat(), expected_exit_code);
        serde_json::from_str::<Value>(&stdout).unwrap()
    };
    lake.put_source_file("a.jsonl", format_events(["a", "b"]) + "top secret\n");
    let job_ids = [(); 3]
        .map(|()| run_json_command(&["run", "pipeline.yaml", "--detach"], 0)["job"].as_str().unwrap().to_owned());
    assert_eq!(run_json_command(&["jobs", "cancel", &job_ids[1]], 0)["state"], "cancelled");
    let states = Value::from_iter(
        run_json_command(&["jobs", "list"], 0).as_array().unwrap().iter().map(|job| job["state"].clone()),
    );
    assert_eq!(states, json!(["running", "cancelled", "queued"]));

    let executor = lake.spawn_cli(&["executor", "--scheduler", &address, "--http", "127.0.0.1:0"]);
    let executor_http = executor.wait_for_log("status page listens on");
    assert_eq!(run_json_command(&["jobs", "status", &job_ids[2], "--wait"], 0)["summary"]["status"], "nothing_new");
    assert_eq!(run_json_command(&["jobs", "status", &job_ids[1], "--wait"], 1)["state"], "cancelled");
    assert_eq!(lake.read_lines("silver_runs", &["run_id"]), [job_ids[0].as_str()]);
    scheduler.wait_for_log(&format!("run_id=\"{}\"", job_ids[0]));

    let responses = send_get_request(&scheduler_http, "/metrics") + &send_get_request(&scheduler_http, "/status");
    for expected_line in [
        "cupel_rows_total{pipeline=\"ev_ents\",outcome=\"written\"} 2",
        "cupel_dlq_pending_letters{pipeline=\"ev_ents\"} 1",
        "cupel_executors 1",
    ] {
        assert!(responses.contains(expected_line), "{expected_line}: {responses}");
        assert!(!responses.contains("secret"), "{expected_line}: {responses}");
    }
    assert!(send_get_request(&executor_http, "/readyz").contains("200 OK"));
    drop(scheduler);
    executor.wait_for_log("lost the scheduler");
    assert!(send_get_request(&executor_http, "/readyz").contains("503"));
    assert!(send_get_request(&executor_http, "/healthz").contains("200 OK"));
}

#[test]
fn job_with_a_path_outside_the_storage_roots_is_rejected() {
    let lake = TestLake::local();
    let outside_lake = TestLake::local();
    outside_lake.put_source_file("a.jsonl", format_events(["a"]));
    outside_lake.run_pipeline();
    lake.put_source_file("a.jsonl", format_events(["b"]));
    symlink(outside_lake.resolve_path("bronze"), lake.resolve_path("link")).unwrap();
    let (_scheduler, address) = start_scheduler(&lake, &["--root", "."]);
    let _executor = lake.spawn_cli(&["executor", "--scheduler", &address]);
    let get_outside_path = |name: &str| outside_lake.resolve_path(name).to_str().unwrap().to_owned();
    let assert_rejected = |lake: &TestLake, args: &[&str]| {
        let (_, stderr) = lake.run_cli(&[args, &["--cluster", &address]].concat(), 2);
        assert!(stderr.contains("storage roots"), "{args:?}: {stderr}");
    };
    for overrides in [
        json!({"source": {"path": get_outside_path("bronze")}}),
        json!({"source": {"path": "link"}}),
        json!({"dlq": {"path": "../dlq"}}),
    ] {
        for command in ["run", "check"] {
            assert_rejected(&lake.with_config(overrides.clone()), &[command, "pipeline.yaml"]);
        }
    }
    assert_rejected(
        &lake,
        &["sql", "pipeline.yaml", "SELECT * FROM t", "--table", &format!("t={}", get_outside_path("silver"))],
    );
    assert_rejected(&lake, &["sql", "pipeline.yaml", "SELECT 1 AS a", "--into", &get_outside_path("gold")]);
    assert_rejected(&lake, &["land", "bronze", &get_outside_path("landed"), "--format", "jsonl"]);
    assert_rejected(&lake, &["generate", &get_outside_path("load")]);
    lake.run_cli(&["run", "pipeline.yaml", "--cluster", &address], 0);

    // A data file path in a table's log is checked too.
    let file = outside_lake.load_table("silver").list_files().unwrap().remove(0);
    let file = DataFile { path: file.resolve_url(&outside_lake.resolve_url("silver")).unwrap().into(), ..file };
    assert_commits(&lake.load_table("silver"), &TableCommit { add: vec![file], ..TableCommit::default() });
    assert_rejected(&lake, &["sql", "pipeline.yaml", "SELECT id FROM silver"]);
}

#[test]
fn executor_with_different_storage_fails_before_any_write() {
    // `/proc/self/cwd` resolves to a different directory in each process.
    let lake = TestLake::local().with_config(json!({"silver": {"path": "/proc/self/cwd/silver"}}));
    let executor_lake = TestLake::local();
    lake.put_source_file("a.jsonl", format_events(["a"]));
    let (_scheduler, address) = start_scheduler(&lake, &[]);
    let _executor = executor_lake.spawn_cli(&[
        "executor",
        "--scheduler",
        &address,
        "--tls-dir",
        lake.resolve_path("tls").to_str().unwrap(),
    ]);
    assert!(lake.run_cli(&["run", "pipeline.yaml", "--cluster", &address], 1).1.contains("same storage"));
    assert!(!lake.resolve_path("silver").exists());
    assert!(!executor_lake.resolve_path("silver").exists());
}

#[test]
fn watch_reads_new_files_and_detects_a_recreated_table() {
    let lake = TestLake::local();
    lake.put_source_file("a.jsonl", format_events(["a"]));
    let mut watcher = lake.spawn_cli(&["run", "pipeline.yaml", "--watch", "50ms"]);
    let wait_for_run_count = |run_count| {
        while lake.read_rows("silver_runs").len() < run_count {
            watcher.wait_for_log("job ended");
        }
    };
    wait_for_run_count(1);
    lake.put_source_file("b.jsonl", format_events(["a", "b"]));
    wait_for_run_count(2);
    fs::rename(lake.resolve_path("silver"), lake.resolve_path("former")).unwrap();
    wait_for_run_count(3);
    watcher.send_signal("TERM");
    assert_eq!(watcher.wait_for_exit_code(), Some(0));
    assert_eq!(lake.read_silver_values().len(), 2);
}
