//! Record boundaries in a text.

/// The item at the start of a text. `next` is the index at which the remaining text begins.
#[derive(Clone, Copy)]
pub enum Frame {
    /// A record of `length` bytes, without its terminator.
    Record { length: usize, next: usize },
    /// Bytes that belong to no record.
    Blank { next: usize },
    /// The text ends before the item does.
    Incomplete,
}

impl Frame {
    /// Frames the first line of `text`. `is_end` is whether the input ends with `text`.
    #[inline]
    pub fn from_line(text: &[u8], line_end: u8, is_end: bool) -> Self {
        let (line, next) = match memchr::memchr(line_end, text) {
            Some(index) => (&text[..index], index + 1),
            None if is_end => (text, text.len()),
            None => return Self::Incomplete,
        };
        if line.trim_ascii_start().is_empty() {
            Self::Blank { next }
        } else {
            Self::Record { length: get_line_length(line), next }
        }
    }
}

/// Returns the length of `line` without its trailing carriage returns.
#[inline]
pub fn get_line_length(line: &[u8]) -> usize {
    line.len() - line.iter().rev().take_while(|&&byte| byte == b'\r').count()
}
