//! Detects a text's syntax from what precedes its first record: a byte order mark, and a CSV's header with any rows
//! above it.

use std::ops::Range;

use cupel_common::Result;
use cupel_common::config::SourceFormat;

use super::csv_dialect::CsvDialect;
use super::frame::{Frame, get_line_length};
use super::json_envelope::EnvelopeFramer;
use super::json_framer::JsonFramer;
use super::json_lines::JsonLineFramer;
use super::record_decoder::Decoder;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub enum Syntax {
    JsonLines(JsonLineFramer),
    JsonEnvelope(EnvelopeFramer),
    JsonValues(JsonFramer),
    Csv(CsvDialect),
}

impl Syntax {
    #[inline]
    pub fn frame_record(&mut self, text: &[u8], line_end: u8, is_end: bool) -> Frame {
        match self {
            _ if text.is_empty() => Frame::Incomplete,
            // Concatenated files repeat the byte order mark and the header.
            _ if text.starts_with(BYTE_ORDER_MARK) => Frame::Blank { next: BYTE_ORDER_MARK.len() },
            Self::JsonLines(framer) => framer.frame_record(text, line_end, is_end),
            Self::JsonEnvelope(framer) => framer.frame_record(text, is_end),
            Self::JsonValues(framer) => framer.frame_record(text, is_end),
            Self::Csv(dialect) => match dialect.splitter.frame_row(text, is_end) {
                Frame::Record { length, next }
                    if text[..length] == *dialect.header.as_bytes() && dialect.has_header =>
                {
                    Frame::Blank { next }
                }
                frame => frame,
            },
        }
    }

    /// Returns whether the last frame is a line of JSON Lines that may hold several records.
    #[inline]
    pub fn is_whole_line(&self) -> bool {
        matches!(self, Self::JsonLines(framer) if framer.is_whole_line())
    }

    /// See [`JsonLineFramer::start_splitting`].
    pub fn start_splitting_line(&mut self) {
        if let Self::JsonLines(framer) = self {
            framer.start_splitting();
        }
    }

    /// Fails if the text has ended although its syntax requires more.
    pub fn check_complete(&self) -> Result<()> {
        match self {
            Self::JsonValues(framer) => framer.check_complete(),
            Self::JsonEnvelope(framer) => framer.check_complete(),
            Self::JsonLines(_) | Self::Csv(_) => Ok(()),
        }
    }

    pub fn header(&self) -> Option<&str> {
        if let Self::Csv(dialect) = self { Some(&dialect.header) } else { None }
    }
}

pub struct Preamble {
    pub syntax: Syntax,
    pub line_end: u8,
    /// The index at which the records start.
    pub body_start: usize,
    /// The rows above a CSV's header that may be data.
    pub data_rows: Vec<Range<usize>>,
    /// Whether the text ends before the header is terminated.
    pub is_provisional: bool,
}

impl Decoder {
    /// `head` is the start of the text, and `is_end` is whether it is the whole text.
    pub(super) fn read_preamble(&mut self, head: &[u8], is_end: bool) -> Result<Preamble> {
        let line_end = detect_line_end(head, self.source.format);
        let bom_length = if head.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
        let mut preamble = Preamble {
            syntax: Syntax::JsonLines(JsonLineFramer::default()),
            line_end,
            body_start: bom_length,
            data_rows: Vec::new(),
            is_provisional: false,
        };
        match self.source.format {
            // Text that is appended to a blank file starts with the header.
            _ if is_end && head[bom_length..].trim_ascii().is_empty() => preamble.is_provisional = true,
            SourceFormat::Csv => {
                let (mut dialect, header) = self.find_header(&head[bom_length..], line_end, is_end)?;
                preamble.data_rows = dialect.find_data_rows(head, bom_length..bom_length + header.start);
                preamble.body_start = bom_length + header.end;
                preamble.is_provisional = dialect.has_header && head[preamble.body_start - 1] != line_end;
                preamble.syntax = Syntax::Csv(dialect);
            }
            _ if let Some(path) = &self.source.records_path => {
                preamble.syntax = Syntax::JsonEnvelope(EnvelopeFramer::new(path));
            }
            SourceFormat::Json => preamble.syntax = Syntax::JsonValues(JsonFramer::default()),
            _ => {}
        }
        Ok(preamble)
    }
}

/// Returns a carriage return if the text's lines end in one alone, and otherwise a line feed.
fn detect_line_end(head: &[u8], format: SourceFormat) -> u8 {
    let first_line = &head[..memchr::memchr(b'\n', head).unwrap_or(head.len())];
    // Only a CSV can contain a line feed that ends no line: in a quoted cell.
    let may_use_carriage_returns = format == SourceFormat::Csv || first_line.len() == head.len();
    let has_inner_carriage_return = memchr::memchr(b'\r', &first_line[..get_line_length(first_line)]).is_some();
    if may_use_carriage_returns && has_inner_carriage_return { b'\r' } else { b'\n' }
}
