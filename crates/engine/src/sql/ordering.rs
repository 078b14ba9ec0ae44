//! Orders intervals by length. Arrow orders them field by field, so that 48 hours are less than 1 day.

use arrow::datatypes::{DataType, IntervalUnit};
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::logical_expr::{Distinct, Expr, ExprSchemable, LogicalPlan, SortExpr};

use super::functions::intervals::{DECODE_INTERVAL, ENCODE_INTERVAL, INTERVAL_LENGTH};

/// Rewrites the `ORDER BY` of `node`, whose input has `schema`.
pub fn rewrite_plan_order(node: &mut LogicalPlan, schema: &DFSchema) -> Result<()> {
    match node {
        LogicalPlan::Sort(sort) => rewrite_sort_keys(&mut sort.expr, schema),
        LogicalPlan::Distinct(Distinct::On(distinct)) => {
            let keys = distinct.sort_expr.as_deref_mut().unwrap_or_default();
            rewrite_sort_keys(keys, schema)?;
            // DataFusion requires the `ON` expressions to equal the first sort keys.
            for (expression, key) in distinct.on_expr.iter_mut().zip(keys) {
                expression.clone_from(&key.expr);
            }
            Ok(())
        }
        _ => Ok(()),
    }
}

/// Rewrites the root of `expression`, if it is a call that orders values. `min` and `max` are in `aggregates`.
pub fn rewrite_call_order(expression: &mut Expr, schema: &DFSchema) -> Result<()> {
    match expression {
        Expr::AggregateFunction(call) => rewrite_sort_keys(&mut call.params.order_by, schema)?,
        Expr::WindowFunction(call) => rewrite_sort_keys(&mut call.params.order_by, schema)?,
        Expr::ScalarFunction(call) => match (call.func.name(), call.args.first()) {
            ("greatest" | "least", Some(argument)) => {
                let data_type = argument.get_type(schema)?;
                if needs_length_order(&data_type)? {
                    for argument in &mut call.args {
                        encode_interval(argument);
                    }
                    *expression = decode_interval(std::mem::take(expression), &data_type, schema)?;
                }
            }
            ("array_max" | "array_min" | "array_sort", Some(list)) => {
                needs_length_order(&list.get_type(schema)?)?;
            }
            _ => {}
        },
        _ => {}
    }
    Ok(())
}

/// Intervals of equal length, such as 1 day and 24 hours, are peers.
fn rewrite_sort_keys(keys: &mut [SortExpr], schema: &DFSchema) -> Result<()> {
    for key in keys {
        if needs_length_order(&key.expr.get_type(schema)?)? {
            key.expr = INTERVAL_LENGTH.call(vec![std::mem::take(&mut key.expr).unalias()]);
        }
    }
    Ok(())
}

/// Returns whether `data_type` is an interval with several fields. Fails if it is a nested type that contains one.
pub fn needs_length_order(data_type: &DataType) -> Result<bool> {
    let has_interval = contains_interval(data_type);
    if has_interval && !matches!(data_type, DataType::Interval(_)) {
        return plan_err!("intervals inside a value of type {data_type} can't be ordered by length; unnest them first");
    }
    Ok(has_interval)
}

fn contains_interval(data_type: &DataType) -> bool {
    match data_type {
        DataType::Interval(unit) => *unit != IntervalUnit::YearMonth,
        DataType::List(element) | DataType::LargeList(element) | DataType::FixedSizeList(element, _) => {
            contains_interval(element.data_type())
        }
        DataType::Struct(fields) => fields.iter().any(|field| contains_interval(field.data_type())),
        _ => false,
    }
}

/// Replaces `interval` with a key that sorts by length, and from which [`decode_interval`] restores it.
pub fn encode_interval(interval: &mut Expr) {
    *interval = ENCODE_INTERVAL.call(vec![std::mem::take(interval)]);
}

pub fn decode_interval(key: Expr, interval_type: &DataType, schema: &DFSchema) -> Result<Expr> {
    DECODE_INTERVAL.call(vec![key]).cast_to(interval_type, schema)
}
