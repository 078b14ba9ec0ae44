//! The output of the command-line interface.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use serde_json::{Value, json};

use crate::harness::{TestLake, format_events, resolve_repository_path};

#[test]
fn control_characters_and_html_in_a_payload_are_escaped_in_every_output() {
    let lake = TestLake::local().with_config(json!({"alerts": {"abort_rate": 0.1, "abort_min_records": 1}}));
    lake.put_source_file(
        "\u{1b}[31m.jsonl",
        b"{\"id\": \"a\", \"ts\": \"\\u001b[2J\\u009b\\u202e<img>\", \"\\u001b]0;\": 1}\n\xff\x1b[2J\n".as_slice(),
    );
    for (command, expected_exit_code) in [
        ("run", 4),
        ("run --force", 0),
        ("dlq show", 0),
        ("dlq show --json", 0),
        ("dlq summary", 0),
        ("dlq replay", 0),
        ("report", 0),
    ] {
        let args: Vec<&str> = command.split(' ').chain(["pipeline.yaml"]).collect();
        let (stdout, stderr) = lake.run_cli(&args, expected_exit_code);
        let output = stdout + &stderr;
        assert!(!output.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{command}: {output:?}");
    }
    let report = fs::read_to_string(lake.resolve_path("report.html")).unwrap();
    assert!(report.contains("&lt;img&gt;"));
    assert!(!report.contains("<img"));
    assert!(!report.contains(['\u{1b}', '\u{202e}']));
}

#[test]
fn dlq_filter_without_matches_is_reported() {
    let lake = TestLake::local();
    lake.put_source_file("a.jsonl", format_events(["a"]) + "oops");
    lake.run_pipeline();
    for command in ["summary", "show", "replay", "discard"] {
        let (_, stderr) = lake.run_cli(&["dlq", command, "pipeline.yaml", "--reason", "TYPO"], 0);
        assert!(stderr.contains("matches --reason TYPO"), "{stderr}");
    }
}

/// Returns the property names of all objects that `schema` describes, at any depth.
fn collect_property_names(schema: &Value) -> BTreeSet<&str> {
    match schema {
        Value::Object(keywords) => {
            let properties = keywords.get("properties").and_then(Value::as_object);
            let own_names = properties.into_iter().flat_map(|properties| properties.keys()).map(String::as_str);
            // A property may itself have the name `properties`.
            let other_values = keywords.iter().filter(|(keyword, _)| *keyword != "properties").map(|(_, value)| value);
            let subschemas = other_values.chain(properties.into_iter().flat_map(|properties| properties.values()));
            own_names.chain(subschemas.flat_map(collect_property_names)).collect()
        }
        Value::Array(subschemas) => subschemas.iter().flat_map(collect_property_names).collect(),
        _ => BTreeSet::new(),
    }
}

/// Returns the segments of each key path in the tables of `reference` whose first column is "Key".
fn collect_documented_keys(reference: &str) -> BTreeSet<&str> {
    let tables = reference.split("\n\n").filter(|paragraph| paragraph.starts_with("| Key |"));
    let key_cells = tables.flat_map(str::lines).map(|row| row.split('|').nth(1).unwrap());
    let key_paths = key_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
    key_paths.flat_map(|key_path| key_path.split('.')).collect()
}

#[test]
fn json_schema_and_pipeline_file_reference_have_the_same_keys() {
    let (stdout, _) = TestLake::local().run_cli(&["json-schema"], 0);
    let schema: Value = serde_json::from_str(&stdout).unwrap();
    assert_eq!(schema["required"], json!(["name", "source", "silver", "columns", "dedup"]));

    let reference = fs::read_to_string(resolve_repository_path("docs/pipeline-file.md")).unwrap();
    let schema_keys = collect_property_names(&schema);
    let documented_keys = collect_documented_keys(&reference);
    assert!(documented_keys.contains("latest_by"), "no table of keys was found: {documented_keys:?}");
    assert_eq!(Vec::from_iter(documented_keys.difference(&schema_keys)), [&""; 0], "the schema lacks these keys");
    for key in schema_keys.difference(&documented_keys) {
        // Sections and the keys of inline objects appear only in examples.
        assert!(
            reference.contains(&format!("{key}:")) || reference.contains(&format!("`{key}`")),
            "{key} is undocumented"
        );
    }
}

/// Returns the long options in the help of each command and subcommand, by its arguments, such as `dlq replay`.
fn collect_help_options(lake: &TestLake) -> BTreeMap<String, BTreeSet<String>> {
    let mut options_by_command = BTreeMap::new();
    let mut pending_commands = vec![String::new()];
    while let Some(command) = pending_commands.pop() {
        let args: Vec<&str> = command.split_whitespace().chain(["-h"]).collect();
        let (help, _) = lake.run_cli(&args, 0);
        // The wrapped lines of a description have a deeper indent than a subcommand or an option.
        let subcommand_section = help.split("\n\n").find(|section| section.starts_with("Commands:")).unwrap_or("");
        for line in subcommand_section.lines().filter_map(|line| line.strip_prefix("  ")) {
            let name = line.split(' ').next().unwrap();
            if !["", "help"].contains(&name) {
                pending_commands.push(format!("{command} {name}"));
            }
        }
        let option_lines = help.lines().filter(|line| line.starts_with("  -") || line.starts_with("      --"));
        let long_options = option_lines.filter_map(|line| line.split(' ').find(|word| word.starts_with("--")));
        options_by_command.insert(command.trim().to_owned(), long_options.map(str::to_owned).collect());
    }
    options_by_command
}

/// Returns what Bash offers for `cupel COMMAND --`, with the script in the lake's `completions.bash`.
fn complete_options_in_bash(lake: &TestLake, command: &str) -> BTreeSet<String> {
    let script = format!(
        "source ./completions.bash
        COMP_WORDS=(cupel {command} --)
        COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        _cupel cupel -- \"${{COMP_WORDS[COMP_CWORD - 1]}}\"
        echo \"${{COMPREPLY[@]}}\""
    );
    let output = lake.create_process_command("bash").args(["-c", &script]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().split_whitespace().map(str::to_owned).collect()
}

#[test]
fn bash_completes_every_option_of_every_command() {
    let lake = TestLake::local();
    let (script, _) = lake.run_cli(&["completions", "bash"], 0);
    assert!(script.contains("--partition-by"));
    fs::write(lake.resolve_path("completions.bash"), script).unwrap();

    let options_by_command = collect_help_options(&lake);
    assert!(options_by_command["dlq replay"].contains("--fix"), "{options_by_command:?}");
    for (command, expected) in options_by_command {
        assert_eq!(complete_options_in_bash(&lake, &command), expected, "cupel {command}");
    }
}
