//! Infers the type of each sampled column, and the source settings that those types require.

use std::collections::BTreeSet;

use arrow::array::{ArrayRef, AsArray};
use cupel_common::Result;
use cupel_common::config::{Column, SourceConfig, SourceFormat};
use cupel_common::schema::{Field, Type};

use super::extended_json::WRAPPER_SEPARATOR;
use super::profile::ColumnProfile;
use super::sample::Sample;
use crate::decoder::Decoder;

/// These strings represent null in a column of any type.
const NULL_LITERALS: [&str; 6] = ["N/A", "n/a", "#N/A", "NULL", "null", "\\N"];
/// An object with more fields than this is declared as a map.
const MAX_STRUCT_FIELDS: usize = 64;
/// Every field takes memory in every profiled record, so a sample of sparse records is thinned to this many values.
const MAX_PROFILED_VALUES: usize = 4 << 20;
/// A thinned sample keeps runs of this many records, which preserve adjacent duplicates and alternating record types.
const RUN_LENGTH: usize = 50;

/// Each field's sampled values in three types. A value is null in a type that cannot hold it exactly.
pub struct SampledColumns {
    strings: Vec<ArrayRef>,
    integers: Vec<ArrayRef>,
    doubles: Vec<ArrayRef>,
}

impl SampledColumns {
    pub fn decode(fields: &[Field], records: &[String]) -> Result<Self> {
        Ok(Self {
            strings: decode_as(&Type::String, fields, records)?,
            integers: decode_as(&Type::BigInt, fields, records)?,
            doubles: decode_as(&Type::Double, fields, records)?,
        })
    }

    /// `has_declared_types` is whether the types of `fields` come from a schema rather than from inference.
    pub fn create_profiles(&self, fields: &[Field], has_declared_types: bool) -> Vec<ColumnProfile<'_>> {
        let mut profiles = Vec::with_capacity(fields.len());
        for (index, field) in fields.iter().enumerate() {
            let strings = &self.strings[index];
            let non_double_count = self.doubles[index].null_count();
            // A double would alter an integer above 2^53.
            let is_lossy = field.ty == Type::Double && !has_declared_types && non_double_count > strings.null_count();
            profiles.push(ColumnProfile {
                column: Column::new(&field.name, if is_lossy { Type::String } else { field.ty.clone() }),
                values: strings.as_string::<i32>().iter().collect(),
                json_number_count: strings.len() - self.integers[index].null_count().min(non_double_count),
                ambiguity_note: None,
            });
        }
        profiles
    }
}

fn decode_as(ty: &Type, fields: &[Field], records: &[String]) -> Result<Vec<ArrayRef>> {
    let fields: Vec<Field> = fields.iter().map(|field| Field::new(&field.name, ty.clone())).collect();
    let mut decoder = Decoder::for_landing(&fields, &SourceConfig::new("", SourceFormat::Jsonl))?;
    for (index, field) in fields.iter().enumerate().filter(|(_, field)| field.name.contains(WRAPPER_SEPARATOR)) {
        decoder.declare_path(index, &field.name);
    }
    let step = (fields.len() * records.len()).div_ceil(MAX_PROFILED_VALUES).max(1);
    for record in records.chunks(RUN_LENGTH).step_by(step).flatten() {
        decoder.push_payload(record.as_bytes(), None);
    }
    Ok(decoder.finish().columns)
}

/// Sets each column's `format` and, unless `has_fixed_types`, its type. Also sets `source.null_values` and
/// `source.decimal_separator`.
pub fn infer_column_types(
    profiles: &mut [ColumnProfile<'_>],
    source: &mut SourceConfig,
    sample: &Sample,
    has_fixed_types: bool,
) {
    let is_csv = source.format == SourceFormat::Csv;
    let null_literals_by_column = Vec::from_iter(profiles.iter_mut().map(take_null_literals));
    let decimal_separator = source.decimal_separator.or_else(|| infer_decimal_separator(profiles, sample));
    let mut null_values = BTreeSet::new();
    for (profile, null_literals) in profiles.iter_mut().zip(null_literals_by_column) {
        let may_change_type = !has_fixed_types && matches!(profile.column.ty, Type::String | Type::BigInt);
        if may_change_type || profile.column.ty.is_temporal() {
            match profile.infer_temporal_type() {
                Some((ty, format)) => {
                    profile.column.format = format;
                    if may_change_type {
                        profile.column.ty = ty;
                    }
                }
                None if may_change_type && is_csv => profile.infer_scalar_type(decimal_separator),
                None if may_change_type && profile.is_mostly_json_numbers() => profile.infer_scalar_type(Some('.')),
                None => {}
            }
        }
        if !has_fixed_types {
            profile.column.ty = to_declarable_type(profile.column.ty.clone());
        }
        if profile.column.ty != Type::String {
            null_values.extend(null_literals);
        }
    }
    source.null_values = null_values.into_iter().map(str::to_owned).collect();
    let has_fractions =
        profiles.iter().any(|profile| matches!(profile.column.ty, Type::Float | Type::Double | Type::Decimal { .. }));
    source.decimal_separator = decimal_separator.filter(|_| is_csv && has_fractions);
}

/// Replaces the values of `profile` that are among [`NULL_LITERALS`] with nulls, and returns those that it had.
fn take_null_literals<'a>(profile: &mut ColumnProfile<'a>) -> BTreeSet<&'a str> {
    let mut null_literals = BTreeSet::new();
    for value in &mut profile.values {
        if let Some(literal) = value.take_if(|text| NULL_LITERALS.contains(&text.trim())) {
            null_literals.insert(literal.trim());
        }
    }
    null_literals
}

/// Returns the separator that most columns require, or else the one that the delimiter implies.
fn infer_decimal_separator(profiles: &[ColumnProfile<'_>], sample: &Sample) -> Option<char> {
    let separators = Vec::from_iter(profiles.iter().filter_map(ColumnProfile::detect_decimal_separator));
    if separators.is_empty() {
        return sample.has_comma_delimiter.then_some('.');
    }
    let comma_count = separators.iter().filter(|&&separator| separator == ',').count();
    Some(if 2 * comma_count > separators.len() { ',' } else { '.' })
}

/// Returns the type that a pipeline file should declare for `ty`. It is `string` if the file cannot express `ty`.
fn to_declarable_type(mut ty: Type) -> Type {
    match &ty {
        Type::Struct(fields) if fields.len() > MAX_STRUCT_FIELDS => return Type::map(Type::String, Type::String),
        Type::TimestampNtz => return Type::Timestamp,
        _ => {}
    }
    for child in ty.children_mut() {
        child.ty = to_declarable_type(child.ty.clone());
    }
    let type_name = ty.to_string();
    if type_name.parse().as_ref() == Ok(&ty) && !type_name.contains("${") { ty } else { Type::String }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sparse_sample_is_thinned() {
        let fields = Vec::from_iter((0..1000).map(|index| Field::new(format!("f{index}"), Type::String)));
        let records = Vec::from_iter((0..8000).map(|index| format!(r#"{{"f{}":1}}"#, index % 2)));
        let columns = decode_as(&Type::BigInt, &fields, &records).unwrap();
        assert!((MAX_PROFILED_VALUES / 2..=MAX_PROFILED_VALUES).contains(&(columns[0].len() * columns.len())));
        assert_eq!(columns[0].null_count() * 2, columns[0].len(), "both record types are kept");
    }
}
