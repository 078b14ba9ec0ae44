//! Finds the records in the array at `source.records_path` of each JSON document. A document is streamed, so only its
//! single values are limited in size.

use cupel_common::text::normalize_name;
use cupel_common::{Error, Result};
use jiter::Jiter;

use super::frame::Frame;
use super::json_framer::create_value_end_finder;
use super::json_lookahead::{Lookahead, NeedsMoreInput, ParseResult};
use super::limits::MAX_RECORD_BYTES;

pub struct EnvelopeFramer {
    records_path: String,
    /// The normalized names in `records_path`.
    segments: Vec<String>,
    /// The number of open objects. Each but the document is the value of a segment.
    depth: usize,
    is_in_records: bool,
    /// Whether the documents are the elements of a top-level array that is still open.
    is_in_document_array: bool,
    /// Whether the current document has had a value at `records_path`.
    has_records: bool,
    /// The number of documents that have started.
    document_count: u64,
    /// After an error, the remaining text is skipped, and [`Self::check_complete`] fails.
    error: Option<&'static str>,
}

/// The next frame, or why the document can't be read.
type FrameResult = Result<Result<Frame, &'static str>, NeedsMoreInput>;

const MALFORMED: &str = "is not well-formed JSON";

impl EnvelopeFramer {
    pub fn new(records_path: &str) -> Self {
        Self {
            records_path: records_path.to_owned(),
            segments: records_path.split('.').map(normalize_name).collect(),
            depth: 0,
            is_in_records: false,
            is_in_document_array: false,
            has_records: false,
            document_count: 0,
            error: None,
        }
    }

    pub fn frame_record(&mut self, text: &[u8], is_end: bool) -> Frame {
        if self.error.is_none() {
            self.error = Some(match self.frame_token(Lookahead { text, is_end }) {
                Ok(Ok(frame)) => return frame,
                Ok(Err(error)) => error,
                Err(NeedsMoreInput) if self.is_in_records || text.len() <= MAX_RECORD_BYTES => {
                    return Frame::Incomplete;
                }
                Err(NeedsMoreInput) => "has a value beside its records that is above the size limit of a record",
            });
        }
        Frame::Blank { next: text.len() }
    }

    fn frame_token(&mut self, input: Lookahead<'_>) -> FrameResult {
        let separator_length = input.text.iter().take_while(|byte| b" \t\r\n,".contains(byte)).count();
        if separator_length > 0 {
            return Ok(Ok(Frame::Blank { next: separator_length }));
        }
        match (input.text[0], self.depth) {
            (b']', _) if self.is_in_records => self.is_in_records = false,
            _ if self.is_in_records => return frame_element(input),
            (b'[', 0) if !self.is_in_document_array => self.is_in_document_array = true,
            (b']', 0) if self.is_in_document_array => self.is_in_document_array = false,
            (token, 0) => {
                self.document_count += 1;
                if token != b'{' {
                    return Ok(Err("is not a JSON object"));
                }
                self.depth = 1;
                self.has_records = false;
            }
            (b'}', 1) if !self.has_records => return Ok(Err("has no array at that path")),
            (b'}', _) => self.depth -= 1,
            _ => return self.frame_member(input),
        }
        Ok(Ok(Frame::Blank { next: 1 }))
    }

    /// Enters the member at the start of `input` if `records_path` leads into it, and skips it otherwise.
    fn frame_member(&mut self, input: Lookahead<'_>) -> FrameResult {
        let Some(quoted_name) = input.peek_member_name(0)? else { return Ok(Err(MALFORMED)) };
        let Some((_, colon_index)) = input.peek_token(quoted_name.len())? else { return Ok(Err(MALFORMED)) };
        let Some((token, start)) = input.peek_token(colon_index + 1)? else { return Ok(Err(MALFORMED)) };
        let segment = &self.segments[self.depth - 1];
        let is_on_path = Jiter::new(quoted_name).next_str().is_ok_and(|name| normalize_name(name) == *segment);
        let is_last_segment = self.depth == self.segments.len();
        match token {
            b'[' if is_on_path && is_last_segment => {
                self.is_in_records = true;
                self.has_records = true;
            }
            b'{' if is_on_path && !is_last_segment => self.depth += 1,
            _ => {
                let ParseResult::Value { end } = input.parse_value(start)? else { return Ok(Err(MALFORMED)) };
                // A number may continue after the buffered text.
                input.peek_token(end)?;
                // Go writes an empty list as null.
                self.has_records |= is_on_path && token == b'n';
                return Ok(Ok(Frame::Blank { next: end }));
            }
        }
        Ok(Ok(Frame::Blank { next: start + 1 }))
    }

    /// Fails if a document was malformed or truncated, because the records that it lacks cannot be counted.
    pub fn check_complete(&self) -> Result<()> {
        let is_truncated = self.depth > 0 || self.is_in_document_array;
        match self.error.or(is_truncated.then_some("is truncated")) {
            Some(error) => Err(Error::corrupt(format!(
                "source.records_path is `{}`, but document {} {error}",
                self.records_path, self.document_count
            ))),
            None => Ok(()),
        }
    }
}

/// Frames the array element at the start of `input`. A malformed one is a record too, if its brackets are balanced.
fn frame_element(input: Lookahead<'_>) -> FrameResult {
    let end = match input.parse_value(0)? {
        ParseResult::Value { end } => end,
        ParseResult::SyntaxError { .. } => match create_value_end_finder()(input.text) {
            Some(end) => end,
            None if input.is_end => return Ok(Err("is truncated")),
            None => return Err(NeedsMoreInput),
        },
    };
    Ok(match input.peek_token(end)? {
        None | Some((b',' | b']', _)) => Ok(Frame::Record { length: end, next: end }),
        Some(_) => Err(MALFORMED),
    })
}
