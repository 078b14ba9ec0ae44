use url::Url;

use super::{PipelineFile, resolve_url};
use crate::error::Result;

const MINIMAL_PIPELINE: &str = "name: clicks
source: {path: bronze, format: jsonl}
silver: {path: lake/clicks}
columns:
  - {name: id, type: string}
  - {name: no, type: date}
dedup:
  key: [id]
";

fn parse_config(text: &str) -> Result<PipelineFile> {
    let get_variable = |name: &str| match name {
        "DAYS" => Some("30".to_owned()),
        "YAML_SYNTAX" => Some("a: #b, ${DAYS}".to_owned()),
        _ => None,
    };
    PipelineFile::parse(text, "p.yaml", Url::parse("file:///work/a%20b/").unwrap(), &get_variable)
}

#[test]
fn omitted_keys_have_defaults() {
    let config = parse_config(MINIMAL_PIPELINE).unwrap();
    assert_eq!(config.dlq_url().unwrap().as_str(), "file:///work/a%20b/lake/clicks_dlq");
    assert_eq!(config.alerts.abort_rate, Some(0.2));
    assert_eq!(config.dlq.retention_days, 90);
}

#[test]
fn paths_resolve_to_urls() {
    let base_url = parse_config(MINIMAL_PIPELINE).unwrap().base_url;
    assert_eq!(resolve_url(&base_url, "../x#1/50%/").unwrap().as_str(), "file:///work/x%231/50%25");
    assert_eq!(resolve_url(&base_url, "s3://bucket/a/b").unwrap().as_str(), "s3://bucket/a/b");
}

#[test]
fn scalars_keep_their_text_and_variables_are_not_parsed() {
    let extra_lines = "  lookback: {column: no, days: '${DAYS}'}
version: 3.10
dlq: {owner: '${YAML_SYNTAX}'}
rules:
alerts: {abort_rate: null} # ${UNSET}";
    let config = parse_config(&format!("\u{feff}{MINIMAL_PIPELINE}{extra_lines}").replace('\n', "\r\n")).unwrap();
    assert_eq!(config.version.as_deref(), Some("3.10"));
    assert_eq!(config.dedup.lookback.as_ref().unwrap().days, 30);
    assert_eq!(config.dlq.owner.as_deref(), Some("a: #b, ${DAYS}"));
    assert_eq!(config.alerts.abort_rate, None);
    assert_eq!(config.alerts.warn_rate, Some(0.01));
}

#[test]
fn errors_cite_the_line_and_suggest_a_fix() {
    for (extra_lines, expected) in [
        ("  latets_by: no", "line 9, at dedup.latets_by: unknown key `latets_by`; did you mean `latest_by`?"),
        ("  latest_by: idd", "line 9, at dedup.latest_by: `idd` is not one of `columns`; did you mean `id`?"),
        ("  mode: upsrt", "did you mean `upsert`?"),
        ("  lookback: {column: no, days: soon}", "line 9, at dedup.lookback.days: expected a whole number"),
        ("alerts:\n  warn_rate: 5", "line 10, at alerts.warn_rate: expected a rate"),
        ("version: ${UNSET}", "line 9, at version: the environment variable UNSET is not set"),
        ("dlq: {path: lake/clicks/bad}", "lies inside"),
        ("runs: {path: 's3://key:secret123@bucket/runs'}", "may not hold credentials"),
        ("rules: [{name: X}]", "missing key `check`"),
        ("name: again", "not valid YAML"),
    ] {
        let message = parse_config(&format!("{MINIMAL_PIPELINE}{extra_lines}")).unwrap_err().message;
        assert!(message.contains(expected) && !message.contains("secret123"), "{message}");
    }
}

/// Regenerates `docs/pipeline.schema.json`. If this test fails, commit the updated file.
#[test]
fn json_schema_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/pipeline.schema.json");
    let generated = serde_json::to_string_pretty(&schemars::schema_for!(super::Pipeline)).unwrap() + "\n";
    let committed = std::fs::read_to_string(path).unwrap();
    std::fs::write(path, &generated).unwrap();
    assert!(committed == generated, "{path} was out of date");
}
