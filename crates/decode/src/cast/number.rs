//! Casts to numeric types. Integers and decimals are computed from their digits, never through a float.

use std::borrow::Cow;
use std::fmt::LowerExp;
use std::str::FromStr;

use super::error::CastError;

/// Every decimal number with at most this many significant digits round-trips through a double.
pub const EXACT_DOUBLE_DIGITS: usize = f64::DIGITS as usize;
/// The numbers that Python writes as JSON, although the standard lacks them.
pub const NON_FINITE_LITERALS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];
/// The exact decimal expansion of a double has fewer significant digits than this.
const MAX_FLOAT_DIGITS: usize = 800;
/// The number of digits that follow a thousands separator.
const GROUP_LENGTH: usize = 3;
const GROUP_SEPARATORS: [char; 7] = ['.', ',', ' ', '\'', '\u{2019}', '\u{a0}', '\u{202f}'];

const NOT_A_NUMBER: CastError = "but this is not a number";
const OUT_OF_RANGE: CastError = "but this is out of its range";
const AMBIGUOUS: CastError = "but this is ambiguous: set source.decimal_separator to \".\" or \",\"";

/// Determines whether `.` and `,` are decimal or thousands separators.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum NumberStyle {
    /// A JSON number, which can have only a decimal point.
    Plain,
    /// A JSON string, or a cell of a comma-delimited CSV.
    #[default]
    PointExpected,
    /// A cell of a CSV with another delimiter, where `2,50` is unambiguous.
    CommaPossible,
    /// A cell of a semicolon-delimited CSV, where `1.000` may be one thousand.
    CommaLikely,
    /// The value of `source.decimal_separator`.
    Configured(char),
}

#[inline]
pub fn to_integer<T: TryFrom<i128>>(text: &str, style: NumberStyle) -> Result<T, CastError> {
    let value = match text.parse::<i64>() {
        Ok(value) => value.into(),
        Err(_) => match parse_scaled(&normalize_number(text, style, false)?, 0)? {
            (value, Remainder::Zero) => value,
            _ => return Err("but this has a fraction"),
        },
    };
    T::try_from(value).map_err(|_| OUT_OF_RANGE)
}

/// Returns the value multiplied by 10 to the power of `scale`, rounded half away from zero.
pub fn to_decimal(text: &str, style: NumberStyle, precision: u8, scale: u8) -> Result<i128, CastError> {
    let text = normalize_number(text, style, usize::from(scale) >= GROUP_LENGTH)?;
    let (mut value, remainder) = parse_scaled(&text, scale.into())?;
    if remainder == Remainder::HalfOrMore {
        value = value.saturating_add(if text.starts_with('-') { -1 } else { 1 });
    }
    if value.unsigned_abs() < 10u128.pow(precision.into()) { Ok(value) } else { Err(OUT_OF_RANGE) }
}

#[inline]
pub fn to_float<T: FromStr + Copy + Into<f64>>(text: &str, style: NumberStyle) -> Result<T, CastError> {
    let text = normalize_number(text, style, true)?;
    let value: T = text.parse().map_err(|_| NOT_A_NUMBER)?;
    // The parser returns infinity on overflow and zero on underflow.
    let is_out_of_range = (value.into().is_infinite() || value.into() == 0.0)
        && text.bytes().take_while(|byte| !matches!(byte, b'e' | b'E')).any(|byte| matches!(byte, b'1'..=b'9'));
    if is_out_of_range { Err(OUT_OF_RANGE) } else { Ok(value) }
}

/// Parses a JSON number that has no exponent, and so few digits that a double holds it exactly.
#[inline]
pub fn parse_short_double(text: &str) -> Option<f64> {
    let is_short = text.len() <= EXACT_DOUBLE_DIGITS && !text.bytes().any(|byte| byte.is_ascii_alphabetic());
    is_short.then(|| text.parse().ok())?
}

/// Returns whether [`to_decimal`] keeps every digit of `text`.
pub fn is_exact_decimal(text: &str, style: NumberStyle, scale: u8) -> bool {
    let normalized = normalize_number(text, style, usize::from(scale) >= GROUP_LENGTH);
    matches!(normalized.and_then(|text| parse_scaled(&text, scale.into())), Ok((_, Remainder::Zero)))
}

/// Returns whether `value`, formatted with as many digits as `text` has, equals `text`. `0.1` and `0.10000000000000001`
/// are both exact for the same double, whereas `9007199254740993` is rounded to an adjacent integer.
pub fn is_exact_float(text: &str, value: impl LowerExp) -> bool {
    let digits = extract_significant_digits(text);
    digits.is_empty()
        || digits == extract_significant_digits(&format!("{value:e}"))
        || digits == extract_significant_digits(&format!("{value:.*e}", digits.len().min(MAX_FLOAT_DIGITS) - 1))
}

/// Returns the digits of the mantissa of `text`, without leading and trailing zeros.
pub fn extract_significant_digits(text: &str) -> String {
    let mantissa = text.chars().take_while(|character| !matches!(character, 'e' | 'E'));
    String::from_iter(mantissa.filter(char::is_ascii_digit)).trim_matches('0').to_owned()
}

/// The fraction that [`parse_scaled`] truncated.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Remainder {
    Zero,
    BelowHalf,
    HalfOrMore,
}

/// Parses a number without thousands separators, multiplies it by 10 to the power of `scale`, and truncates it.
pub(super) fn parse_scaled(text: &str, scale: i32) -> Result<(i128, Remainder), CastError> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let (mantissa, exponent) = match unsigned.split_once(['e', 'E']) {
        Some((mantissa, exponent)) => (mantissa, exponent.parse::<i32>().map_err(|_| NOT_A_NUMBER)?),
        None => (unsigned, 0),
    };
    let (integer_part, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digit_count = (integer_part.len() + fraction.len()) as i64;
    let iter_digits = || integer_part.bytes().chain(fraction.bytes());
    if digit_count == 0 || !iter_digits().all(|byte| byte.is_ascii_digit()) {
        return Err(NOT_A_NUMBER);
    }
    let kept_count = integer_part.len() as i64 + i64::from(exponent) + i64::from(scale);
    let mut value = 0i128;
    let mut remainder = Remainder::Zero;
    for (index, digit) in (0..).zip(iter_digits().map(|byte| byte - b'0')) {
        if index < kept_count {
            value = value.checked_mul(10).and_then(|value| value.checked_add(digit.into())).ok_or(OUT_OF_RANGE)?;
        } else if digit > 0 && remainder == Remainder::Zero {
            remainder = if index == kept_count && digit >= 5 { Remainder::HalfOrMore } else { Remainder::BelowHalf };
        }
    }
    if value != 0 && kept_count > digit_count {
        let factor = u32::try_from(kept_count - digit_count).ok().and_then(|zero_count| 10i128.checked_pow(zero_count));
        value = factor.and_then(|factor| value.checked_mul(factor)).ok_or(OUT_OF_RANGE)?;
    }
    Ok((if text.starts_with('-') { -value } else { value }, remainder))
}

/// Rewrites `1.234,5` or `1 234.5` as `1234.5`. `allows_thousandths` is whether the column's type can hold three
/// fraction digits.
#[inline]
fn normalize_number(text: &str, style: NumberStyle, allows_thousandths: bool) -> Result<Cow<'_, str>, CastError> {
    if style == NumberStyle::Plain {
        return Ok(text.into());
    }
    let may_group_by_point =
        style == NumberStyle::Configured(',') || (style == NumberStyle::CommaLikely && !allows_thousandths);
    let point_count = text.bytes().filter(|&byte| byte == b'.').count();
    let is_standard = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'-' | b'+'));
    if is_standard && point_count <= usize::from(!may_group_by_point) {
        Ok(text.into())
    } else {
        normalize_separators(text, style, may_group_by_point).map(Cow::Owned)
    }
}

fn normalize_separators(text: &str, style: NumberStyle, may_group_by_point: bool) -> Result<String, CastError> {
    let (sign, unsigned) = match text.strip_prefix(['-', '\u{2212}']) {
        Some(unsigned) => ("-", unsigned),
        None => ("", text.strip_prefix('+').unwrap_or(text)),
    };
    let decimal_separator = detect_decimal_separator(unsigned, style, may_group_by_point)?;
    let (integer_part, fraction) = unsigned.split_once(decimal_separator).unwrap_or((unsigned, ""));
    let groups: Vec<&str> = integer_part.split(GROUP_SEPARATORS).collect();
    let integer_digits = groups.concat();
    if !is_valid_grouping(&groups) || !integer_digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(match style {
            NumberStyle::Configured(_) => "but this is not a number with that source.decimal_separator",
            _ => NOT_A_NUMBER,
        });
    }
    Ok(format!("{sign}{integer_digits}.{fraction}"))
}

fn detect_decimal_separator(unsigned: &str, style: NumberStyle, may_group_by_point: bool) -> Result<char, CastError> {
    if let NumberStyle::Configured(separator) = style {
        return Ok(separator);
    }
    let Some(last_index) = unsigned.rfind(['.', ',']) else { return Ok('.') };
    let last_separator = char::from(unsigned.as_bytes()[last_index]);
    let is_comma = last_separator == ',';
    let prefix = &unsigned[..last_index];
    let suffix = &unsigned[last_index + 1..];
    // Only a thousands separator can repeat.
    if prefix.contains(last_separator) {
        return Ok(if is_comma { '.' } else { ',' });
    }
    if !suffix.starts_with(|character: char| character.is_ascii_digit()) {
        return Err(NOT_A_NUMBER);
    }
    let is_only_separator = prefix.bytes().all(|byte| byte.is_ascii_digit());
    let may_be_thousands = is_valid_grouping(&[prefix, suffix]) && (is_comma || may_group_by_point);
    let is_unexpected_comma = is_comma && style == NumberStyle::PointExpected;
    if is_only_separator && (may_be_thousands || is_unexpected_comma) { Err(AMBIGUOUS) } else { Ok(last_separator) }
}

/// Returns whether `groups` have the lengths of digits between thousands separators.
fn is_valid_grouping(groups: &[&str]) -> bool {
    match groups {
        [] => false,
        [_] => true,
        [first, middle @ .., last] => {
            (1..=GROUP_LENGTH).contains(&first.len())
                && !first.starts_with('0')
                && last.len() == GROUP_LENGTH
                // The Indian numbering system has middle groups of two digits.
                && middle.iter().all(|group| matches!(group.len(), 2 | GROUP_LENGTH))
        }
    }
}
