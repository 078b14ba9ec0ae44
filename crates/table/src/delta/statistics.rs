//! The `stats` JSON of an `add` action.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use chrono::{DateTime, NaiveDate};
use cupel_common::schema::{Field, Type};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::statistics::{ColumnStatistics, FileStatistics, StatValue, StoredStatistics};

/// Other writers truncate a string's maximum to this length.
const TRUNCATED_STRING_LENGTH: usize = 32;

type ValuesByColumn<'a> = BTreeMap<Cow<'a, str>, &'a RawValue>;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct StatsDocument<'a> {
    num_records: Option<u64>,
    #[serde(borrow)]
    min_values: ValuesByColumn<'a>,
    #[serde(borrow)]
    max_values: ValuesByColumn<'a>,
    #[serde(borrow)]
    null_count: ValuesByColumn<'a>,
}

impl<'a> StatsDocument<'a> {
    /// Statistics are optional, so malformed ones count as absent.
    fn parse(json: &'a str) -> Self {
        serde_json::from_str(json).unwrap_or_default()
    }

    fn get_column(&self, field: &Field) -> ColumnStatistics {
        let name = field.physical_name();
        let parse_value = |values: &ValuesByColumn<'_>| match serde_json::from_str(values.get(name)?.get()).ok()? {
            Value::String(text) => StatValue::parse(&text, &field.ty),
            Value::Number(number) if !field.ty.is_temporal() => StatValue::parse(&number.to_string(), &field.ty),
            _ => None,
        };
        let null_count = self.null_count.get(name).and_then(|count| count.get().parse().ok());
        ColumnStatistics {
            range: parse_value(&self.min_values).zip(parse_value(&self.max_values)),
            null_count: if self.num_records == Some(0) { Some(0) } else { null_count },
        }
    }
}

#[derive(Debug)]
struct StatsJson(String);

impl StoredStatistics for StatsJson {
    fn as_json(&self) -> Option<&str> {
        Some(&self.0)
    }

    fn parse_column(&self, field: &Field) -> ColumnStatistics {
        let mut statistics = StatsDocument::parse(&self.0).get_column(field);
        // Writers truncate long strings, and timestamps to milliseconds.
        match statistics.range.as_mut().map(|(_, max)| max) {
            Some(StatValue::Text(max)) if max.len() >= TRUNCATED_STRING_LENGTH => {
                *max = max.chars().take(TRUNCATED_STRING_LENGTH - 1).chain([char::MAX]).collect();
            }
            Some(StatValue::Number(max)) if field.ty.is_timestamp() => *max = max.saturating_add(999),
            _ => {}
        }
        statistics
    }
}

/// For a file that any engine has committed.
pub fn wrap_stored_statistics(json: String) -> FileStatistics {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct RowCount {
        num_records: Option<u64>,
    }
    let row_count = serde_json::from_str::<RowCount>(&json).ok().and_then(|count| count.num_records);
    FileStatistics { row_count, columns: BTreeMap::new(), stored: Some(Arc::new(StatsJson(json))) }
}

/// The inverse of [`format_statistics`].
pub fn parse_written_statistics(json: &str, fields: &[Field]) -> FileStatistics {
    let document = StatsDocument::parse(json);
    let columns = fields.iter().map(|field| (field.physical_name().to_owned(), document.get_column(field))).collect();
    FileStatistics { row_count: document.num_records, columns, stored: None }
}

/// With `has_deleted_rows`, the stored bounds may be those of deleted rows.
pub fn format_statistics(statistics: &FileStatistics, fields: &[Field], has_deleted_rows: bool) -> Option<String> {
    if let Some(json) = statistics.stored.as_ref().and_then(|stored| stored.as_json()) {
        let mut document: BTreeMap<String, &RawValue> = serde_json::from_str(json).ok()?;
        if has_deleted_rows {
            document.insert("tightBounds".to_owned(), RawValue::FALSE);
        }
        return serde_json::to_string(&document).ok();
    }
    let row_count = statistics.row_count?;
    let mut min_values = serde_json::Map::new();
    let mut max_values = serde_json::Map::new();
    let mut null_counts = serde_json::Map::new();
    for field in fields {
        let name = field.physical_name();
        let Some(column) = statistics.columns.get(name) else { continue };
        null_counts.extend(column.null_count.map(|count| (name.to_owned(), count.into())));
        if let Some((min, max)) = &column.range
            && let Some((min, max)) = format_value(min, &field.ty).zip(format_value(max, &field.ty))
        {
            min_values.insert(name.to_owned(), min);
            max_values.insert(name.to_owned(), max);
        }
    }
    let document =
        json!({"numRecords": row_count, "minValues": min_values, "maxValues": max_values, "nullCount": null_counts});
    Some(document.to_string())
}

fn format_value(value: &StatValue, ty: &Type) -> Option<Value> {
    match (value, ty) {
        (StatValue::Text(text), Type::String) => Some(text.as_str().into()),
        (&StatValue::Number(number), Type::TinyInt | Type::SmallInt | Type::Int | Type::BigInt) => Some(number.into()),
        (&StatValue::Number(day), Type::Date) => Some(NaiveDate::from_epoch_days(day as i32)?.to_string().into()),
        (&StatValue::Number(micros), Type::Timestamp) => {
            Some(DateTime::from_timestamp_micros(micros)?.to_rfc3339_opts(chrono::SecondsFormat::Micros, true).into())
        }
        _ => None,
    }
}
