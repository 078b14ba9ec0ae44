//! Tracks the nesting depth of JSON text without validating it.

use super::limits::MAX_DEPTH;

#[derive(Clone, Copy, Default)]
pub struct NestingTracker {
    pub depth: usize,
    pub is_in_string: bool,
    is_escaped: bool,
}

impl NestingTracker {
    #[inline]
    pub fn push_byte(&mut self, byte: u8) {
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'\\' => self.is_escaped = self.is_in_string,
            b'"' => self.is_in_string = !self.is_in_string,
            b'[' | b'{' if !self.is_in_string => self.depth += 1,
            b']' | b'}' if !self.is_in_string => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}

pub fn exceeds_max_depth(record: &[u8]) -> bool {
    if memchr::memchr2_iter(b'[', b'{', record).nth(MAX_DEPTH).is_none() {
        return false;
    }
    let mut nesting = NestingTracker::default();
    record.iter().any(|&byte| {
        nesting.push_byte(byte);
        nesting.depth > MAX_DEPTH
    })
}
