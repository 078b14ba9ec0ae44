//! Chooses among the overloads of a function, and casts the arguments to its parameters.
//!
//! A signature reads `parameter, … -> result`. A parameter with `?` is optional, and one with `...` repeats.
//!
//! | Parameter | Takes |
//! |---|---|
//! | A type, such as `bigint` | What Spark casts to it implicitly |
//! | `=` and a type | Only that type |
//! | `any`, `array`, `map`, `collection`, `nested`, `integer`, `exact`, `number` | Those types as they are |
//! | `hashable` | Any type without a map |
//! | `printable` | A string or an integer |
//! | `text` | Like `string`, but not `binary`, which Spark treats as bytes |
//! | `strings` | A string, or an array of strings |
//! | `regex`, `pattern` | A string, which is checked at once if it is a literal |
//! | `T`, `array<T>`, `map<T>` | Values, elements and keys, which are cast to their common type `T` |
//! | `N` | Like `T`, for integers |
//!
//! A result is a type, `T`, `array<T>`, or one of the names in [`resolve_result`].

use arrow::datatypes::DataType;
use cupel_common::schema::split_top_level;
use datafusion::common::{DataFusionError, Result, plan_datafusion_err};

use super::value::{Value, find_type_of_all};
use crate::sql::spark::errors::create_unsupported_error;
use crate::sql::spark::functions::{DatePattern, Function, JavaRegex, find_overloads, suggest_replacement};
use crate::sql::spark::types::{
    can_cast_implicitly, create_array_type, create_map_type, format_type, get_decimal_size, get_element_type,
    get_entry_types, normalize_type, parse_type,
};

pub struct Overload {
    pub function: &'static Function,
    pub arguments: Vec<Value>,
    pub result_type: DataType,
}

pub fn resolve_overload(name: &str, arguments: Vec<Value>) -> Result<Overload> {
    let types = Vec::from_iter(arguments.iter().map(|argument| argument.data_type.clone()));
    for function in find_overloads(name) {
        let (parameters, result) = function.signature.split_once("->").unwrap_or((function.signature, "any"));
        let Some(parameters) = expand_parameters(parameters, types.len()) else { continue };
        let Some(generic_type) = resolve_generic_type(&parameters, &types) else { continue };
        let targets = parameters
            .iter()
            .zip(&types)
            .map(|(parameter, source)| resolve_parameter(parameter, source, &generic_type));
        let Some(targets) = targets.collect::<Option<Vec<_>>>() else { continue };
        let Some(result_type) = resolve_result(result.trim(), &targets, &generic_type) else { continue };
        for (parameter, argument) in parameters.iter().zip(&arguments) {
            check_literal(parameter, argument)?;
        }
        let arguments = arguments.into_iter().zip(&targets).map(|(argument, target)| argument.cast(target));
        return Ok(Overload { function, arguments: arguments.collect::<Result<_>>()?, result_type });
    }
    Err(create_mismatch_error(name, &types))
}

fn create_mismatch_error(name: &str, types: &[DataType]) -> DataFusionError {
    let type_names = Vec::from_iter(types.iter().map(format_type)).join(", ");
    let signatures = find_overloads(name).map(|function| function.signature.split("->").next().unwrap_or_default());
    let signatures = Vec::from_iter(signatures.map(|parameters| format!("({})", parameters.trim().replace('=', ""))));
    match name {
        "exploded elements" | "exploded positions" => {
            plan_datafusion_err!("`explode` takes an array, not {type_names}; for a map, add AS (key, value)")
        }
        _ if signatures.is_empty() => {
            create_unsupported_error(format!("the function `{name}({type_names})`"), &suggest_replacement(name))
        }
        _ => create_unsupported_error(
            format!("`{name}({type_names})`"),
            &format!("it takes {}", signatures.join(" or ")),
        ),
    }
}

/// Returns the parameter for each of `argument_count` arguments, or `None` if the signature doesn't take as many.
fn expand_parameters(text: &str, argument_count: usize) -> Option<Vec<&str>> {
    let declared = split_top_level(text, ',').into_iter().map(str::trim).filter(|parameter| !parameter.is_empty());
    let mut parameters = Vec::from_iter(declared);
    if parameters.iter().skip(argument_count).any(|parameter| !parameter.ends_with('?')) {
        return None;
    }
    if argument_count > parameters.len() {
        let repeated = *parameters.last().filter(|parameter| parameter.ends_with("..."))?;
        parameters.resize(argument_count, repeated);
    }
    Some(parameters[..argument_count].iter().map(|parameter| parameter.trim_end_matches(['?', '.'])).collect())
}

fn resolve_generic_type(parameters: &[&str], types: &[DataType]) -> Option<DataType> {
    let members = parameters.iter().zip(types).filter_map(|(parameter, data_type)| match *parameter {
        "T" | "N" => Some(data_type),
        "array<T>" => get_element_type(data_type),
        "map<T>" => get_entry_types(data_type).map(|(key, _)| key),
        _ => None,
    });
    find_type_of_all(members).ok()
}

/// Returns the type to which `parameter` casts an argument of `source`, or `None` if it doesn't take one.
fn resolve_parameter(parameter: &str, source: &DataType, generic_type: &DataType) -> Option<DataType> {
    let accept_if = |is_accepted: bool| is_accepted.then(|| source.clone());
    match parameter {
        "any" => Some(source.clone()),
        "array" => accept_if(get_element_type(source).is_some()),
        "map" => accept_if(get_entry_types(source).is_some()),
        "nested" => accept_if(source.is_nested()),
        "hashable" => accept_if(!format_type(source).contains("map<")),
        "printable" => accept_if(source.is_integer() || source.is_string()),
        "collection" => accept_if(matches!(source, DataType::List(_) | DataType::Map(..))),
        "text" => resolve_parameter("string", source, generic_type).filter(|_| *source != DataType::Binary),
        "strings" if source.is_nested() => resolve_parameter("array<string>", source, generic_type),
        "N" => generic_type.is_integer().then(|| generic_type.clone()),
        "integer" => accept_if(source.is_integer()),
        "exact" => accept_if(get_decimal_size(source).is_some()),
        "number" => accept_if(source.is_numeric()),
        "regex" | "pattern" | "strings" => resolve_parameter("string", source, generic_type),
        "T" => Some(generic_type.clone()),
        "array<T>" => get_element_type(source).map(|_| create_array_type(generic_type.clone())),
        "map<T>" => get_entry_types(source).map(|(_, value)| create_map_type(generic_type.clone(), value.clone())),
        _ => match parameter.strip_prefix('=') {
            Some(type_name) => accept_if(format_type(source) == type_name),
            None => parse_type(parameter).ok().filter(|target| can_cast_implicitly(source, target)),
        },
    }
}

/// `types` are those of the cast arguments.
fn resolve_result(result: &str, types: &[DataType], generic_type: &DataType) -> Option<DataType> {
    let get_element = |index: usize| get_element_type(&types[index]).cloned();
    match result {
        "any" => Some(DataType::Null),
        "T" => Some(generic_type.clone()),
        "array<T>" => Some(create_array_type(generic_type.clone())),
        "same" => Some(types[0].clone()),
        "element" => get_element(0),
        "flattened" => get_element(0).filter(|element| get_element_type(element).is_some()),
        "value" => get_entry_types(&types[0]).map(|(_, value)| value.clone()),
        "keys" => get_entry_types(&types[0]).map(|(key, _)| create_array_type(key.clone())),
        "values" => get_entry_types(&types[0]).map(|(_, value)| create_array_type(value.clone())),
        "entries" if let DataType::Map(entry, _) = &types[0] => {
            Some(normalize_type(&create_array_type(entry.data_type().clone())))
        }
        "zipped" => Some(create_map_type(get_element(0).filter(|key| !key.is_null())?, get_element(1)?)),
        _ => parse_type(result).ok(),
    }
}

fn check_literal(parameter: &str, argument: &Value) -> Result<()> {
    match (parameter, argument.get_string_literal()) {
        ("regex", Some(text)) => JavaRegex::compile(text).map(drop),
        ("pattern", Some(text)) => DatePattern::compile(text).map(drop),
        _ => Ok(()),
    }
}
