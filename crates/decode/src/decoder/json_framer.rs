//! Finds the record boundaries in JSON that is not line-delimited: concatenated values, or a top-level array.
//!
//! A well-formed record ends where the parser stops. A malformed one ends where the next record starts, so that one
//! invalid byte affects one record, and no object nested in it is mistaken for a record.

use cupel_common::{Error, Result};

use super::frame::Frame;
use super::json_lookahead::{Lookahead, NeedsMoreInput, ParseResult};
use super::json_nesting::NestingTracker;
use super::json_recovery::RecordSearch;
use super::limits::MAX_RECORD_BYTES;

/// Splits a stream of JSON values into records. The elements of a top-level array are records too.
#[derive(Default)]
pub struct JsonFramer {
    is_in_array: bool,
}

impl JsonFramer {
    pub fn frame_record(&mut self, text: &[u8], is_end: bool) -> Frame {
        let input = Lookahead { text, is_end };
        let separator_length = self.skip_separators(input);
        if separator_length > 0 {
            return Frame::Blank { next: separator_length };
        }
        match self.find_record_end(input) {
            Ok(next) => {
                let record = text[..next].trim_ascii_end();
                let record = if self.is_in_array { record.strip_suffix(b",").unwrap_or(record) } else { record };
                Frame::Record { length: record.len(), next }
            }
            Err(NeedsMoreInput) => Frame::Incomplete,
        }
    }

    fn skip_separators(&mut self, input: Lookahead<'_>) -> usize {
        for (index, byte) in input.text.iter().enumerate() {
            match byte {
                b'[' if !self.is_in_array && opens_array(input, index) => self.is_in_array = true,
                b']' if self.is_in_array => self.is_in_array = false,
                b' ' | b'\t' | b'\r' | b'\n' | b',' => {}
                _ => return index,
            }
        }
        input.text.len()
    }

    fn find_record_end(&self, input: Lookahead<'_>) -> Result<usize, NeedsMoreInput> {
        let is_at_limit = input.text.len() > MAX_RECORD_BYTES;
        match input.parse_value(0) {
            Ok(ParseResult::Value { end }) => match input.is_fragment(end) {
                Ok(true) => self.find_malformed_record_end(input, end),
                Err(NeedsMoreInput) if !is_at_limit => Err(NeedsMoreInput),
                _ => Ok(end),
            },
            Ok(ParseResult::SyntaxError { index }) => self.find_malformed_record_end(input, index),
            // After a truncated nested array, the remaining top-level array parses as its elements.
            Err(NeedsMoreInput) if is_at_limit => self.find_malformed_record_end(input, MAX_RECORD_BYTES),
            Err(NeedsMoreInput) => Err(NeedsMoreInput),
        }
    }

    /// Reads at most `MAX_RECORD_BYTES` of `input`, so that the result does not depend on the buffer's size.
    #[cold]
    fn find_malformed_record_end(&self, input: Lookahead<'_>, error_index: usize) -> Result<usize, NeedsMoreInput> {
        let is_at_limit = input.text.len() > MAX_RECORD_BYTES;
        let text = &input.text[..input.text.len().min(MAX_RECORD_BYTES)];
        let input = Lookahead { text, is_end: input.is_end && !is_at_limit };
        match RecordSearch::new(input, error_index.min(text.len()), self.is_in_array, is_at_limit).find_next_record() {
            Ok(Some(start)) => Ok(start),
            Ok(None) => match input.get_previous_token(text.len()) {
                Some((b']', index)) if self.is_in_array => Ok(index),
                _ => Ok(text.len()),
            },
            // As an oversized record, only a prefix of `text` would be consumed, and the rest would be searched again.
            Err(NeedsMoreInput) if is_at_limit && create_value_end_finder()(text).is_some() => Ok(text.len()),
            Err(NeedsMoreInput) => Err(NeedsMoreInput),
        }
    }

    /// Fails if the top-level array is not closed, because the records missing from a truncated file cannot be counted.
    pub fn check_complete(&self) -> Result<()> {
        if self.is_in_array {
            return Err(Error::corrupt("the top-level JSON array has no closing `]`: the file is truncated"));
        }
        Ok(())
    }
}

/// Returns whether the `[` at `index` is known to open an array. Before `"name":`, it replaces a record's `{`.
#[cold]
fn opens_array(input: Lookahead<'_>, index: usize) -> bool {
    match input.peek_member_name(index + 1) {
        Ok(name) => name.is_none(),
        Err(NeedsMoreInput) => input.text.len() - index > MAX_RECORD_BYTES,
    }
}

/// Returns a function that takes successive pieces of one value, and reports the index in a piece at which it ends.
/// It is for a value that is too large to buffer.
pub fn create_value_end_finder() -> impl FnMut(&[u8]) -> Option<usize> {
    let mut nesting = NestingTracker::default();
    move |piece| {
        let last_index = piece.iter().position(|&byte| {
            let is_unterminated_string = nesting.is_in_string && byte == b'\n';
            nesting.push_byte(byte);
            is_unterminated_string || (nesting.depth == 0 && !nesting.is_in_string)
        })?;
        Some(last_index + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAYOUTS: [(&str, &str, &str); 5] =
        [("", "", ""), ("", " ", ""), ("", "\n", "\n"), ("[", ",", "]"), ("[\n", ",\n", "\n]")];

    const RECURSIVE_TEMPLATE: &str = r#"{"id":#,"children":[{"id":8,"children":[]},{"id":9,"children":[]}]}"#;

    /// Records in which `#` stands for the id.
    const TEMPLATES: [&str; 5] = [
        r#"{"id":"k#","user":{"id":7},"items":[{"id":1},{"id":2}],"note":"a}","meta":{"id":3}}"#,
        r#"{"id":10#,"ok":true,"tags":["a","b"],"grid":[[{"x":1},{"x":2}],[]],"empty":{},"n":-12.5e3}"#,
        r#"{"id":#,"body":"[{\"a\":\"b\"},{\"a\":\"c\"}]","at":"10:00","text":"x {y} z"}"#,
        RECURSIVE_TEMPLATE,
        "{\n  \"id\": #,\n  \"items\": [\n    {\n      \"id\": 1\n    },\n    {\n      \"id\": 2\n    }\n  ]\n}",
    ];

    fn split_records(text: &[u8]) -> Vec<&[u8]> {
        let mut framer = JsonFramer::default();
        let mut records = Vec::new();
        let mut remaining = text;
        while !remaining.is_empty() {
            let next = match framer.frame_record(remaining, true) {
                Frame::Record { length, next } => {
                    records.push(&remaining[..length]);
                    next
                }
                Frame::Blank { next } => next,
                Frame::Incomplete => panic!("the input is complete"),
            };
            assert!(next > 0);
            remaining = &remaining[next..];
        }
        framer.check_complete().unwrap();
        records
    }

    /// Returns `record` with each byte deleted, with a syntax character inserted at each index, and every prefix.
    fn list_corruptions(record: &str) -> Vec<String> {
        let mut corruptions = Vec::new();
        for index in 0..record.len() {
            let (before, after) = record.split_at(index);
            corruptions.push(format!("{before}{}", &after[1..]));
            if index > 0 {
                corruptions.push(before.to_owned());
                corruptions.extend("{}[]\",:".chars().map(|character| format!("{before}{character}{after}")));
            }
        }
        corruptions
    }

    #[test]
    fn corrupt_record_neither_hides_nor_creates_other_records() {
        let build_record = |id: usize| {
            format!(
                r#"{{"id":"k{id}","user":{{"id":7}},"items":[{{"id":1}},{{"id":2}}],"note":"a}}","meta":{{"id":3}}}}"#
            )
        };
        for (prefix, separator, suffix) in LAYOUTS {
            for corrupt_record in list_corruptions(&build_record(2)) {
                let mut records = Vec::from_iter((0..6).map(build_record));
                records[2] = corrupt_record;
                let text = format!("{prefix}{}{suffix}", records.join(separator));
                // A stray byte before or after the record leaves it intact.
                let intact_record = build_record(2);
                let is_object = |record: &&[u8]| {
                    *record != intact_record.as_bytes()
                        && serde_json::from_slice::<serde_json::Map<_, _>>(record).is_ok()
                };
                let expected = Vec::from_iter(records.iter().map(String::as_bytes).filter(is_object));
                let actual = Vec::from_iter(split_records(text.as_bytes()).into_iter().filter(is_object));
                assert!(actual == expected, "separator {separator:?}, record {}", records[2]);
            }
        }
    }

    fn parse_object(record: &[u8]) -> Option<serde_json::Map<String, serde_json::Value>> {
        serde_json::from_slice(record).ok()
    }

    /// Like `split_records`, but buffers `step` more bytes whenever the framer needs input.
    fn split_records_incrementally(text: &[u8], step: usize) -> Vec<&[u8]> {
        let mut framer = JsonFramer::default();
        let mut records = Vec::new();
        let mut start = 0;
        let mut end = 0;
        while start < text.len() {
            let buffered = &text[start..end];
            let frame =
                if buffered.is_empty() { Frame::Incomplete } else { framer.frame_record(buffered, end == text.len()) };
            match frame {
                Frame::Record { length, next } => {
                    records.push(&buffered[..length]);
                    start += next;
                }
                Frame::Blank { next } => start += next,
                Frame::Incomplete => {
                    assert!(end < text.len() && buffered.len() <= MAX_RECORD_BYTES);
                    end = text.len().min(end + step);
                }
            }
        }
        records
    }

    /// Returns `record` with each byte deleted, replaced, or preceded by another.
    fn list_single_byte_edits(record: &str) -> Vec<String> {
        let mut edits = Vec::new();
        for index in 0..record.len() {
            let (before, after) = record.split_at(index);
            edits.push(format!("{before}{}", &after[1..]));
            for character in "{}[]\",:\\x1\n".chars() {
                edits.push(format!("{before}{character}{}", &after[1..]));
                edits.extend((index > 0).then(|| format!("{before}{character}{after}")));
            }
        }
        edits
    }

    #[test]
    fn single_byte_edit_affects_only_its_record() {
        let mut failures = Vec::new();
        for template in TEMPLATES {
            let intact_records = Vec::from_iter((0..4).map(|id| template.replace('#', &id.to_string())));
            for (prefix, separator, suffix) in LAYOUTS {
                for corrupt_index in [0, 1, 3] {
                    let intact_record = &intact_records[corrupt_index];
                    let intact_object = parse_object(intact_record.as_bytes()).unwrap();
                    for corrupt_record in list_single_byte_edits(intact_record) {
                        // On one line, the records after an unclosed array of a recursive type are valid elements.
                        let is_ambiguous = template == RECURSIVE_TEMPLATE
                            && separator == ","
                            && parse_object(format!("{corrupt_record}]}}").as_bytes()).is_some();
                        if is_ambiguous {
                            continue;
                        }
                        let mut records = intact_records.clone();
                        records[corrupt_index] = corrupt_record;
                        let text = format!("{prefix}{}{suffix}", records.join(separator));
                        // A stray byte before or after the record's members leaves it intact.
                        let parse_compared =
                            |record: &[u8]| parse_object(record).filter(|object| *object != intact_object);
                        let expected = Vec::from_iter(records.iter().map(String::as_bytes).filter_map(parse_compared));
                        let actual =
                            Vec::from_iter(split_records(text.as_bytes()).into_iter().filter_map(parse_compared));
                        if actual != expected {
                            failures.push((separator, corrupt_index, records.swap_remove(corrupt_index)));
                        }
                    }
                }
            }
        }
        assert!(failures.is_empty(), "{failures:#?}");
    }

    #[test]
    fn records_cover_the_text_for_any_buffer_size() {
        let remove_separators =
            |text: &[u8]| Vec::from_iter(text.iter().copied().filter(|byte| !b"[], \n".contains(byte)));
        for template in TEMPLATES {
            let record = template.replace('#', "1");
            for (prefix, separator, suffix) in LAYOUTS {
                for corrupt_record in list_corruptions(&record) {
                    let text = format!("{prefix}{}{suffix}", [&*record, &corrupt_record, &record].join(separator));
                    let records = split_records_incrementally(text.as_bytes(), text.len());
                    assert!(remove_separators(&records.concat()) == remove_separators(text.as_bytes()), "{text}");
                    assert!(split_records_incrementally(text.as_bytes(), 7) == records, "{text}");
                }
            }
        }
    }

    #[test]
    fn truncated_nested_array_hides_no_record_of_an_array_above_the_lookahead_limit() {
        let record = format!(r#"{{"id":1,"items":[{{"id":2}}],"text":"{}"}}"#, "x".repeat(1 << 16));
        let record_count = MAX_RECORD_BYTES / record.len() + 50;
        for corrupt_record in [r#"{"id":0,"items":[{"id":2}"#, r#"{"id":0,"items":[{"id""#] {
            let text = format!("[{corrupt_record},{}]", vec![&*record; record_count].join(","));
            let records = split_records_incrementally(text.as_bytes(), 6 << 20);
            assert_eq!(records.len(), record_count + 1);
            assert_eq!(records[0], corrupt_record.as_bytes());
        }
    }

    #[test]
    fn ambiguous_text_is_one_malformed_record() {
        for text in [r#"{"a":1,{"b":2}"#, r#"{"a":1},"b":2}"#, r#"{"a":{"b":1},"c":2}}"#, r#"{"a":{"b":2}"#] {
            assert_eq!(split_records(text.as_bytes()), [text.as_bytes()]);
        }
    }
}
