//! Computes the partition values of an Iceberg table's rows.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, Int32Array, Int64Array, RecordBatch, StringArray, make_array,
};
use arrow::buffer::NullBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type, Int64Type};
use chrono::{DateTime, Datelike, NaiveDate};
use cupel_common::dictionary::decode_dictionary;
use cupel_common::partitioning::{Transform, parse_partition_expression};
use cupel_common::schema::{Field, MICROS_PER_DAY, Type};
use cupel_common::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::literal::count_sign_extension_bytes;

const MICROS_PER_HOUR: i64 = MICROS_PER_DAY / 24;
const SECONDS_PER_HOUR: i64 = 3600;
const EPOCH_YEAR: i64 = 1970;
const MONTHS_PER_YEAR: i64 = 12;
/// The Gregorian calendar repeats after 400 years.
const DAYS_PER_CALENDAR_CYCLE: i64 = 146_097;
const MONTHS_PER_CALENDAR_CYCLE: i64 = 400 * MONTHS_PER_YEAR;

/// One field of a table's current partition spec.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PartitionField {
    pub transform: Transform,
    /// The dotted path of the source field.
    pub source_name: String,
    pub source_id: i64,
    /// The source's index among the table's fields, followed by its index in each struct that contains it.
    source_indexes: Vec<usize>,
}

/// Returns the key in `DataFile::partition_values`, which is equal in all specs that have this transform of this field.
pub fn format_partition_key(transform: Transform, source_id: i64) -> String {
    format!("{transform}({source_id})")
}

/// Returns the type of the values that `transform` computes from those of `source_type`.
pub fn get_result_type(transform: Transform, source_type: &Type) -> Type {
    match transform {
        Transform::Identity | Transform::Truncate(_) => source_type.clone(),
        Transform::Day => Type::Date,
        Transform::Year | Transform::Month | Transform::Hour | Transform::Bucket(_) => Type::Int,
    }
}

/// Returns the field at the dotted `path`, and its index in each struct on the way.
fn find_source<'a>(fields: &'a [Field], path: &str) -> Option<(&'a Field, Vec<usize>)> {
    if let Some(index) = fields.iter().position(|field| field.name == path) {
        return Some((&fields[index], vec![index]));
    }
    fields.iter().enumerate().find_map(|(index, field)| {
        let Type::Struct(children) = &field.ty else { return None };
        let (source, indexes) = find_source(children, path.strip_prefix(&field.name)?.strip_prefix('.')?)?;
        Some((source, [vec![index], indexes].concat()))
    })
}

impl PartitionField {
    /// Resolves `expression`, such as `days(ts)`, against the table's `fields`.
    pub fn bind(expression: &str, fields: &[Field]) -> Result<Self> {
        let is_column = |name: &str| find_source(fields, name).is_some();
        let (transform, name) = parse_partition_expression(expression, is_column).map_err(Error::invalid)?;
        match find_source(fields, name) {
            Some((&Field { id: Some(source_id), ref ty, .. }, source_indexes)) if transform.accepts_type(ty) => {
                Ok(Self { transform, source_name: name.to_owned(), source_id, source_indexes })
            }
            _ => Err(Error::invalid(format!("the table has no column to which `{expression}` applies"))),
        }
    }

    pub fn format_key(&self) -> String {
        format_partition_key(self.transform, self.source_id)
    }

    /// Returns the name that Iceberg's libraries give such a field.
    pub fn format_name(&self) -> String {
        let name = &self.source_name;
        match self.transform {
            Transform::Identity => name.clone(),
            Transform::Bucket(_) => format!("{name}_bucket"),
            Transform::Truncate(_) => format!("{name}_trunc"),
            time_unit => format!("{name}_{time_unit}"),
        }
    }

    /// Returns the text that follows `=` in the name of the directory for the partition `value`. `fields` are the table's.
    pub fn format_directory_value(&self, value: &str, fields: &[Field]) -> String {
        let is_date = find_source(fields, &self.source_name)
            .is_some_and(|(source, _)| get_result_type(self.transform, &source.ty) == Type::Date);
        let format_time = |number: i64| match self.transform {
            Transform::Year => Some((EPOCH_YEAR + number).to_string()),
            Transform::Month => {
                let year = EPOCH_YEAR + number.div_euclid(MONTHS_PER_YEAR);
                Some(format!("{year}-{:02}", number.rem_euclid(MONTHS_PER_YEAR) + 1))
            }
            Transform::Hour => {
                Some(DateTime::from_timestamp(number * SECONDS_PER_HOUR, 0)?.format("%Y-%m-%d-%H").to_string())
            }
            _ if is_date => Some(NaiveDate::from_epoch_days(number as i32)?.to_string()),
            _ => None,
        };
        value.parse().ok().and_then(format_time).unwrap_or_else(|| value.to_owned())
    }

    /// Returns the partition value of each row of `batch`, which has all of the table's columns.
    pub fn compute_values(&self, batch: &RecordBatch) -> Result<ArrayRef> {
        let mut source = decode_dictionary(batch.column(self.source_indexes[0]))?;
        for &index in &self.source_indexes[1..] {
            // The field of a null struct can hold any value.
            let child = source.as_struct().column(index);
            let nulls = NullBuffer::union(source.nulls(), child.nulls());
            source = make_array(child.to_data().into_builder().nulls(nulls).build()?);
        }
        match self.transform {
            Transform::Identity => Ok(source),
            Transform::Bucket(count) => Ok(Arc::new(compute_buckets(&source, count)?)),
            Transform::Truncate(width) => truncate_values(&source, width),
            time_unit => Ok(Arc::new(count_time_units(&source, time_unit)?)),
        }
    }
}

fn cast_to_integers(array: &ArrayRef) -> Result<Int64Array> {
    Ok(cast(array, &DataType::Int64)?.as_primitive::<Int64Type>().clone())
}

/// Returns the whole years, months, days or hours from 1970 to each date or timestamp, in UTC and rounded down.
fn count_time_units(source: &ArrayRef, time_unit: Transform) -> Result<Int32Array> {
    let numbers = cast_to_integers(source)?;
    let is_date = source.data_type() == &DataType::Date32;
    let to_day = |number: i64| if is_date { number } else { number.div_euclid(MICROS_PER_DAY) };
    Ok(match time_unit {
        Transform::Hour => numbers.unary(|micros| micros.div_euclid(MICROS_PER_HOUR) as i32),
        Transform::Month => numbers.unary(|number| count_months(to_day(number)) as i32),
        Transform::Year => numbers.unary(|number| count_months(to_day(number)).div_euclid(MONTHS_PER_YEAR) as i32),
        _ => numbers.unary(|number| to_day(number) as i32),
    })
}

/// Returns the months from January 1970 to `day`. Whole cycles are counted apart, since a date can exceed chrono's range.
fn count_months(day: i64) -> i64 {
    let date = NaiveDate::from_epoch_days(day.rem_euclid(DAYS_PER_CALENDAR_CYCLE) as i32).unwrap_or_default();
    let months_in_cycle = (i64::from(date.year()) - EPOCH_YEAR) * MONTHS_PER_YEAR + i64::from(date.month0());
    day.div_euclid(DAYS_PER_CALENDAR_CYCLE) * MONTHS_PER_CALENDAR_CYCLE + months_in_cycle
}

fn compute_buckets(source: &ArrayRef, count: i32) -> Result<Int32Array> {
    let compute_bucket = |bytes: &[u8]| (murmur3::murmur3_32_of_slice(bytes, 0) as i32 & i32::MAX) % count;
    Ok(match source.data_type() {
        DataType::Utf8 => Int32Array::from_unary(source.as_string::<i32>(), |text| compute_bucket(text.as_bytes())),
        DataType::Binary => Int32Array::from_unary(source.as_binary::<i32>(), compute_bucket),
        DataType::Decimal128(..) => source
            .as_primitive::<Decimal128Type>()
            .unary(|unscaled| compute_bucket(&unscaled.to_be_bytes()[count_sign_extension_bytes(unscaled)..])),
        _ => cast_to_integers(source)?.unary(|number| compute_bucket(&number.to_le_bytes())),
    })
}

/// An integer near its type's minimum wraps, as it does in the library that every reader's pruning has to agree with.
fn truncate_values(source: &ArrayRef, width: i32) -> Result<ArrayRef> {
    let length = width as usize;
    let truncate_integer = |number: i64| number.wrapping_sub(number.rem_euclid(width.into()));
    Ok(match source.data_type() {
        DataType::Utf8 => Arc::new(StringArray::from_iter(
            source
                .as_string::<i32>()
                .iter()
                .map(|text| text.map(|text| text.char_indices().nth(length).map_or(text, |(end, _)| &text[..end]))),
        )),
        DataType::Binary => Arc::new(BinaryArray::from_iter(
            source.as_binary::<i32>().iter().map(|bytes| bytes.map(|bytes| &bytes[..bytes.len().min(length)])),
        )),
        DataType::Decimal128(..) => {
            let truncate_decimal = |unscaled: i128| unscaled.wrapping_sub(unscaled.rem_euclid(width.into()));
            let truncated = source.as_primitive::<Decimal128Type>().unary::<_, Decimal128Type>(truncate_decimal);
            Arc::new(truncated.with_data_type(source.data_type().clone()))
        }
        DataType::Int64 => Arc::new(source.as_primitive::<Int64Type>().unary::<_, Int64Type>(truncate_integer)),
        _ => Arc::new(Int32Array::from_unary(&cast_to_integers(source)?, |number| truncate_integer(number) as i32)),
    })
}
