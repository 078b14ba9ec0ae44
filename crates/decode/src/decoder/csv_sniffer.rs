//! Chooses the delimiter and the quoting that give the rows of a CSV text a consistent cell count.

use std::collections::BTreeMap;
use std::iter;

use memchr::memmem;

use super::csv_splitter::{CsvSplitter, Quoting};
use super::frame::Frame;

/// The candidates if `source.delimiter` is not set.
pub const DELIMITERS: &[u8] = b",;\t|";
/// Unless `source.comment` is set, a line above the header that starts with this is a comment.
pub const DEFAULT_COMMENT: u8 = b'#';
/// The number of rows, besides comments, from which the delimiter and the header are guessed.
const MAX_SNIFFED_ROWS: usize = 100;
/// Quotes are text if that repairs one row for every this many rows with a quoted cell. Otherwise they are quotes, and
/// the rows are malformed.
const QUOTED_ROWS_PER_REPAIR: usize = 4;

/// A well-formed row near the start of a text.
pub struct SniffedRow<'a> {
    pub start: usize,
    /// The cells without their quotes and padding.
    pub cells: Vec<&'a [u8]>,
    pub is_comment: bool,
    pub follows_blank_line: bool,
    /// Whether a space follows a delimiter, as in a sentence.
    pub has_initial_space: bool,
}

impl SniffedRow<'_> {
    /// Returns the cell count without trailing empty cells.
    pub fn count_used_cells(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |index| index + 1)
    }
}

/// The start of a CSV text.
#[derive(Clone, Copy)]
pub struct CsvHead<'a> {
    pub text: &'a [u8],
    /// Whether `text` is the whole text.
    pub is_end: bool,
    /// Rows that start with this byte do not count toward the cell count.
    pub comment: Option<u8>,
}

/// The result of reading a head with one quoting.
#[derive(Default)]
struct QuotingScore {
    /// The number of well-formed rows with the most frequent cell count.
    regular_count: usize,
    irregular_count: usize,
    /// The number of well-formed rows with a quoted cell.
    quoted_count: usize,
}

impl<'a> CsvHead<'a> {
    /// Calls `visit` with the start of each row, and whether a blank line precedes it, while it returns true.
    fn visit_rows(self, mut splitter: CsvSplitter, mut visit: impl FnMut(&CsvSplitter, usize, bool) -> bool) {
        let mut start = 0;
        let mut follows_blank_line = false;
        while start < self.text.len() {
            let frame = splitter.frame_row(&self.text[start..], self.is_end);
            let (Frame::Record { next, .. } | Frame::Blank { next }) = frame else { return };
            let is_blank = matches!(frame, Frame::Blank { .. });
            if !is_blank && !visit(&splitter, start, follows_blank_line) {
                return;
            }
            follows_blank_line = is_blank;
            start += next;
        }
    }

    pub fn sniff_rows(self, splitter: CsvSplitter) -> Vec<SniffedRow<'a>> {
        let mut rows = Vec::new();
        let mut remaining_count = MAX_SNIFFED_ROWS;
        self.visit_rows(splitter, |splitter, start, follows_blank_line| {
            if splitter.syntax_error.is_none() {
                let cells = splitter.cells.iter().map(|cell| &self.text[start..][cell.range()]);
                let is_comment = Some(self.text[start]) == self.comment;
                remaining_count -= usize::from(!is_comment);
                rows.push(SniffedRow {
                    start,
                    has_initial_space: cells.clone().skip(1).any(|cell| cell.starts_with(b" ")),
                    cells: cells.map(<[u8]>::trim_ascii).collect(),
                    is_comment,
                    follows_blank_line,
                });
            }
            remaining_count > 0
        });
        rows
    }

    /// Returns `splitter` with the one of `delimiters` that gives the most rows an equal cell count. A tie goes to a
    /// later delimiter, because commas also occur in numbers.
    pub fn select_delimiter(self, splitter: &CsvSplitter, delimiters: &[u8]) -> CsvSplitter {
        let compute_score = |candidate: &CsvSplitter| {
            let (cell_count, row_count) = find_modal_cell_count(&self.sniff_rows(candidate.clone()));
            // Of the delimiters that split nothing, the first is used.
            let is_first = candidate.delimiter == delimiters[0];
            if cell_count > 1 { (row_count, cell_count) } else { (0, usize::from(is_first)) }
        };
        // Rows with escaped quotes are malformed until the quoting is known.
        let escaped = Quoting { escape: Some(b'\\'), ..splitter.quoting };
        let has_escapes = memmem::find(self.text, b"\\\"").is_some();
        let quotings = iter::once(splitter.quoting).chain(has_escapes.then_some(escaped));
        let candidates = quotings.flat_map(|quoting| {
            delimiters.iter().map(move |&delimiter| CsvSplitter { delimiter, quoting, ..splitter.clone() })
        });
        let delimiter = candidates.max_by_key(compute_score).expect("`delimiters` is not empty").delimiter;
        CsvSplitter { delimiter, ..splitter.clone() }
    }

    /// Returns the quoting that reads the head better than that of `splitter`, or else the latter. `may_change_quote`
    /// and `may_change_escape` are false for what the source sets.
    pub fn select_quoting(self, splitter: &CsvSplitter, may_change_quote: bool, may_change_escape: bool) -> Quoting {
        let mut best = splitter.quoting;
        let contains = |bytes: &[u8]| memmem::find(self.text, bytes).is_some();
        let score = |quoting| self.score_quoting(CsvSplitter { quoting, ..splitter.clone() });
        if may_change_quote && (contains(&[splitter.delimiter, b'\'']) || contains(&[splitter.line_end, b'\''])) {
            let candidate = Quoting { quote: Some(b'\''), ..best };
            let standard = score(best);
            let single = score(candidate);
            let is_usual = 2 * single.quoted_count >= single.regular_count.max(1);
            let repairs_rows = single.irregular_count < standard.irregular_count;
            let keeps_rows = single.irregular_count == standard.irregular_count && standard.quoted_count == 0;
            if single.quoted_count > standard.quoted_count && (repairs_rows || (keeps_rows && is_usual)) {
                best = candidate;
            }
        }
        if may_change_escape && best.quote.is_some_and(|quote| contains(&[b'\\', quote])) {
            let candidate = Quoting { escape: Some(b'\\'), ..best };
            if score(candidate).irregular_count < score(best).irregular_count {
                best = candidate;
            }
        }
        // A writer can omit quoting only if its delimiter does not occur in text.
        if may_change_quote && best == Quoting::STANDARD && !b",;".contains(&splitter.delimiter) && contains(b"\"") {
            let candidate = Quoting { quote: None, escape: None };
            let standard = score(best);
            let unquoted = score(candidate);
            let repaired_count = unquoted.regular_count.saturating_sub(standard.regular_count);
            if unquoted.irregular_count <= standard.irregular_count
                && repaired_count * QUOTED_ROWS_PER_REPAIR >= standard.quoted_count.max(1)
            {
                best = candidate;
            }
        }
        best
    }

    fn score_quoting(self, splitter: CsvSplitter) -> QuotingScore {
        let mut score = QuotingScore::default();
        let mut cell_counts = Vec::new();
        self.visit_rows(splitter, |splitter, start, _| {
            if splitter.syntax_error.is_some() {
                score.irregular_count += 1;
            } else {
                let is_quoted =
                    |index: usize| index > 0 && Some(self.text[start + index - 1]) == splitter.quoting.quote;
                score.quoted_count += usize::from(splitter.cells.iter().any(|cell| is_quoted(cell.range().start)));
                cell_counts.push(splitter.cells.len());
            }
            true
        });
        (_, score.regular_count) = find_mode(cell_counts.iter().copied());
        score.irregular_count += cell_counts.len() - score.regular_count;
        score
    }

    /// Returns whether a line starts with a double quote, or has one after `delimiter`.
    pub fn has_double_quoted_cell(self, delimiter: u8, line_end: u8) -> bool {
        let has_quote_after = |byte: u8| memmem::find(self.text, &[byte, b'"']).is_some();
        self.text.starts_with(b"\"") || has_quote_after(delimiter) || has_quote_after(line_end)
    }
}

/// Returns the most frequent cell count of the rows that are not comments, and the number of rows that have it.
pub fn find_modal_cell_count(rows: &[SniffedRow<'_>]) -> (usize, usize) {
    let has_only_comments = rows.iter().all(|row| row.is_comment);
    find_mode(rows.iter().filter(|row| has_only_comments || !row.is_comment).map(|row| row.cells.len()))
}

/// Returns the greatest of the most frequent `values`, and its frequency.
fn find_mode(values: impl Iterator<Item = usize>) -> (usize, usize) {
    let mut frequencies = BTreeMap::<usize, usize>::new();
    for value in values {
        *frequencies.entry(value).or_default() += 1;
    }
    frequencies.into_iter().max_by_key(|&(value, frequency)| (frequency, value)).unwrap_or_default()
}
