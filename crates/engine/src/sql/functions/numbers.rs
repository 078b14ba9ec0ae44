//! Numeric functions that the analyzer calls where a value could be out of range, rounded or misordered.

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, PrimitiveArray};
use arrow::compute::cast_with_options;
use arrow::datatypes::{ArrowPrimitiveType, DataType, Decimal128Type, Decimal256Type, Float32Type, Float64Type};
use arrow::error::ArrowError;
use datafusion::common::{DataFusionError, Result, exec_err};
use datafusion::logical_expr::ScalarUDF;

use super::kernel::{KernelFunction, STRICT};
use crate::sql::literals::is_rounded;

/// `check_precision(value)` returns a decimal, and fails if it has more digits than its type declares.
pub static CHECK_PRECISION: LazyLock<Arc<ScalarUDF>> = LazyLock::new(|| {
    KernelFunction::create_null_preserving("check_precision", Some(1), |types| types[0].clone(), cast_checked)
});

/// `checked_cast(value, typed_null)` casts to the type of `typed_null`, and fails if the value doesn't fit.
pub static CHECKED_CAST: LazyLock<Arc<ScalarUDF>> =
    LazyLock::new(|| KernelFunction::create("checked_cast", Some(2), |types| types[1].clone(), cast_checked));

/// `decimal_to_double(value)` returns the double whose shortest text is `value`, and fails if there is none.
pub static DECIMAL_TO_DOUBLE: LazyLock<Arc<ScalarUDF>> = LazyLock::new(|| {
    KernelFunction::create_null_preserving("decimal_to_double", Some(1), |_| DataType::Float64, convert_decimals)
});

/// `normalize_nan(value)` returns a float, with each NaN replaced by the positive quiet NaN.
pub static NORMALIZE_NAN: LazyLock<Arc<ScalarUDF>> = LazyLock::new(|| {
    KernelFunction::create_null_preserving("normalize_nan", Some(1), |types| types[0].clone(), normalize_nans)
});

fn cast_checked(arguments: &[ArrayRef], target_type: &DataType) -> Result<ArrayRef> {
    let overflow_error = |_| {
        let message = format!("the result is out of range for the type {target_type}");
        DataFusionError::from(ArrowError::ArithmeticOverflow(message))
    };
    let result = cast_with_options(&arguments[0], target_type, &STRICT).map_err(overflow_error)?;
    validate_precision(&result).map_err(overflow_error)?;
    Ok(result)
}

fn validate_precision(values: &dyn Array) -> Result<(), ArrowError> {
    match *values.data_type() {
        DataType::Decimal128(precision, _) => {
            values.as_primitive::<Decimal128Type>().validate_decimal_precision(precision)
        }
        DataType::Decimal256(precision, _) => {
            values.as_primitive::<Decimal256Type>().validate_decimal_precision(precision)
        }
        _ => Ok(()),
    }
}

fn convert_decimals(arguments: &[ArrayRef], _: &DataType) -> Result<ArrayRef> {
    let convert_text = |text: &str| match text.parse::<f64>() {
        Ok(double) if text.len() <= f64::DIGITS as usize || !is_rounded(text, double) => Ok(double),
        _ => exec_err!(
            "the decimal {text} would be rounded in a result that also holds doubles; cast the decimal to DOUBLE, \
             or the double to DECIMAL"
        ),
    };
    let texts = cast_with_options(&arguments[0], &DataType::Utf8, &STRICT)?;
    let doubles: Float64Array =
        texts.as_string::<i32>().iter().map(|text| text.map(convert_text).transpose()).collect::<Result<_>>()?;
    Ok(Arc::new(doubles))
}

fn normalize_nans(arguments: &[ArrayRef], _: &DataType) -> Result<ArrayRef> {
    Ok(normalize_float_array(&arguments[0]))
}

/// Replaces each NaN with the positive quiet NaN. An array of any other type than float is returned as it is.
pub fn normalize_float_array(values: &ArrayRef) -> ArrayRef {
    match values.data_type() {
        DataType::Float32 => replace_nans::<Float32Type>(values, f32::is_nan, f32::NAN.abs()),
        DataType::Float64 => replace_nans::<Float64Type>(values, f64::is_nan, f64::NAN.abs()),
        _ => values.clone(),
    }
}

/// Copies `values` only if it contains a NaN.
fn replace_nans<T: ArrowPrimitiveType>(
    values: &ArrayRef,
    is_nan: impl Fn(T::Native) -> bool,
    replacement: T::Native,
) -> ArrayRef {
    let floats = values.as_primitive::<T>();
    if !floats.values().iter().any(|&value| is_nan(value)) {
        return values.clone();
    }
    let replaced: PrimitiveArray<T> = floats.unary(|value| if is_nan(value) { replacement } else { value });
    Arc::new(replaced)
}
