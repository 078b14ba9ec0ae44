//! Reads number and interval literals.

use arrow::datatypes::DataType;
use cupel_common::schema::MICROS_PER_DAY;
use datafusion::common::{Result, ScalarValue, plan_datafusion_err};

use super::value::Value;
use crate::sql::spark::errors::create_unsupported_error;
use crate::sql::spark::functions::{MICROS_PER_SECOND, get_unit_micros, get_unit_months, parse_decimal};
use crate::sql::spark::types::MAX_PRECISION;

pub fn read_number(text: &str) -> Result<Value> {
    let create_error = || plan_datafusion_err!("the number {text} is invalid, or out of range for its type");
    let uppercase_text = text.to_uppercase();
    let number = uppercase_text.trim_end_matches(char::is_alphabetic);
    let literal = Value::literal(number);
    let data_type = match &uppercase_text[number.len()..] {
        "Y" => DataType::Int8,
        "S" => DataType::Int16,
        "" if number.parse::<i32>().is_ok() => DataType::Int32,
        "" | "L" if number.parse::<i64>().is_ok() => DataType::Int64,
        "F" if number.parse().is_ok_and(f32::is_finite) => DataType::Float32,
        "" | "BD" if !number.contains('E') => {
            let scale = number.split_once('.').map_or(0, |(_, fraction)| fraction.len());
            let precision = number.replace(['-', '.'], "").trim_start_matches('0').len().max(scale).max(1);
            let precision = u8::try_from(precision).ok().filter(|&precision| precision <= MAX_PRECISION);
            DataType::Decimal128(precision.ok_or_else(create_error)?, scale as i8)
        }
        "" | "D" if number.parse().is_ok_and(f64::is_finite) => DataType::Float64,
        _ => return Err(create_error()),
    };
    literal.cast(&data_type).map_err(|_| create_error())
}

/// Reads quantities with their units, as in `1 day 2 hours`.
pub fn read_interval(text: &str) -> Result<Value> {
    parse_interval(&text.to_lowercase()).map(Value::literal).ok_or_else(|| {
        let advice = "write years and months, or weeks and smaller units, as in INTERVAL 1 DAY 2 HOURS";
        create_unsupported_error(format!("INTERVAL '{text}'"), advice)
    })
}

fn parse_interval(text: &str) -> Option<ScalarValue> {
    let words = Vec::from_iter(text.split_whitespace());
    let (parts @ [_, ..], []) = words.as_chunks::<2>() else { return None };
    let mut months: Option<i64> = None;
    let mut micros: Option<i64> = None;
    let mut has_time = false;
    for [quantity, unit] in parts {
        let unit = unit.strip_suffix('s').unwrap_or(unit);
        if let Some(unit_months) = get_unit_months(unit) {
            months = Some(quantity.parse::<i64>().ok()?.checked_mul(unit_months)?.checked_add(months.unwrap_or(0))?);
            continue;
        }
        let unit_micros = get_unit_micros(unit)?;
        let part_micros = match unit {
            "second" => i64::try_from(parse_decimal(quantity, 6)?).ok()?,
            _ => quantity.parse::<i64>().ok()?.checked_mul(unit_micros)?,
        };
        micros = Some(part_micros.checked_add(micros.unwrap_or(0))?);
        has_time |= unit_micros < MICROS_PER_DAY;
    }
    match (months, micros) {
        (Some(months), None) => Some(ScalarValue::IntervalYearMonth(Some(months.try_into().ok()?))),
        (None, Some(micros)) if has_time => Some(ScalarValue::DurationMicrosecond(Some(micros))),
        (None, Some(micros)) => Some(ScalarValue::DurationSecond(Some(micros / MICROS_PER_SECOND))),
        _ => None,
    }
}
