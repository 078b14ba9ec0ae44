//! Formats the most frequent reasons for which records were quarantined.

use std::collections::BTreeMap;

use console::style;
use cupel_common::summary::{RecordSample, top_by_count};
use cupel_common::text::{escape_for_display, format_count};

const MAX_REASONS: usize = 5;
const MAX_REASON_WIDTH: usize = 40;

#[derive(Clone, Copy, PartialEq)]
pub enum SampleStyle {
    DetailOnly,
    /// Adds a line with the sample's location and payload.
    WithPayload,
}

/// Returns the lines for the most frequent reasons in `counts`, each with its entry in `samples`.
pub fn format_top_reasons(
    counts: &BTreeMap<String, u64>,
    samples: &BTreeMap<String, RecordSample>,
    sample_style: SampleStyle,
) -> Vec<String> {
    let reasons = top_by_count(counts, MAX_REASONS);
    let width = reasons.iter().map(|(reason, _)| reason.chars().count()).max().unwrap_or(0).min(MAX_REASON_WIDTH);
    let shows_payload = sample_style == SampleStyle::WithPayload;

    let mut lines = Vec::new();
    for (reason, count) in reasons {
        let sample = samples.get(reason);
        // A detail ends with its advice, and the values in it are already truncated.
        let detail = style(escape_for_display(sample.map_or("", |sample| &sample.detail))).dim();
        lines.push(format!("  {:width$} {:>9}  {detail}", escape_for_display(reason), format_count(count)));
        if shows_payload && let Some(sample) = sample {
            let file = escape_for_display(&sample.file);
            lines.push(format!("      {file} at {}: {}", sample.offset, escape_for_display(&sample.payload)));
        }
    }
    lines
}
