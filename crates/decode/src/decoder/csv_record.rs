//! Decodes one CSV row.

use super::csv_dialect::CsvDialect;
use super::decoded_batch::DecodeErrorKind;
use super::record_decoder::Decoder;
use super::value_span::{ValueKind, ValueSpan};

impl Decoder {
    /// Decodes `record`, which must be the last row that `dialect.splitter` framed.
    #[inline]
    pub(super) fn push_csv(&mut self, record: &[u8], dialect: &CsvDialect) {
        let Some(text) = self.validate_utf8(record) else { return };
        let cells = &dialect.splitter.cells;
        if let Some(syntax_error) = dialect.splitter.syntax_error {
            let detail = format!("in cell {}, {syntax_error}", cells.len() + 1);
            return self.push_unreadable(DecodeErrorKind::MalformedCsv, detail);
        }
        let has_extra_values = cells.iter().skip(dialect.mapping_ids.len()).any(|cell| cell.kind != ValueKind::Null);
        if cells.len() < dialect.named_cell_count || has_extra_values {
            let subject =
                if dialect.has_header { "the header has" } else { "source.header is false, and the expected count is" };
            let detail = format!("the row has {} cells, but {subject} {}", cells.len(), dialect.named_cell_count);
            return self.push_unreadable(DecodeErrorKind::MalformedCsv, detail);
        }
        if dialect.splitter.quoting.escape.is_some() && cells.iter().any(|cell| cell.kind == ValueKind::EscapedCsv) {
            let (text, cells) = dialect.splitter.unescape_row(text);
            return self.push_cells(&text, &cells, dialect);
        }
        self.push_cells(text, cells, dialect);
    }

    #[inline(always)]
    fn push_cells(&mut self, text: &str, cells: &[ValueSpan], dialect: &CsvDialect) {
        self.resolver.start_record();
        for (&mapping_id, &cell) in dialect.mapping_ids.iter().zip(cells) {
            self.resolver.assign_field(mapping_id, cell, text, cell.kind != ValueKind::Null);
        }
        self.push_resolved_row(text, |_| false);
    }
}
