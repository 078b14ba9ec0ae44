//! The operators `<<` and `>>`. Arrow's take the count modulo the type's width, and its `<<` discards high bits.

use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, AsArray, PrimitiveArray, downcast_integer};
use arrow::compute::{cast, try_binary};
use arrow::datatypes::{ArrowPrimitiveType, DataType};
use arrow::error::ArrowError;
use datafusion::common::{Result, exec_err};
use datafusion::logical_expr::ScalarUDF;

use super::kernel::KernelFunction;

/// `checked_shift_left(value, count)` fails if `count` or the result is out of range for the type of `value`.
pub static SHIFT_LEFT: LazyLock<Arc<ScalarUDF>> = LazyLock::new(|| {
    KernelFunction::create_null_preserving("checked_shift_left", Some(2), |types| types[0].clone(), shift::<true>)
});

/// `checked_shift_right(value, count)` fails if `count` is out of range for the type of `value`.
pub static SHIFT_RIGHT: LazyLock<Arc<ScalarUDF>> = LazyLock::new(|| {
    KernelFunction::create_null_preserving("checked_shift_right", Some(2), |types| types[0].clone(), shift::<false>)
});

fn shift<const IS_LEFT: bool>(arguments: &[ArrayRef], data_type: &DataType) -> Result<ArrayRef> {
    macro_rules! shift_as {
        ($integer_type:ty) => {
            shift_integers::<$integer_type, IS_LEFT>(&arguments[0], &cast(&arguments[1], data_type)?)
        };
    }
    downcast_integer! {
        data_type => (shift_as),
        _ => exec_err!("a shift takes integers, but its operand is {data_type}"),
    }
}

fn shift_integers<T, const IS_LEFT: bool>(values: &ArrayRef, counts: &ArrayRef) -> Result<ArrayRef>
where
    T: ArrowPrimitiveType<Native: Into<i128> + TryFrom<i128>>,
{
    let max_count = size_of::<T::Native>() as i128 * 8 - 1;
    let operator = if IS_LEFT { "<<" } else { ">>" };
    let shift_value = |value: T::Native, count: T::Native| {
        let value: i128 = value.into();
        let count: i128 = count.into();
        if !(0..=max_count).contains(&count) {
            let message = format!("the count of {value} {operator} {count} must be from 0 to {max_count}");
            return Err(ArrowError::ComputeError(message));
        }
        // A value has at most 64 bits and `count` is at most 63, so 128 bits hold the result.
        let shifted = if IS_LEFT { value << count } else { value >> count };
        T::Native::try_from(shifted).map_err(|_| {
            let data_type = T::DATA_TYPE;
            ArrowError::ArithmeticOverflow(format!("{value} {operator} {count} is out of range for {data_type}"))
        })
    };
    let shifted: PrimitiveArray<T> = try_binary(values.as_primitive::<T>(), counts.as_primitive::<T>(), shift_value)?;
    Ok(Arc::new(shifted))
}
