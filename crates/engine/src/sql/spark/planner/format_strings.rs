//! Plans `format_string`. `datafusion-spark` prints floats, decimals and booleans differently from Java, so it gets
//! those as strings.

use arrow::datatypes::DataType;
use datafusion::common::Result;

use super::dispatch::plan_template;
use super::value::Value;
use crate::sql::spark::errors::create_unsupported_error;

const DEFAULT_PLACES: u8 = 6;

/// Rewrites `format` and its `arguments`, so that each is a string or an integer.
pub fn convert_format_arguments(format: &mut Value, arguments: &mut [Value]) -> Result<()> {
    let mut rest = format.require_string_literal("format")?;
    let mut new_format = String::new();
    let mut arguments = arguments.iter_mut();
    while let Some((literal, tail)) = rest.split_once('%')
        && let Some(length) = tail.find(|next: char| next.is_ascii_alphabetic() || next == '%')
    {
        let specifier = &tail[..=length];
        let argument = if specifier.ends_with(['%', 'n']) { None } else { arguments.next() };
        let specifier = argument.map_or(Ok(specifier.to_owned()), |argument| convert_argument(specifier, argument))?;
        new_format.extend([literal, "%", &specifier]);
        rest = &tail[length + 1..];
    }
    *format = Value::literal(new_format + rest);
    Ok(())
}

/// Returns the specifier for the converted `argument`.
fn convert_argument(specifier: &str, argument: &mut Value) -> Result<String> {
    let create_error = || create_unsupported_error(format!("`%{specifier}` here"), "use %s with format_number");
    if specifier.contains(['$', '<']) {
        return Err(create_error());
    }
    if let Some(options) = specifier.strip_suffix('f').filter(|_| argument.data_type.is_floating()) {
        let (width, places) =
            options.split_once('.').map_or((options, Ok(DEFAULT_PLACES)), |parts| (parts.0, parts.1.parse()));
        let has_flags = width.starts_with(['0', '+']) || (!width.is_empty() && width.parse::<i32>().is_err());
        let places = places.ok().filter(|_| !has_flags).ok_or_else(create_error)?;
        let operands = [argument.clone(), Value::literal(i32::from(places))];
        // Java cuts the text of a null to the precision, if there is one.
        let null_length = if options.contains('.') { "$2" } else { "4" };
        *argument =
            plan_template(&format!("coalesce(`format fixed`($1, $2), left('null', {null_length}))"), &operands)?;
        return Ok(format!("{width}s"));
    }
    if specifier.ends_with(['s', 'S']) && (argument.data_type.is_numeric() || argument.data_type == DataType::Boolean) {
        *argument = argument.clone().cast(&DataType::Utf8)?;
    }
    Ok(specifier.to_owned())
}
