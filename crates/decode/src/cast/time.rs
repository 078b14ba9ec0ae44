//! Casts to dates and timestamps. ISO 8601 has a fast path, and any other unambiguous format is accepted too.

use std::ops::RangeInclusive;

use chrono::format::{self, Item, Parsed};
use chrono::{DateTime, MappedLocalTime, Month, NaiveDate, NaiveTime, TimeZone, Weekday};
use chrono_tz::Tz;
use cupel_common::schema::MICROS_PER_DAY;
use cupel_common::value_format::ValueFormat;

use super::error::CastError;
use super::number::{Remainder, parse_scaled};

/// The years 1 to 9999, which every table reader supports, in days since 1970.
pub const VALID_DAYS: RangeInclusive<i64> = -719_162..=2_932_896;
pub const NANOS_PER_MICRO: i64 = 1000;
const MICROS_PER_SECOND: i64 = 1_000_000;
/// The number of fraction digits that a microsecond timestamp holds.
const MICROSECOND_DIGITS: usize = 6;
/// The number of further digits that a nanosecond timestamp holds.
const SUB_MICROSECOND_DIGITS: usize = 3;
const MAX_LENIENT_TEXT_BYTES: usize = 64;

const UNKNOWN_FORMAT: CastError = "in ISO 8601; for another notation, set the column's `format`";
const NO_SUCH_TIME: CastError = "but the calendar has no such date or time";
const AMBIGUOUS: CastError =
    "but the order of day, month and year is ambiguous: set the column's `format`, such as \"%d/%m/%Y\"";
const BARE_NUMBER: CastError =
    "but a bare number is ambiguous: set the column's `format` to epoch_s, epoch_ms, epoch_us or epoch_ns";
const OUT_OF_RANGE: CastError = "within the years 1 to 9999; check the column's `format`";

struct ParsedTimestamp {
    /// The local date and time, in microseconds since 1970.
    local_micros: i64,
    /// The offset from UTC, if the text has one.
    offset_seconds: Option<i64>,
}

/// Returns microseconds since 1970 in UTC, and truncates finer digits. `timezone` applies if `text` has no offset.
#[inline]
pub fn to_timestamp(text: &str, format: &ValueFormat, timezone: Option<Tz>) -> Result<i64, CastError> {
    let ParsedTimestamp { local_micros, offset_seconds } = parse_timestamp(text, format)?;
    let micros = match (offset_seconds, timezone) {
        (Some(seconds), _) => local_micros - seconds * MICROS_PER_SECOND,
        (None, None) => local_micros,
        (None, Some(timezone)) => convert_to_utc(local_micros, timezone)?,
    };
    if VALID_DAYS.contains(&micros.div_euclid(MICROS_PER_DAY)) { Ok(micros) } else { Err(OUT_OF_RANGE) }
}

/// Like [`to_timestamp`], for only the most common notation: `2026-06-30T10:00:00Z` with up to six fraction digits. It
/// rejects a leap second, so its results are always exact.
#[inline]
pub fn parse_utc_timestamp(text: &[u8]) -> Option<i64> {
    const MAX_LENGTH: usize = "2026-06-30T10:00:00.123456Z".len();
    let [_, _, _, _, _, _, _, _, _, _, b'T', _, _, _, _, _, _, b'0'..=b'5', .., b'Z'] = text else { return None };
    let micros = parse_iso(text).filter(|_| text.len() <= MAX_LENGTH)?.local_micros;
    VALID_DAYS.contains(&micros.div_euclid(MICROS_PER_DAY)).then_some(micros)
}

#[inline]
fn convert_to_utc(local_micros: i64, timezone: Tz) -> Result<i64, CastError> {
    let local_time = DateTime::from_timestamp_micros(local_micros).ok_or(OUT_OF_RANGE)?.naive_utc();
    match timezone.from_local_datetime(&local_time) {
        MappedLocalTime::Single(time) => Ok(time.timestamp_micros()),
        MappedLocalTime::Ambiguous(..) => Err("but source.timezone shows this time twice, as its clocks go back"),
        MappedLocalTime::None => Err("but source.timezone skips this time, as its clocks go forward"),
    }
}

/// Returns the local date and time in microseconds since 1970. An offset other than zero is an error.
pub fn to_timestamp_ntz(text: &str, format: &ValueFormat) -> Result<i64, CastError> {
    match parse_timestamp(text, format)?.offset_seconds {
        None | Some(0) => to_timestamp(text, format, None),
        Some(_) => Err("which has no time zone, but this has an offset"),
    }
}

/// Returns the nanoseconds that [`to_timestamp`] truncates, from 0 to 999, or `None` if `text` has even finer digits.
#[inline]
pub fn parse_sub_microsecond_digits(text: &str, format: &ValueFormat) -> Option<i16> {
    if let ValueFormat::Epoch(scale) = format
        && let Ok((nanos, remainder)) = parse_scaled(text, scale + SUB_MICROSECOND_DIGITS as i32)
    {
        return (remainder == Remainder::Zero).then_some(nanos.rem_euclid(NANOS_PER_MICRO.into()) as i16);
    }
    if let ValueFormat::Strftime(items) = format {
        let mut parsed = Parsed::new();
        if format::parse(&mut parsed, text, items.iter()).is_ok() {
            return Some((i64::from(parsed.nanosecond().unwrap_or(0)) % NANOS_PER_MICRO) as i16);
        }
    }
    // Only the fraction of a second has seven digits or more after a point or a comma.
    let bytes = text.as_bytes();
    let Some(separator_index) = bytes.iter().rposition(|byte| matches!(byte, b'.' | b',')) else { return Some(0) };
    let fraction = &bytes[separator_index + 1..];
    let digit_count = fraction.iter().take_while(|byte| byte.is_ascii_digit()).count();
    let digits = fraction.get(MICROSECOND_DIGITS..digit_count).unwrap_or_default();
    let nanos = digits.iter().zip([100, 10, 1]).map(|(digit, weight)| i16::from(digit - b'0') * weight).sum();
    digits.iter().skip(SUB_MICROSECOND_DIGITS).all(|&digit| digit == b'0').then_some(nanos)
}

/// Returns days since 1970. A time of day other than midnight is an error.
pub fn to_date(text: &str, format: &ValueFormat) -> Result<i32, CastError> {
    let is_compact = matches!(format, ValueFormat::Standard)
        && text.len() == "20260630".len()
        && (text.starts_with("19") || text.starts_with("20"));
    let local_micros = match text.parse::<u32>() {
        Ok(digits) if is_compact => {
            compute_epoch_days(digits / 10_000, digits / 100 % 100, digits % 100).ok_or(NO_SUCH_TIME)? * MICROS_PER_DAY
        }
        _ => parse_timestamp(text, format)?.local_micros,
    };
    if local_micros % MICROS_PER_DAY != 0 {
        return Err("but this has a time of day; declare a timestamp, and derive the date with `expr`");
    }
    let days = local_micros / MICROS_PER_DAY;
    if VALID_DAYS.contains(&days) { Ok(days as i32) } else { Err(OUT_OF_RANGE) }
}

/// Parses `text` in `format`. ISO 8601 is accepted whatever the format is.
#[inline]
fn parse_timestamp(text: &str, format: &ValueFormat) -> Result<ParsedTimestamp, CastError> {
    let try_iso = || parse_iso(text.as_bytes());
    match format {
        ValueFormat::Standard | ValueFormat::Base64 => try_iso().map_or_else(|| parse_lenient_timestamp(text), Ok),
        ValueFormat::Strftime(items) => parse_strftime(text, items).or_else(try_iso).ok_or("in the column's `format`"),
        ValueFormat::Epoch(scale) => match parse_scaled(text, *scale) {
            Ok((micros, remainder)) => {
                let floor = micros - i128::from(text.starts_with('-') && remainder != Remainder::Zero);
                let local_micros = floor.try_into().map_err(|_| OUT_OF_RANGE)?;
                Ok(ParsedTimestamp { local_micros, offset_seconds: Some(0) })
            }
            Err(_) => try_iso().ok_or("as a number, by the column's `format`"),
        },
    }
}

#[inline]
fn compute_epoch_days(year: u32, month: u32, day: u32) -> Option<i64> {
    NaiveDate::from_ymd_opt(year as i32, month, day).map(|date| date.to_epoch_days().into())
}

/// Returns microseconds since midnight, or `None` if a component is out of range.
#[inline]
fn compute_time_micros(hour: u32, minute: u32, second: u32) -> Option<i64> {
    (hour < 24 && minute < 60 && second < 60).then(|| i64::from(hour * 3600 + minute * 60 + second) * MICROS_PER_SECOND)
}

/// Like [`compute_time_micros`], but adds `fraction_micros`, and also accepts `24:00:00` and a leap second. Both count as
/// the start of the next minute.
#[inline]
fn compute_time_of_day(hour: u32, minute: u32, second: u32, fraction_micros: i64) -> Option<i64> {
    let micros = compute_time_micros(hour, minute, second).or_else(|| match (hour, minute, second) {
        (24, 0, 0) if fraction_micros == 0 => Some(MICROS_PER_DAY),
        // Every offset from UTC is a multiple of 15 minutes.
        (_, 14 | 29 | 44 | 59, 60) => Some(compute_time_micros(hour, minute, 59)? + MICROS_PER_SECOND),
        _ => None,
    })?;
    Some(micros + fraction_micros)
}

/// Returns whether `text`, which was cast to `micros`, is a leap second. It then equals the following second.
#[inline]
pub fn is_leap_second(text: &str, micros: i64) -> bool {
    micros.rem_euclid(60 * MICROS_PER_SECOND) < MICROS_PER_SECOND && text.contains(":60")
}

/// `digits` must be short enough not to overflow.
#[inline]
fn parse_digits(digits: &[u8]) -> Option<u32> {
    digits.iter().try_fold(0, |value, byte| byte.is_ascii_digit().then(|| value * 10 + u32::from(byte - b'0')))
}

/// Parses `2026-06-30`, or `2026-06-30T10:00:00` with an optional fraction and offset.
#[inline(always)]
fn parse_iso(text: &[u8]) -> Option<ParsedTimestamp> {
    let (date @ [_, _, _, _, b'-', _, _, b'-', _, _], rest) = text.split_first_chunk::<10>()? else { return None };
    let days = compute_epoch_days(parse_digits(&date[..4])?, parse_digits(&date[5..7])?, parse_digits(&date[8..])?)?;
    let midnight_micros = days * MICROS_PER_DAY;
    if rest.is_empty() {
        return Some(ParsedTimestamp { local_micros: midnight_micros, offset_seconds: None });
    }
    let (time @ [b'T' | b' ' | b't', _, _, b':', _, _, b':', _, _], rest) = rest.split_first_chunk::<9>()? else {
        return None;
    };
    let (fraction_micros, rest) = parse_fraction(rest);
    let [hour, minute, second] = [parse_digits(&time[1..3])?, parse_digits(&time[4..6])?, parse_digits(&time[7..])?];
    let local_micros = midnight_micros + compute_time_of_day(hour, minute, second, fraction_micros)?;
    Some(ParsedTimestamp { local_micros, offset_seconds: parse_offset(rest)? })
}

/// Returns the microseconds of an optional fraction at the start of `text`, and the remaining text.
#[inline(always)]
fn parse_fraction(text: &[u8]) -> (i64, &[u8]) {
    const WEIGHTS: [i64; MICROSECOND_DIGITS] = [100_000, 10_000, 1000, 100, 10, 1];
    let [b'.' | b',', rest @ ..] = text else { return (0, text) };
    let (digits, rest) = rest.split_at(rest.iter().take_while(|byte| byte.is_ascii_digit()).count());
    let micros = digits.iter().zip(WEIGHTS).map(|(digit, weight)| i64::from(digit - b'0') * weight).sum();
    (micros, rest)
}

/// Returns the offset from UTC in seconds. The result is `Some(None)` if `text` is empty, and `None` if it is invalid.
#[inline]
fn parse_offset(text: &[u8]) -> Option<Option<i64>> {
    let (sign, digits) = match text {
        [] => return Some(None),
        [b'Z' | b'z'] | b"UTC" | b"GMT" => return Some(Some(0)),
        [sign @ (b'+' | b'-'), digits @ ..] => (if *sign == b'-' { -1 } else { 1 }, digits),
        _ => return None,
    };
    let (hours, minutes) = match digits {
        [_, _] => (digits, &[][..]),
        [_, _, _, _] | [_, _, b':', _, _] => (&digits[..2], &digits[digits.len() - 2..]),
        _ => return None,
    };
    let offset_micros = compute_time_micros(parse_digits(hours)?, parse_digits(minutes)?, 0)?;
    Some(Some(sign * offset_micros / MICROS_PER_SECOND))
}

fn parse_strftime(text: &str, items: &[Item<'_>]) -> Option<ParsedTimestamp> {
    let mut parsed = Parsed::new();
    format::parse(&mut parsed, text, items.iter()).ok()?;
    if let Some(seconds) = parsed.timestamp() {
        let fraction_micros = i64::from(parsed.nanosecond().unwrap_or(0)) / NANOS_PER_MICRO;
        let local_micros = seconds.checked_mul(MICROS_PER_SECOND)?.checked_add(fraction_micros)?;
        return Some(ParsedTimestamp { local_micros, offset_seconds: Some(0) });
    }
    // `%Y` also matches two digits, which would be a year of the first century.
    if parsed.year().is_some_and(|year| (0..100).contains(&year) && !text.contains(&format!("{year:04}"))) {
        return None;
    }
    let time = if parsed.hour_mod_12().is_some() {
        parsed.set_minute(parsed.minute().unwrap_or(0).into()).ok()?;
        parsed.to_naive_time().ok()?
    } else {
        NaiveTime::MIN
    };
    let local_micros = parsed.to_naive_date().ok()?.and_time(time).and_utc().timestamp_micros();
    Some(ParsedTimestamp { local_micros, offset_seconds: parsed.offset().map(i64::from) })
}

/// Parses formats such as `2026/6/30 9:05`, `30.06.2026`, `Tue, 30 Jun 2026 10:00:00 GMT`, `June 30, 2026 1:00 PM` and
/// `20260630T100000Z`.
#[cold]
fn parse_lenient_timestamp(text: &str) -> Result<ParsedTimestamp, CastError> {
    if parse_scaled(text, 0).is_ok() {
        return Err(BARE_NUMBER);
    }
    let text = text.replace(['\u{a0}', '\u{202f}'], " ");
    if !text.is_ascii() || text.len() > MAX_LENIENT_TEXT_BYTES {
        return Err(UNKNOWN_FORMAT);
    }
    if let Some(extended) = expand_basic_iso(text.as_bytes()) {
        return parse_iso(&extended).ok_or(UNKNOWN_FORMAT);
    }
    let time_start = match text.find(':') {
        Some(colon_index) => text[..colon_index].trim_end_matches(|character: char| character.is_ascii_digit()).len(),
        None => text.len(),
    };
    let (date, time) = text.split_at(time_start);
    let midnight_micros = parse_lenient_date(date.strip_suffix('T').unwrap_or(date))? * MICROS_PER_DAY;
    if time.is_empty() {
        return Ok(ParsedTimestamp { local_micros: midnight_micros, offset_seconds: None });
    }
    let time = parse_lenient_time(time)?;
    Ok(ParsedTimestamp { local_micros: midnight_micros + time.local_micros, ..time })
}

/// Rewrites ISO 8601's basic format, `20260630T100000`, in its extended format.
fn expand_basic_iso(text: &[u8]) -> Option<Vec<u8>> {
    let (head, rest) = text.split_first_chunk::<15>()?;
    if head[8] != b'T' || parse_digits(&head[..8]).is_none() {
        return None;
    }
    Some([&head[..4], b"-", &head[4..6], b"-", &head[6..11], b":", &head[11..13], b":", &head[13..], rest].concat())
}

/// Returns days since 1970.
fn parse_lenient_date(text: &str) -> Result<i64, CastError> {
    let tokens: Vec<&str> = text
        .split([' ', ',', '/', '-', '.'])
        .filter(|token| !token.is_empty() && token.parse::<Weekday>().is_err())
        .collect();
    let [first, second, third] = tokens[..] else { return Err(UNKNOWN_FORMAT) };
    let (year, month, day) = match (parse_year(first), parse_year(third)) {
        (Some(year), _) => (year, parse_month_name(second).or(parse_day_or_month(second)), parse_day_or_month(third)),
        (_, Some(year)) => match (parse_month_name(first), parse_month_name(second)) {
            (month @ Some(_), None) => (year, month, parse_day_or_month(second)),
            (None, month @ Some(_)) => (year, month, parse_day_or_month(first)),
            _ => {
                let left = parse_day_or_month(first).ok_or(UNKNOWN_FORMAT)?;
                let right = parse_day_or_month(second).ok_or(UNKNOWN_FORMAT)?;
                if left != right && left.max(right) <= 12 {
                    return Err(AMBIGUOUS);
                }
                (year, Some(left.min(right)), Some(left.max(right)))
            }
        },
        _ => return Err(if parse_day_or_month(third).is_some() { AMBIGUOUS } else { UNKNOWN_FORMAT }),
    };
    compute_epoch_days(year, month.ok_or(UNKNOWN_FORMAT)?, day.ok_or(UNKNOWN_FORMAT)?).ok_or(NO_SUCH_TIME)
}

fn parse_year(token: &str) -> Option<u32> {
    if token.len() == 4 { parse_digits(token.as_bytes()) } else { None }
}

fn parse_month_name(token: &str) -> Option<u32> {
    token.parse::<Month>().ok().map(|month| month.number_from_month())
}

/// Parses up to two digits with an optional ordinal suffix.
fn parse_day_or_month(token: &str) -> Option<u32> {
    let digits = ["st", "nd", "rd", "th"].iter().find_map(|suffix| token.strip_suffix(suffix)).unwrap_or(token);
    if digits.len() <= 2 { parse_digits(digits.as_bytes()) } else { None }
}

/// Returns the time of day, as a timestamp on 1970-01-01.
fn parse_lenient_time(text: &str) -> Result<ParsedTimestamp, CastError> {
    let suffix_start = text.find(|character: char| !character.is_ascii_digit() && character != ':');
    let (time, suffix) = text.split_at(suffix_start.unwrap_or(text.len()));
    let parse_component =
        |digits: &str| if matches!(digits.len(), 1 | 2) { parse_digits(digits.as_bytes()) } else { None };
    let components = time.split(':').map(parse_component).collect::<Option<Vec<_>>>();
    let (hour, minute, second) = match components.as_deref() {
        Some(&[hour, minute]) => (hour, minute, None),
        Some(&[hour, minute, second]) => (hour, minute, Some(second)),
        _ => return Err(UNKNOWN_FORMAT),
    };
    let suffix = suffix.as_bytes();
    let (fraction_micros, suffix) = if second.is_some() { parse_fraction(suffix) } else { (0, suffix) };
    let suffix = suffix.trim_ascii().to_ascii_uppercase();
    let (hour, offset) = match suffix.as_slice() {
        [b'A', b'M', offset @ ..] if (1..=12).contains(&hour) => (hour % 12, offset),
        [b'P', b'M', offset @ ..] if (1..=12).contains(&hour) => (hour % 12 + 12, offset),
        offset => (hour, offset),
    };
    let offset_seconds = parse_offset(offset.trim_ascii()).ok_or(UNKNOWN_FORMAT)?;
    let local_micros = compute_time_of_day(hour, minute, second.unwrap_or(0), fraction_micros).ok_or(NO_SUCH_TIME)?;
    Ok(ParsedTimestamp { local_micros, offset_seconds })
}
