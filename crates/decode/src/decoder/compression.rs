//! Detects a file's compression from its first bytes, and decompresses it.

use std::io::{self, BufRead, BufReader, Read};

use cupel_common::{Error, Result};
use flate2::bufread::GzDecoder;
use liblzma::read::XzDecoder;
use liblzma::stream::{CONCATENATED, Stream};

pub type Reader = Box<dyn Read + Send>;

/// The length of the longest of [`SIGNATURES`].
pub const SIGNATURE_BYTES: u64 = 10;
/// `?` matches any byte. A bzip2 signature includes the first block's marker, because a text can start with `BZh`.
const SIGNATURES: [(&[u8], Compression); 6] = [
    (b"\x1f\x8b", Compression::Gzip),
    (b"\x28\xb5\x2f\xfd", Compression::Zstd),
    // A skippable frame, which `pzstd` writes first.
    (b"?\x2a\x4d\x18", Compression::Zstd),
    (b"BZh?1AY&SY", Compression::Bzip2),
    (b"BZh?\x17\x72\x45\x38\x50\x90", Compression::Bzip2),
    (b"\xfd7zXZ\0", Compression::Xz),
];
const COMPRESSION_EXTENSIONS: [&str; 6] = ["gz", "gzip", "zst", "zstd", "bz2", "xz"];
const GZIP_BUFFER_BYTES: usize = 32 << 10;
/// An xz header sets the decoder's memory. `xz -9` needs 65 MiB.
const MAX_XZ_MEMORY_BYTES: u64 = 128 << 20;

/// Returns `name` without its extension, if that is the extension of a compression format.
pub fn strip_compression_extension(name: &str) -> Option<&str> {
    let (stem, extension) = name.rsplit_once('.')?;
    COMPRESSION_EXTENSIONS.iter().any(|known| known.eq_ignore_ascii_case(extension)).then_some(stem)
}

#[derive(Clone, Copy)]
pub enum Compression {
    Gzip,
    Zstd,
    Bzip2,
    Xz,
}

impl Compression {
    /// `prefix` has the first [`SIGNATURE_BYTES`] of a file, or all of a shorter one.
    pub fn detect(prefix: &[u8]) -> Option<Self> {
        // A file that ends inside a signature is a truncated compressed file, unless it is printable text.
        let is_binary = prefix.iter().any(|byte| !byte.is_ascii_graphic() && !byte.is_ascii_whitespace());
        let is_match = |signature: &[u8]| {
            (prefix.len() >= signature.len() || (is_binary && signature[0] != b'?'))
                && signature.iter().zip(prefix).all(|(expected, actual)| *expected == b'?' || expected == actual)
        };
        SIGNATURES.into_iter().find(|(signature, _)| is_match(signature)).map(|(_, compression)| compression)
    }

    /// Returns a reader of all the concatenated streams in `stored`.
    ///
    /// `niffler` would read only the first xz stream, reject the padding after gzip, and not recognize a skippable
    /// zstd frame.
    pub fn create_decompressor(self, stored: Reader) -> Result<Reader> {
        Ok(match self {
            Self::Gzip => {
                let input = BufReader::with_capacity(GZIP_BUFFER_BYTES, stored);
                Box::new(GzipMembers { member: Some(GzDecoder::new(input)) })
            }
            Self::Zstd => Box::new(zstd::Decoder::new(stored)?),
            Self::Bzip2 => niffler::send::get_reader(stored).map_err(|error| Error::from_reader(&error))?.0,
            Self::Xz => {
                let stream = Stream::new_stream_decoder(MAX_XZ_MEMORY_BYTES, CONCATENATED).map_err(Error::failed)?;
                Box::new(XzDecoder::new_stream(stored, stream))
            }
        })
    }
}

/// Reads the members of a gzip file, and skips the zero bytes with which block devices and archivers pad them.
struct GzipMembers {
    /// `None` after the last member.
    member: Option<GzDecoder<BufReader<Reader>>>,
}

impl Read for GzipMembers {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.member {
            let byte_count = member.read(buffer)?;
            if byte_count > 0 || buffer.is_empty() {
                return Ok(byte_count);
            }
            let has_next_member = skip_zero_bytes(member.get_mut())?;
            let finished_member = self.member.take().filter(|_| has_next_member);
            self.member = finished_member.map(|member| GzDecoder::new(member.into_inner()));
        }
        Ok(0)
    }
}

/// Returns whether any byte follows the zeros.
fn skip_zero_bytes(input: &mut impl BufRead) -> io::Result<bool> {
    loop {
        let buffered = input.fill_buf()?;
        let zero_count = buffered.iter().take_while(|&&byte| byte == 0).count();
        if zero_count == 0 {
            return Ok(!buffered.is_empty());
        }
        input.consume(zero_count);
    }
}
