//! Formats parts of a pipeline file. A YAML serializer could not write the comments.

use std::collections::BTreeMap;

use cupel_common::config::{Column, SourceConfig};
use cupel_common::summary::get_serde_name;
use cupel_common::text::{escape_for_display, to_terminal_json};

use super::profile::ColumnProfile;

/// Returns a YAML scalar that parses as the string `text`.
pub fn format_scalar(text: &str) -> String {
    let is_plain = text.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && text.chars().all(|character| character.is_ascii_alphanumeric() || "_-./".contains(character))
        && !text.eq_ignore_ascii_case("null");
    if is_plain { text.to_owned() } else { to_terminal_json(&text) }
}

pub fn format_list(items: &[impl AsRef<str>]) -> String {
    let scalars = Vec::from_iter(items.iter().map(|item| format_scalar(item.as_ref())));
    format!("[{}]", scalars.join(", "))
}

/// Returns the lines of the `source` section.
pub fn format_source(source: &SourceConfig) -> Vec<String> {
    let format_character = |character: char| format_scalar(&character.to_string());
    let registry_url = source.kafka.as_ref().and_then(|kafka| kafka.schema_registry.as_deref());
    let settings = [
        ("path", Some(format_scalar(&source.path))),
        ("format", Some(get_serde_name(source.format))),
        ("envelope", source.envelope.map(get_serde_name)),
        ("records_path", source.records_path.as_deref().map(format_scalar)),
        ("kafka", registry_url.map(|url| format!("{{schema_registry: {}}}", format_scalar(url)))),
        ("encoding", source.encoding.as_deref().map(format_scalar)),
        ("delimiter", source.delimiter.map(format_character)),
        ("quote", source.quote.as_deref().map(format_scalar)),
        ("escape", source.escape.as_deref().map(format_scalar)),
        ("comment", source.comment.as_deref().map(format_scalar)),
        ("header", source.header.map(|has_header| has_header.to_string())),
        ("decimal_separator", source.decimal_separator.map(format_character)),
        ("null_values", (!source.null_values.is_empty()).then(|| format_list(&source.null_values))),
    ];
    let mut lines = vec!["source:".to_owned()];
    for (key, value) in settings {
        if let Some(value) = value {
            lines.push(format!("  {key}: {value}"));
        }
    }
    lines
}

/// Returns one line of the `columns` section.
pub fn format_column(profile: &ColumnProfile<'_>) -> String {
    let Column { name, ty, from, format, expr, .. } = &profile.column;
    let mut line = format!("  - {{name: {}, type: {}", format_scalar(name), format_scalar(&ty.to_string()));
    for (key, value) in [("from", from), ("format", format), ("expr", expr)] {
        if let Some(value) = value {
            line += &format!(", {key}: {}", format_scalar(value));
        }
    }
    line.push('}');
    if let Some(note) = &profile.ambiguity_note {
        line += &format!("  # {}", escape_for_display(note));
    }
    line
}

/// Returns the lines of the `rules` section, or none if `checks_by_name` is empty.
pub fn format_rules(checks_by_name: &BTreeMap<String, String>) -> Vec<String> {
    if checks_by_name.is_empty() {
        return Vec::new();
    }
    let mut lines = vec!["rules:  # without `action: warn`, a record that breaks one is a dead letter".to_owned()];
    for (name, check) in checks_by_name {
        lines.push(format!("  - {{name: {}, check: {}, action: warn}}", format_scalar(name), format_scalar(check)));
    }
    lines
}
