//! Finds the header of a CSV text, and maps its cells to columns.

use std::iter;
use std::ops::Range;

use cupel_common::config::MAX_COLUMNS;
use cupel_common::text::normalize_name;
use cupel_common::{Error, Result};
use hashbrown::HashSet;

use super::csv_detection::{BACKSLASH_NOTE, DetectedDialect, HEADER_NOTE, NO_HEADER_NOTE, UNQUOTED_NOTE};
use super::csv_dialect::CsvDialect;
use super::csv_layout::{RowRole, classify_row, find_table_start};
use super::csv_sniffer::{CsvHead, DEFAULT_COMMENT, DELIMITERS, SniffedRow, find_modal_cell_count};
use super::csv_splitter::{CsvSplitter, Quoting};
use super::frame::Frame;
use super::record_decoder::Decoder;
use crate::cast::NumberStyle;

const MAX_HEADER_CELLS: usize = 2 * MAX_COLUMNS;
/// After a row that names a declared column, this many lines are searched for one that names more.
const MAX_LOOKAHEAD_LINES: usize = 50;
/// A row with this many declared names is not a key-value pair.
const CONCLUSIVE_NAME_COUNT: usize = 3;
const POSITIONAL_PREFIX: &str = "column_";
const NO_HEADER: &str = "no row near the top names a declared column; check the header, source.delimiter and \
                         source.encoding, or set source.header to false";
const HEADER_IS_DATA: &str = "the only row that names a declared column looks like data; set source.header to false \
                              if the file has no header, or to true if that row is the header";

/// A row that may be the header, as one delimiter splits it.
struct HeaderCandidate {
    splitter: CsvSplitter,
    start: usize,
    length: usize,
    /// The length with the line terminator.
    terminated_length: usize,
}

impl HeaderCandidate {
    fn parse(mut splitter: CsvSplitter, head: CsvHead<'_>, start: usize) -> Option<Self> {
        let Frame::Record { length, next } = splitter.frame_row(&head.text[start..], head.is_end) else { return None };
        splitter.syntax_error.is_none().then_some(Self { splitter, start, length, terminated_length: next })
    }

    fn list_names(&self, head: CsvHead<'_>) -> Vec<String> {
        let row = &head.text[self.start..];
        self.splitter.cells.iter().map(|cell| self.splitter.quoting.unescape(&row[cell.range()], cell.kind)).collect()
    }
}

/// A dialect, and the range of the head that its header spans. The range is empty if there is no header.
type FoundHeader = (CsvDialect, Range<usize>);

impl Decoder {
    /// Finds the row of `text` that names the most declared columns, or guesses the dialect when landing.
    pub(super) fn find_header(&mut self, text: &[u8], line_end: u8, is_end: bool) -> Result<FoundHeader> {
        let head = CsvHead { text, is_end, comment: self.source.comment.is_none().then_some(DEFAULT_COMMENT) };
        let configured_delimiter = self.source.delimiter.map(|delimiter| [delimiter as u8]);
        let delimiters = configured_delimiter.as_ref().map_or(DELIMITERS, |delimiter| delimiter);
        let splitter = CsvSplitter::new(&self.source, delimiters[0], line_end);
        if self.context.is_landing {
            return self.guess_header(head, head.select_delimiter(&splitter, delimiters));
        }
        if self.source.header == Some(false) {
            let splitter = head.select_delimiter(&splitter, delimiters);
            return self.create_headerless_dialect(&head.sniff_rows(splitter.clone()), splitter);
        }
        let (name_count, candidate) =
            self.find_declared_header(head, &splitter, delimiters).ok_or_else(|| Error::corrupt(NO_HEADER))?;
        if self.source.header.is_none() && self.is_data_row(&candidate, name_count, head) {
            return Err(Error::corrupt(HEADER_IS_DATA));
        }
        self.create_dialect(candidate, head)
    }

    /// Returns the first of the rows that name the most declared columns, with that count.
    fn find_declared_header(
        &self,
        head: CsvHead<'_>,
        splitter: &CsvSplitter,
        delimiters: &[u8],
    ) -> Option<(usize, HeaderCandidate)> {
        let evaluate_line = |start: usize| {
            // `max_by_key` returns the last of equal elements, so the preferred delimiter comes last.
            let splitters = delimiters.iter().rev().map(|&delimiter| CsvSplitter { delimiter, ..splitter.clone() });
            splitters
                .filter_map(|splitter| HeaderCandidate::parse(splitter, head, start))
                .map(|candidate| (self.count_declared_names(&candidate, head), candidate))
                .filter(|(name_count, _)| *name_count > 0)
                .max_by_key(|(name_count, candidate)| (*name_count, candidate.splitter.cells.len()))
        };
        let line_ends = memchr::memchr_iter(splitter.line_end, head.text);
        let mut line_starts = iter::once(0).chain(line_ends.map(|index| index + 1));
        let mut best = line_starts.find_map(evaluate_line)?;
        for start in line_starts.take(MAX_LOOKAHEAD_LINES) {
            let is_comment = Some(head.text[best.1.start]) == head.comment;
            if best.0 >= CONCLUSIVE_NAME_COUNT.min(self.positional_names.len()) && !is_comment {
                break;
            }
            if let Some(found) = evaluate_line(start).filter(|(name_count, _)| *name_count > best.0) {
                best = found;
            }
        }
        Some(best)
    }

    fn count_declared_names(&self, candidate: &HeaderCandidate, head: CsvHead<'_>) -> usize {
        let names = candidate.list_names(head);
        let declared_names = names.iter().filter(|name| self.resolver.is_declared(name));
        HashSet::<String>::from_iter(declared_names.map(|name| normalize_name(name))).len()
    }

    /// Returns whether `candidate` is a data row in which a value equals the name of a column.
    fn is_data_row(&self, candidate: &HeaderCandidate, name_count: usize, head: CsvHead<'_>) -> bool {
        if 2 * name_count > candidate.splitter.cells.len().min(self.positional_names.len()) {
            return false;
        }
        let sniff_rows = |text| CsvHead { text, ..head }.sniff_rows(candidate.splitter.clone());
        let rows = sniff_rows(&head.text[candidate.start..]);
        let [row, rows_below @ ..] = &rows[..] else { return false };
        let is_similar = |other: &SniffedRow<'_>| !other.is_comment && other.count_used_cells() == row.cells.len();
        match classify_row(row, rows_below) {
            RowRole::Header => false,
            RowRole::Data => true,
            RowRole::Undecidable => name_count == 1 && sniff_rows(&head.text[..candidate.start]).iter().any(is_similar),
        }
    }

    /// Detects the quoting and the header without using column names, and adds them to `self.detected_dialect`.
    fn guess_header(&mut self, head: CsvHead<'_>, mut splitter: CsvSplitter) -> Result<FoundHeader> {
        let mut detected = DetectedDialect::default();
        self.guess_quoting(head, &mut splitter, &mut detected);
        let rows = head.sniff_rows(splitter.clone());
        let (index, role) = find_table_start(&rows).ok_or_else(|| {
            Error::corrupt("no row near the top looks like a header or like data; check source.delimiter")
        })?;
        // The rows that were appended since an earlier landing must not turn its header into data.
        let is_stored_name = |cell: &&[u8]| self.resolver.is_declared(&String::from_utf8_lossy(cell));
        let has_header =
            self.source.header.unwrap_or_else(|| role != RowRole::Data || rows[index].cells.iter().all(is_stored_name));
        match role {
            _ if self.source.header.is_some() => {}
            RowRole::Data => detected.notes.extend([NO_HEADER_NOTE]),
            RowRole::Undecidable if index + 1 < rows.len() => detected.notes.extend([HEADER_NOTE]),
            _ => {}
        }
        let mut later_comments = rows[index + 1..].iter().filter(|row| row.is_comment).peekable();
        if later_comments.peek().is_some()
            && !rows[index].is_comment
            && later_comments.all(|row| row.cells.len() != rows[index].cells.len())
        {
            detected.comment = head.comment;
        }
        detected.has_headed_file = has_header;
        detected.has_headerless_file = !has_header;
        self.detected_dialect.merge(detected);
        match HeaderCandidate::parse(splitter.clone(), head, rows[index].start).filter(|_| has_header) {
            Some(candidate) => self.create_dialect(candidate, head),
            None => self.create_headerless_dialect(&rows, splitter),
        }
    }

    fn guess_quoting(&self, head: CsvHead<'_>, splitter: &mut CsvSplitter, detected: &mut DetectedDialect) {
        let may_change_quote = self.source.quote.is_none() && splitter.quoting.escape.is_none();
        let quoting = head.select_quoting(splitter, may_change_quote, self.source.escape.is_none());
        let has_quoted_cell = head.has_double_quoted_cell(splitter.delimiter, splitter.line_end);
        if quoting != Quoting::STANDARD || has_quoted_cell {
            detected.quotings.insert(quoting);
        }
        if quoting.quote.is_none() && may_change_quote {
            detected.notes.insert(UNQUOTED_NOTE);
        }
        let has_double_backslash = || memchr::memmem::find(head.text, br"\\").is_some();
        if quoting == Quoting::STANDARD && self.source.escape.is_none() && has_quoted_cell && has_double_backslash() {
            detected.notes.insert(BACKSLASH_NOTE);
        }
        splitter.quoting = quoting;
    }

    fn create_dialect(&mut self, candidate: HeaderCandidate, head: CsvHead<'_>) -> Result<FoundHeader> {
        let names = self.disambiguate_names(candidate.list_names(head));
        let HeaderCandidate { mut splitter, start, length, terminated_length } = candidate;
        let header = str::from_utf8(&head.text[start..start + length])
            .map_err(|_| Error::corrupt("the header is not UTF-8; set source.encoding, such as windows-1252"))?;
        let mut later_names = header.split(char::from(splitter.delimiter)).skip(1);
        splitter.skips_initial_spaces = names.len() > 1 && later_names.all(|name| name.starts_with(' '));
        let named_cell_count = splitter.count_used_cells();
        let mapping_ids = self.resolve_cell_names(&names, named_cell_count, &mut splitter)?;
        let dialect =
            CsvDialect { splitter, header: header.to_owned(), has_header: true, mapping_ids, named_cell_count };
        Ok((dialect, start..start + terminated_length))
    }

    /// Returns a dialect that maps cells to columns by position. Its header lists `column_1` and so on, which gives a
    /// replay the delimiter and the cell count.
    fn create_headerless_dialect(&mut self, rows: &[SniffedRow<'_>], mut splitter: CsvSplitter) -> Result<FoundHeader> {
        let mut declared_names = self.positional_names.clone();
        declared_names.retain(|name| !self.is_partition_field(name));
        let cell_count = match rows.iter().any(|row| !row.is_comment && row.cells.len() == declared_names.len()) {
            true => declared_names.len(),
            false => find_modal_cell_count(rows).0.max(declared_names.len()).max(1),
        };
        let mut names = Vec::from_iter((0..cell_count).map(format_positional_name));
        let header = names.join(&char::from(splitter.delimiter).to_string());
        for (name, declared_name) in names.iter_mut().zip(declared_names) {
            if !self.resolver.is_declared(name) && !is_positional_name(&declared_name) {
                *name = declared_name;
            }
        }
        let mapping_ids = self.resolve_cell_names(&names, cell_count, &mut splitter)?;
        let is_title = |row: &&SniffedRow<'_>| row.is_comment && row.cells.len() != cell_count;
        let title_count = rows.iter().take_while(is_title).count();
        // A malformed row is not among `rows`, so only comments from the very start are skipped.
        let has_titles = title_count > 0 && rows[0].start == 0;
        let body_start = rows.get(title_count).filter(|_| has_titles).map_or(0, |row| row.start);
        let dialect = CsvDialect { splitter, header, has_header: false, mapping_ids, named_cell_count: cell_count };
        Ok((dialect, body_start..body_start))
    }

    /// Names the unnamed cells by their position, and the repeats of a name `name_2` and so on. A repeat keeps its name
    /// if the pipeline declares only that, and the cells then compete for one column.
    fn disambiguate_names(&self, mut names: Vec<String>) -> Vec<String> {
        let original_names = HashSet::<String>::from_iter(names.iter().map(|name| normalize_name(name)));
        let mut occurrence_counts = hashbrown::HashMap::<String, usize>::new();
        for (index, name) in names.iter_mut().enumerate() {
            if name.trim().is_empty() {
                *name = format_positional_name(index);
            } else if self.context.is_landing {
                *name = name.trim().to_owned();
            }
            let occurrence_count = occurrence_counts.entry(normalize_name(name)).or_default();
            *occurrence_count += 1;
            if *occurrence_count == 1 {
                continue;
            }
            let format_name = |number: usize| format!("{}_{number}", name.trim());
            while original_names.contains(&normalize_name(&format_name(*occurrence_count))) {
                *occurrence_count += 1;
            }
            let new_name = format_name(*occurrence_count);
            if self.context.is_landing || self.resolver.is_declared(&new_name) || !self.resolver.is_declared(name) {
                *name = new_name;
            }
        }
        names
    }

    /// Returns the mapping id of each of `names`, and sets the number style that the delimiter implies.
    fn resolve_cell_names(
        &mut self,
        names: &[String],
        named_count: usize,
        splitter: &mut CsvSplitter,
    ) -> Result<Vec<usize>> {
        let cell_count = names.len();
        if cell_count > MAX_HEADER_CELLS {
            return Err(Error::corrupt(format!(
                "the header has {cell_count} cells, above the limit of {MAX_HEADER_CELLS}; check source.delimiter"
            )));
        }
        splitter.stray_check_cell_count = self.source.quote.is_none().then_some(cell_count);
        self.context.number_style = match (self.source.decimal_separator, splitter.delimiter) {
            (Some(separator), _) => NumberStyle::Configured(separator),
            (None, b',') => NumberStyle::PointExpected,
            (None, b';') => NumberStyle::CommaLikely,
            (None, _) => NumberStyle::CommaPossible,
        };
        if self.context.is_landing {
            self.detected_dialect.column_names = names[..named_count].to_vec();
        }
        self.resolver.evict_mappings_if_full();
        Ok(names.iter().map(|name| self.resolver.resolve_top_level_name(name)).collect())
    }
}

fn format_positional_name(index: usize) -> String {
    format!("{POSITIONAL_PREFIX}{}", index + 1)
}

fn is_positional_name(name: &str) -> bool {
    normalize_name(name).strip_prefix(POSITIONAL_PREFIX).is_some_and(|digits| digits.parse::<usize>().is_ok())
}
