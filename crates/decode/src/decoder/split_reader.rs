//! Reads the records of one split of a text file, one block at a time.

use std::io::Read;
use std::ops::Range;
use std::slice;

use cupel_common::Result;
use cupel_common::config::SourceFormat;
use encoding_rs::Encoding;

use super::decoded_batch::DecodeErrorKind;
use super::frame::{Frame, get_line_length};
use super::json_framer::create_value_end_finder;
use super::limits::MAX_RECORD_BYTES;
use super::preamble::{Preamble, Syntax};
use super::record_decoder::Decoder;
use super::split::{RecordSink, SplitCoverage, SplitRange};
use super::text_block::TextBlock;
use super::text_file::{DecodedText, HEAD_BYTES, TextFile};
use super::transcode::{ESCAPE_PREFIX, trim_trailing_escapes};
use super::window::{BLOCK_BYTES, Window};
use crate::checksum::{Checksum, compute_prefix_fingerprints};

/// The length of the prefix of an oversized record that its DLQ record holds inline.
const EXCERPT_BYTES: usize = 64 << 10;
/// Each column has a fixed cost per block, so the block size grows by `BLOCK_BYTES` for every this many columns.
const COLUMNS_PER_BLOCK: usize = 48;
const MAX_BLOCK_MULTIPLE: usize = 8;

impl Decoder {
    /// Returns whether a split can start in the middle of `text`.
    pub fn is_splittable(&self, text: &DecodedText) -> bool {
        text.source_encoding.is_none() && !text.is_compressed && self.source.has_line_records()
    }

    pub fn open_text(&self, file: &TextFile<'_>, prefetch_bytes: u64) -> Result<DecodedText> {
        file.open_decoded(self.encoding, prefetch_bytes)
    }

    /// Decodes the records of `split` into `sink`.
    pub fn read_text(
        &mut self,
        file: &TextFile<'_>,
        split: &SplitRange,
        sink: &mut dyn RecordSink,
    ) -> Result<SplitCoverage> {
        let is_first_split = split.bytes.start == 0;
        let mut text = self.open_text(file, if is_first_split { split.bytes.end } else { HEAD_BYTES })?;
        let is_splittable = self.is_splittable(&text);
        if !is_splittable && !is_first_split {
            return Ok(SplitCoverage { bytes: file.size..file.size, ..SplitCoverage::default() });
        }
        text.head.truncate(split.truncate_at.unwrap_or(u64::MAX).min(HEAD_BYTES) as usize);
        let source_encoding = text.source_encoding;
        let trim_end = select_end_trimmer(self.source.format, source_encoding.is_some());
        let stable_head = if text.is_head_complete() { trim_end(&text.head) } else { &text.head };
        let fingerprint = compute_prefix_fingerprints(stable_head).pop();

        let preamble = self.read_preamble(&text.head, text.is_head_complete())?;
        let window = self.open_window(file, text, split, &preamble)?;
        let start_offset = if is_first_split { 0 } else { window.position() };
        let split_end = if is_splittable { split.bytes.end } else { u64::MAX };
        let max_batch_rows = self.compute_batch_rows(preamble.syntax.header().map_or(0, str::len));
        let mut reader = TextSplitReader {
            decoder: self,
            sink,
            window,
            syntax: preamble.syntax,
            line_end: preamble.line_end,
            source_encoding,
            record_offsets: split.skip_until..split_end.min(split.stop_at.unwrap_or(u64::MAX)),
            provisional_offset: preamble.is_provisional.then_some(0),
            last_record_offset: None,
            is_stopped: false,
            pending_records: Vec::new(),
            max_batch_rows,
        };
        if is_first_split {
            reader.reject_rows_above_header(&preamble.data_rows)?;
        }
        reader.read_records()?;
        let has_read_all = split.stop_at.is_none() && split.truncate_at.is_none() && !reader.is_stopped;
        if has_read_all {
            reader.syntax.check_complete()?;
        }
        let end_offset = reader.window.position();
        let (checksum, last_record) = reader.window.finish_checksum(trim_end, reader.last_record_offset);
        Ok(SplitCoverage {
            bytes: start_offset..if is_splittable { end_offset } else { file.size },
            end_offset,
            fingerprint,
            provisional_offset: reader.provisional_offset,
            checksum,
            last_record,
        })
    }

    /// Returns a window that is positioned at the first record of `split`.
    fn open_window(
        &self,
        file: &TextFile<'_>,
        text: DecodedText,
        split: &SplitRange,
        preamble: &Preamble,
    ) -> Result<Window> {
        let text_limit = split.truncate_at.unwrap_or(u64::MAX);
        let block_bytes = BLOCK_BYTES * (self.builders.len() / COLUMNS_PER_BLOCK).clamp(1, MAX_BLOCK_MULTIPLE);
        let mut window;
        if split.bytes.start > preamble.body_start as u64 {
            // An unaligned split starts one byte early, in case that byte is a line terminator.
            let offset = split.bytes.start - u64::from(!split.is_aligned);
            let reader = file.open_range(offset..split.bytes.end)?.take(text_limit.saturating_sub(offset));
            window = Window::new(Vec::new(), Box::new(reader), offset, block_bytes, file.size);
            if !split.is_aligned {
                window.skip_until(|piece| Ok(memchr::memchr(preamble.line_end, piece).map(|index| index + 1)))?;
            }
        } else {
            let is_end = text.is_head_complete();
            let reader = text.rest.take(text_limit - text.head.len() as u64);
            window = Window::new(text.head, Box::new(reader), 0, if is_end { 0 } else { block_bytes }, file.size);
            window.unread.start = preamble.body_start;
            window.is_end = is_end;
        }
        // Only the first split's checksum includes the preamble.
        if split.bytes.start > 0 {
            window.reset_checksum();
        }
        Ok(window)
    }
}

struct TextSplitReader<'a> {
    decoder: &'a mut Decoder,
    sink: &'a mut dyn RecordSink,
    window: Window,
    syntax: Syntax,
    line_end: u8,
    source_encoding: Option<&'static Encoding>,
    /// A record is decoded if it starts in this range.
    record_offsets: Range<u64>,
    provisional_offset: Option<u64>,
    last_record_offset: Option<u64>,
    /// Whether the sink has stopped the read.
    is_stopped: bool,
    /// The record of each row in the decoder, as a range of the window's buffer.
    pending_records: Vec<Range<usize>>,
    max_batch_rows: usize,
}

impl TextSplitReader<'_> {
    /// Such a row may be data or a title. As a DLQ record it is counted, and a replay reads it as data.
    fn reject_rows_above_header(&mut self, rows: &[Range<usize>]) -> Result<()> {
        let skip_until = self.record_offsets.start;
        for row in rows.iter().filter(|row| row.start as u64 >= skip_until) {
            let detail = "the row is above the header; if it is data, `cupel dlq replay` recovers it";
            self.decoder.push_unreadable(DecodeErrorKind::MalformedCsv, detail.to_owned());
            self.pending_records.push(row.clone());
            if self.is_batch_full() {
                self.flush_records()?;
            }
            if self.is_stopped {
                break;
            }
        }
        self.flush_records()
    }

    fn read_records(&mut self) -> Result<()> {
        while !self.is_stopped
            && self.window.position() < self.record_offsets.end
            && !(self.window.is_end && self.window.unread.is_empty())
        {
            let next_frame = self.decode_buffered_records();
            self.flush_records()?;
            match next_frame {
                _ if self.is_stopped => {}
                Some(Frame::Record { length, next }) => self.read_oversized_record(Some((length, next)))?,
                Some(_) if self.window.unread.len() > MAX_RECORD_BYTES => self.read_oversized_record(None)?,
                Some(_) if !self.window.is_end => self.window.refill()?,
                _ => {}
            }
        }
        Ok(())
    }

    /// Decodes up to one batch. Returns the frame that stopped it early: an incomplete or oversized record.
    fn decode_buffered_records(&mut self) -> Option<Frame> {
        while !self.is_batch_full() && self.window.position() < self.record_offsets.end {
            let text = self.window.unread_text();
            let offset = self.window.position();
            let mut frame = self.syntax.frame_record(text, self.line_end, false);
            if matches!(frame, Frame::Incomplete) && self.window.is_end && !text.is_empty() {
                self.provisional_offset.get_or_insert(offset);
                frame = self.syntax.frame_record(text, self.line_end, true);
            }
            match frame {
                Frame::Record { length, next } if length <= MAX_RECORD_BYTES => {
                    if offset >= self.record_offsets.start {
                        if !push_record(self.decoder, &text[..length], &self.syntax, self.source_encoding) {
                            self.syntax.start_splitting_line();
                            continue;
                        }
                        self.pending_records.push(self.window.unread.start..self.window.unread.start + length);
                    } else if offset + length as u64 > self.record_offsets.start && self.syntax.is_whole_line() {
                        // An earlier read ended inside this line.
                        self.syntax.start_splitting_line();
                        continue;
                    }
                    self.last_record_offset = Some(offset);
                    self.window.unread.start += next;
                }
                Frame::Blank { next } => self.window.unread.start += next,
                Frame::Record { .. } | Frame::Incomplete => return Some(frame),
            }
        }
        None
    }

    #[inline]
    fn is_batch_full(&self) -> bool {
        self.pending_records.len() >= self.max_batch_rows || self.decoder.is_batch_full()
    }

    fn flush_records(&mut self) -> Result<()> {
        if self.pending_records.is_empty() {
            return Ok(());
        }
        let block = TextBlock {
            text: &self.window.buffer,
            base_offset: self.window.base_offset,
            records: &self.pending_records,
            header: self.syntax.header(),
            source_encoding: self.source_encoding,
        };
        self.is_stopped |= self.sink.write_batch(self.decoder.finish(), &block)?.is_break();
        self.pending_records.clear();
        Ok(())
    }

    /// Streams an oversized record to the sink, and then emits its row. If the record ends in the window, `known_end`
    /// has its length and the index of the next record.
    #[cold]
    fn read_oversized_record(&mut self, known_end: Option<(usize, usize)>) -> Result<()> {
        let offset = self.window.position();
        let is_selected = offset >= self.record_offsets.start;
        self.last_record_offset = None;
        let excerpt = self.window.unread_text()[..EXCERPT_BYTES].to_vec();
        let mut checksum = Checksum::default();
        let mut find_value_end = create_value_end_finder();
        let is_terminated = self.window.skip_until(|piece| {
            let end = known_end.or_else(|| match self.syntax {
                Syntax::JsonValues(_) | Syntax::JsonEnvelope(_) => find_value_end(piece).map(|end| (end, end)),
                _ => memchr::memchr(self.line_end, piece).map(|index| (get_line_length(&piece[..index]), index + 1)),
            });
            let content = &piece[..end.map_or(piece.len(), |(length, _)| length)];
            if is_selected {
                checksum.update(content);
                self.sink.write_oversized_piece(content)?;
            }
            Ok(end.map(|(_, next)| next))
        })?;
        if !is_terminated {
            self.provisional_offset.get_or_insert(offset);
        }
        if is_selected {
            self.write_oversized_row(offset, excerpt, checksum)?;
        }
        Ok(())
    }

    /// Emits a batch of one error row, whose raw record is `excerpt`. `checksum` covers the whole record.
    fn write_oversized_row(&mut self, offset: u64, mut excerpt: Vec<u8>, checksum: Checksum) -> Result<()> {
        let mut detail = format!("the record has {} bytes, above the limit of {MAX_RECORD_BYTES}", checksum.length);
        if let Some(location) = self.sink.finish_oversized_record()? {
            detail += &format!("; all of it is stored in {location}");
        }
        self.decoder.push_unreadable(DecodeErrorKind::TooLarge, detail);
        // The checksum distinguishes two records with equal excerpts.
        excerpt.extend(format!("… ({} bytes, CRC-64 {:016x})", checksum.length, checksum.crc).bytes());
        let record = 0..excerpt.len();
        let block = TextBlock {
            text: &excerpt,
            base_offset: offset,
            records: slice::from_ref(&record),
            header: self.syntax.header(),
            source_encoding: self.source_encoding,
        };
        self.is_stopped |= self.sink.write_batch(self.decoder.finish(), &block)?.is_break();
        Ok(())
    }
}

/// Returns `false`, and pushes no row, if `record` is a line that has to be split and framed again.
#[inline]
fn push_record(
    decoder: &mut Decoder,
    record: &[u8],
    syntax: &Syntax,
    source_encoding: Option<&'static Encoding>,
) -> bool {
    match (syntax, source_encoding) {
        _ if syntax.is_whole_line() => return decoder.try_push_json(record),
        (_, Some(encoding)) if memchr::memchr(ESCAPE_PREFIX, record).is_some() => {
            let detail = format!("the record is not valid {}; check source.encoding", encoding.name());
            decoder.push_unreadable(DecodeErrorKind::Encoding, detail);
        }
        (Syntax::Csv(dialect), _) => decoder.push_csv(record, dialect),
        _ => decoder.push_json(record),
    }
    true
}

/// Returns a function that removes the suffix of a text that appending to its file may change.
fn select_end_trimmer(format: SourceFormat, is_transcoded: bool) -> fn(&[u8]) -> &[u8] {
    match format {
        SourceFormat::Json => |text| {
            let text = trim_trailing_escapes(text).trim_ascii_end();
            text.strip_suffix(b"]").unwrap_or(text).trim_ascii_end()
        },
        _ if is_transcoded => trim_trailing_escapes,
        _ => |text| text,
    }
}
