//! The bare `NaN`, `Infinity` and `-Infinity` that Python writes, and that standard JSON lacks.

use super::json_nesting::NestingTracker;
use crate::cast::NON_FINITE_LITERALS;

/// Appends the value `json` to `output`, with each bare non-finite number as a string, so that any parser reads it.
pub fn push_standard_json(output: &mut Vec<u8>, json: &[u8]) {
    let mut copied_length = 0;
    if json.first() != Some(&b'"') && memchr::memchr2(b'N', b'I', json).is_some() {
        let mut nesting = NestingTracker::default();
        for (index, &byte) in json.iter().enumerate() {
            nesting.push_byte(byte);
            if !nesting.is_in_string
                && index >= copied_length
                && let Some(literal) =
                    NON_FINITE_LITERALS.iter().find(|text| json[index..].starts_with(text.as_bytes()))
            {
                output.extend_from_slice(&json[copied_length..index]);
                output.extend(format!("\"{literal}\"").bytes());
                copied_length = index + literal.len();
            }
        }
    }
    output.extend_from_slice(&json[copied_length..]);
}
