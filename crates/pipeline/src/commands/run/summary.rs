//! The parts of a run's summary that the scan alone determines.

use std::collections::BTreeSet;

use cupel_common::config::{OnNewColumns, PipelineFile, Rule, RuleAction};
use cupel_common::options::RunOptions;
use cupel_common::summary::{FileCounts, RowCounts, RunSummary, compute_ratio};
use cupel_engine::stages::scan::ScanOutput;
use cupel_source::ScanReport;
use xxhash_rust::xxh3::xxh3_64;

use crate::transaction::Transaction;

/// The trend compares a run with this many earlier processing dates.
const TREND_DATE_COUNT: usize = 7;

/// Sets the counts, the abort condition, the alert level and the trend.
pub fn summarize_scan(
    summary: &mut RunSummary,
    transaction: &Transaction<'_>,
    scan: &ScanOutput,
    report: &ScanReport,
    options: &RunOptions,
) {
    summary.files =
        FileCounts { read: report.read_locations.len() as u64, failed: report.unreadable_locations.len() as u64 };
    summary.rows = RowCounts {
        read: scan.read_count,
        filtered: scan.filtered_count,
        quarantined: scan.quarantined_count,
        ..RowCounts::default()
    };
    summary.quarantine_by_category = scan.counts_by_category.clone();
    summary.quarantine_by_reason = scan.counts_by_reason.clone();
    summary.warnings_by_rule = scan.warning_counts.clone();
    summary.new_fields = scan.new_fields.clone();
    let field_names: BTreeSet<&String> = scan.field_names.iter().chain(scan.new_fields.keys()).collect();
    summary.source_schema_hash = format!("{:016x}", xxh3_64(format!("{field_names:?}").as_bytes()));
    summary.stopped_by = find_abort_condition(transaction.config, scan, options.force);

    let earlier_dates = transaction.previous.row_counts_by_date.range(..options.date).rev();
    let earlier_counts = earlier_dates.map(|(_, counts)| *counts).filter(|(read_count, _)| *read_count > 0);
    summary.evaluate_alerts(&transaction.config.alerts, &Vec::from_iter(earlier_counts.take(TREND_DATE_COUNT)));
}

fn find_abort_condition(config: &PipelineFile, scan: &ScanOutput, is_forced: bool) -> Option<String> {
    let is_fatal = |rule: &&Rule| rule.action == RuleAction::Fail && scan.counts_by_reason.contains_key(&rule.name);
    if let Some(rule) = config.rules.iter().find(is_fatal) {
        return Some(format!("the rule {} has `action: fail`", rule.name));
    }
    if config.on_new_columns == OnNewColumns::Fail && !scan.new_fields.is_empty() {
        return Some("there are new fields, and `on_new_columns` is `fail`".to_owned());
    }
    if scan.truncate_count > 0 && !is_forced {
        return Some(
            "an event truncates the source table, which Cupel does not apply; --force skips that event".to_owned(),
        );
    }
    let rate = compute_ratio(scan.quarantined_count, scan.read_count);
    let abort_rate = config.alerts.abort_rate.filter(|&abort_rate| rate > abort_rate)?;
    if is_forced || scan.read_count < config.alerts.abort_min_records.unwrap_or(0) {
        return None;
    }
    let abort_percent = (abort_rate * 1e6).round() / 1e4;
    Some(format!("{:.1}% of the records are bad, which is above `abort_rate` ({abort_percent}%)", rate * 100.0))
}
