//! Encodes events as JSON Lines or CSV.

use std::fmt::Display;
use std::io::Write;

use chrono::{DateTime, SecondsFormat};
use cupel_common::config::SourceFormat;

use crate::columns::{DRIFT_FIELD, DRIFT_VALUE};
use crate::event::{Defect, Event, UUID_LENGTH};
use crate::workload::Workload;

const TRUNCATED_LINE_BYTES: usize = 40;

/// Appends `event` to `output` as one line.
pub fn write_event(event: &Event, workload: &Workload, output: &mut Vec<u8>) {
    let line_start = output.len();
    let is_json = workload.format != SourceFormat::Csv;
    let mut writer = FieldWriter { output, is_json, separator: if is_json { "{" } else { "" } };
    let timestamp = DateTime::from_timestamp_micros(event.timestamp_micros).unwrap_or_default();
    writer.write_string("event_id", event.format_id(workload.lean, &mut [0; UUID_LENGTH]));
    if event.defect == Some(Defect::NonNumericUserId) {
        writer.write_string("user_id", Some("N/A"));
    } else {
        writer.write_number("user_id", Some(event.user_id()));
    }
    writer.write_string("event_type", Some(event.event_type()));
    writer.write_string("event_ts", Some(timestamp.to_rfc3339_opts(SecondsFormat::Millis, true)));
    writer.write_number("amount", event.amount());
    if !workload.lean {
        writer.write_string("session_id", Some(event.format_session_id(&mut [0; UUID_LENGTH])));
        writer.write_string("page_url", Some(event.page_url()));
        writer.write_string("device_type", Some(event.device_type()));
        writer.write_string("country_code", Some(event.country_code()));
    }
    // If a CSV header has the field, every line needs a value for it.
    if event.has_drift_field || (!is_json && workload.drift_rate > 0.0) {
        writer.write_string(DRIFT_FIELD, event.has_drift_field.then_some(DRIFT_VALUE));
    }
    if is_json {
        output.push(b'}');
    }
    if event.defect == Some(Defect::Truncated) {
        output.truncate(line_start + TRUNCATED_LINE_BYTES);
    }
    output.push(b'\n');
}

/// Writes the fields of one line. No generated value needs escaping.
struct FieldWriter<'a> {
    output: &'a mut Vec<u8>,
    is_json: bool,
    /// The text that precedes the next field.
    separator: &'static str,
}

impl FieldWriter<'_> {
    fn write_string(&mut self, name: &str, value: Option<impl Display>) {
        self.write_field(name, "\"", value);
    }

    fn write_number(&mut self, name: &str, value: Option<impl Display>) {
        self.write_field(name, "", value);
    }

    fn write_field(&mut self, name: &str, quote: &str, value: Option<impl Display>) {
        let separator = self.separator;
        let result = match value {
            Some(value) if self.is_json => write!(self.output, "{separator}\"{name}\":{quote}{value}{quote}"),
            None if self.is_json => write!(self.output, "{separator}\"{name}\":null"),
            Some(value) => write!(self.output, "{separator}{value}"),
            None => write!(self.output, "{separator}"),
        };
        result.expect("writing to a Vec can't fail");
        self.separator = ",";
    }
}
