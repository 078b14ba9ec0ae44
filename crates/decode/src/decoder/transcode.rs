//! Transcodes text to UTF-8 without losing the bytes that are invalid in its encoding.
//!
//! Each invalid byte becomes an escape: 0xFF, and then its two nibbles as continuation bytes. No UTF-8 text contains
//! 0xFF, so the record fails validation, and its dead letter can restore the original bytes.

use std::io::{self, Cursor, Read};
use std::iter;

use encoding_rs::{DecoderResult, Encoding, UTF_16BE, UTF_16LE};

pub(super) const ESCAPE_PREFIX: u8 = 0xff;
const ESCAPE_LENGTH: usize = 3;
const INPUT_BUFFER_BYTES: u64 = 64 << 10;
const OUTPUT_CHUNK_BYTES: usize = 4096;
/// An invalid sequence may start in the previous input buffer. `encoding_rs` looks back at most 6 bytes.
const HISTORY_BYTES: usize = 8;

pub struct Transcoder<R> {
    reader: R,
    decoder: encoding_rs::Decoder,
    input: Vec<u8>,
    output: Cursor<Vec<u8>>,
    is_finished: bool,
}

impl<R: Read> Transcoder<R> {
    pub fn new(reader: R, encoding: &'static Encoding) -> Self {
        let decoder = encoding.new_decoder_with_bom_removal();
        Self { reader, decoder, input: Vec::new(), output: Cursor::default(), is_finished: false }
    }

    fn fill_output(&mut self) -> io::Result<()> {
        self.input.drain(..self.input.len().saturating_sub(HISTORY_BYTES));
        let mut input_position = self.input.len();
        self.is_finished = self.reader.by_ref().take(INPUT_BUFFER_BYTES).read_to_end(&mut self.input)? == 0;

        let mut output = Vec::new();
        let mut buffer = [0; OUTPUT_CHUNK_BYTES];
        loop {
            let remaining = &self.input[input_position..];
            let (result, bytes_read, bytes_written) =
                self.decoder.decode_to_utf8_without_replacement(remaining, &mut buffer, self.is_finished);
            input_position += bytes_read;
            output.extend_from_slice(&buffer[..bytes_written]);
            match result {
                DecoderResult::InputEmpty => break,
                DecoderResult::OutputFull => {}
                DecoderResult::Malformed(invalid_count, lookahead_count) => {
                    let end = input_position.saturating_sub(lookahead_count.into());
                    for byte in &self.input[end.saturating_sub(invalid_count.into())..end] {
                        output.extend([ESCAPE_PREFIX, 0x80 | byte >> 4, 0x80 | byte & 0x0f]);
                    }
                }
            }
        }
        self.output = Cursor::new(output);
        Ok(())
    }
}

impl<R: Read> Read for Transcoder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.output.position() == self.output.get_ref().len() as u64 && !self.is_finished {
            self.fill_output()?;
        }
        self.output.read(buffer)
    }
}

/// Splits transcoded text into runs of valid text, each with the invalid byte that follows it.
fn split_at_escapes(mut text: &[u8]) -> impl Iterator<Item = (&[u8], Option<u8>)> {
    iter::from_fn(move || {
        if text.is_empty() {
            return None;
        }
        let (valid, rest) = text.split_at(memchr::memchr(ESCAPE_PREFIX, text).unwrap_or(text.len()));
        let escape = rest.split_first_chunk::<ESCAPE_LENGTH>();
        text = escape.map_or(&[], |(_, rest)| rest);
        Some((valid, escape.map(|([_, high, low], _)| high << 4 | low & 0x0f)))
    })
}

/// Returns the text with U+FFFD in place of each invalid byte.
pub(super) fn replace_escapes(text: &[u8]) -> Vec<u8> {
    let mut output = Vec::with_capacity(text.len());
    for (valid, invalid_byte) in split_at_escapes(text) {
        output.extend_from_slice(valid);
        if invalid_byte.is_some() {
            output.extend_from_slice("\u{fffd}".as_bytes());
        }
    }
    output
}

/// Returns the text in its source `encoding`, with the invalid bytes restored.
pub(super) fn restore_source_bytes(text: &[u8], encoding: &'static Encoding) -> Vec<u8> {
    let mut output = Vec::with_capacity(text.len());
    for (valid, invalid_byte) in split_at_escapes(text) {
        let valid = String::from_utf8_lossy(valid);
        // `encoding_rs` has no UTF-16 encoder.
        if encoding == UTF_16LE {
            output.extend(valid.encode_utf16().flat_map(u16::to_le_bytes));
        } else if encoding == UTF_16BE {
            output.extend(valid.encode_utf16().flat_map(u16::to_be_bytes));
        } else {
            output.extend_from_slice(&encoding.encode(&valid).0);
        }
        if let Some(byte) = invalid_byte {
            output.push(byte);
        }
    }
    output
}

/// Removes the escapes at the end of `text`. They may be the first bytes of a character that is still being written.
pub(super) fn trim_trailing_escapes(mut text: &[u8]) -> &[u8] {
    while let [rest @ .., ESCAPE_PREFIX, _, _] = text {
        text = rest;
    }
    text
}

#[cfg(test)]
mod tests {
    use encoding_rs::{EUC_KR, SHIFT_JIS};
    use rand::prelude::*;

    use super::*;

    #[test]
    fn invalid_bytes_are_restored_across_buffer_boundaries() {
        let mut rng = StdRng::seed_from_u64(1);
        for encoding in [UTF_16LE, UTF_16BE, SHIFT_JIS, EUC_KR] {
            let valid = restore_source_bytes("a日本,".as_bytes(), encoding);
            let invalid: &[u8] = if encoding.output_encoding() == encoding { b"\xff" } else { b"\xd8\xd8" };
            let mut source_bytes = Vec::new();
            while source_bytes.len() < 200_000 {
                source_bytes.extend(if rng.random_bool(0.3) { invalid } else { &valid });
            }
            let mut transcoded = Vec::new();
            Transcoder::new(source_bytes.as_slice(), encoding).read_to_end(&mut transcoded).unwrap();
            assert!(transcoded.contains(&ESCAPE_PREFIX));
            assert!(restore_source_bytes(&transcoded, encoding) == source_bytes, "{}", encoding.name());
        }
    }
}
