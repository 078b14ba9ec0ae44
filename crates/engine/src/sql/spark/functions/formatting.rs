//! Formats values as Spark's cast to a string does.

use std::fmt::{Display, LowerExp, Write};

use arrow::array::{Array, AsArray};
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, DecimalType, DurationSecondType, Float32Type, Float64Type,
    TimestampMicrosecondType,
};
use arrow::util::display::array_value_to_string;
use cupel_common::schema::MICROS_PER_DAY;
use datafusion::common::Result;

use super::parsing::{MICROS_PER_SECOND, convert_to_date, convert_to_time};
use crate::sql::spark::types::{DAY_INTERVAL, MAX_PRECISION};

/// Java prints a float without an exponent if that would be in this range.
const PLAIN_EXPONENTS: std::ops::Range<i32> = -3..7;

pub fn write_value(output: &mut String, values: &dyn Array, index: usize) -> Result<()> {
    match values.data_type() {
        data_type if data_type.is_null() || values.is_null(index) => output.push_str("null"),
        DataType::Utf8 => output.push_str(values.as_string::<i32>().value(index)),
        DataType::Binary => output.push_str(&String::from_utf8_lossy(values.as_binary::<i32>().value(index))),
        DataType::Float32 => output.push_str(&format_float(values.as_primitive::<Float32Type>().value(index))),
        DataType::Float64 => output.push_str(&format_float(values.as_primitive::<Float64Type>().value(index))),
        &DataType::Decimal128(_, scale) => {
            output.push_str(&format_decimal(values.as_primitive::<Decimal128Type>().value(index), scale));
        }
        DataType::Date32 => {
            write!(output, "{}", convert_to_date(values.as_primitive::<Date32Type>().value(index).into())?)?
        }
        DataType::Timestamp(..) => {
            let text = convert_to_time(values.as_primitive::<TimestampMicrosecondType>().value(index))?.to_string();
            output.push_str(if text.contains('.') { text.trim_end_matches('0') } else { &text });
        }
        &DAY_INTERVAL => {
            let seconds = values.as_primitive::<DurationSecondType>().value(index);
            write!(output, "INTERVAL '{}' DAY", seconds / (MICROS_PER_DAY / MICROS_PER_SECOND))?;
        }
        DataType::List(_) => {
            let elements = values.as_list::<i32>().value(index);
            write_items(output, ['[', ']'], elements.len(), |output, item| write_value(output, &elements, item))?;
        }
        DataType::Map(..) => {
            let entries = values.as_map().value(index);
            write_items(output, ['{', '}'], entries.len(), |output, item| {
                write_value(output, entries.column(0), item)?;
                output.push_str(" -> ");
                write_value(output, entries.column(1), item)
            })?;
        }
        DataType::Struct(fields) => {
            let members = values.as_struct().columns();
            write_items(output, ['{', '}'], fields.len(), |output, item| write_value(output, &members[item], index))?;
        }
        _ => output.push_str(&array_value_to_string(values, index)?),
    }
    Ok(())
}

fn write_items(
    output: &mut String,
    brackets: [char; 2],
    item_count: usize,
    write_item: impl Fn(&mut String, usize) -> Result<()>,
) -> Result<()> {
    output.push(brackets[0]);
    for item in 0..item_count {
        output.push_str(if item == 0 { "" } else { ", " });
        write_item(output, item)?;
    }
    output.push(brackets[1]);
    Ok(())
}

pub fn format_decimal(unscaled: i128, scale: i8) -> String {
    Decimal128Type::format_decimal(unscaled, MAX_PRECISION, scale)
}

/// Formats as `Double.toString` and `Float.toString` of Java 17 do.
pub fn format_float<T: LowerExp + Display + Copy + Into<f64>>(value: T) -> String {
    let mantissa_bits = if size_of::<T>() == size_of::<f32>() { f32::MANTISSA_DIGITS } else { f64::MANTISSA_DIGITS };
    let scientific = match round_large_integer(value.into(), mantissa_bits) {
        Some(integer) => format!("{integer:e}"),
        None => format!("{value:e}"),
    };
    let Some((mantissa, exponent)) = scientific.split_once('e') else { return scientific.replace("inf", "Infinity") };
    let add_fraction = |text: &str| if text.contains('.') { text.to_owned() } else { format!("{text}.0") };
    if exponent.parse().is_ok_and(|exponent| PLAIN_EXPONENTS.contains(&exponent)) {
        return add_fraction(&value.to_string());
    }
    format!("{}E{exponent}", add_fraction(mantissa))
}

/// For a `value` that fits 63 bits but not its mantissa, Java prints more digits than the shortest text has. Returns
/// the integer that has those digits.
fn round_large_integer(value: f64, mantissa_bits: u32) -> Option<i128> {
    let magnitude = value.abs() as u64;
    let exponent = magnitude.checked_ilog2().filter(|exponent| (mantissa_bits..63).contains(exponent))?;
    let unit = 10_u64.pow((1_u64 << (exponent - mantissa_bits).saturating_sub(1)).ilog10());
    Some(i128::from((magnitude + unit / 2) / unit * unit) * value.signum() as i128)
}
