//! Rewrites the aggregate and window calls that would give a wrong value. A projection then restores the name and the
//! type of each result.
//!
//! DataFusion's `sum` and `avg` wrap around on overflow. Here they accumulate in a wider type, and the conversion back
//! fails if the result doesn't fit.

use std::sync::Arc;

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DECIMAL256_MAX_PRECISION, DataType};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::{
    Aggregate, Expr, ExprSchemable, LogicalPlan, Projection, Window, WindowFrame, WindowFunctionDefinition, lit,
};

use super::functions::numbers::{CHECKED_CAST, NORMALIZE_NAN};
use super::functions::sliding;
use super::functions::sums::CHECKED_SUM;
use super::operands::cast_operand;
use super::ordering::{decode_interval, encode_interval, needs_length_order};

/// An accumulator with this many digits beyond its input's precision holds the sum of 10^13 rows.
const SPARE_DIGITS: u8 = 13;

/// How the projection converts the result of a rewritten call.
#[derive(Clone, Copy)]
enum Conversion {
    CheckedCast,
    DecodeInterval,
    NormalizeNan,
}

impl Conversion {
    fn apply(self, result: Expr, original_type: &DataType, schema: &DFSchema) -> Result<Expr> {
        match self {
            Self::CheckedCast => Ok(CHECKED_CAST.call(vec![result, lit(ScalarValue::try_from(original_type)?)])),
            Self::DecodeInterval => decode_interval(result, original_type, schema),
            Self::NormalizeNan => Ok(NORMALIZE_NAN.call(vec![result])),
        }
    }
}

pub fn check_aggregates(plan: LogicalPlan) -> Result<LogicalPlan> {
    Ok(plan.transform_up_with_subqueries(check_node)?.data)
}

fn check_node(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let (mut calls, input) = match &node {
        LogicalPlan::Aggregate(aggregate) => (aggregate.aggr_expr.clone(), aggregate.input.clone()),
        LogicalPlan::Window(window) => (window.window_expr.clone(), window.input.clone()),
        _ => return Ok(Transformed::no(node)),
    };
    let first_call_index = node.schema().fields().len() - calls.len();
    let mut conversions = Vec::new();
    for (index, call) in (first_call_index..).zip(&mut calls) {
        if let Some(conversion) = rewrite_call(call, node.schema().field(index).data_type(), input.schema())? {
            *call = std::mem::take(call).unalias_nested().data.alias(format!("checked aggregate {index}"));
            conversions.push((index, conversion));
        }
    }
    let rewritten = match &node {
        _ if conversions.is_empty() => return Ok(Transformed::no(node)),
        LogicalPlan::Aggregate(aggregate) => {
            LogicalPlan::Aggregate(Aggregate::try_new(input, aggregate.group_expr.clone(), calls)?)
        }
        _ => LogicalPlan::Window(Window::try_new(calls, input)?),
    };
    let mut columns = Vec::from_iter(rewritten.schema().columns().into_iter().map(Expr::from));
    for (index, conversion) in conversions {
        let field = node.schema().field(index);
        let result = std::mem::take(&mut columns[index]);
        columns[index] = conversion.apply(result, field.data_type(), rewritten.schema())?.alias(field.name());
    }
    Ok(Transformed::yes(LogicalPlan::Projection(Projection::try_new(columns, Arc::new(rewritten))?)))
}

/// Returns `None` if `call` and its result, which has `result_type`, need no change.
fn rewrite_call(call: &mut Expr, result_type: &DataType, schema: &DFSchema) -> Result<Option<Conversion>> {
    let (function, arguments, is_distinct, is_sliding) = match call {
        Expr::Alias(alias) => return rewrite_call(&mut alias.expr, result_type, schema),
        Expr::AggregateFunction(call) => (&mut call.func, &mut call.params.args, call.params.distinct, false),
        Expr::WindowFunction(call) => {
            let call = &mut **call;
            let WindowFunctionDefinition::AggregateUDF(function) = &mut call.fun else { return Ok(None) };
            (function, &mut call.params.args, call.params.distinct, can_slide(&call.params.window_frame))
        }
        _ => return Ok(None),
    };
    match (function.name(), &mut arguments[..]) {
        ("min" | "max", [argument]) if needs_length_order(result_type)? => {
            encode_interval(argument);
            Ok(Some(Conversion::DecodeInterval))
        }
        // These return one of their inputs.
        ("min" | "max" | "first_value" | "last_value" | "nth_value", _) => Ok(None),
        (name, _) if result_type.is_floating() => {
            if is_sliding
                && !is_distinct
                && let Some(replacement) = sliding::create_replacement(name)
            {
                *function = replacement;
            }
            Ok(Some(Conversion::NormalizeNan))
        }
        (name @ ("sum" | "avg"), [argument]) => {
            let is_sum = name == "sum";
            let data_type = argument.get_type(schema)?;
            widen_argument(argument, &data_type, is_sum);
            if is_sum && (matches!(data_type, DataType::Interval(_)) || (is_sliding && is_distinct)) {
                *function = CHECKED_SUM.clone();
            }
            Ok(Some(Conversion::CheckedCast))
        }
        _ => Ok(None),
    }
}

/// Returns whether rows can leave `frame`. That includes a running total, since the optimizer reverses its frame if the
/// input is sorted in the opposite order.
fn can_slide(frame: &WindowFrame) -> bool {
    !(frame.start_bound.is_unbounded() && frame.end_bound.is_unbounded())
}

fn widen_argument(argument: &mut Expr, data_type: &DataType, is_sum: bool) {
    const MAX_NARROW_PRECISION: u8 = DECIMAL128_MAX_PRECISION - SPARE_DIGITS;
    const MAX_WIDE_PRECISION: u8 = DECIMAL256_MAX_PRECISION - SPARE_DIGITS;
    match *data_type {
        DataType::Int64 | DataType::UInt64 | DataType::Duration(_) => {
            cast_operand(argument, DataType::Decimal128(20, 0));
        }
        // `avg` widens these by itself.
        DataType::Decimal32(precision, scale) | DataType::Decimal64(precision, scale) if is_sum => {
            cast_operand(argument, DataType::Decimal128(precision, scale));
        }
        DataType::Decimal128(precision, scale) if is_sum && precision > MAX_NARROW_PRECISION => {
            cast_operand(argument, DataType::Decimal256(precision, scale));
        }
        // No type is wider, so a value that uses all digits fails this cast.
        DataType::Decimal256(precision, scale) if precision > MAX_WIDE_PRECISION => {
            cast_operand(argument, DataType::Decimal256(MAX_WIDE_PRECISION, scale));
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_wide_decimals_are_summed_in_256_bits() {
        for (input_type, expected) in [
            (DataType::Int64, DataType::Decimal128(20, 0)),
            (DataType::Decimal128(25, 2), DataType::Decimal128(25, 2)),
            (DataType::Decimal128(26, 2), DataType::Decimal256(26, 2)),
        ] {
            let mut argument = lit(ScalarValue::try_from(&input_type).unwrap());
            widen_argument(&mut argument, &input_type, true);
            assert_eq!(argument.get_type(&DFSchema::empty()).unwrap(), expected);
        }
    }
}
