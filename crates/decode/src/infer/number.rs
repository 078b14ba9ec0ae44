//! Determines which numeric type holds a number without altering it.

use cupel_common::schema::Type;

use crate::cast::{EXACT_DOUBLE_DIGITS, extract_significant_digits};

/// Returns whether `text` is the canonical form of a 64-bit integer.
pub fn is_plain_integer(text: &str) -> bool {
    let digits = text.strip_prefix('-').unwrap_or(text);
    (text == "0" || digits.starts_with(|first| matches!(first, '1'..='9'))) && text.parse::<i64>().is_ok()
}

/// Returns whether a double preserves the number `text`.
///
/// If `is_string`, the value was not a JSON number, and its exact characters must be preserved too: `1.10` may be a
/// version, and `1.234` may have a thousands separator.
pub fn round_trips_as_double(text: &str, is_string: bool) -> bool {
    if !is_string && text.len() <= EXACT_DOUBLE_DIGITS && !text.contains(['e', 'E']) {
        return true;
    }
    let Some(value) = text.parse::<f64>().ok().filter(|value| value.is_finite()) else { return false };
    if is_string {
        return value.to_string() == text && !may_have_thousands_separator(text);
    }
    extract_significant_digits(text) == extract_significant_digits(&format!("{value:e}"))
}

fn may_have_thousands_separator(text: &str) -> bool {
    let Some((integer_part, fraction)) = text.trim_start_matches('-').split_once('.') else { return false };
    integer_part.len() <= 3 && integer_part != "0" && fraction.len() == 3
}

/// Returns the type that preserves `text`, which is `string` if no numeric type does.
pub fn infer_number_type(text: &str, is_string: bool) -> Type {
    if is_plain_integer(text) {
        Type::BigInt
    } else if round_trips_as_double(text, is_string) {
        Type::Double
    } else {
        Type::String
    }
}
