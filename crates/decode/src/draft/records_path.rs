//! Detects JSON documents that only wrap an array of records, such as `{"Records": [...]}`.

use std::collections::BTreeSet;

use jiter::{Jiter, JiterError, Peek};

use super::profile::split_words;
use super::sample::Sample;

const MAX_PATH_DEPTH: usize = 3;
/// An object with an id is a record itself, unless the id is that of one of these.
const ENVELOPE_ID_WORDS: [&str; 5] = ["request", "trace", "scroll", "batch", "page"];
/// Arrays with these names hold records however many documents a file has.
const RECORD_ARRAY_NAMES: [&str; 2] = ["records", "logevents"];

/// The array that holds a source's records.
pub struct RecordsPath {
    pub path: String,
    /// The other members of the documents, which are not read.
    pub unread_names: BTreeSet<String>,
}

/// The members of one document.
#[derive(Default)]
struct DocumentShape {
    /// The path and the length in bytes of each array that is empty or starts with an object.
    arrays: Vec<(String, usize)>,
    other_paths: Vec<String>,
}

impl DocumentShape {
    /// `document` may be truncated.
    fn from_text(document: &[u8]) -> Self {
        let mut shape = Self::default();
        // After an error, the members that were seen still describe the document.
        let _ = shape.visit_object(&mut Jiter::new(document).with_allow_inf_nan(), document, "");
        shape
    }

    fn visit_object(&mut self, parser: &mut Jiter<'_>, document: &[u8], prefix: &str) -> Result<(), JiterError> {
        let mut next_name = parser.next_object()?.map(str::to_owned);
        while let Some(name) = next_name {
            let path = format!("{prefix}{name}");
            let peek = parser.peek()?;
            let start = parser.current_index();
            let first_token = document[start + 1..].trim_ascii_start().first();
            let is_addressable = !name.is_empty() && !name.contains('.');
            match peek {
                Peek::Object if is_addressable && path.split('.').count() < MAX_PATH_DEPTH => {
                    self.visit_object(parser, document, &format!("{path}."))?;
                }
                Peek::Array if is_addressable && matches!(first_token, Some(b'{' | b']')) => {
                    let result = parser.known_skip(peek);
                    let end = if result.is_ok() { parser.current_index() } else { document.len() };
                    self.arrays.push((path, end - start));
                    result?;
                }
                _ => {
                    self.other_paths.push(path);
                    parser.known_skip(peek)?;
                }
            }
            next_name = parser.next_key()?.map(str::to_owned);
        }
        Ok(())
    }
}

/// Returns the path of an array of objects that every sampled document has, if the documents are not records themselves.
pub fn detect_records_path(sample: &Sample) -> Option<RecordsPath> {
    let documents = Vec::from_iter(sample.records.iter().chain(&sample.oversized_excerpts));
    let largest_document = documents.iter().max_by_key(|document| document.len())?;
    let arrays = DocumentShape::from_text(largest_document.as_bytes()).arrays;
    let (path, array_bytes) = arrays.into_iter().max_by_key(|(_, array_bytes)| *array_bytes)?;
    let mut unread_names = BTreeSet::new();
    for document in &documents {
        let shape = DocumentShape::from_text(document.as_bytes());
        shape.arrays.iter().find(|(other_path, _)| *other_path == path)?;
        unread_names.extend(shape.arrays.into_iter().map(|(other_path, _)| other_path).chain(shape.other_paths));
    }
    unread_names.remove(&path);
    let has_record_name = RECORD_ARRAY_NAMES.contains(&path.to_lowercase().as_str());
    let fills_its_file = documents.len() as u64 <= sample.file_count && 2 * array_bytes >= largest_document.len();
    let has_own_id = unread_names.iter().any(|name| is_record_id(name));
    let is_envelope =
        array_bytes > "[]".len() && (unread_names.is_empty() || ((has_record_name || fills_its_file) && !has_own_id));
    is_envelope.then_some(RecordsPath { path, unread_names })
}

fn is_record_id(path: &str) -> bool {
    let words = split_words(path);
    !path.contains('.')
        && words.last().is_some_and(|word| word == "id")
        && !words.iter().any(|word| ENVELOPE_ID_WORDS.contains(&word.as_str()))
}
