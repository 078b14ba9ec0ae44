//! DataFusion's `date_trunc`, `date_bin` and `to_char`, extended to the years 1 to 9999.

use std::sync::Arc;

use arrow::array::timezone::Tz;
use arrow::array::{ArrayRef, AsArray, TimestampMicrosecondArray};
use arrow::compute::DatePart;
use arrow::datatypes::TimeUnit::{Microsecond, Nanosecond};
use arrow::datatypes::{DataType, Field, FieldRef, TimestampMicrosecondType};
use chrono::{DateTime, Datelike, Days, Months, NaiveDate, NaiveDateTime, Offset, TimeZone, Timelike};
use cupel_common::schema::{MICROS_PER_DAY, UTC};
use datafusion::common::{Result, ScalarValue, exec_datafusion_err};
use datafusion::functions::datetime::{date_bin, date_trunc, to_char};
use datafusion::logical_expr::preimage::PreimageResult;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::sort_properties::{ExprProperties, SortProperties};
use datafusion::logical_expr::type_coercion::functions::fields_with_udf;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use super::kernel::wrap_result;

pub fn create_functions() -> [Arc<ScalarUDF>; 3] {
    [date_bin(), date_trunc(), to_char()].map(|builtin| {
        let signature = Signature::user_defined(Volatility::Immutable);
        Arc::new(MicrosecondFunction { builtin, signature }.into())
    })
}

/// A built-in function whose arguments are coerced to microseconds where it would coerce them to nanoseconds.
#[derive(Debug, PartialEq, Eq, Hash)]
struct MicrosecondFunction {
    builtin: Arc<ScalarUDF>,
    signature: Signature,
}

impl ScalarUDFImpl for MicrosecondFunction {
    fn name(&self) -> &str {
        self.builtin.name()
    }

    fn aliases(&self) -> &[String] {
        self.builtin.aliases()
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, argument_types: &[DataType]) -> Result<Vec<DataType>> {
        let create_field = |data_type: &DataType| Arc::new(Field::new("", data_type.clone(), true));
        let fields = Vec::from_iter(argument_types.iter().map(create_field));
        let coerced_fields = fields_with_udf(&fields, &*self.builtin)?;
        let choose_type = |(original, coerced): (&DataType, FieldRef)| match (original, coerced.data_type()) {
            (DataType::Timestamp(Nanosecond, _), DataType::Timestamp(..)) => original.clone(),
            (DataType::Timestamp(_, time_zone), _) | (_, DataType::Timestamp(_, time_zone)) => {
                DataType::Timestamp(Microsecond, time_zone.clone())
            }
            (_, coerced_type) => coerced_type.clone(),
        };
        Ok(argument_types.iter().zip(coerced_fields).map(choose_type).collect())
    }

    fn return_type(&self, argument_types: &[DataType]) -> Result<DataType> {
        self.builtin.return_type(argument_types)
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> Result<FieldRef> {
        self.builtin.return_field_from_args(arguments)
    }

    fn invoke_with_args(&self, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        match (self.name(), &mut call.args[..]) {
            ("date_bin", [ColumnarValue::Scalar(stride), _, ColumnarValue::Scalar(origin)]) => {
                if let ScalarValue::TimestampMicrosecond(Some(microseconds), time_zone) = origin {
                    let nanoseconds = move_origin(*microseconds, stride)
                        .ok_or_else(|| exec_datafusion_err!("the origin or stride of date_bin is out of range"))?;
                    *origin = ScalarValue::TimestampNanosecond(Some(nanoseconds), time_zone.clone());
                }
            }
            ("date_trunc", _) => {
                let arguments = call.args.clone();
                return self.builtin.inner().invoke_with_args(call).or_else(|error| {
                    let truncated = truncate_timestamps(&arguments).ok_or(error)?;
                    wrap_result(truncated, &arguments)
                });
            }
            _ => {}
        }
        self.builtin.inner().invoke_with_args(call)
    }

    fn preimage(&self, arguments: &[Expr], literal: &Expr, context: &SimplifyContext) -> Result<PreimageResult> {
        self.builtin.preimage(arguments, literal, context)
    }

    fn output_ordering(&self, inputs: &[ExprProperties]) -> Result<SortProperties> {
        self.builtin.output_ordering(inputs)
    }
}

/// Returns an origin in nanoseconds that gives the same bins as `origin`, which is in microseconds.
fn move_origin(origin: i64, stride: &ScalarValue) -> Option<i64> {
    if let Some(nanoseconds) = origin.checked_mul(1000) {
        return Some(nanoseconds);
    }
    let ScalarValue::IntervalMonthDayNano(Some(stride)) = stride else { return None };
    if stride.months == 0 {
        let length = i128::from(stride.days) * i128::from(MICROS_PER_DAY) * 1000 + i128::from(stride.nanoseconds);
        return (i128::from(origin) * 1000).checked_rem_euclid(length)?.try_into().ok();
    }
    // A move by a multiple of `stride.months` years is a whole number of strides, and keeps the month and the day.
    let origin = DateTime::from_timestamp_micros(origin)?;
    let mut years = (1678..2262).filter(|year| (year - origin.year()) % stride.months == 0);
    years.find_map(|year| origin.with_year(year))?.timestamp_nanos_opt()
}

/// Computes `date_trunc` for the timestamps that nanoseconds can't hold. Returns `None` for invalid arguments.
fn truncate_timestamps(arguments: &[ColumnarValue]) -> Option<ArrayRef> {
    let [ColumnarValue::Scalar(granularity), values] = arguments else { return None };
    let granularity: DatePart = granularity.try_as_str()??.to_lowercase().parse().ok()?;
    let values = values.to_array(1).ok()?;
    let timestamps = values.as_primitive_opt::<TimestampMicrosecondType>()?;
    let time_zone: Tz = timestamps.timezone().unwrap_or(UTC).parse().ok()?;
    let truncate = |microseconds: i64| {
        let utc_time = DateTime::from_timestamp_micros(microseconds)?.naive_utc();
        let offset = time_zone.offset_from_utc_datetime(&utc_time).fix();
        let local_time = truncate_local_time(utc_time.checked_add_offset(offset)?, granularity)?;
        let candidates = time_zone.from_local_datetime(&local_time).map(|time| time.timestamp_micros());
        // The local time is repeated when clocks go back, and is skipped when they go forward.
        let repeated = candidates.latest().filter(|&time| time <= microseconds && granularity == DatePart::Hour);
        repeated.or(candidates.earliest()).or_else(|| {
            let earlier_offset = time_zone.offset_from_utc_datetime(&local_time.checked_sub_days(Days::new(1))?).fix();
            Some(local_time.checked_sub_offset(earlier_offset)?.and_utc().timestamp_micros())
        })
    };
    let truncated: TimestampMicrosecondArray = timestamps.try_unary(|value| truncate(value).ok_or(())).ok()?;
    Some(Arc::new(truncated.with_timezone_opt(timestamps.timezone())))
}

fn truncate_local_time(time: NaiveDateTime, granularity: DatePart) -> Option<NaiveDateTime> {
    let date = time.date();
    let first_day = match granularity {
        DatePart::Hour => return date.and_hms_opt(time.hour(), 0, 0),
        DatePart::Day => date,
        DatePart::Week => date.checked_sub_days(Days::new(date.weekday().num_days_from_monday().into()))?,
        DatePart::Month => date.with_day(1)?,
        DatePart::Quarter => date.with_day(1)?.checked_sub_months(Months::new(date.month0() % 3))?,
        DatePart::Year => NaiveDate::from_yo_opt(date.year(), 1)?,
        _ => return None,
    };
    first_day.and_hms_opt(0, 0, 0)
}
