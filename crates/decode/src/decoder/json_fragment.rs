//! Distinguishes a whole record from a valid JSON value that is only the start of a malformed record.

use super::json_lookahead::{Lookahead, NeedsMoreInput, ParseResult};

impl Lookahead<'_> {
    /// Returns whether the text after `end` belongs to the same record as the valid value before it.
    #[inline]
    pub fn is_fragment(&self, end: usize) -> Result<bool, NeedsMoreInput> {
        let next_token = match self.peek_token(end)? {
            Some((b',', comma_index)) => self.peek_token(comma_index + 1)?,
            token => token,
        };
        match next_token {
            None => Ok(false),
            // The byte after the token rules out the remainder of a string that holds escaped JSON.
            Some((b'{', index)) if matches!(self.text.get(index + 1), Some(b'"' | b'\n' | b'\r' | b' ')) => Ok(false),
            // Waiting for input after `]` would make the last record of every array provisional.
            Some((b']', index)) if self.text.get(index + 1).is_none_or(u8::is_ascii_whitespace) => Ok(false),
            Some((_, index)) => self.is_continued_at(end, index),
        }
    }

    /// `next_index` is the index of the first token after the value that ends at `end`, and after an optional comma.
    #[cold]
    fn is_continued_at(&self, end: usize, next_index: usize) -> Result<bool, NeedsMoreInput> {
        let next_token = self.text[next_index];
        let has_comma = self.text[end..next_index].contains(&b',');
        if self.text[0] != b'{' {
            return Ok(next_token == b':' || (next_index == end && next_token != b']'));
        }
        if next_token == b'}' && !has_comma {
            // An extra `}` anywhere in a record closes it early, unless this one replaces the next record's `{`.
            return Ok(self.peek_member_name(next_index + 1)?.is_none());
        }
        let is_empty_object = !self.text[..end].contains(&b'"');
        if !is_empty_object && self.starts_second_line(next_index) {
            return Ok(false);
        }
        if let Some(name) = self.peek_member_name(next_index)? {
            // Names are unique in an object, so a repeated one starts a record that lacks its `{`.
            return Ok(!self.list_member_names(0).contains(&name));
        }
        if has_comma && self.is_array_element(next_index)? {
            return Ok(false);
        }
        if is_empty_object {
            // Its `}` may replace the opening quote of a name.
            return Ok(!has_comma && !matches!(next_token, b'{' | b'[' | b']') && next_token.is_ascii());
        }
        Ok(self.continues_number(end)? || self.continues_string(end)?)
    }

    fn is_array_element(&self, start: usize) -> Result<bool, NeedsMoreInput> {
        let ParseResult::Value { end } = self.parse_value(start)? else { return Ok(false) };
        Ok(matches!(self.peek_token(end)?, None | Some((b',' | b']', _))))
    }

    /// Returns whether the `}` before `start` splits a number, as in `{"n":1}2}`.
    fn continues_number(&self, start: usize) -> Result<bool, NeedsMoreInput> {
        match self.find_byte(start, |byte| !matches!(byte, b'0'..=b'9' | b'.' | b'e' | b'E' | b'+' | b'-'))? {
            Some((_, number_end)) if number_end > start => self.continues_object(number_end),
            _ => Ok(false),
        }
    }

    /// Returns whether the text from `start` on is the remainder of a string with an extra quote, as in `{"s":"a"}"}`.
    fn continues_string(&self, start: usize) -> Result<bool, NeedsMoreInput> {
        let mut is_escaped = false;
        let terminator = self.find_byte(start, |byte| {
            let is_terminator = byte < b' ' || (byte == b'"' && !is_escaped);
            is_escaped = byte == b'\\' && !is_escaped;
            is_terminator
        })?;
        let Some((b'"', quote_index)) = terminator else { return Ok(false) };
        self.continues_object(quote_index + 1)
    }
}
