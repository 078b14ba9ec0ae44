//! Casts to `binary`.

use base64::prelude::{BASE64_STANDARD, Engine};
use cupel_common::value_format::ValueFormat;

use super::error::CastError;

/// The start of the JSON object that represents a typed source's non-text bytes, such as `{"\\x":"00ff"}`.
pub const HEX_OBJECT_PREFIX: &str = r#"{"\\x":""#;

/// Returns the bytes that `text` represents, if it is an object that starts with [`HEX_OBJECT_PREFIX`].
pub fn parse_hex_object(text: &str) -> Option<Vec<u8>> {
    decode_hex(text.strip_prefix(HEX_OBJECT_PREFIX)?.strip_suffix("\"}")?)
}

/// Decodes a hex object, or `\x` followed by hexadecimal digits, as databases export binary values. Other text is
/// decoded as base64 if `format` says so, and otherwise gives its own bytes.
pub fn to_binary(text: &str, format: &ValueFormat) -> Result<Vec<u8>, CastError> {
    let hex_bytes = parse_hex_object(text).or_else(|| decode_hex(text.strip_prefix("\\x")?));
    match (hex_bytes, format) {
        (Some(bytes), _) => Ok(bytes),
        (None, ValueFormat::Base64) => BASE64_STANDARD.decode(text).map_err(|_| "in base64"),
        (None, _) => Ok(text.as_bytes().to_vec()),
    }
}

fn decode_hex(digits: &str) -> Option<Vec<u8>> {
    let (pairs, []) = digits.as_bytes().as_chunks::<2>() else { return None };
    let parse_digit = |byte: u8| char::from(byte).to_digit(16);
    pairs.iter().map(|&[high, low]| Some((parse_digit(high)? * 16 + parse_digit(low)?) as u8)).collect()
}
