//! Formats the results of `cupel schema`.

use bytesize::ByteSize;
use console::{StyledObject, style};
use cupel_common::evolution::{Migration, SchemaChange, SchemaChangeKind, SchemaRevision};
use cupel_common::summary::get_serde_name;
use cupel_common::text::{escape_for_display, pluralize, truncate};

/// Fits the longest name of a [`SchemaChangeKind`].
const LABEL_WIDTH: usize = "recompute".len();
const MAX_VALUE_LENGTH: usize = 120;

pub fn format_migration(migration: &Migration) -> String {
    let mut lines = Vec::new();
    for change in &migration.changes {
        lines.push(format!("{}  ({})", format_change(change), describe_safety(change)));
        if !change.dependents.is_empty() {
            lines.push(format_labeled_line("", &format!("touches {}", change.dependents.join(", "))));
        }
        if let Some(reason) = &change.rejection_reason {
            lines.push(format_labeled_line("", reason));
        }
    }
    for reason in &migration.rejection_reasons {
        lines.push(format!("  {:LABEL_WIDTH$} {}", style("refused").red().bold(), escape_for_display(reason)));
    }
    for column_name in &migration.undeclared {
        lines.push(format_labeled_line("keep", &format!("{column_name}  (not declared; --drop removes it)")));
    }
    if !lines.is_empty() {
        lines.push(String::new());
    }
    if migration.enables_column_mapping {
        lines.push(
            "This turns on Delta column mapping. Readers then need Delta reader version 2, and writers version 5. \
             Polars and delta-rs's to_pyarrow_table can't read silver afterwards."
                .to_owned(),
        );
    }
    lines.push(format_outcome(migration));
    lines.join("\n")
}

fn format_labeled_line(label: &str, text: &str) -> String {
    format!("  {label:LABEL_WIDTH$} {}", escape_for_display(text))
}

fn format_change(change: &SchemaChange) -> String {
    let from = truncate(change.from.as_deref().unwrap_or_default(), MAX_VALUE_LENGTH);
    let to = truncate(change.to.as_deref().unwrap_or_default(), MAX_VALUE_LENGTH);
    let column = &change.column;
    let description = match change.kind {
        SchemaChangeKind::Add => format!("{column}: {to}"),
        SchemaChangeKind::Comment => format!("{column}: \"{to}\""),
        SchemaChangeKind::Property => format!("{column} = {to}"),
        SchemaChangeKind::Rename => format!("{from} → {column}"),
        SchemaChangeKind::Drop => format!("{column}: {from}"),
        SchemaChangeKind::Widen | SchemaChangeKind::Retype => format!("{column}: {from} → {to}"),
        SchemaChangeKind::Backfill | SchemaChangeKind::Recompute => format!("{column} from {to}"),
    };
    format_labeled_line(&get_serde_name(change.kind), &description)
}

fn describe_safety(change: &SchemaChange) -> StyledObject<&'static str> {
    match change.kind {
        _ if change.rejection_reason.is_some() => style("refused").red().bold(),
        SchemaChangeKind::Widen => style("safe; rewrites every data file").yellow(),
        SchemaChangeKind::Backfill => style("safe; rewrites the files in which it fills a null").yellow(),
        SchemaChangeKind::Recompute => style("safe; rewrites the files in which a value changes").yellow(),
        SchemaChangeKind::Rename | SchemaChangeKind::Drop => style("safe; metadata only, by column mapping").green(),
        _ => style("safe; metadata only").green(),
    }
}

fn format_outcome(migration: &Migration) -> String {
    if migration.list_rejection_reasons().next().is_some() {
        return "Nothing can be applied while a change is refused.".to_owned();
    }
    let files = format!("{} ({})", pluralize(migration.files_rewritten, "file"), ByteSize(migration.bytes_rewritten));
    let rewrites_files = migration.files_rewritten > 0;
    let apply_hint = "`cupel schema apply`, with the same options, makes these changes in one commit";
    match migration.committed_version {
        Some(version) if rewrites_files => {
            let rows = pluralize(migration.rows_filled, "row");
            format!("Applied as version {version}: rewrote {files}, and filled {rows}.")
        }
        Some(version) => format!("Applied as version {version}."),
        None if migration.changes.is_empty() => {
            "Silver has the declared columns; there is nothing to change.".to_owned()
        }
        None if migration.creates_table => {
            "Silver doesn't exist yet. The first run, or `cupel schema apply`, creates it.".to_owned()
        }
        None if rewrites_files => format!("{apply_hint}, and rewrites up to {files}."),
        None => format!("{apply_hint}."),
    }
}

pub fn format_schema_history(revisions: &[SchemaRevision]) -> String {
    if revisions.is_empty() {
        return "Cupel has made no change to silver's columns.".to_owned();
    }
    let paragraphs: Vec<String> = revisions.iter().rev().map(format_revision).collect();
    paragraphs.join("\n\n")
}

fn format_revision(revision: &SchemaRevision) -> String {
    let time = revision.applied_at.format("%Y-%m-%d %H:%M UTC");
    let mut title = format!("Version {}, {time}, by {}", revision.silver_version, revision.pipeline);
    if let Some(message) = &revision.message {
        title.push_str(&format!(": {message}"));
    }
    let mut lines = vec![style(escape_for_display(&title)).bold().to_string()];
    lines.extend(revision.changes.iter().map(format_change));
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_space_separates_the_longest_kind_from_its_column() {
        let change = json!({"kind": "recompute", "column": "w", "from": null, "to": "v*3", "touches": []});
        assert_eq!(format_change(&serde_json::from_value(change).unwrap()), "  recompute w from v*3");
    }
}
