//! Reads an Avro object container file: a header with the schema, and then compressed blocks of records.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::{ControlFlow, Range};

use cupel_common::{Context, Error, Result};
use flate2::read::DeflateDecoder;

use super::avro_schema::AvroSchema;
use super::varint::decode_long;
use crate::decoder::{Decoder, RawRecords, RecordSink};

const MAGIC: [u8; 4] = *b"Obj\x01";
const SYNC_MARKER_BYTES: usize = 16;
/// The limit on a block, stored or decompressed, and on an entry of the header. Most writers use 64 KiB or less.
const MAX_BLOCK_BYTES: usize = 128 << 20;

/// Decodes the records of `input` from the row number `first_row` on into `sink`. A malformed record makes the whole
/// file corrupt, because nothing marks where the next record starts.
pub fn read_avro_container(
    input: impl Read,
    first_row: u64,
    decoder: &mut Decoder,
    sink: &mut dyn RecordSink,
) -> Result<()> {
    let mut reader = ContainerReader(BufReader::new(input));
    let header = reader.read_header().context("the Avro header")?;
    decoder.observe_schema(&header.schema.arrow_schema);
    let mut records = TranscodedRecords { first_row, json: Vec::new(), ranges: Vec::new() };
    let mut row = 0;
    while !reader.0.fill_buf()?.is_empty() {
        let (record_count, block) = reader.read_block(&header).context(format!("the Avro block at row {row}"))?;
        let mut unread = &block[..];
        for _ in 0..record_count {
            let start = records.json.len();
            let result = header.schema.transcode_next(&mut unread, &mut records.json);
            result.map_err(|cause| Error::corrupt(format!("the Avro record at row {row}: {cause}")))?;
            row += 1;
            if row <= first_row {
                records.json.clear();
                continue;
            }
            decoder.push_json_record(&records.json[start..]);
            records.ranges.push(start..records.json.len());
            if decoder.has_full_batch(records.ranges.len(), records.json.len())
                && records.flush_rows(decoder, sink)?.is_break()
            {
                return Ok(());
            }
        }
        if !unread.is_empty() {
            return Err(Error::corrupt(format!("the Avro block before row {row} has more bytes than its records")));
        }
    }
    records.flush_rows(decoder, sink).map(drop)
}

struct ContainerHeader {
    schema: AvroSchema,
    codec: String,
    sync_marker: [u8; SYNC_MARKER_BYTES],
}

struct ContainerReader<R>(BufReader<R>);

/// Lets [`decode_long`] return both its own error and the reader's.
struct ReadError(Error);

impl From<&'static str> for ReadError {
    fn from(cause: &'static str) -> Self {
        Self(Error::corrupt(cause))
    }
}

impl<R: Read> ContainerReader<R> {
    fn read_header(&mut self) -> Result<ContainerHeader> {
        if self.read_array()? != MAGIC {
            return Err(Error::corrupt("the file does not start with `Obj`, so it is not an Avro container"));
        }
        let mut schema_text = None;
        let mut codec = "null".to_owned();
        while let entry_count @ (..=-1 | 1..) = self.read_long()? {
            // A negative count is followed by the size of the entries.
            if entry_count < 0 {
                self.read_long()?;
            }
            for _ in 0..entry_count.unsigned_abs() {
                let key = self.read_bytes()?;
                let value = String::from_utf8_lossy(&self.read_bytes()?).into_owned();
                match &key[..] {
                    b"avro.schema" => schema_text = Some(value),
                    b"avro.codec" => codec = value,
                    _ => {}
                }
            }
        }
        let schema_text = schema_text.ok_or_else(|| Error::corrupt("`avro.schema` is missing"))?;
        let schema = AvroSchema::parse(&schema_text, []).map_err(Error::corrupt)?;
        Ok(ContainerHeader { schema, codec, sync_marker: self.read_array()? })
    }

    /// Returns the block's record count and its decompressed bytes.
    fn read_block(&mut self, header: &ContainerHeader) -> Result<(usize, Vec<u8>)> {
        let record_count = self.read_long()?;
        let stored = self.read_bytes()?;
        if self.read_array()? != header.sync_marker {
            return Err(Error::corrupt("the sync marker differs from the header's"));
        }
        let block = decompress_block(stored, &header.codec)?;
        // Only a record without data takes no bytes, and any number of those would fit in a block.
        match usize::try_from(record_count) {
            Ok(record_count) if record_count <= block.len() => Ok((record_count, block)),
            _ => Err(Error::corrupt(format!("{} bytes cannot hold {record_count} records", block.len()))),
        }
    }

    fn read_long(&mut self) -> Result<i64> {
        decode_long(|| self.read_array().map(|[byte]| byte).map_err(ReadError)).map_err(|error| error.0)
    }

    fn read_array<const SIZE: usize>(&mut self) -> Result<[u8; SIZE]> {
        let mut bytes = [0; SIZE];
        self.0.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn read_bytes(&mut self) -> Result<Vec<u8>> {
        let length = u64::try_from(self.read_long()?).map_err(|_| Error::corrupt("a length is negative"))?;
        let bytes = read_limited(self.0.by_ref().take(length))?;
        if (bytes.len() as u64) < length {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        Ok(bytes)
    }
}

fn check_block_size(byte_count: usize) -> Result<()> {
    if byte_count > MAX_BLOCK_BYTES {
        return Err(Error::corrupt(format!("it has more than {MAX_BLOCK_BYTES} bytes")));
    }
    Ok(())
}

fn read_limited(reader: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    check_block_size(reader.take(MAX_BLOCK_BYTES as u64 + 1).read_to_end(&mut bytes)?)?;
    Ok(bytes)
}

fn decompress_block(stored: Vec<u8>, codec: &str) -> Result<Vec<u8>> {
    match codec {
        "null" => Ok(stored),
        "deflate" => read_limited(DeflateDecoder::new(&stored[..])),
        "snappy" => decompress_snappy(&stored),
        "zstandard" | "bzip2" | "xz" => {
            read_limited(niffler::get_reader(Box::new(&stored[..])).map_err(Error::corrupt)?.0)
        }
        _ => Err(Error::corrupt(format!("the codec `{codec}` is unknown"))),
    }
}

/// The block ends with the CRC-32 of its decompressed bytes.
fn decompress_snappy(stored: &[u8]) -> Result<Vec<u8>> {
    let (compressed, crc) = stored.split_last_chunk().ok_or_else(|| Error::corrupt("its checksum is missing"))?;
    check_block_size(snap::raw::decompress_len(compressed).map_err(Error::corrupt)?)?;
    let block = snap::raw::Decoder::new().decompress_vec(compressed).map_err(Error::corrupt)?;
    if crc_fast::crc32_iso_hdlc(&block) != u32::from_be_bytes(*crc) {
        return Err(Error::corrupt("its checksum does not match"));
    }
    Ok(block)
}

/// The records of the decoder's pending rows.
struct TranscodedRecords {
    first_row: u64,
    json: Vec<u8>,
    ranges: Vec<Range<usize>>,
}

impl TranscodedRecords {
    fn flush_rows(&mut self, decoder: &mut Decoder, sink: &mut dyn RecordSink) -> Result<ControlFlow<()>> {
        if self.ranges.is_empty() {
            return Ok(ControlFlow::Continue(()));
        }
        let flow = sink.write_batch(decoder.finish(), self)?;
        self.first_row += self.ranges.len() as u64;
        self.json.clear();
        self.ranges.clear();
        Ok(flow)
    }
}

impl RawRecords for TranscodedRecords {
    fn offset(&self, row: usize) -> u64 {
        self.first_row + row as u64
    }

    fn bytes(&self, row: usize) -> Cow<'_, [u8]> {
        self.json[self.ranges[row].clone()].into()
    }
}
