//! The default pipeline file and run options of the tests.

use cupel_common::options::RunOptions;
use cupel_common::schema::Type;
use serde_json::{Value, json};

/// The processing date of a run.
pub const DATE: &str = "2026-06-30";

/// Returns the default pipeline file with `overrides` merged into it. The text is JSON, which is valid YAML.
pub fn format_pipeline_file(overrides: &Value) -> String {
    let mut config = json!({
        "name": "events",
        "source": {"path": "bronze", "format": "jsonl"},
        "silver": {"path": "silver", "partition_by": ["day"]},
        "columns": [
            {"name": "id", "type": "string"},
            {"name": "ts", "type": "timestamp", "required": true},
            {"name": "n", "type": "bigint"},
            {"name": "day", "type": "date", "expr": "CAST(ts AS DATE)"},
        ],
        "dedup": {"key": ["id"], "latest_by": "ts"},
        "rules": [{"name": "NEGATIVE", "check": "n >= 0"}],
        "alerts": {"critical_rate": null, "abort_rate": null},
    });
    merge_config(&mut config, overrides);
    config.to_string()
}

/// Merges each top-level section of `overrides` into `config`. An object is merged by key; any other value replaces.
pub fn merge_config(config: &mut Value, overrides: &Value) {
    for (section_name, section_override) in overrides.as_object().unwrap() {
        match (&mut config[section_name], section_override) {
            (Value::Object(entries), Value::Object(new_entries)) => entries.extend(new_entries.clone()),
            (section, _) => *section = section_override.clone(),
        }
    }
}

/// Parses `name: type, …` into the `columns` section of a pipeline file.
pub fn parse_columns(text: &str) -> Value {
    let struct_type: Type = format!("struct<{text}>").parse().unwrap();
    struct_type.children().iter().map(|field| json!({"name": field.name, "type": field.ty.to_string()})).collect()
}

pub fn create_run_options() -> RunOptions {
    RunOptions { date: DATE.parse().unwrap(), ..RunOptions::default() }
}
