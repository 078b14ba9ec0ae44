//! Gives every computed NaN the same bits, so that it equals any other NaN and is greater than every number, as in
//! Spark and PostgreSQL.
//!
//! Arrow compares floats by their bits, and so orders a NaN whose sign bit is set below every number. Which NaN an
//! operation such as `0.0 / 0.0` returns depends on the processor. A NaN is normalized where it is computed, because
//! that covers comparisons, sorts, joins and groups alike, and leaves a filter on a plain column able to skip files.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::{Cast, Expr, ExprSchemable, TryCast};

use super::functions::numbers::NORMALIZE_NAN;

/// Normalizes the result of `expression`, if its root is a negation, a call or a cast that can compute a NaN. Its
/// operands are normalized already.
pub fn normalize_result(mut expression: Expr, schema: &DFSchema) -> Result<Expr> {
    let can_compute_nan = match &mut expression {
        Expr::Negative(operand) => {
            remove_normalization(operand);
            true
        }
        // These compare their arguments, which are normalized, and return one of them.
        Expr::ScalarFunction(call) if matches!(call.name(), "greatest" | "least" | "nullif") => false,
        Expr::ScalarFunction(call) => call.func != *NORMALIZE_NAN,
        Expr::Cast(Cast { expr, field }) | Expr::TryCast(TryCast { expr, field }) => {
            field.data_type().is_floating() && !expr.get_type(schema)?.is_numeric()
        }
        _ => false,
    };
    if !can_compute_nan || !expression.get_type(schema)?.is_floating() {
        return Ok(expression);
    }
    if let Expr::ScalarFunction(call) = &mut expression {
        for argument in &mut call.args {
            remove_normalization(argument);
        }
    }
    Ok(NORMALIZE_NAN.call(vec![expression]))
}

/// Normalizes each floating-point column that `expression` reads, since a binary input format can hold any NaN.
pub fn normalize_columns(expression: Expr, schema: &DFSchema) -> Result<Expr> {
    let normalized = expression.transform_up(|node| {
        if matches!(node, Expr::Column(_)) && node.get_type(schema)?.is_floating() {
            return Ok(Transformed::yes(NORMALIZE_NAN.call(vec![node])));
        }
        Ok(Transformed::no(node))
    })?;
    Ok(normalized.data)
}

/// Arithmetic ignores the bits of a NaN, so a whole formula needs only the call at its root.
pub fn remove_normalization(operand: &mut Expr) {
    if let Expr::ScalarFunction(call) = operand
        && call.func == *NORMALIZE_NAN
    {
        *operand = call.args.remove(0);
    }
}
