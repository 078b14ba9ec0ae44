//! A field's value, as a byte range of its record.

use std::borrow::Cow;
use std::ops::Range;

use jiter::{Jiter, JiterError, Peek};
use wide::u8x16;

use super::structural_index::StructuralIndex;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ValueKind {
    /// The record does not have the field.
    #[default]
    Absent,
    Null,
    /// A string without escapes. The range excludes any quotes.
    Text,
    /// A JSON string with escapes. The range includes its quotes.
    EscapedJson,
    /// A CSV cell with doubled quotes or escapes. The range excludes the enclosing quotes.
    EscapedCsv,
    Number,
    Boolean,
    /// A JSON array or object.
    Nested,
}

/// With two fields, this struct is passed in registers. With three it is copied through memory, which stalls the CPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct ValueSpan {
    pub kind: ValueKind,
    /// The start in the low 32 bits, and the end in the high 32 bits.
    packed_range: u64,
}

impl ValueSpan {
    #[inline]
    pub fn new(kind: ValueKind, range: Range<usize>) -> Self {
        Self { kind, packed_range: range.start as u64 | (range.end as u64) << 32 }
    }

    /// Returns a span that covers all of `text`.
    #[inline]
    pub fn from_text(text: &str) -> Self {
        Self::new(ValueKind::Text, 0..text.len())
    }

    #[inline]
    pub fn range(self) -> Range<usize> {
        self.packed_range as u32 as usize..(self.packed_range >> 32) as usize
    }

    #[inline]
    pub fn get_raw_text(self, record: &str) -> &str {
        &record[self.range()]
    }

    /// Returns the value's text with any escapes resolved.
    #[inline]
    pub fn unescape(self, record: &str) -> Cow<'_, str> {
        let raw_text = self.get_raw_text(record);
        match self.kind {
            ValueKind::EscapedJson => {
                Jiter::new(raw_text.as_bytes()).next_str().expect("the string was parsed before").to_owned().into()
            }
            ValueKind::EscapedCsv => {
                let quote = &record[self.range().start - 1..self.range().start];
                raw_text.replace(&quote.repeat(2), quote).into()
            }
            _ => raw_text.into(),
        }
    }

    /// Parses the next JSON value. `peek` is the result of `parser.peek()`.
    pub fn parse_next(parser: &mut Jiter<'_>, peek: Peek) -> Result<Self, JiterError> {
        let start = parser.current_index();
        let kind = match peek {
            Peek::String => {
                let length = parser.known_str()?.len();
                // Every escape sequence is longer than the character that it encodes.
                if parser.current_index() == start + length + 2 {
                    return Ok(Self::new(ValueKind::Text, start + 1..start + 1 + length));
                }
                ValueKind::EscapedJson
            }
            Peek::Null => parser.known_null().map(|()| ValueKind::Null)?,
            Peek::True | Peek::False => parser.known_bool(peek).map(|_| ValueKind::Boolean)?,
            Peek::Array | Peek::Object => parser.known_skip(peek).map(|()| ValueKind::Nested)?,
            _ => parser.known_number_bytes(peek).map(|_| ValueKind::Number)?,
        };
        Ok(Self::new(kind, start..parser.current_index()))
    }

    /// Returns the JSON value at `start` and its end index.
    #[inline(always)]
    pub fn parse_at(record: &[u8], start: usize, structural_index: &mut StructuralIndex) -> Option<(Self, usize)> {
        if matches!(record.get(start), Some(b'{' | b'['))
            && let Some(length) = structural_index.find_value_length(&record[start..])
        {
            return Some((Self::new(ValueKind::Nested, start..start + length), start + length));
        }
        Self::parse_scalar(record, start)
    }

    /// Like [`Self::parse_at`], but an array or an object is not indexed. The most common values bypass the parser.
    #[inline(always)]
    pub fn parse_scalar(record: &[u8], start: usize) -> Option<(Self, usize)> {
        let remaining = &record[start..];
        if let Some(length) = remaining.strip_prefix(b"\"").and_then(find_plain_string_end) {
            return Some((Self::new(ValueKind::Text, start + 1..start + 1 + length), start + length + 2));
        }
        if remaining.starts_with(b"null") {
            let end = start + b"null".len();
            return Some((Self::new(ValueKind::Null, start..end), end));
        }
        if let Some(length) = find_plain_number_end(remaining) {
            return Some((Self::new(ValueKind::Number, start..start + length), start + length));
        }
        Self::parse_uncommon_value(record, start)
    }

    #[inline(never)]
    fn parse_uncommon_value(record: &[u8], start: usize) -> Option<(Self, usize)> {
        let mut parser = Jiter::new(&record[start..]).with_allow_inf_nan();
        let value = parser.peek().and_then(|peek| Self::parse_next(&mut parser, peek)).ok()?;
        let range = start + value.range().start..start + value.range().end;
        Some((Self::new(value.kind, range), start + parser.current_index()))
    }
}

/// Returns the index of the closing quote, if no escape or control character precedes it.
#[inline(always)]
fn find_plain_string_end(text: &[u8]) -> Option<usize> {
    const LAST_CONTROL: u8 = 0x1f;
    let (chunks, remainder) = text.as_chunks::<16>();
    let find_in_chunk = |(chunk_index, chunk): (usize, &[u8; 16])| {
        let bytes = u8x16::from_array(*chunk);
        let is_control = bytes.min(u8x16::splat(LAST_CONTROL)).simd_eq(bytes);
        let mask = (bytes.simd_eq(u8x16::splat(b'"')) | bytes.simd_eq(u8x16::splat(b'\\')) | is_control).to_bitmask();
        (mask != 0).then(|| chunk_index * chunk.len() + mask.trailing_zeros() as usize)
    };
    let index = chunks.iter().enumerate().find_map(find_in_chunk).or_else(|| {
        let index = remainder.iter().position(|byte| matches!(byte, b'"' | b'\\' | ..=LAST_CONTROL))?;
        Some(text.len() - remainder.len() + index)
    })?;
    (text[index] == b'"').then_some(index)
}

/// Returns the length of a number without a sign, a leading zero or an exponent, if `,`, `]` or `}` follows it.
#[inline(always)]
fn find_plain_number_end(text: &[u8]) -> Option<usize> {
    const MAX_DIGITS: usize = 20;
    let count_digits = |text: &[u8]| text.iter().take(MAX_DIGITS).take_while(|byte| byte.is_ascii_digit()).count();
    let [b'1'..=b'9', ..] = text else { return None };
    let mut length = count_digits(text);
    if let [b'.', fraction @ ..] = &text[length..]
        && let digit_count @ 1.. = count_digits(fraction)
    {
        length += 1 + digit_count;
    }
    matches!(text.get(length), Some(b',' | b']' | b'}')).then_some(length)
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn fast_paths_agree_with_the_parser() {
        let tokens = ["\"", "\\", "\\n", "\t", "é", "abcdefg", "0", "7", "1234567", ".", "e", "-", ",", "]", "}", " "];
        let mut rng = StdRng::seed_from_u64(0);
        for _ in 0..50_000 {
            let text = String::from_iter((0..rng.random_range(1..12)).map(|_| *tokens.choose(&mut rng).unwrap()));
            let mut parser = Jiter::new(text.as_bytes());
            let value = parser.peek().and_then(|peek| ValueSpan::parse_next(&mut parser, peek)).ok();
            let expected = value.map(|value| (value.kind, value.range(), parser.current_index()));
            let actual = ValueSpan::parse_scalar(text.as_bytes(), 0);
            assert_eq!(actual.map(|(value, end)| (value.kind, value.range(), end)), expected, "{text:?}");
        }
    }
}
