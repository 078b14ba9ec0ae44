//! Masks the values of sensitive columns in the records that commands display.
//!
//! A value is shown only if it is known to belong to a column that is not sensitive. A sensitive value can be anywhere
//! in a malformed record or under a misspelled name, so those are masked too.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use arrow::array::{Array, AsArray};
use cupel_common::config::{Column, KAFKA_PREFIX, PipelineFile};
use cupel_common::dlq::FILE_UNREADABLE;
use cupel_common::schema::{Field, RESCUED_DATA, Type};
use cupel_common::summary::{RecordSample, ReplayPreview};
use cupel_common::text::{MASK, normalize_name};
use cupel_common::{Error, Result};
use cupel_decode::debezium::{ChangeEvent, EnvelopeParser};
use cupel_decode::decoder::Decoder;
use cupel_engine::query::list_identifiers;
use cupel_engine::validation::RAW_PAYLOAD_COLUMN;
use regex::Regex;
use serde_json::{Map, Value};

const MASKED_DETAIL: &str = "the details may hold a sensitive value; `cupel dlq show --reveal` prints them";
/// A shorter value occurs in other text by chance.
const MIN_SEARCHED_LENGTH: usize = 4;
/// Writers escape `:`, `{` and `*` in a value, so text that has them is prose or a source's path pattern.
static PARTITION_VALUE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?<separator>\S(=|%3D))[^/:{*\n]*/").expect("the pattern is valid"));

/// Returns whether the values of each of silver's `fields` are masked. If any column is sensitive, that includes every
/// undeclared one.
pub fn find_masked_fields(config: &PipelineFile, fields: &[Field]) -> Vec<bool> {
    let is_masked = find_masked_columns(&config.columns);
    let has_sensitive_column = is_masked.contains(&true);
    let names = config.index_column_names();
    fields.iter().map(|field| names.find(&field.name).map_or(has_sensitive_column, |index| is_masked[index])).collect()
}

/// Returns `text` without the values of the `name=value/` directories in its paths and URLs.
pub fn mask_partition_values(text: &str) -> String {
    PARTITION_VALUE.replace_all(text, format!("${{separator}}{MASK}/")).into_owned()
}

/// An error may name a data file, whose path has partition values. They are masked if any column is sensitive.
pub fn mask_error(config: &PipelineFile, error: Error) -> Error {
    if config.columns.iter().any(|column| column.sensitive) {
        return Error::new(error.kind, mask_partition_values(&error.message));
    }
    error
}

pub struct RecordMasker<'a> {
    config: &'a PipelineFile,
    /// For each of `config.columns`.
    is_masked: Vec<bool>,
    /// Reads each column as a string.
    decoder: Decoder,
}

impl<'a> RecordMasker<'a> {
    /// Returns `None` if no column is sensitive.
    pub fn new(config: &'a PipelineFile) -> Result<Option<Self>> {
        if !config.columns.iter().any(|column| column.sensitive) {
            return Ok(None);
        }
        let to_string_column = |column: &Column| Column { ty: Type::String, format: None, ..column.clone() };
        let columns = Vec::from_iter(config.columns.iter().map(to_string_column));
        let is_read = |index: usize| columns[index].expr.is_none() || reads_column(&columns[index], &columns[index]);
        let decoder = Decoder::new(&columns, is_read, &config.source)?;
        Ok(Some(Self { config, is_masked: find_masked_columns(&config.columns), decoder }))
    }

    /// Also masks each column that one of `fixes` computes from a masked value.
    pub fn add_fixes(&mut self, fixes: &[String]) {
        for (name, sql) in fixes.iter().filter_map(|fix| fix.split_once('=')) {
            let reads_payload = list_identifiers(sql).iter().any(|identifier| identifier == RAW_PAYLOAD_COLUMN);
            // `raw_value` takes the name of a column as a string.
            let reads_masked_value = [sql, &sql.replace('\'', " ")].iter().any(|sql| self.reads_masked_column(sql));
            if let Some(index) = self.config.index_column_names().find(name.trim().trim_matches(['"', '`'])) {
                self.is_masked[index] |= reads_payload || reads_masked_value;
            }
        }
        propagate_mask(&self.config.columns, &mut self.is_masked, |masked, other| reads_column(other, masked));
    }

    /// Masks a DLQ record, given as a JSON object with the DLQ's columns.
    pub fn mask_dlq_record(&mut self, record: &mut Value) {
        let get_text = |name: &str| record[name].as_str().map(str::to_owned);
        let payload = get_text("raw_payload").unwrap_or_default();
        let is_message = get_text("source_file").is_some_and(|location| location.starts_with(KAFKA_PREFIX));
        let header = get_text("source_header").filter(|_| !is_message);
        let mut reasons = record["error_reasons"].as_array().into_iter().flatten().filter_map(Value::as_str);
        if reasons.clone().eq([FILE_UNREADABLE]) {
            return;
        }
        let (masked_payload, secrets) = self.mask_payload(&payload, header.as_deref());
        if reasons.any(|reason| self.may_reveal_value(reason))
            || contains_secret(record["error_details"].as_str().unwrap_or_default(), &secrets)
        {
            record["error_details"] = MASKED_DETAIL.into();
        }
        record["raw_payload"] = masked_payload.into();
        record["raw_bytes"] = Value::Null;
        // It holds the message's key and headers.
        if is_message {
            record["source_header"] = MASK.into();
        }
    }

    pub fn mask_samples(&mut self, samples: &mut BTreeMap<String, RecordSample>) {
        for (reason, sample) in samples {
            let secrets;
            (sample.payload, secrets) = self.mask_payload(&sample.payload, None);
            if self.may_reveal_value(reason) || contains_secret(&sample.detail, &secrets) {
                sample.detail = MASKED_DETAIL.to_owned();
            }
        }
    }

    pub fn mask_preview(&mut self, preview: &mut ReplayPreview) {
        preview.before = self.mask_payload(&preview.before, None).0;
        let Ok(mut row) = serde_json::from_str::<Map<String, Value>>(&preview.after) else {
            preview.after = MASK.to_owned();
            return;
        };
        let to_text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let is_masked = |name: &str, value: &Value| !value.is_null() && !self.is_visible(name);
        let secrets =
            Vec::from_iter(row.iter().filter(|(name, value)| is_masked(name, value)).map(|(_, value)| to_text(value)));
        for (name, value) in &mut row {
            if is_masked(name, value) || contains_secret(&to_text(value), &secrets) {
                *value = MASK.into();
            }
        }
        preview.after = Value::from(row).to_string();
    }

    /// Returns the record's fields as a JSON object, or only the mask if it can't be parsed, and the masked values.
    fn mask_payload(&mut self, payload: &str, header: Option<&str>) -> (String, Vec<String>) {
        let event = self.config.source.envelope.map(|_| EnvelopeParser::new(false).parse_event(payload.as_bytes()));
        let payload = match &event {
            Some(Ok(ChangeEvent::Row(change))) => &change.json,
            _ => payload.as_bytes(),
        };
        self.decoder.push_payload(payload, header);
        let decoded = self.decoder.finish();
        if !decoded.errors.is_empty() {
            return (MASK.to_owned(), Vec::new());
        }
        let get_value = |column: &dyn Array| column.is_valid(0).then(|| column.as_string::<i32>().value(0).to_owned());
        let values = Vec::from_iter(decoded.columns.iter().map(|column| get_value(column)));
        let masked_values = values.iter().zip(&self.is_masked).filter(|(_, is_masked)| **is_masked);
        let secrets = Vec::from_iter(masked_values.filter_map(|(value, _)| value.clone()));
        let has_secret = |text: &str| contains_secret(text, &secrets);

        let rescued =
            get_value(&decoded.rescued).and_then(|json| serde_json::from_str::<Map<String, Value>>(&json).ok());
        let rescued_names = rescued.into_iter().flatten().map(|(name, _)| name).filter(|name| !has_secret(name));
        let mut fields = Map::from_iter(rescued_names.map(|name| (name, MASK.into())));
        for ((column, value), &is_masked) in self.config.columns.iter().zip(&values).zip(&self.is_masked) {
            if let Some(value) = value {
                fields.insert(column.name.clone(), if is_masked || has_secret(value) { MASK } else { value }.into());
            }
        }
        (Value::from(fields).to_string(), secrets)
    }

    fn iter_columns(&self) -> impl Iterator<Item = (&Column, bool)> {
        self.config.columns.iter().zip(self.is_masked.iter().copied())
    }

    fn is_visible(&self, name: &str) -> bool {
        self.iter_columns()
            .any(|(column, is_masked)| !is_masked && normalize_name(&column.name) == normalize_name(name))
    }

    fn reads_masked_column(&self, sql: &str) -> bool {
        let is_masked_name =
            |name: &String| name == RESCUED_DATA || (self.config.find_column(name).is_some() && !self.is_visible(name));
        list_identifiers(sql).iter().any(is_masked_name)
    }

    /// Returns whether the details of `reason` can quote a masked value.
    fn may_reveal_value(&self, reason: &str) -> bool {
        if let Some(rule) = self.config.rules.iter().find(|rule| rule.name == reason) {
            return self.reads_masked_column(&rule.check);
        }
        let to_suffix = |column: &Column| column.name.to_uppercase().replace(' ', "_");
        let is_null_reason = self.config.columns.iter().any(|column| reason == format!("NULL_{}", to_suffix(column)));
        let is_visible_cast = self
            .iter_columns()
            .any(|(column, is_masked)| !is_masked && reason == format!("CAST_{}", to_suffix(column)));
        !(reason.starts_with("PARSE_ERROR_") || is_null_reason || is_visible_cast)
    }
}

fn contains_secret(text: &str, secrets: &[String]) -> bool {
    secrets.iter().any(|secret| secret.len() >= MIN_SEARCHED_LENGTH && text.contains(secret))
}

/// Returns whether each column is sensitive, feeds or overlaps a sensitive column, or is computed from one of those.
fn find_masked_columns(columns: &[Column]) -> Vec<bool> {
    let mut is_masked = Vec::from_iter(columns.iter().map(|column| column.sensitive));
    propagate_mask(columns, &mut is_masked, |masked, other| reads_column(masked, other) || shares_field(masked, other));
    propagate_mask(columns, &mut is_masked, |masked, other| reads_column(other, masked));
    is_masked
}

/// Masks each column that `is_related` to a masked one, directly or transitively.
fn propagate_mask(columns: &[Column], is_masked: &mut [bool], is_related: impl Fn(&Column, &Column) -> bool) {
    let mut pending = Vec::from_iter((0..columns.len()).filter(|&index| is_masked[index]));
    while let Some(masked_index) = pending.pop() {
        for (index, column) in columns.iter().enumerate() {
            if !is_masked[index] && is_related(&columns[masked_index], column) {
                is_masked[index] = true;
                pending.push(index);
            }
        }
    }
}

fn reads_column(derived: &Column, input: &Column) -> bool {
    derived.expr.as_deref().is_some_and(|sql| list_identifiers(sql).contains(&normalize_name(&input.name)))
}

/// Returns whether a source field of one column is, or contains, a source field of the other.
fn shares_field(left: &Column, right: &Column) -> bool {
    let list_paths = |column: &Column| {
        let paths = [column.from.as_ref().unwrap_or(&column.name)]
            .into_iter()
            .chain(&column.aliases)
            .chain(&column.renamed_from);
        Vec::from_iter(paths.map(|path| normalize_name(path).replace('[', ".") + "."))
    };
    let right_paths = list_paths(right);
    list_paths(left)
        .iter()
        .any(|path| right_paths.iter().any(|other| path.starts_with(other) || other.starts_with(path)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_directory_values_are_masked() {
        for (text, expected) in [
            ("email=a%40b.c/day=3/1.parquet", Some("email=***/day=***/1.parquet")),
            ("/lake/name=Jane Doe/1: not found", Some("/lake/name=***/1: not found")),
            ("GET http://host/email%3Da%2540b/1.parquet", Some("GET http://host/email%3D***/1.parquet")),
            ("no file matches bronze/date={date}/*.json", None),
            ("`a = b` is false in /lake/1.parquet", None),
            ("version=3: /lake/1.parquet", None),
        ] {
            assert_eq!(mask_partition_values(text), expected.unwrap_or(text));
        }
    }
}
