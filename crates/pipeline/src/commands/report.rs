//! `cupel report`: one HTML page that runs no script and makes no request. The template escapes every value.
//!
//! The field names of the types here are the variables of `report.html`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use bytesize::ByteSize;
use chrono::{NaiveDate, Utc};
use cupel_common::config::PipelineFile;
use cupel_common::dlq::{DlqPredicate, FILE_ERROR, PENDING, REPLAYED, StatusFilter};
use cupel_common::summary::{AlertLevel, RowCounts, RunStatus, RunSummary, compute_ratio, top_by_count};
use cupel_common::text::{escape_for_display, format_count, truncate};
use cupel_common::{Error, Result};
use cupel_storage::{join, try_par_map};
use minijinja::Environment;
use minijinja::value::Serde;
use serde::Serialize;
use serde_json::{Value, json};

use super::dlq::{load_dlq, read_newest_records, summarize_snapshot};
use crate::context::JobContext;
use crate::dlq::DlqSnapshot;
use crate::reporting::{RecordMasker, load_run_summaries};

const MAX_CHART_DATES: usize = 60;
/// With more bars than this, only some are labeled with their value.
const MAX_BAR_LABELS: usize = 15;
const MAX_RECENT_RUNS: usize = 12;
const MAX_REASONS: usize = 8;
const SAMPLES_PER_REASON: usize = 2;
const MAX_NEW_FIELDS: usize = 15;
const MAX_TEXT_LENGTH: usize = 400;
/// The chart's axis reaches at least this rate.
const MIN_AXIS_RATE: f64 = 0.001;
/// The axis ends at this multiple of the highest rate.
const AXIS_PADDING_FACTOR: f64 = 1.15;
const MICROS_PER_HOUR: i64 = 3_600_000_000;
/// Each bucket's label, and its exclusive upper bound in hours.
const AGE_BUCKETS: [(&str, i64); 5] = [
    ("under an hour", 1),
    ("1 to 24 hours", 24),
    ("1 to 7 days", 7 * 24),
    ("7 to 30 days", 30 * 24),
    ("over 30 days", i64::MAX),
];

#[derive(Default)]
struct DateCounts {
    committed: RowCounts,
    /// Set if the date's latest run was aborted.
    aborted: Option<RowCounts>,
}

#[derive(Serialize)]
struct ChartPoint {
    date: NaiveDate,
    rate: f64,
    alert: AlertLevel,
    is_aborted: bool,
    rows: RowCounts,
}

#[derive(Serialize)]
struct NewField<'a> {
    name: &'a str,
    first_date: NaiveDate,
    /// Counts only committed runs.
    record_count: u64,
}

pub fn render_report(context: &JobContext, config: &PipelineFile) -> Result<String> {
    let load_runs =
        || load_run_summaries(&context.storage, &context.open_table(config, &config.runs_url()?)?, &config.name, None);
    let (runs, backlog) = join(load_runs, || summarize_backlog(context, config));
    let runs = runs?;
    let committed_runs = Vec::from_iter(runs.iter().filter(|run| run.status == RunStatus::Committed));
    let mut totals = RowCounts::default();
    for run in &committed_runs {
        totals.add(&run.rows);
    }
    let variables = json!({
        "pipeline": config.name,
        "owner": config.dlq.owner,
        "generated_at": Utc::now().format("%Y-%m-%d %H:%M UTC").to_string(),
        "run_count": runs.len(),
        "last_run": runs.last(),
        "totals": totals,
        "outcomes": totals.list_outcomes(),
        "chart": build_rate_chart(config, &runs),
        "backlog": backlog?,
        "new_fields": summarize_new_fields(&runs),
        "last_bloom_run": committed_runs.iter().rfind(|run| run.bloom.probed > 0),
        "recent_runs": Vec::from_iter(runs.iter().rev().take(MAX_RECENT_RUNS)),
    });
    create_template_environment()
        .render_named_str("report.html", include_str!("report.html"), Serde(variables))
        .map_err(|error| Error::failed(format!("cannot render the report's template: {error:#}")))
}

fn create_template_environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.add_filter("sanitize", |text: &str| escape_for_display(&truncate(text, MAX_TEXT_LENGTH)));
    environment.add_filter("ratio_of", |part: f64, total: f64| if total > 0.0 { part / total } else { 0.0 });
    environment.add_filter("format_count", format_count);
    environment.add_filter("format_percent", format_percent);
    environment.add_filter("format_bytes", |bytes: u64| ByteSize(bytes).to_string());
    environment.add_filter("format_seconds", |seconds: f64| format!("{seconds:.2} s"));
    environment
}

fn format_percent(rate: f64) -> String {
    let precision = if rate > 0.0 && rate < 0.001 { 3 } else { 2 };
    format!("{:.precision$}%", rate * 100.0)
}

/// Returns the quarantine rate and the volume of each date, and the alert thresholds that are within the axis.
fn build_rate_chart(config: &PipelineFile, runs: &[RunSummary]) -> Value {
    let mut counts_by_date = BTreeMap::<NaiveDate, DateCounts>::new();
    for run in runs {
        let counts = counts_by_date.entry(run.processing_date).or_default();
        if run.status == RunStatus::Aborted {
            counts.aborted = Some(run.rows);
        } else {
            counts.committed.add(&run.rows);
            counts.aborted = None;
        }
    }
    let latest_dates = counts_by_date.iter().skip(counts_by_date.len().saturating_sub(MAX_CHART_DATES));
    let points = Vec::from_iter(latest_dates.map(|(&date, counts)| create_chart_point(config, date, counts)));

    let alerts = &config.alerts;
    let rates = points.iter().map(|point| point.rate).chain(alerts.warn_rate).chain(alerts.critical_rate);
    let max_rate = rates.fold(MIN_AXIS_RATE, f64::max) * AXIS_PADDING_FACTOR;
    let mut thresholds =
        vec![("warning", alerts.warn_rate), ("critical", alerts.critical_rate), ("abort", alerts.abort_rate)];
    thresholds.retain(|(_, rate)| rate.is_some_and(|rate| rate <= max_rate));
    let max_read_count = points.iter().map(|point| point.rows.read).max().unwrap_or(0);
    json!({
        "points": points,
        "max_rate": max_rate,
        "max_volume": max_read_count as f64 * AXIS_PADDING_FACTOR,
        "thresholds": thresholds,
        "label_step": points.len().div_ceil(MAX_BAR_LABELS).max(1),
    })
}

/// An aborted run represents its date only until a later run of that date commits.
fn create_chart_point(config: &PipelineFile, date: NaiveDate, counts: &DateCounts) -> ChartPoint {
    let mut summary = RunSummary { rows: counts.aborted.unwrap_or(counts.committed), ..RunSummary::default() };
    summary.evaluate_alerts(&config.alerts, &[]);
    let is_aborted = counts.aborted.is_some();
    let alert = if is_aborted { AlertLevel::Critical } else { summary.alert };
    ChartPoint { date, rate: summary.quarantine_rate, alert, is_aborted, rows: summary.rows }
}

/// Returns the counts of the pending dead letters by age and by reason, with samples.
fn summarize_backlog(context: &JobContext, config: &PipelineFile) -> Result<Value> {
    let dlq = load_dlq(context, config)?;
    let pending = DlqPredicate {
        pipeline: config.name.clone(),
        status: StatusFilter::Is(PENDING.to_owned()),
        ..DlqPredicate::default()
    };
    let summary = summarize_snapshot(&dlq, config, &pending);
    let describe_reason = |&(reason, count): &(&str, u64)| {
        let predicate = DlqPredicate { reason: Some(reason.to_owned()), ..pending.clone() };
        let samples = read_newest_records(context, &dlq, &predicate, SAMPLES_PER_REASON, RecordMasker::new(config)?)?;
        Ok(json!({"name": reason, "count": count, "ratio": compute_ratio(count, summary.pending), "samples": samples}))
    };
    let replayed = DlqPredicate { status: StatusFilter::Is(REPLAYED.to_owned()), ..pending.clone() };
    let recovered_groups = dlq.list_groups(&replayed).filter(|group| group.category != FILE_ERROR);
    let recovered_count: u64 = recovered_groups.map(|group| group.count).sum();
    Ok(json!({
        "pending": summary.pending,
        "recovered": recovered_count,
        "past_sla": summary.past_sla,
        "sla_hours": summary.replay_sla_hours,
        "age_buckets": count_records_by_age(&dlq, &pending),
        "reasons": try_par_map(&top_by_count(&summary.by_reason, MAX_REASONS), describe_reason)?,
    }))
}

fn count_records_by_age(dlq: &DlqSnapshot, predicate: &DlqPredicate) -> [(&'static str, u64); AGE_BUCKETS.len()] {
    let now_micros = Utc::now().timestamp_micros();
    let mut counts = AGE_BUCKETS.map(|(label, _)| (label, 0));
    for group in dlq.list_groups(predicate) {
        let age_hours = now_micros.saturating_sub(group.quarantined_at) / MICROS_PER_HOUR;
        let bucket_index = AGE_BUCKETS.partition_point(|&(_, end_hours)| end_hours <= age_hours);
        counts[bucket_index].1 += group.count;
    }
    counts
}

/// Returns the number of new fields, and those that appeared last.
fn summarize_new_fields(runs: &[RunSummary]) -> Value {
    let mut fields_by_name = BTreeMap::new();
    for run in runs {
        for (name, record_count) in &run.new_fields {
            let first_date = run.processing_date;
            let field = fields_by_name.entry(name).or_insert(NewField { name, first_date, record_count: 0 });
            if run.status == RunStatus::Committed {
                field.record_count += record_count;
            }
        }
    }
    let mut latest_fields = Vec::from_iter(fields_by_name.values());
    latest_fields.sort_by_key(|field| Reverse((field.first_date, field.record_count)));
    latest_fields.truncate(MAX_NEW_FIELDS);
    json!({"count": fields_by_name.len(), "latest": latest_fields})
}
