//! Finds the first record after a malformed JSON record.
//!
//! After the syntax error, the tokens that follow an object show whether it is nested: `}`, `,"name":`, or a `]` that
//! does not close the top-level array. Before the error, the parser may have read the records after a truncated one as
//! its nested values. Only their member names identify those.
//!
//! The time is linear in the input. Each scan stops at the next syntax error, and the text that it passed is either
//! skipped or framed as valid records. A byte is thus parsed a constant number of times for each enclosing level, and
//! the parser limits the number of levels.

use std::collections::HashSet;

use super::json_lookahead::{Lookahead, NeedsMoreInput, ParseResult};
use super::json_nesting::NestingTracker;

/// The nesting level of a sequence of comma-separated values.
enum SequenceLevel {
    TopLevel,
    Nested { end: usize },
}

/// The structure of the valid text before a syntax error.
#[derive(Default)]
struct ValidPrefix {
    /// The indexes of the unclosed `{` and `[`, outermost first.
    open_indexes: Vec<usize>,
    /// The start of the object or array that was closed last.
    last_closed_start: Option<usize>,
    /// The index of the last `{` in a string. A string that is truncated extends into the next record.
    quoted_brace_index: Option<usize>,
}

impl ValidPrefix {
    fn from_text(text: &[u8]) -> Self {
        let mut prefix = Self::default();
        let mut nesting = NestingTracker::default();
        for (index, &byte) in text.iter().enumerate() {
            nesting.push_byte(byte);
            match (byte, nesting.is_in_string) {
                (b'{', true) => prefix.quoted_brace_index = Some(index),
                (b'{' | b'[', false) => prefix.open_indexes.push(index),
                (b'}' | b']', false) => prefix.last_closed_start = prefix.open_indexes.pop(),
                _ => {}
            }
            if matches!(byte, b',' | b':') && !nesting.is_in_string {
                prefix.quoted_brace_index = None;
            }
        }
        prefix
    }
}

pub struct RecordSearch<'a> {
    input: Lookahead<'a>,
    /// Whether `input` was cut at the lookahead limit, so that no more input can follow.
    is_at_limit: bool,
    error_index: usize,
    prefix: ValidPrefix,
    /// The malformed record's member names before `error_index`.
    member_names: Vec<&'a [u8]>,
}

impl<'a> RecordSearch<'a> {
    /// `input` starts with a record that is valid up to `error_index`.
    pub fn new(input: Lookahead<'a>, error_index: usize, is_in_array: bool, is_at_limit: bool) -> Self {
        // The parser reads the top-level array's `]` as the end of a truncated nested array.
        let prefix_end = match (input.get_previous_token(error_index), input.text.get(error_index)) {
            (Some((b']', index)), None | Some(b'[')) if is_in_array => index,
            _ => error_index,
        };
        let prefix = ValidPrefix::from_text(&input.text[..prefix_end]);
        Self { input, is_at_limit, error_index, prefix, member_names: input.list_member_names(0) }
    }

    /// Returns the start of the next record, which is above 0, or `None` if the input ends without one.
    pub fn find_next_record(&self) -> Result<Option<usize>, NeedsMoreInput> {
        for &open_index in self.prefix.open_indexes.iter().filter(|&&index| self.input.text[index] == b'[') {
            if let Some(start) = self.find_record_in_open_array(open_index)? {
                return Ok(Some(start));
            }
        }
        let next_start = self.find_record_after_error()?;
        if next_start.unwrap_or(self.input.text.len()) == self.error_index
            && let Some(start) = self.find_record_before_error()
        {
            return Ok(Some(start));
        }
        Ok(next_start)
    }

    /// Returns the first record that was parsed as an element of the truncated array at `open_index`.
    fn find_record_in_open_array(&self, open_index: usize) -> Result<Option<usize>, NeedsMoreInput> {
        let mut delimiter_index = open_index;
        let mut is_recursive = false;
        while let Ok(Some((_, start))) = self.input.peek_token(delimiter_index + 1)
            && start < self.error_index
        {
            if self.has_record_members(start) {
                // A record follows a comma, so a first element with a record's members means a recursive type.
                is_recursive |= delimiter_index == open_index;
                if !is_recursive || (delimiter_index > open_index && self.input.starts_second_line(start)) {
                    return Ok(matches!(self.find_sequence_level(start)?, SequenceLevel::TopLevel).then_some(start));
                }
            }
            let Ok(ParseResult::Value { end }) = self.input.parse_value(start) else { break };
            let Ok(Some((b',', comma_index))) = self.input.peek_token(end) else { break };
            delimiter_index = comma_index;
        }
        Ok(None)
    }

    /// Returns the start of the object that ends at the error, if it is a record that was parsed as a nested value.
    fn find_record_before_error(&self) -> Option<usize> {
        let start = self.prefix.last_closed_start.filter(|&start| start > 0)?;
        let is_record = matches!(self.input.get_previous_token(self.error_index), Some((b'}', _)))
            && self.has_record_members(start)
            && (self.input.starts_second_line(start)
                || (self.input.list_member_names(start) == self.input.list_member_names(self.error_index)
                    && !self.has_recursive_type(start)));
        is_record.then_some(start)
    }

    /// Returns whether an object with the same member names as the one at `start` is nested in the malformed record or
    /// in the one at `error_index`.
    fn has_recursive_type(&self, start: usize) -> bool {
        let Ok(ParseResult::Value { end }) = self.input.parse_value(self.error_index) else { return false };
        let names = self.input.list_member_names(start);
        memchr::memchr_iter(b'{', &self.input.text[..end])
            .any(|index| ![0, start, self.error_index].contains(&index) && self.input.list_member_names(index) == names)
    }

    fn find_record_after_error(&self) -> Result<Option<usize>, NeedsMoreInput> {
        let mut position = self.prefix.quoted_brace_index.unwrap_or(self.error_index).max(1);
        while let Some((_, start)) = self.input.find_byte(position, |byte| byte == b'{')? {
            match self.skip_nested_object(start)? {
                Some(next_position) => position = next_position,
                None => return Ok(Some(start)),
            }
        }
        Ok(None)
    }

    /// Returns the index at which the search resumes, or `None` if the `{` at `start` opens a record.
    fn skip_nested_object(&self, start: usize) -> Result<Option<usize>, NeedsMoreInput> {
        let previous_token = self.input.get_previous_token(start);
        match previous_token {
            Some((b':', index)) if index > self.error_index => return Ok(Some(start + 1)),
            // In `][`, the `[` opens another top-level array.
            Some((b'[', index))
                if index > self.error_index && !matches!(self.input.get_previous_token(index), Some((b']', _))) =>
            {
                return Ok(Some(match self.scan_sequence(start)? {
                    SequenceLevel::Nested { end } => end,
                    SequenceLevel::TopLevel => start + 1,
                }));
            }
            _ => {}
        }
        let first_name = self.input.peek_member_name(start + 1)?;
        let is_unindented = self.input.text[start - 1] == b'\n';
        if first_name.is_none() && !is_unindented && !self.input.starts_second_line(start) {
            return Ok(Some(start + 1));
        }
        let end = match self.input.parse_value(start) {
            Ok(ParseResult::Value { end }) => end,
            Err(NeedsMoreInput) if !self.is_at_limit => return Err(NeedsMoreInput),
            _ => {
                let is_malformed_record =
                    is_unindented || (first_name.is_some() && first_name == self.member_names.first().copied());
                return Ok((!is_malformed_record).then_some(start + 1));
            }
        };
        if self.input.continues_object(end)? || self.is_extra_brace(start) {
            return Ok(Some(end));
        }
        Ok(match self.find_sequence_level(start)? {
            SequenceLevel::TopLevel => None,
            SequenceLevel::Nested { end } => Some(end),
        })
    }

    /// Returns whether the `{` at `start` was inserted between the malformed record's members, as in `{"a":1,{"b":2}`.
    /// If a name occurs on both sides of it, it opens the record after one that lacks its `}` instead.
    fn is_extra_brace(&self, start: usize) -> bool {
        if start != self.error_index
            || self.prefix.open_indexes.len() != 1
            || self.member_names.is_empty()
            || self.input.starts_second_line(start)
        {
            return false;
        }
        let later_names = HashSet::<&[u8]>::from_iter(self.input.list_member_names(start));
        !self.member_names.iter().any(|name| later_names.contains(name))
    }

    /// Returns whether the value at `start` is an object that starts with the malformed record's first member name,
    /// and also has the member in which that record's error is.
    fn has_record_members(&self, start: usize) -> bool {
        let names = self.input.list_member_names(start);
        names.first() == self.member_names.first() && self.member_names.last().is_some_and(|name| names.contains(name))
    }

    /// Like [`Self::scan_sequence`], but a sequence that reaches the lookahead limit is too long to be nested.
    fn find_sequence_level(&self, start: usize) -> Result<SequenceLevel, NeedsMoreInput> {
        match self.scan_sequence(start) {
            Err(NeedsMoreInput) if self.is_at_limit => Ok(SequenceLevel::TopLevel),
            result => result,
        }
    }

    /// Parses the comma-separated values from `start` on. They are nested if the enclosing value continues after a `]`.
    fn scan_sequence(&self, start: usize) -> Result<SequenceLevel, NeedsMoreInput> {
        let mut position = start;
        while let ParseResult::Value { end } = self.input.parse_value(position)? {
            match self.input.peek_token(end)? {
                Some((b',', comma_index)) => position = comma_index + 1,
                Some((b']', index)) if matches!(self.input.peek_token(index + 1)?, Some((b',' | b']' | b'}', _))) => {
                    return Ok(SequenceLevel::Nested { end });
                }
                _ => break,
            }
        }
        Ok(SequenceLevel::TopLevel)
    }
}
