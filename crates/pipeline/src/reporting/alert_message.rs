//! Formats the alert about a run for each kind of channel. An alert holds counts and names, never row data.

use std::iter;

use cupel_common::config::{AlertChannel, AlertService, PipelineFile};
use cupel_common::summary::{AlertLevel, DataAlert, RunSummary, Trend, get_serde_name, top_by_count};
use cupel_common::text::{escape_for_display, format_count, pluralize, truncate};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_128;

use crate::state::RunRecord;

const MAX_LIST_ITEMS: usize = 10;
const MAX_NAME_LENGTH: usize = 100;
const MAX_CAUSE_LENGTH: usize = 300;
/// Slack accepts 3,000 characters in a section.
const MAX_SLACK_SECTION_LENGTH: usize = 2900;

pub fn is_alert_due(run: &RunRecord) -> bool {
    run.summary.alert != AlertLevel::Ok || run.summary.trend == Trend::Spike || !run.unseen_fields.is_empty()
}

/// The names in its fields have passed through [`sanitize_name`].
pub struct AlertMessage<'a> {
    id: &'a str,
    run: &'a RunRecord,
    pipeline: String,
    run_id: String,
    top_reasons: Vec<(String, u64)>,
    new_fields: Vec<String>,
    data_alerts: Vec<DataAlert>,
    owner: Option<String>,
    on_call: Option<String>,
}

impl<'a> AlertMessage<'a> {
    pub fn new(config: &PipelineFile, id: &'a str, run: &'a RunRecord) -> Self {
        let top_reasons = top_by_count(&run.summary.quarantine_by_reason, MAX_LIST_ITEMS);
        Self {
            id,
            run,
            pipeline: sanitize_name(&run.summary.pipeline),
            run_id: sanitize_name(&run.summary.run_id),
            top_reasons: top_reasons.into_iter().map(|(reason, count)| (sanitize_name(reason), count)).collect(),
            new_fields: run.unseen_fields.iter().take(MAX_LIST_ITEMS).map(|name| sanitize_name(name)).collect(),
            data_alerts: run.summary.data_alerts.iter().take(MAX_LIST_ITEMS).map(sanitize_data_alert).collect(),
            owner: config.dlq.owner.as_deref().map(sanitize_name),
            on_call: config.dlq.on_call.as_deref().map(sanitize_name),
        }
    }

    /// Returns the body of the request to `channel`.
    pub fn build_request_body(&self, channel: &AlertChannel) -> Value {
        match channel.service {
            AlertService::Webhook => self.build_webhook_body(),
            AlertService::Slack => self.build_slack_body(),
            AlertService::PagerDuty => self.build_pagerduty_body(channel),
        }
    }

    fn build_webhook_body(&self) -> Value {
        let mut body = self.build_details();
        body["text"] = format!("{}\n{}", self.format_title(), self.format_lines().join("\n")).into();
        body
    }

    fn build_slack_body(&self) -> Value {
        let title = self.format_title();
        let create_section = |text: &String| {
            let text_object = json!({"type": "plain_text", "text": escape_for_slack(text), "emoji": false});
            json!({"type": "section", "text": text_object})
        };
        let blocks = Vec::from_iter(iter::once(&title).chain(&self.format_lines()).map(create_section));
        json!({"text": escape_for_slack(&title), "mrkdwn": false, "blocks": blocks})
    }

    /// Events API v2 accepts a `summary` of at most 1,024 characters, and a `dedup_key` of at most 255.
    fn build_pagerduty_body(&self, channel: &AlertChannel) -> Value {
        let summary = &self.run.summary;
        let run_hash = xxh3_128(format!("{}\0{}", summary.pipeline, summary.run_id).as_bytes());
        let severity = if summary.alert == AlertLevel::Ok { "info".to_owned() } else { get_serde_name(summary.alert) };
        json!({
            "routing_key": channel.routing_key,
            "event_action": "trigger",
            "dedup_key": format!("cupel-{run_hash:032x}"),
            "payload": {
                "summary": self.format_title(),
                "source": self.pipeline,
                "severity": severity,
                "component": "cupel",
                "custom_details": self.build_details(),
            },
        })
    }

    fn format_title(&self) -> String {
        let summary = &self.run.summary;
        format!("Cupel: {} on {} {}", self.pipeline, summary.processing_date, describe_cause(summary))
    }

    fn format_lines(&self) -> Vec<String> {
        let rows = &self.run.summary.rows;
        let quarantined_count = format_count(rows.quarantined);
        let read_count = format_count(rows.read);
        let mut lines = vec![format!("Run {}: {quarantined_count} of {read_count} records quarantined", self.run_id)];
        let reasons = self.top_reasons.iter().map(|(reason, count)| format!("{reason} ({})", format_count(*count)));
        lines.extend(self.data_alerts.iter().map(|alert| format!("Data alert: {}", alert.message)));
        for (label, text) in [
            ("Top reasons", Vec::from_iter(reasons).join(", ")),
            ("New fields", self.new_fields.join(", ")),
            ("Owner", self.owner.clone().unwrap_or_default()),
            ("On call", self.on_call.clone().unwrap_or_default()),
            ("Alert id", self.id.to_owned()),
        ] {
            if !text.is_empty() {
                lines.push(format!("{label}: {text}"));
            }
        }
        lines
    }

    /// Returns the machine-readable form of the alert.
    fn build_details(&self) -> Value {
        let summary = &self.run.summary;
        let top_reasons = self.top_reasons.iter().map(|(reason, count)| json!({"reason": reason, "count": count}));
        json!({
            "version": 1,
            "id": self.id,
            "pipeline": self.pipeline,
            "run_id": self.run_id,
            "processing_date": summary.processing_date,
            "status": summary.status,
            "alert": summary.alert,
            "trend": summary.trend,
            "rows": summary.rows,
            "files": summary.files,
            "quarantine_rate": summary.quarantine_rate,
            "top_reasons": Vec::from_iter(top_reasons),
            "late_files": summary.late_files,
            "data_alerts": self.data_alerts,
            "new_fields": self.new_fields,
            "new_field_count": self.run.unseen_fields.len(),
            "owner": self.owner,
            "on_call": self.on_call,
        })
    }
}

/// Returns the end of the title, which names the most severe cause of the alert.
fn describe_cause(summary: &RunSummary) -> String {
    let is_spike = summary.trend == Trend::Spike;
    if let Some(reason) = &summary.stopped_by {
        format!("stopped before committing: {}", truncate(&escape_for_display(reason), MAX_CAUSE_LENGTH))
    } else if summary.files.failed > 0 {
        format!("{} of its files can't be read", format_count(summary.files.failed))
    } else if summary.late_files > 0 && summary.alert == AlertLevel::Warning {
        format!("has {} unread under dates before source.late_days", pluralize(summary.late_files, "file"))
    } else if let Some(alert) = summary.data_alerts.first().filter(|_| summary.alert == AlertLevel::Warning) {
        format!("has a data alert: {}", sanitize_data_alert(alert).message)
    } else if summary.alert == AlertLevel::Ok && !is_spike {
        "has new fields".to_owned()
    } else {
        let suffix = if is_spike { ", a spike" } else { "" };
        format!("quarantined {:.2}% of its records{suffix}", summary.quarantine_rate * 100.0)
    }
}

/// Escapes control characters and truncates, because names come from users and producers.
fn sanitize_name(name: &str) -> String {
    truncate(&escape_for_display(name), MAX_NAME_LENGTH).into_owned()
}

fn sanitize_data_alert(alert: &DataAlert) -> DataAlert {
    let message = truncate(&escape_for_display(&alert.message), MAX_CAUSE_LENGTH).into_owned();
    DataAlert { kind: alert.kind, column: alert.column.as_deref().map(sanitize_name), message }
}

/// Escapes Slack's three control characters, with which `text` could notify a whole channel.
fn escape_for_slack(text: &str) -> String {
    let escaped = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    truncate(&escaped, MAX_SLACK_SECTION_LENGTH).into_owned()
}
