//! Spark's arithmetic operators and rounding functions, with their result types.

use arrow::datatypes::DataType;
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::{Expr, Operator, binary_expr};

use super::value::{Value, narrow_integer_literals, unify_values};
use crate::sql::spark::errors::create_unsupported_error;
use crate::sql::spark::types::{
    DAY_INTERVAL, MAX_PRECISION, MONTH_INTERVAL, TIME_INTERVAL, create_timestamp_type, format_type, get_decimal_size,
    is_datetime, is_interval,
};

/// Spark keeps at least this scale when it rounds a result to 38 digits.
const MIN_ADJUSTED_SCALE: u8 = 6;

/// `name` is `add`, `subtract`, `multiply`, `divide`, `mod`, `pmod` or `div`, or one of them after `try_`.
pub fn plan_arithmetic(name: &str, left: Value, right: Value) -> Result<Value> {
    if left.data_type.is_temporal() || right.data_type.is_temporal() {
        return plan_temporal_arithmetic(name, left, right);
    }
    let operation = name.trim_start_matches("try_");
    let mut operands = Vec::from(narrow_integer_literals(left, right)?);
    let sizes = get_decimal_size(&operands[0].data_type).zip(get_decimal_size(&operands[1].data_type));
    if let Some((left_size, right_size)) = sizes {
        if operation == "div" {
            return Value::call_kernel("exact div", operands, DataType::Int64);
        }
        if operands.iter().any(|operand| operand.data_type.is_decimal()) {
            let result_type = compute_decimal_type(operation, left_size, right_size);
            return Value::call_kernel(&format!("exact {name}"), operands, result_type);
        }
    }
    let has_number = operands.iter().any(|operand| !operand.data_type.is_string());
    let mut data_type;
    (operands, data_type) = unify_values(operands)?;
    if !has_number || !(data_type.is_numeric() || data_type.is_null()) || operation == "div" {
        return plan_err!("`{name}` doesn't take {}; cast its operands to numbers", format_type(&data_type));
    }
    if data_type.is_decimal() {
        return plan_arithmetic(name, operands.remove(0), operands.remove(0));
    }
    if operation == "divide" || data_type.is_null() {
        data_type = DataType::Float64;
        operands = operands.into_iter().map(|operand| operand.cast(&data_type)).collect::<Result<_>>()?;
    }
    let operator = match name {
        "add" => Operator::Plus,
        "subtract" => Operator::Minus,
        "multiply" => Operator::Multiply,
        _ if data_type.is_integer() => return Value::call_kernel(&format!("exact {name}"), operands, data_type),
        _ => return Value::call_kernel(&format!("float {name}"), operands, data_type),
    };
    Ok(Value::new(binary_expr(operands.remove(0).expression, operator, operands.remove(0).expression), data_type))
}

/// Each size is a precision and a scale.
fn compute_decimal_type(operation: &str, left_size: (u8, u8), right_size: (u8, u8)) -> DataType {
    let (left_precision, left_scale) = left_size;
    let (right_precision, right_scale) = right_size;
    let left_digits = left_precision - left_scale;
    let right_digits = right_precision - right_scale;
    let (integer_digits, exact_scale) = match operation {
        "add" | "subtract" => (left_digits.max(right_digits) + 1, left_scale.max(right_scale)),
        "multiply" => (left_digits + right_digits + 1, left_scale + right_scale),
        "divide" => (left_digits + right_scale, MIN_ADJUSTED_SCALE.max(left_scale + right_precision + 1)),
        _ => (left_digits.min(right_digits), left_scale.max(right_scale)),
    };
    let scale = exact_scale.min(MAX_PRECISION.saturating_sub(integer_digits).max(MIN_ADJUSTED_SCALE));
    DataType::Decimal128((integer_digits + scale).min(MAX_PRECISION), scale as i8)
}

fn plan_temporal_arithmetic(name: &str, left: Value, right: Value) -> Result<Value> {
    let left_type = left.data_type.clone();
    let right_type = right.data_type.clone();
    let is_day_count = |data_type| matches!(data_type, &(DataType::Int8 | DataType::Int16 | DataType::Int32));
    match name {
        "add" if is_datetime(&right_type) && !is_datetime(&left_type) => plan_temporal_arithmetic(name, right, left),
        "multiply" if left_type.is_integer() => plan_temporal_arithmetic(name, right, left),
        "multiply" if is_interval(&left_type) && right_type.is_integer() => {
            let result_type = if left_type == MONTH_INTERVAL { MONTH_INTERVAL } else { TIME_INTERVAL };
            Value::call_kernel("exact multiply", [left.cast(&result_type)?, right], result_type)
        }
        "add" | "subtract" if left_type == DataType::Date32 && is_day_count(&right_type) => {
            Value::call_kernel(&format!("exact {name}"), [left, right], DataType::Date32)
        }
        "add" | "subtract" if is_datetime(&left_type) && is_interval(&right_type) => {
            let gains_time = left_type == DataType::Date32 && right_type == TIME_INTERVAL;
            let result_type = if gains_time { create_timestamp_type() } else { left_type };
            let interval = if name == "add" { right } else { plan_negation(right)? };
            Value::call_kernel("add interval", [left.cast(&result_type)?, interval], result_type)
        }
        "subtract" if left_type == DataType::Date32 && right_type == DataType::Date32 => {
            Value::call_kernel("subtract dates", [left, right], DAY_INTERVAL)
        }
        "subtract" if is_datetime(&left_type) && is_datetime(&right_type) => {
            Value::call_kernel("exact subtract", unify_values(vec![left, right])?.0, TIME_INTERVAL)
        }
        "add" | "subtract" if is_interval(&left_type) && is_interval(&right_type) => {
            let (operands, result_type) = unify_values(vec![left, right])?;
            Value::call_kernel(&format!("exact {name}"), operands, result_type)
        }
        _ => {
            let construct = format!("`{name}` of {} and {}", format_type(&left_type), format_type(&right_type));
            Err(create_unsupported_error(construct, "use date_add, timestampadd or timestampdiff"))
        }
    }
}

pub fn plan_negation(operand: Value) -> Result<Value> {
    let data_type = operand.data_type.clone();
    if is_interval(&data_type) {
        return Value::call_kernel("exact subtract", [Value::literal(0), operand], data_type);
    }
    let number = require_number("negative", operand)?;
    Ok(Value::new(Expr::Negative(Box::new(number.expression)), number.data_type))
}

/// Returns `value` as a number. A string or a null becomes a double.
pub fn require_number(function_name: &str, value: Value) -> Result<Value> {
    match &value.data_type {
        DataType::Utf8 | DataType::Null => value.cast(&DataType::Float64),
        data_type if data_type.is_numeric() => Ok(value),
        data_type => plan_err!("`{function_name}` takes a number, not {}", format_type(data_type)),
    }
}

/// `name` is `round`, `bround`, `ceil` or `floor`.
pub fn plan_rounding(name: &str, number: Value, scale: Option<Value>) -> Result<Value> {
    let mut number = require_number(name, number)?;
    let is_directed = matches!(name, "ceil" | "floor");
    let target_scale = match &scale {
        None => 0,
        Some(scale) => scale.get_integer_literal().and_then(|scale| i8::try_from(scale).ok()).ok_or_else(|| {
            create_unsupported_error(format!("this scale of `{name}`"), "write an integer literal from -128 to 127")
        })?,
    };
    if is_directed && scale.is_some() {
        let (precision, scale) = get_decimal_size(&number.data_type).unwrap_or(match number.data_type {
            DataType::Float32 => (14, 7),
            _ => (30, 15),
        });
        number = number.cast(&DataType::Decimal128(precision, scale as i8))?;
    }
    let result_type = match number.data_type {
        DataType::Decimal128(precision, 0) if is_directed && scale.is_none() => DataType::Decimal128(precision, 0),
        DataType::Decimal128(precision, scale) => {
            let integer_digits = (precision - scale as u8 + 1).max(target_scale.min(0).unsigned_abs() + 1);
            let scale = target_scale.clamp(0, scale);
            DataType::Decimal128((integer_digits + scale as u8).min(MAX_PRECISION), scale)
        }
        _ if is_directed => DataType::Int64,
        _ => number.data_type.clone(),
    };
    let family = if number.data_type.is_floating() { "float" } else { "exact" };
    Value::call_kernel(&format!("{family} {name}"), [number, Value::literal(target_scale)], result_type)
}
