//! Finds the record boundaries in JSON Lines, where one line can hold several concatenated objects.
//!
//! A line is first framed whole, which needs no parsing. Only a line that is not one valid object is split. Where a
//! record ends depends only on the text from its start, so a read can resume in the middle of a line.

use super::frame::Frame;
use super::json_lookahead::{Lookahead, NeedsMoreInput, ParseResult};
use super::limits::MAX_RECORD_BYTES;

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    /// The last frame is a whole line, which has not been parsed.
    #[default]
    WholeLine,
    Splitting,
    /// The last frame is the last record of a line that was split.
    LineEnd,
}

#[derive(Default)]
pub struct JsonLineFramer {
    state: State,
}

impl JsonLineFramer {
    #[inline]
    pub fn frame_record(&mut self, text: &[u8], line_end: u8, is_end: bool) -> Frame {
        if self.state != State::Splitting {
            self.state = State::WholeLine;
            match Frame::from_line(text, line_end, is_end) {
                Frame::Record { length, .. } if length > MAX_RECORD_BYTES => {}
                Frame::Incomplete if text.len() > MAX_RECORD_BYTES => {}
                frame => return frame,
            }
        }
        self.frame_object(Lookahead { text, is_end }, line_end)
    }

    /// Returns whether the last frame is a line that may hold several records.
    #[inline]
    pub fn is_whole_line(&self) -> bool {
        self.state == State::WholeLine
    }

    /// Makes the next calls of [`Self::frame_record`] split the line at which they start.
    pub fn start_splitting(&mut self) {
        self.state = State::Splitting;
    }

    #[inline(never)]
    fn frame_object(&mut self, input: Lookahead<'_>, line_end: u8) -> Frame {
        self.state = State::Splitting;
        let frame = match find_next_object(input, line_end) {
            Ok(Some(next)) => return Frame::Record { length: input.text[..next].trim_ascii_end().len(), next },
            _ => Frame::from_line(input.text, line_end, input.is_end),
        };
        if !matches!(frame, Frame::Incomplete) {
            self.state = State::LineEnd;
        }
        frame
    }
}

/// Returns the start of the second record in the first line of `input`, if that line has one.
fn find_next_object(input: Lookahead<'_>, line_end: u8) -> Result<Option<usize>, NeedsMoreInput> {
    let Some((b'{', start)) = input.find_byte(0, |byte| !is_padding(byte))? else { return Ok(None) };
    match find_token_after_object(input, start, line_end) {
        Some(index) => Ok((input.text.get(index) == Some(&b'{')).then_some(index)),
        None => Ok(find_object_after_error(input, start, line_end)),
    }
}

/// Returns the index after the object at `start` and its padding, if the object is valid and within one line.
fn find_token_after_object(input: Lookahead<'_>, start: usize, line_end: u8) -> Option<usize> {
    let Ok(ParseResult::Value { end }) = input.parse_value(start) else { return None };
    let padding = input.text[end..].iter().take_while(|&&byte| is_padding(byte)).count();
    memchr::memchr(line_end, &input.text[start..end]).is_none().then_some(end + padding)
}

/// Returns the start of the first valid object that follows a `}` in the line, begins with the same member as the
/// malformed record at `start`, and is not nested in it.
fn find_object_after_error(input: Lookahead<'_>, start: usize, line_end: u8) -> Option<usize> {
    let text = input.text;
    let first_name = &text[start..start + memchr::memchr2(b':', line_end, &text[start..])?];
    let braces = memchr::memchr2_iter(b'}', line_end, text).take_while(|&index| text[index] != line_end);
    braces.map(|index| index + 1).find(|&candidate| {
        text[candidate..].starts_with(first_name)
            && find_token_after_object(input, candidate, line_end)
                .is_some_and(|index| text.get(index).map_or(input.is_end, |byte| b"{\r\n".contains(byte)))
    })
}

fn is_padding(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t')
}
