//! A reversible escape for object keys that `object_store`'s `Path` rejects or alters.
//!
//! A segment that is empty, is `.` or `..`, or contains a control character is replaced by [`ESCAPE_PREFIX`] and its
//! percent-encoded text. All other segments are unchanged. Listings and URLs contain the escaped form.

use std::borrow::Cow;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

/// Sorts before every digit, because a reader of a table's log may end its listing at the first name after the
/// version numbers.
pub(super) const ESCAPE_PREFIX: &str = "!cupel-escaped!";

const ENCODED_CHARACTERS: &AsciiSet = &CONTROLS.add(b'%');

fn needs_escape(segment: &str) -> bool {
    matches!(segment, "" | "." | "..")
        || segment.starts_with(ESCAPE_PREFIX)
        || segment.bytes().any(|byte| byte.is_ascii_control())
}

fn escape_segment(segment: &str) -> Cow<'_, str> {
    if needs_escape(segment) {
        format!("{ESCAPE_PREFIX}{}", utf8_percent_encode(segment, ENCODED_CHARACTERS)).into()
    } else {
        segment.into()
    }
}

fn unescape_segment(segment: &str) -> Cow<'_, str> {
    match segment.strip_prefix(ESCAPE_PREFIX) {
        Some(encoded) => percent_decode_str(encoded).decode_utf8_lossy(),
        None => segment.into(),
    }
}

/// Returns `key` as a valid `Path`, or `None` if it needs no escape.
pub(super) fn escape_key(key: &str) -> Option<String> {
    if !key.split('/').any(needs_escape) {
        return None;
    }
    let segments: Vec<_> = key.split('/').map(escape_segment).collect();
    Some(segments.join("/"))
}

pub(super) fn is_escaped(path: &str) -> bool {
    path.split('/').any(|segment| segment.starts_with(ESCAPE_PREFIX))
}

/// Returns the object key that `path` represents.
pub(super) fn unescape_key(path: &str) -> Cow<'_, str> {
    if !is_escaped(path) {
        return path.into();
    }
    let segments: Vec<_> = path.split('/').map(unescape_segment).collect();
    segments.join("/").into()
}

/// Returns a listed name in the form to match against a glob. As in a file system, `a//b` and `a/./b` become `a/b`.
///
/// The result doesn't identify the object: use the listed name to open it.
pub fn normalize_listed_name(name: &str) -> Cow<'_, str> {
    if !is_escaped(name) {
        return name.into();
    }
    let normalize_segment = |segment| {
        let unescaped = unescape_segment(segment);
        match unescaped.as_ref() {
            "" | "." => None,
            // With a leading dot, it would be skipped as a hidden directory.
            ".." => Some(Cow::Borrowed(segment)),
            _ => Some(unescaped),
        }
    };
    let segments: Vec<_> = name.split('/').filter_map(normalize_segment).collect();
    segments.join("/").into()
}

#[cfg(test)]
mod tests {
    use object_store::path::Path;

    use super::*;

    #[test]
    fn escaped_key_is_a_valid_path_and_round_trips() {
        let prefixed_key = format!("a/{ESCAPE_PREFIX}%41");
        for key in ["a//b", "/a", "a/", "/", "a/./b", "../a", "a\n%0A/b", "\0", "a\x7f", &prefixed_key] {
            let escaped = escape_key(key).unwrap();
            assert_eq!(Path::parse(&escaped).unwrap().as_ref(), escaped);
            assert_eq!(unescape_key(&escaped), key);
        }
    }

    #[test]
    fn valid_key_is_unchanged() {
        for key in ["a/b.jsonl", "day=1%2F2/é #?.csv", ".hidden/..."] {
            assert_eq!(escape_key(key), None);
            assert_eq!(unescape_key(key), key);
        }
    }

    #[test]
    fn normalized_name_has_no_empty_or_dot_segment() {
        let normalize_key = |key| normalize_listed_name(&escape_key(key).unwrap()).into_owned();
        assert_eq!(normalize_key("/a//./_b\n.csv"), "a/_b\n.csv");
        assert!(!normalize_key("../a.csv").starts_with('.'));
    }
}
