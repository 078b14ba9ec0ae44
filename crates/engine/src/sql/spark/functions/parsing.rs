//! Parses strings as Spark's casts do. Each parser takes trimmed text, and returns `None` if it is invalid.

use std::ops::RangeInclusive;
use std::str::FromStr;

use arrow::array::timezone::Tz;
use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime, NaiveTime, TimeZone};
use datafusion::common::Result;

use crate::sql::spark::errors::{create_overflow_error, create_unsupported_error};

pub const MICROS_PER_SECOND: i64 = 1_000_000;
const MAX_OFFSET_SECONDS: i64 = 18 * 3600;
/// The time zone database that Arrow uses has no transitions after this year.
pub const LAST_ZONE_RULE_YEAR: i32 = 2099;

pub fn convert_to_date(days: i64) -> Result<NaiveDate> {
    days.try_into().ok().and_then(NaiveDate::from_epoch_days).ok_or_else(create_overflow_error)
}

pub fn convert_to_time(micros: i64) -> Result<NaiveDateTime> {
    DateTime::from_timestamp_micros(micros).map(|time| time.naive_utc()).ok_or_else(create_overflow_error)
}

pub fn convert_to_micros(time: NaiveDateTime) -> i64 {
    time.and_utc().timestamp_micros()
}

pub fn trim_control(text: &str) -> &str {
    text.trim_matches(|character: char| character == ' ' || character.is_ascii_control())
}

pub fn parse_boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "t" | "true" | "y" | "yes" | "1" => Some(true),
        "f" | "false" | "n" | "no" | "0" => Some(false),
        _ => None,
    }
}

/// Java takes a suffix for the type, as in `1.5d`.
pub fn parse_float<T: FromStr>(text: &str) -> Result<Option<T>> {
    if text.contains(['p', 'P']) && text.trim_start_matches(['+', '-']).to_ascii_lowercase().starts_with("0x") {
        return Err(create_unsupported_error(format!("the hexadecimal float '{text}'"), "write it in decimal"));
    }
    if text.strip_prefix(['+', '-']).is_some_and(|rest| rest.eq_ignore_ascii_case("nan") && rest != "NaN") {
        return Ok(None);
    }
    let number = text.strip_suffix(['d', 'D', 'f', 'F']);
    let number = number.filter(|number| number.ends_with(|last: char| last.is_ascii_digit() || last == '.'));
    Ok(number.unwrap_or(text).parse().ok())
}

/// Returns the unscaled value at `scale`, rounded half away from zero.
pub fn parse_decimal(text: &str, scale: i8) -> Option<i128> {
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let unsigned = mantissa.strip_prefix(['+', '-']).unwrap_or(mantissa);
    let (integer, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let mut digits = integer.bytes().chain(fraction.bytes());
    if integer.len() + fraction.len() == 0 || !digits.clone().all(|digit| digit.is_ascii_digit()) {
        return None;
    }
    let kept_count = integer.len() as i64 + i64::from(exponent.parse::<i16>().ok()?) + i64::from(scale);
    let mut magnitude: i128 = 0;
    for _ in 0..kept_count {
        magnitude = magnitude.checked_mul(10)?.checked_add((digits.next().unwrap_or(b'0') - b'0').into())?;
    }
    magnitude = magnitude.checked_add((kept_count >= 0 && digits.next() >= Some(b'5')).into())?;
    Some(if mantissa.starts_with('-') { -magnitude } else { magnitude })
}

/// The unread part of a string.
pub struct Cursor<'a>(pub &'a str);

impl<'a> Cursor<'a> {
    pub fn skip_prefix(&mut self, prefix: &str) -> bool {
        let is_match = self.0.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix));
        if is_match {
            self.0 = &self.0[prefix.len()..];
        }
        is_match
    }

    /// Reads as many digits as `counts` allows.
    pub fn read_digits(&mut self, counts: RangeInclusive<usize>) -> Option<&'a str> {
        let count = self.0.bytes().take(*counts.end()).take_while(u8::is_ascii_digit).count();
        let (digits, rest) = self.0.split_at(count);
        self.0 = rest;
        counts.contains(&count).then_some(digits)
    }

    pub fn read_number(&mut self, digit_counts: RangeInclusive<usize>) -> Option<u32> {
        self.read_digits(digit_counts)?.parse().ok()
    }

    /// Reads the digits of a fraction of a second as microseconds.
    pub fn read_fraction(&mut self, digit_counts: RangeInclusive<usize>) -> Option<u32> {
        let digits = self.read_digits(digit_counts)?.bytes().chain(std::iter::repeat(b'0'));
        Some(digits.take(6).fold(0, |micros, digit| micros * 10 + u32::from(digit - b'0')))
    }

    /// Reads `yyyy[-m[-d]]`. Returns the date, and whether it has all three parts.
    fn read_date(&mut self, max_year_digits: usize) -> Option<(NaiveDate, bool)> {
        let sign = if !self.skip_prefix("+") && self.skip_prefix("-") { -1 } else { 1 };
        let year = sign * self.read_number(4..=max_year_digits)? as i32;
        let month = if self.skip_prefix("-") { self.read_number(1..=2)? } else { 1 };
        let has_day = self.skip_prefix("-");
        Some((NaiveDate::from_ymd_opt(year, month, if has_day { self.read_number(1..=2)? } else { 1 })?, has_day))
    }

    /// Reads `h[:m[:s[.fraction]]]`. Only a time with seconds can have more text after it.
    fn read_time(&mut self) -> Option<NaiveTime> {
        let hour = self.read_number(1..=2)?;
        let minute = if self.skip_prefix(":") { self.read_number(1..=2)? } else { 0 };
        let has_second = self.skip_prefix(":");
        let second = if has_second { self.read_number(1..=2)? } else { 0 };
        let micros = if has_second && self.skip_prefix(".") { self.read_fraction(0..=usize::MAX)? } else { 0 };
        NaiveTime::from_hms_micro_opt(hour, minute, second, micros).filter(|_| has_second || self.0.is_empty())
    }
}

/// Returns days since 1970.
pub fn parse_date(text: &str) -> Option<i64> {
    let mut cursor = Cursor(text);
    let (date, is_complete) = cursor.read_date(7)?;
    (cursor.0.is_empty() || (is_complete && cursor.0.starts_with([' ', 'T']))).then(|| date.to_epoch_days().into())
}

/// Returns microseconds since 1970. A zone in `text` has no effect unless `applies_zone`.
pub fn parse_timestamp(text: &str, applies_zone: bool) -> Result<Option<i64>> {
    let is_time = text.starts_with('T') || text.bytes().take(3).any(|byte| byte == b':');
    if applies_zone && is_time && Cursor(text.trim_start_matches('T')).read_time().is_some() {
        return Err(create_unsupported_error(format!("the timestamp '{text}' without a date"), "add the date"));
    }
    let mut cursor = Cursor(text);
    let Some((date, is_complete)) = cursor.read_date(6) else { return Ok(None) };
    if cursor.0.is_empty() {
        return Ok(Some(convert_to_micros(date.into())));
    }
    let Some(time_text) = cursor.0.strip_prefix([' ', 'T']).filter(|_| is_complete) else { return Ok(None) };
    cursor = Cursor(time_text);
    let Some(time) = cursor.read_time() else { return Ok(None) };
    let local_time = date.and_time(time);
    let offset_seconds = find_zone_offset(cursor.0.trim_start(), local_time)?;
    Ok(offset_seconds
        .map(|seconds| convert_to_micros(local_time) - i64::from(applies_zone) * seconds * MICROS_PER_SECOND))
}

/// Returns the seconds by which `zone` is ahead of UTC at `local_time`.
fn find_zone_offset(zone: &str, local_time: NaiveDateTime) -> Result<Option<i64>> {
    let offset = ["UTC", "GMT", "UT"].iter().find_map(|prefix| zone.strip_prefix(prefix)).unwrap_or(zone);
    if offset.is_empty() || zone == "Z" {
        return Ok(Some(0));
    }
    if offset.starts_with(['+', '-']) {
        return Ok(parse_offset(offset));
    }
    let named_zone = zone.parse::<Tz>().ok();
    // Java also knows abbreviations such as `PST`.
    if named_zone.is_none() && !(zone.len() == 3 && zone.bytes().all(|byte| byte.is_ascii_uppercase())) {
        return Ok(None);
    }
    let time = named_zone.and_then(|zone| zone.from_local_datetime(&local_time).earliest());
    match time.filter(|_| local_time.year() <= LAST_ZONE_RULE_YEAR) {
        Some(time) => Ok(Some((local_time - time.naive_utc()).num_seconds())),
        None => Err(create_unsupported_error(format!("the time {local_time} in {zone}"), "write an offset")),
    }
}

/// Parses `+h`, `+hhmm`, `+h:m` or one of them with seconds, and returns seconds.
fn parse_offset(text: &str) -> Option<i64> {
    let mut cursor = Cursor(&text[1..]);
    let mut seconds = i64::from(cursor.read_number(1..=2)?) * 3600;
    for unit_seconds in [60, 1] {
        if !cursor.0.is_empty() {
            let digit_counts = if cursor.skip_prefix(":") { 1..=2 } else { 2..=2 };
            seconds += i64::from(cursor.read_number(digit_counts).filter(|&count| count < 60)?) * unit_seconds;
        }
    }
    (cursor.0.is_empty() && seconds <= MAX_OFFSET_SECONDS).then_some(if text.starts_with('-') {
        -seconds
    } else {
        seconds
    })
}
