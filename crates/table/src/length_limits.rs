//! `CHAR(n)` and `VARCHAR(n)` limits.
//!
//! Delta's schema has only `string`. Spark keeps the declared type in the column's metadata, as a type string such as
//! `struct<code:char(2),tags:array<varchar(8)>>`, and rejects a row with a longer value. It counts code points, and
//! trailing spaces count too.

use cupel_common::schema::split_top_level;
use std::collections::BTreeMap;

use arrow::array::{Array, AsArray};
use arrow::datatypes::DataType;
use cupel_common::schema::{Field, Type};
use cupel_common::text::normalize_name;
use cupel_common::{Error, Result};
use serde::{Deserialize, Serialize};

pub(crate) const TYPE_STRING_KEY: &str = "__CHAR_VARCHAR_TYPE_STRING";

/// The length limits inside one top-level column.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LengthLimits {
    column: String,
    limits: Vec<LengthLimit>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct LengthLimit {
    /// The names from the column down to the string: a struct's field, `element`, `key` or `value`.
    path: Vec<String>,
    /// As the type string has it, such as `varchar(8)`.
    declared_type: String,
    max_length: usize,
}

/// A value that exceeds a limit.
struct LongValue {
    index: usize,
    length: usize,
}

impl LengthLimits {
    /// Returns the limits of the top-level `field`, or `None` if it has none.
    pub(crate) fn from_field(field: &Field) -> Result<Option<Self>> {
        let mut limits = Vec::new();
        collect_limits(field, None, &[], &mut limits)
            .map_err(|cause| Error::invalid(format!("column `{}`: invalid {TYPE_STRING_KEY}: {cause}", field.name)))?;
        Ok((!limits.is_empty()).then(|| Self { column: field.name.clone(), limits }))
    }

    /// Returns each row of the column `array` that exceeds a limit, in ascending order, with one message.
    pub fn find_violations(&self, array: &dyn Array) -> Vec<(usize, String)> {
        let mut violations = BTreeMap::new();
        for limit in &self.limits {
            for LongValue { index, length } in find_long_values(array, &limit.path, limit.max_length) {
                violations.entry(index).or_insert_with(|| {
                    let suffix: String = limit.path.iter().map(|name| format!(".{name}")).collect();
                    format!(
                        "`{}{suffix}` is {}, but its value has {length} characters",
                        self.column, limit.declared_type
                    )
                });
            }
        }
        violations.into_iter().collect()
    }

    /// Returns the type string of the field at `path`, whose type is `ty`.
    fn format_type_string(&self, ty: &Type, path: &[String]) -> String {
        let format_child = |child: &Field| self.format_type_string(&child.ty, &append_name(path, &child.name));
        match ty {
            Type::Array(element) => format!("array<{}>", format_child(element)),
            Type::Map(entry) => format!("map<{},{}>", format_child(&entry[0]), format_child(&entry[1])),
            Type::Struct(fields) => {
                let members = fields.iter().map(|field| format!("{}:{}", quote_name(&field.name), format_child(field)));
                format!("struct<{}>", members.collect::<Vec<_>>().join(","))
            }
            _ => match self.limits.iter().find(|limit| limit.path == path) {
                Some(limit) => limit.declared_type.clone(),
                None => ty.to_string(),
            },
        }
    }
}

/// Updates the type string of `new_field`, a changed version of the top-level `old_field`. Spark matches a struct's
/// fields by index, so a stale type string would apply a limit to another field.
pub(crate) fn update_type_string(old_field: &Field, new_field: &mut Field) -> Result<()> {
    let is_stale = old_field.ty != new_field.ty && new_field.metadata.contains_key(TYPE_STRING_KEY);
    if is_stale && let Some(limits) = LengthLimits::from_field(old_field)? {
        let type_string = limits.format_type_string(&new_field.ty, &[]);
        new_field.metadata.insert(TYPE_STRING_KEY.to_owned(), type_string.into());
    }
    Ok(())
}

fn append_name(path: &[String], name: &str) -> Vec<String> {
    [path, &[name.to_owned()]].concat()
}

fn quote_name(name: &str) -> String {
    let is_plain = name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_');
    if is_plain { name.to_owned() } else { format!("`{}`", name.replace('`', "``")) }
}

/// Appends the limits of the field at `path`. `inherited` is its part of an ancestor's type string.
fn collect_limits(
    field: &Field,
    inherited: Option<&str>,
    path: &[String],
    limits: &mut Vec<LengthLimit>,
) -> Result<(), String> {
    let own = field.metadata.get(TYPE_STRING_KEY).and_then(|value| value.as_str());
    let type_string = own.or(inherited).map(str::trim);
    if let (Type::String, Some(declared_type)) = (&field.ty, type_string)
        && let Some(max_length) = parse_max_length(declared_type)?
    {
        limits.push(LengthLimit { path: path.to_vec(), declared_type: declared_type.to_owned(), max_length });
    }
    let child_types = match type_string {
        Some(type_string) if field.ty.is_nested() => match_child_types(&field.ty, type_string)?,
        _ => Vec::new(),
    };
    for (index, child) in field.ty.children().iter().enumerate() {
        let child_type = child_types.get(index).copied().flatten();
        collect_limits(child, child_type, &append_name(path, &child.name), limits)?;
    }
    Ok(())
}

/// Returns `n` of `char(n)` or `varchar(n)`, and `None` for another type.
fn parse_max_length(type_string: &str) -> Result<Option<usize>, String> {
    let Some((name, rest)) = type_string.split_once('(') else { return Ok(None) };
    if !matches!(name.trim().to_ascii_lowercase().as_str(), "char" | "varchar") {
        return Ok(None);
    }
    let max_length = rest.split_once(')').and_then(|(digits, _)| digits.trim().parse().ok());
    max_length.map(Some).ok_or_else(|| format!("`{type_string}` has no valid length"))
}

/// Returns the part of `type_string` for each child of the nested type `ty`.
fn match_child_types<'a>(ty: &Type, type_string: &'a str) -> Result<Vec<Option<&'a str>>, String> {
    let mismatch = || format!("`{type_string}` does not describe {ty}");
    let (_, arguments) = type_string.strip_suffix('>').and_then(|text| text.split_once('<')).ok_or_else(mismatch)?;
    let arguments = split_top_level(arguments, ',');
    let Type::Struct(fields) = ty else {
        let is_matched = arguments.len() == ty.children().len();
        return if is_matched { Ok(arguments.into_iter().map(Some).collect()) } else { Err(mismatch()) };
    };
    let members: Vec<(String, &str)> = arguments.into_iter().filter_map(parse_struct_member).collect();
    let find_by_name = |field: &Field| members.iter().find(|(name, _)| *name == normalize_name(&field.name));
    // Names survive an added or dropped field, and indexes survive a rename.
    let find_member = |(index, field): (usize, &Field)| {
        let renamed = members.get(index).filter(|(name, _)| {
            members.len() == fields.len() && fields.iter().all(|other| normalize_name(&other.name) != *name)
        });
        find_by_name(field).or(renamed).map(|(_, member_type)| *member_type)
    };
    Ok(fields.iter().enumerate().map(find_member).collect())
}

/// Splits `name:type` into the normalized name and the type.
fn parse_struct_member(member: &str) -> Option<(String, &str)> {
    let member_type = *split_top_level(member, ':').last()?;
    let name = member.strip_suffix(member_type)?.strip_suffix(':')?.trim();
    let unquoted = name.strip_prefix('`').and_then(|rest| rest.strip_suffix('`')).unwrap_or(name);
    Some((normalize_name(&unquoted.replace("``", "`")), member_type))
}

/// Returns the entries of `array` that have a string longer than `max_length` at `path`.
fn find_long_values(array: &dyn Array, path: &[String], max_length: usize) -> Vec<LongValue> {
    let Some((name, rest)) = path.split_first() else {
        return match array.data_type() {
            DataType::Utf8 => find_long_strings(array.as_string::<i32>().iter(), max_length),
            DataType::LargeUtf8 => find_long_strings(array.as_string::<i64>().iter(), max_length),
            DataType::Utf8View => find_long_strings(array.as_string_view().iter(), max_length),
            _ => Vec::new(),
        };
    };
    let mut values = match array.data_type() {
        DataType::Struct(fields) => {
            match fields.iter().position(|field| normalize_name(field.name()) == normalize_name(name)) {
                Some(index) => find_long_values(array.as_struct().column(index), rest, max_length),
                None => Vec::new(),
            }
        }
        DataType::List(_) => {
            let list = array.as_list::<i32>();
            map_to_parent_indexes(find_long_values(list.values(), rest, max_length), list.value_offsets())
        }
        DataType::Map(..) => {
            let map = array.as_map();
            let child = if name == "key" { map.keys() } else { map.values() };
            map_to_parent_indexes(find_long_values(child, rest, max_length), map.value_offsets())
        }
        _ => Vec::new(),
    };
    // A null entry's children are arbitrary.
    values.retain(|value| array.is_valid(value.index));
    values
}

fn find_long_strings<'a>(strings: impl Iterator<Item = Option<&'a str>>, max_length: usize) -> Vec<LongValue> {
    let check_length = |(index, text): (usize, Option<&str>)| {
        // A string has at most as many code points as bytes.
        let length = text.filter(|text| text.len() > max_length)?.chars().count();
        (length > max_length).then_some(LongValue { index, length })
    };
    strings.enumerate().filter_map(check_length).collect()
}

/// Replaces each index into a list's or a map's child with that of its parent. Those outside `offsets` are dropped.
fn map_to_parent_indexes(values: Vec<LongValue>, offsets: &[i32]) -> Vec<LongValue> {
    let map_value = |value: LongValue| {
        let next_index = offsets.partition_point(|&offset| offset as usize <= value.index);
        (1..offsets.len()).contains(&next_index).then(|| LongValue { index: next_index - 1, ..value })
    };
    values.into_iter().filter_map(map_value).collect()
}
