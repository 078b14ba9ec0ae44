//! Decodes an Avro container file, which is one split.

use std::io::{self, Read};
use std::ops::ControlFlow;

use cupel_common::Result;
use cupel_common::config::SourceConfig;
use cupel_decode::checksum::{Checksum, MAX_FINGERPRINT_BYTES, compute_prefix_fingerprints};
use cupel_decode::decoder::{AppendDetector, DecodedBatch, Decoder, RawRecords, RecordSink, SplitCoverage};
use cupel_decode::transcoder::read_avro_container;

/// Offsets are row numbers here, and the checksum is that of the file's bytes. `first_row` is the first to decode.
pub fn read_avro_file(
    stream: impl Read,
    first_row: u64,
    config: &SourceConfig,
    decoder: &mut Decoder,
    detector: Option<&mut AppendDetector>,
    sink: &mut dyn RecordSink,
) -> Result<SplitCoverage> {
    let mut reader = ChecksumReader { inner: stream, checksum: Checksum::default(), head: Vec::new() };
    read_avro_container(&mut reader, first_row, decoder, &mut DigestSink { inner: sink, detector, config })?;
    let ChecksumReader { checksum, head, .. } = reader;
    let fingerprint = compute_prefix_fingerprints(&head).pop();
    let bytes = 0..checksum.length;
    Ok(SplitCoverage { end_offset: bytes.end, bytes, checksum, fingerprint, ..SplitCoverage::default() })
}

struct ChecksumReader<R> {
    inner: R,
    checksum: Checksum,
    /// The first bytes, for the fingerprint.
    head: Vec<u8>,
}

impl<R: Read> Read for ChecksumReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let byte_count = self.inner.read(buffer)?;
        self.checksum.update(&buffer[..byte_count]);
        self.head.extend_from_slice(&buffer[..byte_count.min(MAX_FINGERPRINT_BYTES - self.head.len())]);
        Ok(byte_count)
    }
}

/// Adds each batch to the row digest, if there is one.
struct DigestSink<'a> {
    inner: &'a mut dyn RecordSink,
    detector: Option<&'a mut AppendDetector>,
    config: &'a SourceConfig,
}

impl RecordSink for DigestSink<'_> {
    fn write_batch(&mut self, decoded: DecodedBatch, records: &dyn RawRecords) -> Result<ControlFlow<()>> {
        if let Some(detector) = &mut self.detector {
            detector.observe(records, decoded.rescued.len(), self.config, None)?;
        }
        self.inner.write_batch(decoded, records)
    }
}
