//! Lets a column's `type` be written as in Spark's DDL, such as `VARCHAR(20) NOT NULL`.

use serde_json::Value;

use crate::schema::parse_length_limit;

/// Moves `NOT NULL` and the length of each `type` in the pipeline's `document` to `required` and `max_length`.
pub fn expand_column_types(document: &mut Value) {
    for column in document.get_mut("columns").and_then(Value::as_array_mut).into_iter().flatten() {
        let Some(mut type_text) = column.get("type").and_then(Value::as_str).map(str::to_owned) else { continue };
        if let Some(base_type) = strip_last_word(&type_text, "null").and_then(|rest| strip_last_word(rest, "not")) {
            type_text = base_type.to_owned();
            column["required"] = true.into();
        }
        if let Some(max_length) = parse_length_limit(&type_text) {
            type_text = "string".to_owned();
            column["max_length"] = max_length.into();
        }
        column["type"] = type_text.into();
    }
}

fn strip_last_word<'a>(text: &'a str, word: &str) -> Option<&'a str> {
    let (rest, last_word) = text.trim_end().rsplit_once(char::is_whitespace)?;
    last_word.eq_ignore_ascii_case(word).then_some(rest)
}
