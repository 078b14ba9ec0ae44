//! Coercion of dates, timestamps and intervals.
//!
//! DataFusion prefers nanoseconds, which span only the years 1677 to 2262. Here a timestamp has microseconds, as in a
//! Delta table, unless the SQL asks for another unit.

use std::sync::Arc;

use arrow::array::timezone::Tz;
use arrow::datatypes::TimeUnit::{Microsecond, Millisecond, Nanosecond, Second};
use arrow::datatypes::{DataType, Field, FieldRef};
use chrono::format::StrftimeItems;
use cupel_common::schema::UTC;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, Result, ScalarValue, plan_err};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawScalarExpr, TypePlanner};
use datafusion::logical_expr::{Expr, ExprSchemable};
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::ast::TimezoneInfo;

use super::functions::intervals::{DAYS_TO_INTERVAL, INTERVAL_TO_DURATION};
use super::idioms::SPARK_ADVICE;
use super::operands::{Role, cast_operand, get_returned_arguments, get_types};

/// Applies what can't wait for the analyzer, since the SQL planner would already choose a type or fail.
#[derive(Debug)]
pub struct TemporalPlanner;

impl TypePlanner for TemporalPlanner {
    fn plan_type_field(&self, sql_type: &ast::DataType) -> Result<Option<FieldRef>> {
        let time_zone = match sql_type {
            ast::DataType::Timestamp(None, TimezoneInfo::Tz | TimezoneInfo::WithTimeZone) => Some(UTC.into()),
            ast::DataType::Timestamp(None, _) | ast::DataType::TimestampNtz(None) => None,
            _ => return Ok(None),
        };
        Ok(Some(Arc::new(Field::new("", DataType::Timestamp(Microsecond, time_zone), true))))
    }
}

impl ExprPlanner for TemporalPlanner {
    fn plan_scalar(&self, mut call: RawScalarExpr, schema: &DFSchema) -> Result<PlannerResult<RawScalarExpr>> {
        let mut operands = get_returned_arguments(call.func.name(), &mut call.args);
        if let Some(types) = get_types(&operands, schema) {
            unify_points_in_time(&mut operands, &types);
        }
        Ok(PlannerResult::Original(call))
    }
}

/// Casts a call of `now()` to microseconds.
pub fn cast_now(call: &mut Expr) {
    cast_operand(call, DataType::Timestamp(Microsecond, Some(UTC.into())));
}

/// Replaces `AT TIME ZONE` on a string or a date with the cast that it stands for, but to microseconds.
pub fn cast_at_time_zone(call: &mut Expr, schema: &DFSchema) {
    if let Ok(DataType::Timestamp(Nanosecond, time_zone @ Some(_))) = call.get_type(schema)
        && let Expr::ScalarFunction(function) = call
        && let [_, value] = &mut function.args[..]
        && value.get_type(schema).is_ok_and(|data_type| data_type.is_string() || data_type == DataType::Date32)
    {
        *call = std::mem::take(value);
        cast_operand(call, DataType::Timestamp(Microsecond, time_zone));
    }
}

pub fn unify_types(operands: &mut [&mut Expr], types: &[DataType], role: Role) {
    let is_span = |data_type: &DataType| matches!(data_type, DataType::Duration(_) | DataType::Interval(_));
    if types.iter().all(|data_type| is_span(data_type) || data_type.is_null()) {
        unify_spans(operands, types, role);
    } else {
        unify_points_in_time(operands, types);
    }
}

/// Casts dates and strings to the type of a timestamp among `operands`, or else strings to dates.
fn unify_points_in_time(operands: &mut [&mut Expr], types: &[DataType]) {
    let mut has_timestamp = false;
    let mut time_zone = None;
    for data_type in types {
        if let DataType::Timestamp(_, operand_time_zone) = data_type {
            has_timestamp = true;
            time_zone = time_zone.or_else(|| operand_time_zone.clone());
        }
    }
    let has_nanoseconds = types.iter().any(|data_type| matches!(data_type, DataType::Timestamp(Nanosecond, _)));
    let unit = if has_nanoseconds { Nanosecond } else { Microsecond };
    for (operand, data_type) in operands.iter_mut().zip(types) {
        if has_timestamp && data_type.is_string() {
            cast_operand(operand, DataType::Timestamp(unit, time_zone.clone()));
        } else if has_timestamp && matches!(data_type, DataType::Date32 | DataType::Date64) {
            cast_operand(operand, DataType::Timestamp(unit, time_zone.as_ref().map(|_| UTC.into())));
        } else if data_type.is_string() && types.contains(&DataType::Date32) {
            cast_operand(operand, DataType::Date32);
        }
    }
}

/// Arrow compares intervals field by field, so that 48 hours are less than 1 day. Durations compare by length.
fn unify_spans(operands: &mut [&mut Expr], types: &[DataType], role: Role) {
    let has_duration = types.iter().any(|data_type| matches!(data_type, DataType::Duration(_)));
    let has_months = operands.iter().any(|operand| has_interval_literal(operand, |months, _| months != 0));
    let is_uniform = types.iter().all(|data_type| *data_type == types[0] || data_type.is_null());
    let is_converted = match role {
        Role::Compared => !(is_uniform && has_duration),
        Role::Returned => !is_uniform && has_duration && !has_months,
    };
    if !is_converted {
        return;
    }
    let unit = if types.contains(&DataType::Duration(Nanosecond)) { Nanosecond } else { Microsecond };
    for (operand, data_type) in operands.iter_mut().zip(types) {
        if matches!(data_type, DataType::Interval(_)) {
            **operand = INTERVAL_TO_DURATION.call(vec![std::mem::take(*operand)]);
        }
        cast_operand(operand, DataType::Duration(unit));
    }
}

/// Whether `expression` contains an interval whose months and nanoseconds satisfy `predicate`.
fn has_interval_literal(expression: &Expr, predicate: fn(i32, i64) -> bool) -> bool {
    let is_match = |node: &Expr| match node.as_literal() {
        Some(ScalarValue::IntervalMonthDayNano(Some(interval))) => Ok(predicate(interval.months, interval.nanoseconds)),
        _ => Ok(false),
    };
    expression.exists(is_match).unwrap_or_default()
}

/// Coerces one operand of `+` or `-`. `other` is the operand on the other side.
pub fn coerce_arithmetic(operand: &mut Expr, data_type: &DataType, other: &Expr, other_type: &DataType) {
    use DataType::{Date32, Duration, Int64, Interval, Time32, Time64, Timestamp};
    match (data_type, other_type) {
        (Date32, Timestamp(Second | Millisecond | Microsecond, time_zone)) => {
            cast_operand(operand, Timestamp(Microsecond, time_zone.as_ref().map(|_| UTC.into())));
        }
        (Date32, Duration(_) | Time32(_) | Time64(_)) => cast_operand(operand, Timestamp(Microsecond, None)),
        // A date would drop the hours of the interval.
        (Date32, Interval(_)) if has_interval_literal(other, |_, nanoseconds| nanoseconds != 0) => {
            cast_operand(operand, Timestamp(Microsecond, None));
        }
        (Time32(_) | Time64(_), Date32) => {
            for target_type in [Time64(Microsecond), Int64, Duration(Microsecond)] {
                cast_operand(operand, target_type);
            }
        }
        (Timestamp(Second | Millisecond, time_zone), _) => {
            cast_operand(operand, Timestamp(Microsecond, time_zone.clone()));
        }
        (_, Date32) if data_type.is_integer() => *operand = DAYS_TO_INTERVAL.call(vec![std::mem::take(operand)]),
        _ => {}
    }
}

/// Casts the string or date that the function `name` would convert to a timestamp with nanoseconds.
pub fn coerce_arguments(name: &str, arguments: &mut [Expr], schema: &DFSchema) {
    let index = match name {
        "date_part" => 1,
        "to_local_time" => 0,
        _ => return,
    };
    let Some(argument) = arguments.get_mut(index) else { return };
    let Ok(data_type) = argument.get_type(schema) else { return };
    if data_type.is_string() || (data_type == DataType::Date32 && name != "date_part") {
        cast_operand(argument, DataType::Timestamp(Microsecond, None));
    }
}

/// Rejects a literal time zone or pattern with which the function `name` would return nonsense, or fail for each row.
pub fn validate_arguments(name: &str, arguments: &[Expr], schema: &DFSchema) -> Result<()> {
    let get_literal = |index: usize| arguments.get(index).and_then(get_string_literal);
    match name {
        "from_unixtime" => get_literal(1).map_or(Ok(()), |time_zone| {
            validate_time_zone(time_zone, "; to format a time, write to_char(from_unixtime(n), '%Y-%m-%d')")
        }),
        "timezone" => get_literal(0).map_or(Ok(()), |time_zone| validate_time_zone(time_zone, "")),
        "arrow_cast" | "arrow_try_cast" => match get_literal(1).map(str::parse) {
            Some(Ok(DataType::Timestamp(_, Some(time_zone)))) => validate_time_zone(&time_zone, ""),
            _ => Ok(()),
        },
        "to_char"
            if matches!(arguments.first().map(|value| value.get_type(schema)), Some(Ok(DataType::Duration(_)))) =>
        {
            Ok(())
        }
        _ if matches!(name, "to_char" | "to_date" | "to_time" | "to_unixtime") || name.starts_with("to_timestamp") => {
            (1..arguments.len()).filter_map(get_literal).try_for_each(validate_pattern)
        }
        _ => Ok(()),
    }
}

fn get_string_literal(expression: &Expr) -> Option<&str> {
    match expression {
        Expr::Cast(cast) => get_string_literal(&cast.expr),
        _ => expression.as_literal()?.try_as_str()?,
    }
}

fn validate_time_zone(time_zone: &str, hint: &str) -> Result<()> {
    if time_zone.parse::<Tz>().is_err() {
        return plan_err!(
            "'{time_zone}' is not a time zone; write a name such as 'Europe/Berlin' or an offset such as '+01:00'{hint}"
        );
    }
    Ok(())
}

fn validate_pattern(pattern: &str) -> Result<()> {
    if !pattern.contains('%') || StrftimeItems::new(pattern).parse().is_err() {
        return plan_err!(
            "'{pattern}' is not a strftime pattern; write one such as '%Y-%m-%d %H:%M:%S', or {SPARK_ADVICE}"
        );
    }
    Ok(())
}
