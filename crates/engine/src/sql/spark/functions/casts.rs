//! Spark's `CAST`, for the pairs of types that `types::can_cast` accepts.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Decimal128Array, Float32Array, Float64Array, Int64Array, ListArray,
    MapArray, StringBuilder, StructArray, new_null_array,
};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::DataType;
use cupel_common::schema::MICROS_PER_DAY;
use datafusion::common::{Result, exec_datafusion_err};
use datafusion::logical_expr::ColumnarValue;

use super::Definition;
use super::formatting::{format_decimal, write_value};
use super::kernel::Body::{Batch, Template};
use super::kernel::convert_result;
use super::parsing::{
    MICROS_PER_SECOND, parse_boolean, parse_date, parse_decimal, parse_float, parse_timestamp, trim_control,
};
use super::row::{Row, Rows};
use crate::sql::spark::errors::{create_invalid_value_error, create_overflow_error, create_unsupported_error};
use crate::sql::spark::types::{DAY_INTERVAL, format_type};

const SECONDS_PER_DAY: i64 = MICROS_PER_DAY / MICROS_PER_SECOND;
/// A double holds each integer and each power of ten up to these exactly, so their quotient is rounded correctly.
const MAX_EXACT_INTEGER: u128 = 1 << f64::MANTISSA_DIGITS;
const MAX_EXACT_EXPONENT: i8 = 18;

pub const DEFINITIONS: &[Definition] = &[
    ("cast", "", Batch(|arguments, target| cast_array(&arguments[0], target, false))),
    ("try_cast", "", Batch(|arguments, target| cast_array(&arguments[0], target, true))),
    ("boolean", "any", Template("CAST($1 AS BOOLEAN)")),
    ("int", "any", Template("CAST($1 AS INT)")),
    ("bigint", "any", Template("CAST($1 AS BIGINT)")),
    ("float", "any", Template("CAST($1 AS FLOAT)")),
    ("double", "any", Template("CAST($1 AS DOUBLE)")),
    ("string", "any", Template("CAST($1 AS STRING)")),
    ("date|to_date", "any", Template("CAST($1 AS DATE)")),
    ("timestamp|to_timestamp", "any", Template("CAST($1 AS TIMESTAMP)")),
    ("to_timestamp_ntz", "any", Template("CAST($1 AS TIMESTAMP_NTZ)")),
    ("try_to_date", "any", Template("try_cast($1 AS DATE)")),
    ("try_to_timestamp", "any", Template("try_cast($1 AS TIMESTAMP)")),
    ("nvl|ifnull", "any, any", Template("coalesce($1, $2)")),
    ("nvl2", "any, any, any", Template("if($1 IS NOT NULL, $2, $3)")),
    ("nullif", "any, any", Template("if($1 = $2, NULL, $1)")),
    ("nullifzero", "any", Template("nullif($1, 0)")),
    ("zeroifnull", "any", Template("coalesce($1, 0)")),
    ("between", "any, any, any", Template("$1 >= $2 AND $1 <= $3")),
];

/// If `is_try`, a value that can't be cast becomes null.
pub fn cast_array(values: &ArrayRef, target: &DataType, is_try: bool) -> Result<ArrayRef> {
    use DataType::{Binary, Boolean, Date32, Decimal128, Float32, Float64, Int32, Int64, Null, Timestamp, Utf8};
    let source = values.data_type();
    let create_rows = || Rows::new(&[ColumnarValue::Array(values.clone())], values.len(), target, is_try);
    let map_integers = |kernel: fn(&Row<'_>) -> Result<i64>| -> Result<ArrayRef> {
        Ok(Arc::new(create_rows()?.map(|row| kernel(row).map(Some)).collect::<Result<Int64Array>>()?))
    };
    match (source, target) {
        _ if source == target => Ok(values.clone()),
        (Null, _) => Ok(new_null_array(target, values.len())),
        (Utf8, Binary) | (Binary, Utf8) => cast_with_arrow(values, target, false),
        (_, Utf8) => format_array(values),
        (Utf8, _) => parse_array(&create_rows()?, target, is_try),
        _ if source.is_nested() && is_try => Err(create_unsupported_error("try_cast of a nested value", "use CAST")),
        _ if source.is_nested() => cast_nested(values, target),
        (Date32, Timestamp(..)) => {
            convert_result(&map_integers(|row| multiply(row.integer(0), MICROS_PER_DAY))?, target)
        }
        (Timestamp(..), Date32) => {
            convert_result(&map_integers(|row| Ok(row.integer(0).div_euclid(MICROS_PER_DAY)))?, target)
        }
        (Timestamp(..), Timestamp(..)) => convert_result(&cast_with_arrow(values, &Int64, false)?, target),
        (Timestamp(..), _) if target.is_integer() => {
            cast_array(&map_integers(|row| Ok(row.integer(0).div_euclid(MICROS_PER_SECOND)))?, target, is_try)
        }
        (Timestamp(..), _) => {
            let rows = create_rows()?;
            let seconds = rows.map(|row| Ok(Some(row.integer(0) as f64 / MICROS_PER_SECOND as f64)));
            cast_array(&(Arc::new(seconds.collect::<Result<Float64Array>>()?) as ArrayRef), target, is_try)
        }
        (Float32 | Float64, Timestamp(..)) => convert_result(&map_integers(convert_float_seconds)?, target),
        (_, Timestamp(..)) => convert_result(&map_integers(convert_exact_seconds)?, target),
        (&DAY_INTERVAL, _) if target.is_integer() => {
            cast_array(&map_integers(|row| Ok(row.integer(0) / SECONDS_PER_DAY))?, target, is_try)
        }
        (Boolean, Decimal128(..)) => cast_array(&cast_with_arrow(values, &Int32, false)?, target, is_try),
        (Decimal128(..), Float64 | Boolean) => {
            let doubles =
                create_rows()?.map(|row| Ok(convert_to_double(row.decimal(0)))).collect::<Result<Float64Array>>()?;
            cast_with_arrow(&doubles, target, is_try)
        }
        (Decimal128(..), Float32) => cast_array(&format_array(values)?, target, is_try),
        (Float32 | Float64, &Decimal128(precision, scale)) => {
            let convert = |row: &Row<'_>| match row.float(0) {
                value if value.is_finite() => read_decimal(&format!("{value:e}"), precision, scale).map(Some),
                _ => Ok(None),
            };
            Ok(Arc::new(
                create_rows()?.map(convert).collect::<Result<Decimal128Array>>()?.with_data_type(target.clone()),
            ))
        }
        _ => cast_with_arrow(values, target, is_try),
    }
}

fn cast_with_arrow(values: &dyn Array, target: &DataType, is_try: bool) -> Result<ArrayRef> {
    cast_with_options(values, target, &CastOptions { safe: is_try, ..CastOptions::default() })
        .map_err(|_| exec_datafusion_err!("a value can't be cast to {}; use try_cast to get NULL", format_type(target)))
}

pub fn multiply(value: i64, factor: i64) -> Result<i64> {
    value.checked_mul(factor).ok_or_else(create_overflow_error)
}

fn convert_float_seconds(row: &Row<'_>) -> Result<i64> {
    let micros = row.float(0) * MICROS_PER_SECOND as f64;
    if micros.abs() < i64::MAX as f64 { Ok(micros as i64) } else { Err(create_overflow_error()) }
}

fn convert_exact_seconds(row: &Row<'_>) -> Result<i64> {
    let (unscaled, scale) = row.decimal(0);
    let micros = match u32::try_from(scale - 6) {
        Ok(extra_digits) => Some(unscaled / 10_i128.pow(extra_digits)),
        Err(_) => unscaled.checked_mul(10_i128.pow((6 - scale) as u32)),
    };
    micros.and_then(|micros| micros.try_into().ok()).ok_or_else(create_overflow_error)
}

fn convert_to_double((unscaled, scale): (i128, i8)) -> Option<f64> {
    if unscaled.unsigned_abs() <= MAX_EXACT_INTEGER && scale <= MAX_EXACT_EXPONENT {
        return Some(unscaled as i64 as f64 / 10_i64.pow(scale as u32) as f64);
    }
    format_decimal(unscaled, scale).parse().ok()
}

pub fn read_decimal(text: &str, precision: u8, scale: i8) -> Result<i128> {
    let unscaled = parse_decimal(text, scale).filter(|value| value.unsigned_abs() < 10_u128.pow(precision.into()));
    unscaled.ok_or_else(|| create_invalid_value_error(text, format_args!("decimal({precision},{scale})")))
}

fn format_array(values: &ArrayRef) -> Result<ArrayRef> {
    if values.data_type().is_integer() {
        return cast_with_arrow(values, &DataType::Utf8, false);
    }
    let mut builder = StringBuilder::new();
    let mut text = String::new();
    for index in 0..values.len() {
        text.clear();
        write_value(&mut text, values, index)?;
        builder.append_option(values.is_valid(index).then_some(&text));
    }
    Ok(Arc::new(builder.finish()))
}

fn parse_array(rows: &Rows<'_>, target: &DataType, is_try: bool) -> Result<ArrayRef> {
    Ok(match *target {
        DataType::Boolean => Arc::new(parse_rows::<BooleanArray, _>(rows, |text| Ok(parse_boolean(text)))?),
        DataType::Float32 => Arc::new(parse_rows::<Float32Array, _>(rows, parse_float::<f32>)?),
        DataType::Float64 => Arc::new(parse_rows::<Float64Array, _>(rows, parse_float::<f64>)?),
        DataType::Decimal128(precision, scale) => {
            let decimals: Decimal128Array = parse_rows(rows, |text| read_decimal(text, precision, scale).map(Some))?;
            Arc::new(decimals.with_data_type(target.clone()))
        }
        DataType::Date32 | DataType::Timestamp(..) => {
            let parse = |text: &str| match target {
                DataType::Timestamp(_, zone) => parse_timestamp(text, zone.is_some()),
                _ => Ok(parse_date(text)),
            };
            convert_result(&(Arc::new(parse_rows::<Int64Array, _>(rows, parse)?) as ArrayRef), target)?
        }
        _ => cast_with_arrow(&parse_rows::<Int64Array, _>(rows, |text| Ok(text.parse::<i64>().ok()))?, target, is_try)?,
    })
}

/// `parse` gets trimmed text, and returns `None` if it is invalid.
fn parse_rows<A: FromIterator<Option<T>>, T>(rows: &Rows<'_>, parse: impl Fn(&str) -> Result<Option<T>>) -> Result<A> {
    let parse_row = |row: &Row<'_>| {
        let create_error = || create_invalid_value_error(row.text(0), format_type(row.result_type()));
        parse(trim_control(row.text(0)))?.ok_or_else(create_error).map(Some)
    };
    rows.map(parse_row).collect()
}

fn cast_nested(values: &ArrayRef, target: &DataType) -> Result<ArrayRef> {
    // A slice still has the elements of other rows, which must not fail its cast.
    let indexes = arrow::array::UInt32Array::from_iter_values(0..values.len() as u32);
    let values = arrow::compute::take(values, &indexes, None)?;
    let nulls = values.nulls().cloned();
    Ok(match target {
        DataType::List(element) => {
            let lists = values.as_list::<i32>();
            let elements = cast_array(lists.values(), element.data_type(), false)?;
            Arc::new(ListArray::try_new(element.clone(), lists.offsets().clone(), elements, nulls)?)
        }
        DataType::Map(entry, _) => {
            let maps = values.as_map();
            let entries = cast_array(&(Arc::new(maps.entries().clone()) as ArrayRef), entry.data_type(), false)?;
            Arc::new(MapArray::try_new(
                entry.clone(),
                maps.offsets().clone(),
                entries.as_struct().clone(),
                nulls,
                false,
            )?)
        }
        DataType::Struct(fields) => {
            let members = values.as_struct().columns().iter().zip(fields);
            let members = members.map(|(member, field)| cast_array(member, field.data_type(), false));
            Arc::new(StructArray::try_new(fields.clone(), members.collect::<Result<_>>()?, nulls)?)
        }
        _ => values,
    })
}
