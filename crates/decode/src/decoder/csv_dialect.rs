//! The syntax and the header of one CSV text.

use std::ops::Range;

use super::csv_sniffer::DEFAULT_COMMENT;
use super::csv_splitter::CsvSplitter;
use super::frame::Frame;

/// A row with fewer non-empty cells may be a title that a spreadsheet padded with delimiters, such as `Report,,,`.
const MIN_DATA_CELL_COUNT: usize = 2;

pub struct CsvDialect {
    pub splitter: CsvSplitter,
    pub header: String,
    /// If false, `header` is generated, and the text does not have it.
    pub has_header: bool,
    /// The id of the field mapping for each cell of the header.
    pub mapping_ids: Vec<usize>,
    /// The cell count that a row must have. Spreadsheets add unnamed cells after these.
    pub named_cell_count: usize,
}

impl CsvDialect {
    /// Returns the rows in the range `preamble` of `text`, starting with the first that may be data. The rows before it
    /// are titles or comments.
    pub fn find_data_rows(&mut self, text: &[u8], preamble: Range<usize>) -> Vec<Range<usize>> {
        let mut rows = Vec::new();
        let mut start = preamble.start;
        while start < preamble.end {
            start += match self.splitter.frame_row(&text[start..preamble.end], true) {
                Frame::Record { length, next } => {
                    let is_comment = text[start] == DEFAULT_COMMENT;
                    if !rows.is_empty() || (!is_comment && self.may_be_data_row()) {
                        rows.push(start..start + length);
                    }
                    next
                }
                Frame::Blank { next } => next,
                Frame::Incomplete => break,
            };
        }
        rows
    }

    /// Returns whether the splitter's last row has the header's cell count and enough non-empty cells.
    fn may_be_data_row(&self) -> bool {
        let has_all_cells = (self.named_cell_count..=self.mapping_ids.len()).contains(&self.splitter.cells.len());
        has_all_cells && self.splitter.count_non_empty_cells() >= MIN_DATA_CELL_COUNT.min(self.named_cell_count)
    }
}
