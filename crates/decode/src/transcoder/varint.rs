//! The zigzag variable-length integers of Avro, which also encode the message indexes of Protobuf's framing.

use super::json_writer::TranscodeResult;

pub const TRUNCATED: &str = "the data ends in the middle of a value";
const MAX_VARINT_BYTES: usize = 10;

/// Decodes one integer from the bytes that `read_byte` returns.
#[inline]
pub fn decode_long<E: From<&'static str>>(mut read_byte: impl FnMut() -> Result<u8, E>) -> Result<i64, E> {
    let mut bits = 0u64;
    for index in 0..MAX_VARINT_BYTES {
        let byte = read_byte()?;
        if index == MAX_VARINT_BYTES - 1 && byte > 1 {
            break;
        }
        bits |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            return Ok((bits >> 1) as i64 ^ -((bits & 1) as i64));
        }
    }
    Err("an integer has more than 64 bits".into())
}

/// Removes one integer from the start of `input`.
#[inline]
pub fn read_long(input: &mut &[u8]) -> TranscodeResult<i64> {
    decode_long(|| Ok(*input.split_off_first().ok_or(TRUNCATED)?))
}
