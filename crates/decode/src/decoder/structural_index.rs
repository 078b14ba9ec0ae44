//! An index of the arrays and objects in a JSON record, which is built while they are first validated.
//!
//! Without it, each nesting level would parse all levels below it only to find where they end.

use std::ops::Range;

use super::json_tokens::{skip_token, skip_whitespace};
use super::limits::MAX_DEPTH;
use super::value_span::ValueSpan;

#[derive(Default)]
pub struct StructuralIndex {
    /// The memory addresses of the record.
    addresses: Range<usize>,
    /// The start and end index of each array and object, sorted by start.
    spans: Vec<(u32, u32)>,
    /// The index in the record up to which values have been scanned.
    scanned_end: usize,
}

impl StructuralIndex {
    /// Starts an index of `record`, which must not change in memory until [`Self::detach`].
    #[inline]
    pub fn attach(&mut self, record: &[u8]) {
        let start = record.as_ptr().addr();
        self.addresses = start..start + record.len();
        self.spans.clear();
        self.scanned_end = 0;
    }

    #[inline]
    pub fn detach(&mut self) {
        self.attach(&[]);
    }

    /// Returns the length of the array or object at the start of `text`. The result is `None` if `text` is not a slice
    /// of the record, or if the value is malformed or very deep.
    #[inline(never)]
    pub fn find_value_length(&mut self, text: &[u8]) -> Option<usize> {
        let address = Some(text.as_ptr().addr()).filter(|address| self.addresses.contains(address))?;
        let offset = address - self.addresses.start;
        if offset < self.scanned_end {
            let span_index = self.spans.binary_search_by_key(&(offset as u32), |&(start, _)| start).ok()?;
            return Some(self.spans[span_index].1 as usize - offset);
        }
        let span_count = self.spans.len();
        let length = self.scan_container(text, 0, offset, 0);
        match length {
            Some(length) => self.scanned_end = offset + length,
            None => self.spans.truncate(span_count),
        }
        length
    }

    /// Returns the end index of the array or object at `start` of `text`, which is at `offset` in the record.
    fn scan_container(&mut self, text: &[u8], start: usize, offset: usize, depth: usize) -> Option<usize> {
        if depth == MAX_DEPTH {
            return None;
        }
        let is_object = text[start] == b'{';
        let closing_byte = if is_object { b'}' } else { b']' };
        let span_index = self.spans.len();
        self.spans.push(((offset + start) as u32, 0));
        let mut position = skip_whitespace(text, start + 1);
        let mut has_element = *text.get(position)? != closing_byte;
        while has_element {
            if is_object {
                let (_, name_end) = ValueSpan::parse_scalar(text, position).filter(|_| text[position] == b'"')?;
                position = skip_whitespace(text, skip_token(text, name_end, b':')?);
            }
            let value_end = match text.get(position)? {
                b'{' | b'[' => self.scan_container(text, position, offset, depth + 1)?,
                _ => ValueSpan::parse_scalar(text, position)?.1,
            };
            position = skip_whitespace(text, value_end);
            has_element = *text.get(position)? == b',';
            if has_element {
                position = skip_whitespace(text, position + 1);
            }
        }
        self.spans[span_index].1 = (offset + position + 1) as u32;
        (text[position] == closing_byte).then_some(position + 1)
    }
}

#[cfg(test)]
mod tests {
    use jiter::Jiter;
    use rand::prelude::*;

    use super::*;

    #[test]
    fn lengths_agree_with_the_parser() {
        let tokens =
            ["[", "[", "]", "]", "]", "{", "}", "{\"a\":", ",\"b\" :", ",", ",", " ", "1", "-2e3", "\"]\\n\"", "null"];
        let mut rng = StdRng::seed_from_u64(0);
        let mut index = StructuralIndex::default();
        let mut valid_count = 0;
        for _ in 0..100_000 {
            let text = String::from_iter((0..rng.random_range(1..14)).map(|_| *tokens.choose(&mut rng).unwrap()));
            index.attach(text.as_bytes());
            for (start, _) in text.match_indices(['[', '{']) {
                let mut parser = Jiter::new(&text[start..]);
                let expected = parser.next_skip().ok().map(|()| parser.current_index());
                valid_count += usize::from(expected > Some(6));
                assert_eq!(index.find_value_length(&text.as_bytes()[start..]), expected, "{text:?} from {start}");
            }
        }
        assert!(valid_count > 500, "{valid_count}");
    }
}
