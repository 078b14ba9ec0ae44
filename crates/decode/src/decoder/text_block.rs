//! The raw records of one batch, as ranges of a text buffer.

use std::borrow::Cow;
use std::ops::Range;

use encoding_rs::Encoding;

use super::raw_records::RawRecords;
use super::transcode::{ESCAPE_PREFIX, replace_escapes, restore_source_bytes};

pub struct TextBlock<'a> {
    pub text: &'a [u8],
    /// The offset of `text[0]` in the decoded text.
    pub base_offset: u64,
    pub records: &'a [Range<usize>],
    pub header: Option<&'a str>,
    /// The encoding that `text` was transcoded from.
    pub source_encoding: Option<&'static Encoding>,
}

impl TextBlock<'_> {
    /// Returns the record and its source encoding, if the transcoder found invalid bytes in it.
    fn get_escaped_record(&self, row: usize) -> Option<(&[u8], &'static Encoding)> {
        let record = &self.text[self.records[row].clone()];
        Some((record, self.source_encoding.filter(|_| record.contains(&ESCAPE_PREFIX))?))
    }
}

impl RawRecords for TextBlock<'_> {
    fn offset(&self, row: usize) -> u64 {
        self.base_offset + self.records[row].start as u64
    }

    fn bytes(&self, row: usize) -> Cow<'_, [u8]> {
        match self.get_escaped_record(row) {
            Some((record, _)) => replace_escapes(record).into(),
            None => self.text[self.records[row].clone()].into(),
        }
    }

    fn source_bytes(&self, row: usize) -> Option<Vec<u8>> {
        self.get_escaped_record(row).map(|(record, encoding)| restore_source_bytes(record, encoding))
    }

    fn header(&self) -> Option<&str> {
        self.header
    }
}
