//! Conversions of intervals that don't pass through 64-bit nanoseconds, which hold only 292 years.

use std::sync::{Arc, LazyLock};

use arrow::array::{
    ArrayRef, AsArray, Decimal128Array, Decimal256Array, DurationMicrosecondArray, IntervalMonthDayNanoArray,
};
use arrow::compute::cast_with_options;
use arrow::datatypes::{
    DECIMAL128_MAX_PRECISION, DECIMAL256_MAX_PRECISION, DataType, Decimal256Type, Int32Type, IntervalMonthDayNano,
    IntervalMonthDayNanoType, IntervalUnit, TimeUnit, i256,
};
use arrow::error::ArrowError;
use cupel_common::schema::MICROS_PER_DAY;
use datafusion::common::{Result, exec_err};
use datafusion::logical_expr::ScalarUDF;

use super::kernel::{KernelFunction, STRICT};

const INTERVAL: DataType = DataType::Interval(IntervalUnit::MonthDayNano);
const LENGTH: DataType = DataType::Decimal128(DECIMAL128_MAX_PRECISION, 0);
const SORT_KEY: DataType = DataType::Decimal256(DECIMAL256_MAX_PRECISION, 0);
const NANOS_PER_DAY: i128 = MICROS_PER_DAY as i128 * 1000;
/// As in PostgreSQL, and in DataFusion's `date_part('epoch', interval)`.
const DAYS_PER_MONTH: i128 = 30;

/// `days_to_interval(day_count)` takes an integer.
pub static DAYS_TO_INTERVAL: LazyLock<Arc<ScalarUDF>> =
    LazyLock::new(|| KernelFunction::create("days_to_interval", Some(1), |_| INTERVAL, convert_days));

/// `interval_to_duration(interval)` returns the interval's length in microseconds.
pub static INTERVAL_TO_DURATION: LazyLock<Arc<ScalarUDF>> = LazyLock::new(|| {
    let get_return_type = |_: &[DataType]| DataType::Duration(TimeUnit::Microsecond);
    KernelFunction::create("interval_to_duration", Some(1), get_return_type, convert_intervals)
});

/// `interval_length(interval)` returns the interval's length in nanoseconds, as a decimal.
pub static INTERVAL_LENGTH: LazyLock<Arc<ScalarUDF>> =
    LazyLock::new(|| KernelFunction::create_null_preserving("interval_length", Some(1), |_| LENGTH, compute_lengths));

/// `encode_interval(interval)` returns a key with the interval's length in its high 128 bits, and the interval's fields
/// in its low 128 bits.
pub static ENCODE_INTERVAL: LazyLock<Arc<ScalarUDF>> =
    LazyLock::new(|| KernelFunction::create_null_preserving("encode_interval", Some(1), |_| SORT_KEY, encode_keys));

/// `decode_interval(key)` is the inverse of `encode_interval`.
pub static DECODE_INTERVAL: LazyLock<Arc<ScalarUDF>> =
    LazyLock::new(|| KernelFunction::create_null_preserving("decode_interval", Some(1), |_| INTERVAL, decode_keys));

fn convert_days(arguments: &[ArrayRef], _: &DataType) -> Result<ArrayRef> {
    let day_counts = cast_with_options(&arguments[0], &DataType::Int32, &STRICT)?;
    let intervals: IntervalMonthDayNanoArray =
        day_counts.as_primitive::<Int32Type>().unary(|day_count| IntervalMonthDayNano::new(0, day_count, 0));
    Ok(Arc::new(intervals))
}

fn convert_intervals(arguments: &[ArrayRef], _: &DataType) -> Result<ArrayRef> {
    let intervals = cast_with_options(&arguments[0], &INTERVAL, &STRICT)?;
    let count_microseconds = |interval: IntervalMonthDayNano| {
        let day_count = count_days(interval);
        let microseconds = day_count * i128::from(MICROS_PER_DAY) + i128::from(interval.nanoseconds / 1000);
        i64::try_from(microseconds).map_err(|_| {
            ArrowError::ArithmeticOverflow(format!("an interval of {day_count} days is out of range for a duration"))
        })
    };
    let durations: DurationMicrosecondArray =
        intervals.as_primitive::<IntervalMonthDayNanoType>().try_unary(count_microseconds)?;
    Ok(Arc::new(durations))
}

fn count_days(interval: IntervalMonthDayNano) -> i128 {
    i128::from(interval.months) * DAYS_PER_MONTH + i128::from(interval.days)
}

fn count_nanoseconds(interval: IntervalMonthDayNano) -> i128 {
    count_days(interval) * NANOS_PER_DAY + i128::from(interval.nanoseconds)
}

fn compute_lengths(arguments: &[ArrayRef], _: &DataType) -> Result<ArrayRef> {
    let intervals = cast_with_options(&arguments[0], &INTERVAL, &STRICT)?;
    let lengths: Decimal128Array = intervals.as_primitive::<IntervalMonthDayNanoType>().unary(count_nanoseconds);
    Ok(Arc::new(lengths.with_data_type(LENGTH)))
}

fn encode_keys(arguments: &[ArrayRef], _: &DataType) -> Result<ArrayRef> {
    let intervals = cast_with_options(&arguments[0], &INTERVAL, &STRICT)?;
    let keys: Decimal256Array = intervals.as_primitive::<IntervalMonthDayNanoType>().unary(|interval| {
        let fields = u128::from(interval.months.cast_unsigned()) << 96
            | u128::from(interval.days.cast_unsigned()) << 64
            | u128::from(interval.nanoseconds.cast_unsigned());
        i256::from_parts(fields, count_nanoseconds(interval))
    });
    Ok(Arc::new(keys.with_data_type(SORT_KEY)))
}

fn decode_keys(arguments: &[ArrayRef], _: &DataType) -> Result<ArrayRef> {
    let Some(keys) = arguments[0].as_primitive_opt::<Decimal256Type>() else {
        return exec_err!("decode_interval takes {SORT_KEY}, but its argument is {}", arguments[0].data_type());
    };
    let intervals: IntervalMonthDayNanoArray = keys.unary(|key| {
        let (fields, _) = key.to_parts();
        IntervalMonthDayNano::new((fields >> 96) as i32, (fields >> 64) as i32, fields as i64)
    });
    Ok(Arc::new(intervals))
}
