//! Reads tokens and values at any index of a buffered JSON text that may be incomplete.

use jiter::{Jiter, JiterErrorType, JsonErrorType};

/// The text ends before the result can be determined.
pub struct NeedsMoreInput;

pub enum ParseResult {
    Value { end: usize },
    SyntaxError { index: usize },
}

/// Text that starts with a record.
#[derive(Clone, Copy)]
pub struct Lookahead<'a> {
    pub text: &'a [u8],
    /// Whether the input ends with `text`.
    pub is_end: bool,
}

impl<'a> Lookahead<'a> {
    #[inline]
    pub fn parse_value(&self, start: usize) -> Result<ParseResult, NeedsMoreInput> {
        let mut parser = Jiter::new(&self.text[start..]).with_allow_inf_nan();
        let Err(error) = parser.next_skip() else {
            return Ok(ParseResult::Value { end: start + parser.current_index() });
        };
        let is_truncated = matches!(
            error.error_type,
            JiterErrorType::JsonError(
                JsonErrorType::EofWhileParsingList
                    | JsonErrorType::EofWhileParsingObject
                    | JsonErrorType::EofWhileParsingString
                    | JsonErrorType::EofWhileParsingValue
            )
        );
        if is_truncated && !self.is_end {
            return Err(NeedsMoreInput);
        }
        let index = if is_truncated { self.text.len() } else { self.text.len().min(start + error.index) };
        Ok(ParseResult::SyntaxError { index })
    }

    /// Returns the first byte from `start` on that satisfies `predicate`, with its index.
    #[inline]
    pub fn find_byte(
        &self,
        start: usize,
        mut predicate: impl FnMut(u8) -> bool,
    ) -> Result<Option<(u8, usize)>, NeedsMoreInput> {
        let found = self.text[start..].iter().copied().zip(start..).find(|&(byte, _)| predicate(byte));
        if found.is_none() && !self.is_end { Err(NeedsMoreInput) } else { Ok(found) }
    }

    /// Returns the first byte from `start` on that is not white space, with its index.
    #[inline]
    pub fn peek_token(&self, start: usize) -> Result<Option<(u8, usize)>, NeedsMoreInput> {
        self.find_byte(start, |byte| !byte.is_ascii_whitespace())
    }

    /// Returns the last byte before `end` that is not white space, with its index.
    pub fn get_previous_token(&self, end: usize) -> Option<(u8, usize)> {
        let (&byte, preceding) = self.text[..end].trim_ascii_end().split_last()?;
        Some((byte, preceding.len()))
    }

    /// Returns the name, with its quotes, if the tokens from `start` on are `"name":`.
    pub fn peek_member_name(&self, start: usize) -> Result<Option<&'a [u8]>, NeedsMoreInput> {
        let Some((b'"', name_start)) = self.peek_token(start)? else { return Ok(None) };
        let ParseResult::Value { end } = self.parse_value(name_start)? else { return Ok(None) };
        Ok(matches!(self.peek_token(end)?, Some((b':', _))).then_some(&self.text[name_start..end]))
    }

    /// Returns the member names of the object at `start`, with their quotes, as far as it is valid and buffered.
    pub fn list_member_names(&self, start: usize) -> Vec<&'a [u8]> {
        let mut names = Vec::new();
        let mut delimiter = b'{';
        let mut position = start;
        while let Ok(Some((token, index))) = self.peek_token(position)
            && token == delimiter
            && let Ok(Some(name)) = self.peek_member_name(index + 1)
            && let Ok(Some((_, name_start))) = self.peek_token(index + 1)
            && let Ok(Some((_, colon_index))) = self.peek_token(name_start + name.len())
        {
            names.push(name);
            let Ok(ParseResult::Value { end }) = self.parse_value(colon_index + 1) else { break };
            delimiter = b',';
            position = end;
        }
        names
    }

    /// Returns whether the tokens from `start` on are `}` or `,"name":`, which only follow a member's value.
    pub fn continues_object(&self, start: usize) -> Result<bool, NeedsMoreInput> {
        Ok(match self.peek_token(start)? {
            Some((b'}', _)) => true,
            Some((b',', index)) => self.peek_member_name(index + 1)?.is_some(),
            _ => false,
        })
    }

    /// Returns whether the token at `index` is the first one after the record's first line.
    pub fn starts_second_line(&self, index: usize) -> bool {
        let (tokens, white_space) = self.text[..index].split_at(self.text[..index].trim_ascii_end().len());
        white_space.contains(&b'\n') && memchr::memrchr(b'\n', tokens).is_none()
    }
}
