//! Formats the results of `cupel dlq`.

use std::cmp::Reverse;
use std::path::Path;

use console::style;
use cupel_common::dlq::{DlqPredicate, PENDING, StatusFilter};
use cupel_common::summary::{DlqSummary, ReplayReport};
use cupel_common::text::{escape_for_display, format_count};
use serde_json::Value;

use super::reasons::{SampleStyle, format_top_reasons};
use super::terminal::{quote_for_shell, truncate_and_escape};

const MAX_GROUPS: usize = 40;
const MAX_LABEL_LENGTH: usize = 100;
const MAX_TEXT_LENGTH: usize = 1000;
const MAX_DATE_LENGTH: usize = 10;
const MAX_STATUS_LENGTH: usize = 20;

/// The dead letters to which a command applies its predicate.
#[derive(Clone, Copy)]
pub enum MatchScope {
    AnyStatus,
    PendingOnly,
}

pub fn format_dlq_summary(summary: &DlqSummary, pipeline_path: &Path) -> String {
    let header = format!("  {:10}  {:9}  {:>11}  {:18}  reasons", "date", "status", "count", "category");
    let mut lines = vec![format_totals(summary), String::new(), style(header).dim().to_string()];
    let mut groups: Vec<_> = summary.groups.iter().collect();
    groups.sort_by_key(|group| Reverse((group.replay_status == PENDING, group.processing_date, group.count)));
    for group in groups.iter().take(MAX_GROUPS) {
        let status = truncate_and_escape(&group.replay_status, MAX_LABEL_LENGTH);
        let category = truncate_and_escape(&group.error_category, MAX_LABEL_LENGTH);
        let reasons = truncate_and_escape(&group.error_reasons.join(", "), MAX_LABEL_LENGTH);
        let count = format_count(group.count);
        lines.push(format!("  {}  {status:9}  {count:>11}  {category:18}  {reasons}", group.processing_date));
    }
    if groups.len() > MAX_GROUPS {
        let omitted_count = groups.len() - MAX_GROUPS;
        lines.push(format!(
            "  and {omitted_count} more groups; narrow them with --date, --category, --reason or --status"
        ));
    }
    if let Some(group) = groups.first()
        && group.replay_status == PENDING
        && let Some(reason) = group.error_reasons.first()
    {
        let path = quote_for_shell(pipeline_path);
        lines.push(format!("\n  Next: cupel dlq show {path} --reason {}", quote_for_shell(reason.as_ref())));
    }
    lines.join("\n")
}

fn format_totals(summary: &DlqSummary) -> String {
    let status_counts: Vec<String> = summary
        .by_status
        .iter()
        .map(|(status, count)| format!("{} {}", format_count(*count), escape_for_display(status)))
        .collect();
    let overdue_count = format_count(summary.past_sla);
    let mut overdue = style(format!("{overdue_count} past the replay SLA of {} hours", summary.replay_sla_hours));
    if summary.past_sla > 0 {
        overdue = overdue.red().bold();
    }
    format!("{} dead letters: {}; {overdue}.", format_count(summary.total), status_counts.join(", "))
}

pub fn format_dlq_records(dlq_records: &[Value], limit: usize) -> String {
    let mut paragraphs: Vec<String> = dlq_records.iter().map(format_dlq_record).collect();
    if dlq_records.len() == limit {
        paragraphs.push(format!("These are the first {limit}; --limit shows more."));
    }
    paragraphs.join("\n\n")
}

fn format_dlq_record(record: &Value) -> String {
    let format_field =
        |name: &str, max_length| truncate_and_escape(record[name].as_str().unwrap_or_default(), max_length);
    let reasons: Vec<&str> =
        record["error_reasons"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let labels = [
        format_field("error_category", MAX_LABEL_LENGTH),
        format_field("processing_date", MAX_DATE_LENGTH),
        format_field("replay_status", MAX_STATUS_LENGTH),
    ];
    let title = style(escape_for_display(&reasons.join(", "))).yellow().bold();
    let mut lines = vec![
        format!("{title}  {}", style(labels.join(", ")).dim()),
        format!("  why      {}", escape_for_display(record["error_details"].as_str().unwrap_or_default())),
        format!("  where    {} at {}", format_field("source_file", MAX_TEXT_LENGTH), record["source_offset"]),
        format!(
            "  id       {}, from the run {}",
            format_field("dlq_id", MAX_LABEL_LENGTH),
            format_field("run_id", MAX_LABEL_LENGTH)
        ),
    ];
    if record["source_header"].is_string() {
        lines.push(format!("  header   {}", format_field("source_header", MAX_TEXT_LENGTH)));
    }
    lines.push(format!("  payload  {}", format_field("raw_payload", MAX_TEXT_LENGTH)));
    lines.join("\n")
}

pub fn format_replay_report(report: &ReplayReport, dry_run: bool) -> String {
    let counts = &report.counts;
    let verb = if dry_run { "Would recover" } else { "Recovered" };
    let duplicate_count = counts.replayed - counts.written - counts.updated - counts.deleted - counts.filtered;
    let mut lines = vec![format!(
        "{verb} {} of {} dead letters: {} written, {} updated, {} duplicates.",
        format_count(counts.replayed),
        format_count(counts.found),
        format_count(counts.written),
        format_count(counts.updated),
        format_count(duplicate_count)
    )];
    if counts.filtered > 0 {
        lines.push(format!("Rules with `action: drop` exclude {} of them.", format_count(counts.filtered)));
    }
    for preview in &report.previews {
        lines.push(format!("  before  {}", escape_for_display(&preview.before)));
        lines.push(format!("  after   {}", escape_for_display(&preview.after)));
    }
    if counts.still_invalid > 0 {
        lines.push(format!("{} are still invalid, and stay pending:", format_count(counts.still_invalid)));
        lines.extend(format_top_reasons(&report.reasons, &report.samples, SampleStyle::DetailOnly));
    }
    lines.join("\n")
}

pub fn format_no_match(scope: MatchScope, predicate: &DlqPredicate) -> String {
    let noun = match scope {
        MatchScope::AnyStatus => "dead letter",
        MatchScope::PendingOnly => "pending dead letter",
    };
    let status = if let StatusFilter::Is(status) = &predicate.status { Some(status.clone()) } else { None };
    let filters = [
        ("date", predicate.date.map(|date| date.to_string())),
        ("category", predicate.category.clone()),
        ("reason", predicate.reason.clone()),
        ("status", status),
        ("id", predicate.ids.as_ref().map(|ids| Vec::from_iter(ids.iter().cloned()).join(" --id "))),
        ("run-id", predicate.run_id.clone()),
        ("where", predicate.condition.as_ref().map(|sql| format!("\"{sql}\""))),
    ];
    let arguments: Vec<String> =
        filters.into_iter().filter_map(|(name, value)| Some(format!("--{name} {}", value?))).collect();
    let message = if arguments.is_empty() {
        format!("The pipeline {} has no {noun}s.", predicate.pipeline)
    } else {
        format!("No {noun} matches {}. `cupel dlq summary` lists the existing values.", arguments.join(" "))
    };
    escape_for_display(&message)
}
