//! Skips the punctuation between JSON values.

/// Returns the index of the first byte from `start` on that is not JSON white space.
#[inline]
pub fn skip_whitespace(bytes: &[u8], start: usize) -> usize {
    start + bytes[start..].iter().take_while(|byte| matches!(byte, b' ' | b'\t' | b'\r' | b'\n')).count()
}

/// Returns the index after `token`, if only white space precedes it from `start` on.
#[inline]
pub fn skip_token(bytes: &[u8], start: usize, token: u8) -> Option<usize> {
    let index = skip_whitespace(bytes, start);
    (bytes.get(index) == Some(&token)).then_some(index + 1)
}
