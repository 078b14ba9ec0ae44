//! Parses YAML text into a [`Pipeline`], and records each key's line number for later error messages.
//!
//! A scalar stays a string until its key requires a number or a boolean. That preserves `version: 3.10` and a column
//! named `no`, and lets `${NAME}` supply a value of any type without its content being parsed as YAML.

use serde_json::{Map, Number, Value};
use serde_path_to_error::{Path, Segment};
use serde_saphyr::Spanned;

use super::column_ddl::expand_column_types;
use super::pipeline::Pipeline;
use super::source_map::SourceMap;
use super::yaml_node::Node;
use crate::error::{Error, Result};
use crate::text::suggest_name;

const BYTE_ORDER_MARK: char = '\u{feff}';

pub fn parse_document(
    text: &str,
    file_name: &str,
    get_variable: &dyn Fn(&str) -> Option<String>,
) -> Result<(Pipeline, SourceMap)> {
    let text = text.trim_start_matches(BYTE_ORDER_MARK);
    // A snippet could show a secret that is written in the file.
    let options = serde_saphyr::options! { with_snippet: false, strict_booleans: true };
    let root: Spanned<Node> = serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        Error::invalid(format!(
            "{file_name} is not valid YAML: {error}. A value that contains `{{`, `,` or `: ` needs quotes"
        ))
    })?;
    let mut converter =
        NodeConverter { characters: text.chars().collect(), get_variable, source_map: SourceMap::new(file_name) };
    let mut document = converter.convert_node(root, "")?;
    expand_column_types(&mut document);
    let pipeline = deserialize_pipeline(document, &converter.source_map)?;
    Ok((pipeline, converter.source_map))
}

/// Deserializes `document`. After a type error, it coerces the value at the error's path and retries.
fn deserialize_pipeline(mut document: Value, source_map: &SourceMap) -> Result<Pipeline> {
    loop {
        let error = match serde_path_to_error::deserialize(&document) {
            Ok(pipeline) => return Ok(pipeline),
            Err(error) => error,
        };
        let message = error.inner().to_string();
        if message.starts_with("invalid type")
            && let Some((_, expected_type)) = message.rsplit_once("expected ")
            && let Some(value) = find_value_mut(&mut document, error.path())
            && let Some(coerced_value) = coerce_value(value, expected_type)
        {
            *value = coerced_value;
            coerce_all_columns(&mut document, error.path(), expected_type);
            continue;
        }
        return Err(source_map.create_error(&error.path().to_string(), translate_serde_message(&message)));
    }
}

/// If `path` is a key of one column, coerces that key in every column. A retry for each would take quadratic time.
fn coerce_all_columns(document: &mut Value, path: &Path, expected_type: &str) {
    if let [Segment::Map { key: section }, Segment::Seq { .. }, Segment::Map { key }] = Vec::from_iter(path.iter())[..]
        && section == "columns"
        && let Some(Value::Array(columns)) = document.get_mut(section)
    {
        for value in columns.iter_mut().filter_map(|column| column.get_mut(key)) {
            if let Some(coerced_value) = coerce_value(value, expected_type) {
                *value = coerced_value;
            }
        }
    }
}

fn find_value_mut<'a>(document: &'a mut Value, path: &Path) -> Option<&'a mut Value> {
    path.iter().try_fold(document, |value, segment| match segment {
        Segment::Seq { index } => value.get_mut(index),
        Segment::Map { key } => value.get_mut(key),
        _ => None,
    })
}

/// Converts `value` to the type that serde describes as `expected_type`. For example, `"7"` becomes a number, `"id"`
/// a list with one element, and null an empty section.
fn coerce_value(value: &Value, expected_type: &str) -> Option<Value> {
    match value {
        Value::Null if expected_type == "a sequence" => Some(Value::Array(Vec::new())),
        Value::Null if expected_type.starts_with("struct") => Some(Value::Object(Map::new())),
        Value::String(_) if expected_type == "a sequence" => Some(Value::Array(vec![value.clone()])),
        Value::String(text) if expected_type == "a boolean" => match text.to_lowercase().as_str() {
            "true" | "yes" | "on" => Some(true.into()),
            "false" | "no" | "off" => Some(false.into()),
            _ => None,
        },
        Value::String(text) if expected_type == "f64" => {
            text.parse().ok().and_then(Number::from_f64).map(Value::Number)
        }
        Value::String(text) if expected_type.starts_with('u') => text.parse::<u64>().ok().map(Value::from),
        _ => None,
    }
}

/// Restates a serde error `message` in terms of YAML.
fn translate_serde_message(message: &str) -> String {
    let mut quoted_names = message.split('`').skip(1).step_by(2);
    for (prefix, noun) in [("unknown field", "key"), ("unknown variant", "value")] {
        if message.starts_with(prefix)
            && let Some(unknown_name) = quoted_names.next()
        {
            return format!("unknown {noun} `{unknown_name}`; {}", suggest_name(unknown_name, quoted_names));
        }
    }
    match message.rsplit_once(", expected ").map(|(_, expected_type)| expected_type) {
        Some("f64") => "expected a number, such as 0.05".to_owned(),
        Some("u16") => "expected a whole number from 0 to 65535".to_owned(),
        Some("u32" | "u64") => "expected a whole number".to_owned(),
        Some("a sequence") => "expected a list".to_owned(),
        Some(expected_type) if expected_type.starts_with("struct") => "expected keys with values".to_owned(),
        Some(expected_type) => format!("expected {expected_type}"),
        None => message.replace("missing field", "missing key"),
    }
}

/// Converts YAML nodes to JSON values in which every scalar is a string or null.
struct NodeConverter<'a> {
    /// The document's text. A span is a range of characters, not of bytes.
    characters: Vec<char>,
    get_variable: &'a dyn Fn(&str) -> Option<String>,
    source_map: SourceMap,
}

impl NodeConverter<'_> {
    fn convert_node(&mut self, node: Spanned<Node>, path: &str) -> Result<Value> {
        match node.value {
            Node::Null => Ok(Value::Null),
            Node::Text(text) => self
                .expand_variables(&text)
                .map(Value::String)
                .map_err(|message| self.source_map.create_error(path, message)),
            Node::Literal => {
                let span = node.defined.span();
                let characters = self.characters.iter().skip(span.offset() as usize).take(span.len() as usize);
                Ok(String::from_iter(characters).trim().into())
            }
            Node::List(elements) => {
                let mut values = Vec::new();
                for (index, element) in elements.into_iter().enumerate() {
                    let element_path = format!("{path}[{index}]");
                    self.source_map.insert_line(&element_path, element.referenced.line());
                    values.push(self.convert_node(element, &element_path)?);
                }
                Ok(Value::Array(values))
            }
            Node::Mapping(entries) => {
                let mut values = Map::new();
                for (key, child) in entries {
                    let child_path = if path.is_empty() { key.value.clone() } else { format!("{path}.{}", key.value) };
                    self.source_map.insert_line(&child_path, key.referenced.line());
                    // In a flow mapping, the comma of `DECIMAL(10,2)` ends the value, and `2)` becomes a key.
                    if matches!(child.value, Node::Null) && key.value.contains([')', '>']) {
                        let message =
                            "inside `{…}` a comma ends a value; put this one in quotes, as in type: \"decimal(10,2)\"";
                        return Err(self.source_map.create_error(path, message));
                    }
                    values.insert(key.value, self.convert_node(child, &child_path)?);
                }
                Ok(Value::Object(values))
            }
        }
    }

    /// Replaces each `${NAME}` and `${NAME:-default}` in `text`.
    fn expand_variables(&self, text: &str) -> Result<String, String> {
        let mut parts = text.split("${");
        let mut expanded = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let (reference, suffix) = part.split_once('}').ok_or("`${` has no closing `}`")?;
            let value = match reference.split_once(":-") {
                Some((name, default)) => {
                    (self.get_variable)(name).filter(|value| !value.is_empty()).unwrap_or_else(|| default.to_owned())
                }
                None => (self.get_variable)(reference)
                    .ok_or_else(|| format!("the environment variable {reference} is not set"))?,
            };
            expanded += &value;
            expanded += suffix;
        }
        Ok(expanded)
    }
}
