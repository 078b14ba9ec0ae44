//! A buffer that slides over a file's decoded text, and checksums the text that it has passed.

use std::ops::Range;

use cupel_common::{Error, Result};

use super::compression::Reader;
use super::limits::MAX_RECORD_BYTES;
use crate::checksum::Checksum;

/// A block, and the columns decoded from it, fit in the processor's cache.
pub(super) const BLOCK_BYTES: usize = 1 << 20;
/// Real data stays far below this ratio of decompressed to stored size.
const MAX_COMPRESSION_RATIO: u64 = 2000;
/// `MAX_COMPRESSION_RATIO` is not enforced on a text up to this size.
const MIN_TEXT_LIMIT_BYTES: u64 = 1 << 30;
/// The end of the text may be excluded from the checksum, so the checksum lags the position by this many bytes.
const CHECKSUM_LAG_BYTES: usize = 256;

pub(super) struct Window {
    reader: Reader,
    pub buffer: Vec<u8>,
    /// The part of `buffer` that is read but not yet framed.
    pub unread: Range<usize>,
    /// The offset of `buffer[0]` in the decoded text.
    pub base_offset: u64,
    /// Whether `reader` is exhausted.
    pub is_end: bool,
    max_offset: u64,
    checksum: Checksum,
    /// The index in `buffer` of the first byte that `checksum` does not cover.
    checksum_index: usize,
}

impl Window {
    /// `buffered` holds the text from `base_offset` on, and `reader` continues it.
    pub fn new(mut buffered: Vec<u8>, reader: Reader, base_offset: u64, capacity: usize, file_size: u64) -> Self {
        let unread = 0..buffered.len();
        buffered.resize(capacity.max(unread.end), 0);
        Self {
            reader,
            buffer: buffered,
            unread,
            base_offset,
            is_end: false,
            max_offset: file_size.saturating_mul(MAX_COMPRESSION_RATIO).max(MIN_TEXT_LIMIT_BYTES),
            checksum: Checksum::default(),
            checksum_index: 0,
        }
    }

    pub fn position(&self) -> u64 {
        self.base_offset + self.unread.start as u64
    }

    pub fn unread_text(&self) -> &[u8] {
        &self.buffer[self.unread.clone()]
    }

    /// Drops the text that was framed, and reads more.
    pub fn refill(&mut self) -> Result<()> {
        let dropped_count = self.unread.start.saturating_sub(CHECKSUM_LAG_BYTES);
        if self.checksum_index < dropped_count {
            self.checksum.update(&self.buffer[self.checksum_index..dropped_count]);
        }
        self.checksum_index = self.checksum_index.saturating_sub(dropped_count);
        self.buffer.copy_within(dropped_count..self.unread.end, 0);
        self.base_offset += dropped_count as u64;
        self.unread = self.unread.start - dropped_count..self.unread.end - dropped_count;
        if self.unread.end * 2 > self.buffer.len() {
            self.buffer.resize((self.buffer.len() * 2).min(MAX_RECORD_BYTES + BLOCK_BYTES), 0);
        }
        while self.unread.end < self.buffer.len() && !self.is_end {
            let byte_count = self.reader.read(&mut self.buffer[self.unread.end..])?;
            self.unread.end += byte_count;
            self.is_end = byte_count == 0;
        }
        if self.base_offset > self.max_offset {
            return Err(Error::corrupt(format!(
                "the file decompresses to more than {MAX_COMPRESSION_RATIO} times its size"
            )));
        }
        Ok(())
    }

    /// Passes successive pieces of the text to `find_end`, until it returns the index in one at which to stop.
    /// Returns `false` if the text ended first.
    pub fn skip_until(&mut self, mut find_end: impl FnMut(&[u8]) -> Result<Option<usize>>) -> Result<bool> {
        loop {
            let end = find_end(self.unread_text())?;
            self.unread.start += end.unwrap_or(self.unread.len());
            if end.is_some() || self.is_end {
                return Ok(end.is_some());
            }
            self.refill()?;
        }
    }

    /// Starts the checksum again at the current position.
    pub fn reset_checksum(&mut self) {
        self.checksum = Checksum::default();
        self.checksum_index = self.unread.start;
    }

    /// Returns the checksum of the text that was passed, less what `trim_end` removes if the text has ended, and that
    /// of its suffix from `suffix_offset` on, if the buffer still has it.
    pub fn finish_checksum(
        mut self,
        trim_end: impl Fn(&[u8]) -> &[u8],
        suffix_offset: Option<u64>,
    ) -> (Checksum, Option<Checksum>) {
        let passed = &self.buffer[self.checksum_index..self.unread.start];
        let has_ended = self.is_end && self.unread.is_empty();
        let covered = if has_ended { trim_end(passed) } else { passed };
        self.checksum.update(covered);
        let covered_offset = self.base_offset + self.checksum_index as u64;
        let suffix = suffix_offset.and_then(|offset| covered.get(offset.checked_sub(covered_offset)? as usize..));
        (self.checksum, suffix.map(Checksum::from_bytes))
    }
}
