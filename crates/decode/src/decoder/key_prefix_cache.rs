//! Caches the raw bytes between one JSON value and the next, such as `, "user_id": `.

/// The longest prefix that its first and last 8 bytes cover.
const MAX_INLINE_BYTES: usize = 16;

/// A key prefix that was parsed once, so that equal bytes need no parsing. A prefix of 8 to 16 bytes is compared as two
/// words, without a call to `memcmp`.
#[derive(Default)]
pub struct KeyPrefixCache {
    bytes: Vec<u8>,
    /// The `{` or `,` that `bytes` starts with, after any white space.
    opening_byte: u8,
    /// The first and the last 8 bytes of `bytes`.
    boundary_words: [u64; 2],
}

impl KeyPrefixCache {
    pub fn set(&mut self, bytes: &[u8], opening_byte: u8) {
        let to_word = |chunk: Option<&[u8; 8]>| chunk.map_or(0, |chunk| u64::from_le_bytes(*chunk));
        bytes.clone_into(&mut self.bytes);
        self.opening_byte = opening_byte;
        self.boundary_words = [to_word(bytes.first_chunk()), to_word(bytes.last_chunk())];
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    #[inline(always)]
    pub fn is_prefix_of(&self, text: &[u8], opening_byte: u8) -> bool {
        let Some(prefix) = text.get(..self.len()).filter(|_| opening_byte == self.opening_byte) else { return false };
        match (prefix.first_chunk(), prefix.last_chunk()) {
            (Some(first), Some(last)) if prefix.len() <= MAX_INLINE_BYTES => {
                [u64::from_le_bytes(*first), u64::from_le_bytes(*last)] == self.boundary_words
            }
            _ => prefix == self.bytes,
        }
    }
}
