//! Makes integer arithmetic fail on overflow. By default, DataFusion's wraps around.

use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::Schema;
use arrow::error::ArrowError;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, DataFusionError, Result, ScalarValue};
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{Expr, lit};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::BinaryExpr;

use super::session::SESSION_STATE;

/// Enables the overflow check of the operator at the root of `node`, or of its chain as in `a + b + c`. The operands
/// are unchanged.
pub fn enable_chain_overflow_checks(node: Arc<dyn PhysicalExpr>) -> Arc<dyn PhysicalExpr> {
    let Some(binary) = node.downcast_ref::<BinaryExpr>() else { return node };
    let mut left = binary.left().clone();
    if left.downcast_ref::<BinaryExpr>().is_some_and(|operand| operand.op() == binary.op()) {
        left = enable_chain_overflow_checks(left);
    }
    Arc::new(BinaryExpr::new(left, *binary.op(), binary.right().clone()).with_fail_on_overflow(true))
}

/// Enables the overflow check of every operator in `expression`.
pub fn enable_overflow_checks(expression: Arc<dyn PhysicalExpr>) -> Result<Arc<dyn PhysicalExpr>> {
    let enable_check = |node: Arc<dyn PhysicalExpr>| match node.downcast_ref::<BinaryExpr>() {
        Some(binary) => Ok(Transformed::yes(Arc::new(binary.clone().with_fail_on_overflow(true)) as _)),
        None => Ok(Transformed::no(node)),
    };
    Ok(expression.transform_up(enable_check)?.data)
}

/// Fails if constant arithmetic in `expression` overflows. It must run before the simplifier, which folds constants
/// without a check.
pub fn check_constants(expression: &Expr) -> Result<()> {
    expression.apply(|node| {
        let Some([left, right]) = get_arithmetic_operands(node) else { return Ok(TreeNodeRecursion::Continue) };
        // A chain is left-deep, so a column is found sooner in the right operand.
        if right.any_column_refs() || left.any_column_refs() {
            return Ok(TreeNodeRecursion::Continue);
        }
        match node.clone().transform_up(fold_operator) {
            Ok(_) => Ok(TreeNodeRecursion::Jump),
            Err(error) if is_overflow(&error) => Err(error),
            // An expression that can't be evaluated alone, such as a subquery, is not a constant.
            Err(_) => Ok(TreeNodeRecursion::Continue),
        }
    })?;
    Ok(())
}

fn get_arithmetic_operands(node: &Expr) -> Option<[&Expr; 2]> {
    let Expr::BinaryExpr(binary) = node else { return None };
    binary.op.is_numerical_operators().then_some([&binary.left, &binary.right])
}

/// Replaces `node` with its value, if it is an arithmetic operator.
fn fold_operator(node: Expr) -> Result<Transformed<Expr>> {
    if get_arithmetic_operands(&node).is_none() {
        return Ok(Transformed::no(node));
    }
    // A function such as `coalesce` can be evaluated only after it is simplified.
    let simplifier = ExprSimplifier::new(SimplifyContext::builder().build());
    let node = node.map_children(|operand| simplifier.simplify(operand).map(Transformed::yes))?.data;
    let compiled = enable_overflow_checks(SESSION_STATE.create_physical_expr(node, &DFSchema::empty())?)?;
    let options = RecordBatchOptions::new().with_row_count(Some(1));
    let batch = RecordBatch::try_new_with_options(Arc::new(Schema::empty()), Vec::new(), &options)?;
    let values = compiled.evaluate(&batch)?.into_array(1)?;
    Ok(Transformed::yes(lit(ScalarValue::try_from_array(&values, 0)?)))
}

fn is_overflow(error: &DataFusionError) -> bool {
    let DataFusionError::ArrowError(arrow_error, _) = error.find_root() else { return false };
    matches!(**arrow_error, ArrowError::ArithmeticOverflow(_))
}
