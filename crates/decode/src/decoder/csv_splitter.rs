//! Splits CSV rows into cells.
//!
//! CSV libraries read past a stray quote, and so merge the following rows into one cell. Here a stray quote makes one
//! line malformed, and the following lines are read as rows.

use cupel_common::config::SourceConfig;

use super::frame::{Frame, get_line_length};
use super::limits::MAX_RECORD_BYTES;
use super::value_span::{ValueKind, ValueSpan};

const UNCLOSED_QUOTE: &str = "a quote is never closed; check source.quote and source.escape";
const TEXT_AFTER_QUOTE: &str = "a quote is not closed, or text follows it; check source.quote and source.escape";
const STRAY_QUOTES: &str =
    "a quote is closed only after lines that look like rows; if they are one cell, set source.quote";
/// If quotes span at least this many lines, one line in ten may have another cell count and they are still stray.
const MIN_TOLERANT_LINE_COUNT: usize = 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Quoting {
    /// `None` if cells are never quoted.
    pub quote: Option<u8>,
    /// In a quoted cell, makes the next quote or escape character literal. A doubled quote is literal regardless.
    pub escape: Option<u8>,
}

impl Quoting {
    /// The quoting of RFC 4180.
    pub const STANDARD: Self = Self { quote: Some(b'"'), escape: None };

    /// Returns the value of a cell whose text, without its enclosing quotes, is `content`.
    pub fn unescape(self, content: &[u8], kind: ValueKind) -> String {
        let mut value = Vec::with_capacity(content.len());
        let mut remaining = content;
        while let [first, rest @ ..] = remaining {
            let is_prefix = kind == ValueKind::EscapedCsv && self.is_escape_sequence(remaining);
            value.push(if is_prefix { rest[0] } else { *first });
            remaining = &rest[usize::from(is_prefix)..];
        }
        String::from_utf8_lossy(&value).into_owned()
    }

    /// Returns whether the first byte of `text` makes the second literal.
    fn is_escape_sequence(self, text: &[u8]) -> bool {
        let [first, second] = [text.first().copied(), text.get(1).copied()];
        second.is_some()
            && ((second == self.quote && first == second)
                || (first == self.escape && [self.quote, self.escape].contains(&second)))
    }

    /// Returns the index of the first `quote` from `start` on that is not escaped, and the kind of the text before it.
    #[inline(always)]
    fn find_closing_quote(self, text: &[u8], start: usize, quote: u8) -> Option<(usize, ValueKind)> {
        let mut kind = ValueKind::Text;
        let mut position = start;
        loop {
            position += match self.escape {
                None => memchr::memchr(quote, &text[position..])?,
                Some(escape) => memchr::memchr2(quote, escape, &text[position..])?,
            };
            let is_quote = text[position] == quote;
            if is_quote && text.get(position + 1) != Some(&quote) {
                return Some((position, kind));
            }
            kind = ValueKind::EscapedCsv;
            position += if is_quote || self.is_escape_sequence(&text[position..]) { 2 } else { 1 };
        }
    }
}

#[derive(Clone)]
pub struct CsvSplitter {
    pub delimiter: u8,
    pub quoting: Quoting,
    pub line_end: u8,
    /// A line that starts with this is not a row.
    pub comment: Option<u8>,
    /// The header's cell count, if [`Self::find_stray_quotes`] is enabled.
    pub stray_check_cell_count: Option<usize>,
    /// Whether spaces after a delimiter are excluded from the next cell.
    pub skips_initial_spaces: bool,
    /// The cells of the last row. After a syntax error, these are the cells before the malformed one.
    pub cells: Vec<ValueSpan>,
    /// The quoting error in the last row.
    pub syntax_error: Option<&'static str>,
}

impl CsvSplitter {
    pub fn new(source: &SourceConfig, delimiter: u8, line_end: u8) -> Self {
        Self {
            delimiter,
            quoting: Quoting { quote: source.get_quote(), escape: source.get_escape() },
            line_end,
            comment: source.get_comment(),
            stray_check_cell_count: None,
            skips_initial_spaces: false,
            cells: Vec::new(),
            syntax_error: None,
        }
    }

    /// Splits the row at the start of `text` into `self.cells`. `is_end` is whether the input ends with `text`.
    #[inline]
    pub fn frame_row(&mut self, text: &[u8], is_end: bool) -> Frame {
        self.cells.clear();
        self.syntax_error = None;
        if self.comment.is_some_and(|comment| text.first() == Some(&comment)) {
            return match Frame::from_line(text, self.line_end, is_end) {
                Frame::Record { next, .. } => Frame::Blank { next },
                frame => frame,
            };
        }
        let mut cell_start = 0;
        let mut has_quoted_cell = false;
        loop {
            let remaining = &text[cell_start..];
            let padding = remaining.iter().take_while(|&&byte| byte == b' ' && self.delimiter != b' ').count();
            let mut kind = ValueKind::Text;
            let mut quoted_range = None;
            let mut position = cell_start;
            if let Some(quote) = self.quoting.quote.filter(|quote| remaining.get(padding) == Some(quote)) {
                has_quoted_cell = true;
                let content_start = cell_start + padding + 1;
                let Some((content_end, content_kind)) = self.quoting.find_closing_quote(text, content_start, quote)
                else {
                    let is_final = is_end || text.len() > MAX_RECORD_BYTES;
                    return if is_final { self.reject_line(text, is_end, UNCLOSED_QUOTE) } else { Frame::Incomplete };
                };
                kind = content_kind;
                quoted_range = Some(content_start..content_end);
                position = content_end + 1;
            }
            let terminator_index = match memchr::memchr2(self.delimiter, self.line_end, &text[position..]) {
                Some(distance) => position + distance,
                None if is_end => text.len(),
                None => return Frame::Incomplete,
            };
            let is_last = text.get(terminator_index) != Some(&self.delimiter);
            let cell_end =
                if is_last { position + get_line_length(&text[position..terminator_index]) } else { terminator_index };
            if quoted_range.is_some() && !text[position..cell_end].trim_ascii().is_empty() {
                return self.reject_line(text, is_end, TEXT_AFTER_QUOTE);
            }
            let skipped_count = if self.skips_initial_spaces && cell_start > 0 { padding } else { 0 };
            let range = quoted_range.unwrap_or(cell_start + skipped_count..cell_end);
            self.cells.push(ValueSpan::new(if range.is_empty() { ValueKind::Null } else { kind }, range));
            if is_last {
                if has_quoted_cell && let Some(cell_index) = self.find_stray_quotes(&text[..cell_end]) {
                    self.cells.truncate(cell_index);
                    return self.reject_line(text, is_end, STRAY_QUOTES);
                }
                let next = text.len().min(terminator_index + 1);
                let is_blank = self.cells.iter().all(|cell| text[cell.range()].trim_ascii().is_empty());
                return if is_blank { Frame::Blank { next } } else { Frame::Record { length: cell_end, next } };
            }
            cell_start = terminator_index + 1;
        }
    }

    /// Returns the concatenated values of the last row, whose text is `record`, and the span of each.
    #[inline(never)]
    pub fn unescape_row(&self, record: &str) -> (String, Vec<ValueSpan>) {
        let mut text = String::with_capacity(record.len());
        let mut cells = Vec::with_capacity(self.cells.len());
        for cell in &self.cells {
            let start = text.len();
            match cell.kind {
                ValueKind::EscapedCsv => text += &self.quoting.unescape(&record.as_bytes()[cell.range()], cell.kind),
                _ => text += cell.get_raw_text(record),
            }
            let kind = if cell.kind == ValueKind::Null { ValueKind::Null } else { ValueKind::Text };
            cells.push(ValueSpan::new(kind, start..text.len()));
        }
        (text, cells)
    }

    pub fn count_non_empty_cells(&self) -> usize {
        self.cells.iter().filter(|cell| cell.kind != ValueKind::Null).count()
    }

    /// Returns the cell count of the last row without its trailing empty cells.
    pub fn count_used_cells(&self) -> usize {
        self.cells.iter().rposition(|cell| cell.kind != ValueKind::Null).map_or(0, |index| index + 1)
    }

    /// Returns the index of a cell of `record` whose quotes are stray: they span three lines or more, and without
    /// them each of those lines, the first and last included, would have the header's cell count. From
    /// `MIN_TOLERANT_LINE_COUNT` lines on, one in ten may differ, except for the first and the last.
    #[inline]
    fn find_stray_quotes(&self, record: &[u8]) -> Option<usize> {
        let expected_count = self.stray_check_cell_count?;
        memchr::memchr(self.line_end, record)?;
        let count_cells = |line: &[u8]| memchr::memchr_iter(self.delimiter, line).count() + 1;
        (0..self.cells.len()).find(|&cell_index| {
            let lines = Vec::from_iter(record[self.cells[cell_index].range()].split(|&byte| byte == self.line_end));
            let [first_line, middle_lines @ .., last_line] = &lines[..] else { return false };
            let later_cell_count = self.cells.len() - cell_index - 1;
            let irregular_count = middle_lines.iter().filter(|line| count_cells(line) != expected_count).count();
            let max_irregular_count = if lines.len() >= MIN_TOLERANT_LINE_COUNT { lines.len() / 10 } else { 0 };
            !middle_lines.is_empty()
                && cell_index + count_cells(first_line) == expected_count
                && count_cells(last_line) + later_cell_count == expected_count
                && irregular_count <= max_irregular_count
        })
    }

    /// Frames the first line of `text` as a malformed row.
    #[cold]
    fn reject_line(&mut self, text: &[u8], is_end: bool, syntax_error: &'static str) -> Frame {
        self.syntax_error = Some(syntax_error);
        Frame::from_line(text, self.line_end, is_end)
    }
}
