//! Formats a run's summary: its row counts by outcome, its quarantine reasons, and the next command to run.

use std::collections::BTreeMap;
use std::path::Path;

use console::{strip_ansi_codes, style};
use cupel_common::summary::{
    AlertLevel, RowCounts, RunReport, RunStatus, RunSummary, Trend, compute_ratio, get_serde_name, top_by_count,
};
use cupel_common::text::{escape_for_display, format_count, pluralize};
use cupel_datagen::ExpectedCounts;

use super::reasons::{SampleStyle, format_top_reasons};
use super::terminal::{print_stderr, quote_for_shell, truncate_and_escape};

const MAX_LISTED_NAMES: usize = 5;
const MAX_NAME_LENGTH: usize = 60;
const MAX_COLUMN_LIST_LENGTH: usize = 300;
/// The width of the bar for an outcome that all records have.
const FULL_BAR_WIDTH: f64 = 24.0;

pub fn format_run_report(report: &RunReport, pipeline_path: &Path) -> String {
    let run = &report.summary;
    let title = format!("{} on {}", escape_for_display(&run.pipeline), run.processing_date);
    let status = match run.status {
        RunStatus::NothingNew if !run.data_alerts.is_empty() => {
            return format!("{title}: nothing new.\n\n{}", format_notes(run, pipeline_path).join("\n"));
        }
        RunStatus::NothingNew if run.late_files > 0 => {
            let late_files = pluralize(run.late_files, "file");
            return format!("{title}: nothing new within source.late_days, but {late_files} unread before.");
        }
        RunStatus::NothingNew if run.lag.is_some() => return format!("{title}: nothing new in the topic."),
        RunStatus::NothingNew => {
            return format!("{title}: nothing new. Every file has been read; --reprocess reads them again.");
        }
        RunStatus::Aborted => {
            let status = style("aborted").red().bold();
            return format!("{title}: {status}. Nothing was written, and the input is still unread.");
        }
        RunStatus::Committed => {
            style(format!("committed as version {}", run.silver_version.unwrap_or(0))).green().bold()
        }
        RunStatus::DryRun => style("dry run, nothing written".to_owned()).cyan().bold(),
    };
    let mut lines = vec![
        format!("{title}: {status} in {:.2} s", run.seconds.total),
        String::new(),
        format!(
            "{}  from {}",
            format_read_count(&run.rows),
            pluralize(run.files.read, if run.lag.is_some() { "partition" } else { "file" })
        ),
    ];
    lines.extend(format_outcome_bars(&run.rows));
    let reasons = format_top_reasons(&run.quarantine_by_reason, &report.samples, SampleStyle::DetailOnly);
    for section in [reasons, format_notes(run, pipeline_path)] {
        if !section.is_empty() {
            lines.push(String::new());
            lines.extend(section);
        }
    }
    lines.join("\n")
}

fn format_notes(run: &RunSummary, pipeline_path: &Path) -> Vec<String> {
    let mut notes = Vec::new();
    match run.alert {
        AlertLevel::Ok => {}
        AlertLevel::Warning => notes.push(format!("  Alert: {}", style(get_serde_name(run.alert)).yellow().bold())),
        AlertLevel::Critical => notes.push(format!("  Alert: {}", style(get_serde_name(run.alert)).red().bold())),
    }
    notes.extend(run.data_alerts.iter().map(|alert| format!("  Data: {}", escape_for_display(&alert.message))));
    if run.trend == Trend::Spike {
        notes.push("  Trend: a spike, against the seven dates before".to_owned());
    }
    if run.files.failed > 0 {
        notes.push(format!("  Unreadable files: {}", format_count(run.files.failed)));
    }
    if run.late_files > 0 {
        notes.push(format!("  Unread files before source.late_days: {}", format_count(run.late_files)));
    }
    if let Some(lag @ 1..) = run.lag {
        notes.push(format!("  Lag: {}", pluralize(lag, "offset")));
    }
    if !run.warnings_by_rule.is_empty() {
        notes.push(format!("  Rule warnings: {}", format_top_counts(&run.warnings_by_rule)));
    }
    if !run.columns_added.is_empty() {
        let column_names = truncate_and_escape(&run.columns_added.join(", "), MAX_COLUMN_LIST_LENGTH);
        notes.push(format!("  New columns: {column_names}"));
    }
    let mut rescued_fields = run.new_fields.clone();
    rescued_fields.retain(|name, _| !run.columns_added.contains(name));
    if !rescued_fields.is_empty() {
        notes.push(format!("  New fields, kept in _rescued_data: {}", format_top_counts(&rescued_fields)));
    }
    if run.status == RunStatus::Committed && run.rows.quarantined + run.files.failed > 0 {
        notes.push(format!("  Next: cupel dlq show {} --date {}", quote_for_shell(pipeline_path), run.processing_date));
    }
    notes
}

fn format_top_counts(counts: &BTreeMap<String, u64>) -> String {
    let entries: Vec<String> = top_by_count(counts, MAX_LISTED_NAMES)
        .iter()
        .map(|(name, count)| format!("{} ({})", truncate_and_escape(name, MAX_NAME_LENGTH), format_count(*count)))
        .collect();
    entries.join(", ")
}

pub fn format_run_line(run: &RunSummary) -> String {
    let outcomes: Vec<String> =
        list_shown_outcomes(&run.rows).map(|(name, count)| format!("{} {name}", format_count(count))).collect();
    let alert = if run.alert == AlertLevel::Ok { String::new() } else { format!(" [{}]", get_serde_name(run.alert)) };
    let lag = run.lag.map_or(String::new(), |lag| format!(", lag {}", format_count(lag)));
    format!(
        "{} {}{alert}: {} read, {}, in {:.2} s{lag}",
        escape_for_display(&run.run_id),
        get_serde_name(run.status),
        format_count(run.rows.read),
        outcomes.join(", "),
        run.seconds.total
    )
}

/// Yields the name and count of `written`, and of each other outcome whose count is not 0.
fn list_shown_outcomes(rows: &RowCounts) -> impl Iterator<Item = (&str, u64)> {
    rows.list_outcomes().into_iter().filter(|&(name, count)| count > 0 || name == "written")
}

fn format_read_count(rows: &RowCounts) -> String {
    format!("  {:21} {:>13}", "read", format_count(rows.read))
}

fn format_outcome_bars(rows: &RowCounts) -> Vec<String> {
    let format_bar = |(name, count): (&str, u64)| {
        let fraction = compute_ratio(count, rows.read);
        let bar = style("■".repeat((fraction * FULL_BAR_WIDTH).ceil() as usize)).cyan();
        format!("  {name:21} {:>13} {:>6.1}%  {bar}", format_count(count), fraction * 100.0)
    };
    list_shown_outcomes(rows).map(format_bar).collect()
}

/// Prints the abort condition that stopped the run, if any. It goes to standard error, so `--json` does not hide it.
pub fn print_abort_reason(report: &RunReport) {
    let run = &report.summary;
    let Some(condition) = &run.stopped_by else { return };
    let label = style("gate:").for_stderr().red().bold();
    let verb = if run.status == RunStatus::DryRun { "would stop" } else { "stopped" };
    print_stderr(&format!("{label} the run {verb} before committing, because {}.", escape_for_display(condition)));
    for line in format_top_reasons(&run.quarantine_by_reason, &report.samples, SampleStyle::WithPayload) {
        print_stderr(&strip_ansi_codes(&line));
    }
    if condition.contains("abort_rate") {
        print_stderr("Fix the source or the pipeline, or commit the good rows with --force.");
    } else if !condition.contains("offsets reset") {
        print_stderr("Fix the source or the pipeline, and run it again.");
    }
}

pub fn format_expected_counts(expected: &ExpectedCounts, output_directory: &str) -> String {
    let mut lines = vec![format!(
        "Wrote {} rows of history to {}. The expected counts, also in truth.json:",
        format_count(expected.history),
        escape_for_display(output_directory)
    )];
    let pipeline_path = quote_for_shell(&Path::new(output_directory).join("pipeline.yaml"));
    for batch in &expected.batches {
        lines.push(format!("\ncupel run {pipeline_path} --date {}", batch.date));
        lines.push(format_read_count(&batch.rows));
        lines.extend(format_outcome_bars(&batch.rows));
    }
    lines.join("\n")
}
