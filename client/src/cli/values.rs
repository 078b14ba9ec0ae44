//! Parsers for the values of command-line options.

use std::ops::{Range, RangeInclusive};
use std::time::Duration;

use bytesize::ByteSize;
use chrono::{Datelike, NaiveDate};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use cupel_common::config::{SourceFormat, TableFormat};
use cupel_decode::cast::{NumberStyle, to_integer};

const MIN_MEMORY_BYTES: u64 = 128 << 20;
const VALID_YEARS: Range<i32> = 1000..9000;
const VALID_INTERVALS: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_hours(24 * 7);

pub fn parse_date(text: &str) -> Result<NaiveDate, &'static str> {
    match text.parse::<NaiveDate>() {
        Ok(date) if VALID_YEARS.contains(&date.year()) => Ok(date),
        _ => Err("expected a date such as 2026-06-30"),
    }
}

pub fn parse_memory_bytes(text: &str) -> Result<u64, &'static str> {
    match text.parse::<ByteSize>() {
        Ok(ByteSize(bytes)) if bytes >= MIN_MEMORY_BYTES => Ok(bytes),
        _ => Err("expected a size of 128MiB or more, such as 2GiB"),
    }
}

/// Accepts `2500000`, `2_500_000` and `2.5M`.
pub fn parse_count(text: &str) -> Result<u64, &'static str> {
    let number = text.replace('_', "").to_uppercase().replace('K', "e3").replace('M', "e6").replace(['B', 'G'], "e9");
    to_integer(&number, NumberStyle::Plain).map_err(|_| "expected a count such as 2500000 or 2.5M")
}

/// A number without a unit is in seconds.
pub fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    let default_unit = if text.ends_with(|last: char| last.is_ascii_digit()) { "s" } else { "" };
    match humantime::parse_duration(&format!("{text}{default_unit}")) {
        Ok(interval) if VALID_INTERVALS.contains(&interval) => Ok(interval),
        _ => Err("expected an interval of up to a week, such as 500ms, 10s or 5m"),
    }
}

/// A time without an offset is in UTC, and a date stands for its start.
pub fn parse_time(text: &str) -> Result<chrono::DateTime<chrono::Utc>, String> {
    arrow::compute::kernels::cast_utils::string_to_datetime(&chrono::Utc, text)
        .map_err(|_| "expected a time such as 2026-06-30T12:00:00Z".to_owned())
}

/// Splits `NAME=PATH` into the name and the path.
pub fn parse_named_path(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((name, path)) if !name.is_empty() && !path.is_empty() => Ok((name.to_owned(), path.to_owned())),
        _ => Err("expected NAME=PATH, such as users=lake/users"),
    }
}

/// Returns a parser that accepts only the formats in `format_names`.
pub fn build_format_parser(format_names: &'static [&'static str]) -> impl TypedValueParser<Value = SourceFormat> {
    PossibleValuesParser::new(format_names).try_map(|name| serde_json::from_value(name.into()))
}

pub fn build_table_format_parser() -> impl TypedValueParser<Value = TableFormat> {
    PossibleValuesParser::new(["delta", "iceberg"]).try_map(|name| serde_json::from_value(name.into()))
}
