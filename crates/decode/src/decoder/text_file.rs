//! A text file as a stream of UTF-8: decompressed, and transcoded if it has another encoding.

use std::io::{self, Cursor, Read};
use std::ops::Range;

use cupel_common::Result;
use encoding_rs::{Encoding, UTF_8};

use super::compression::{Compression, Reader, SIGNATURE_BYTES};
use super::transcode::Transcoder;

/// The length of the prefix in which a file's line terminator and header are detected.
pub(super) const HEAD_BYTES: u64 = 512 << 10;
const INITIAL_HEAD_CAPACITY: usize = 16 << 10;

pub struct TextFile<'a> {
    /// Opens the file at the start of a range. The end of the range is a prefetch hint, and reading may pass it.
    pub open: &'a dyn Fn(Range<u64>) -> Result<Reader>,
    /// The listed size. Bytes that were appended since are not read.
    pub size: u64,
    /// Wraps the decompressor, for a caller that can run it on another thread.
    pub wrap_decompressor: fn(Reader) -> Reader,
}

/// The decoded text of a file, from its start.
pub struct DecodedText {
    /// The first [`HEAD_BYTES`], or all of a shorter text.
    pub head: Vec<u8>,
    /// The text after `head`.
    pub rest: Reader,
    /// The encoding that the text was transcoded from.
    pub source_encoding: Option<&'static Encoding>,
    pub is_compressed: bool,
}

impl TextFile<'_> {
    pub(super) fn open_range(&self, range: Range<u64>) -> Result<Reader> {
        // Object stores reject a range that starts at the end.
        if range.start >= self.size {
            return Ok(Box::new(io::empty()));
        }
        let remaining_bytes = self.size - range.start;
        Ok(Box::new((self.open)(range)?.take(remaining_bytes)))
    }

    /// Opens the decoded text. A byte order mark overrides `encoding`. About `prefetch_bytes` of the file will be read.
    pub fn open_decoded(&self, encoding: Option<&'static Encoding>, prefetch_bytes: u64) -> Result<DecodedText> {
        let mut stored = self.open_range(0..prefetch_bytes)?;
        let mut prefix = Vec::with_capacity(INITIAL_HEAD_CAPACITY);
        stored.by_ref().take(SIGNATURE_BYTES).read_to_end(&mut prefix)?;
        let text = match Compression::detect(&prefix) {
            Some(compression) => {
                let decompressor = compression.create_decompressor(Box::new(Cursor::new(prefix).chain(stored)))?;
                let rest = (self.wrap_decompressor)(decompressor);
                DecodedText { head: Vec::new(), rest, source_encoding: None, is_compressed: true }
            }
            None => DecodedText { head: prefix, rest: stored, source_encoding: None, is_compressed: false },
        };
        let text = text.fill_head()?;
        let bom_encoding = Encoding::for_bom(&text.head).map(|(encoding, _)| encoding);
        match bom_encoding.or(encoding).filter(|&encoding| encoding != UTF_8) {
            Some(encoding) => {
                let is_compressed = text.is_compressed;
                let rest = Box::new(Transcoder::new(text.into_reader(), encoding));
                DecodedText { head: Vec::new(), rest, source_encoding: Some(encoding), is_compressed }.fill_head()
            }
            None => Ok(text),
        }
    }
}

impl DecodedText {
    fn fill_head(mut self) -> Result<Self> {
        self.rest.by_ref().take(HEAD_BYTES - self.head.len() as u64).read_to_end(&mut self.head)?;
        Ok(self)
    }

    /// Returns whether `head` is the whole text.
    pub(super) fn is_head_complete(&self) -> bool {
        (self.head.len() as u64) < HEAD_BYTES
    }

    pub fn into_reader(self) -> impl Read + Send {
        Cursor::new(self.head).chain(self.rest)
    }
}
