//! Rejects the plans for which DataFusion would return a wrong result without an error.

use std::sync::Arc;

use ballista_core::optimizer::NotInSubqueryRewrite;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::simplify_expressions::SimplifyExpressions;
use datafusion::optimizer::{Optimizer, OptimizerConfig, OptimizerRule};

use crate::sql::check_constants;

/// Returns DataFusion's optimizer rules, after Ballista's rewrite of `NOT IN` to joins that can be distributed. Merging
/// subqueries creates new constant expressions, so those are checked for overflow before each constant folding.
pub fn create_optimizer_rules() -> Vec<Arc<dyn OptimizerRule + Send + Sync>> {
    let mut rules: Vec<Arc<dyn OptimizerRule + Send + Sync>> = vec![Arc::new(NotInSubqueryRewrite::new())];
    for rule in Optimizer::new().rules {
        if rule.name() == SimplifyExpressions::new().name() {
            rules.push(Arc::new(CheckConstants));
        }
        rules.push(rule);
    }
    rules
}

#[derive(Debug)]
struct CheckConstants;

impl OptimizerRule for CheckConstants {
    fn name(&self) -> &str {
        "check_constants"
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let check_expression = |expression: &Expr| check_constants(expression).map(|()| TreeNodeRecursion::Continue);
        plan.apply_with_subqueries(|node| node.apply_expressions(check_expression))?;
        Ok(Transformed::no(plan))
    }
}

pub fn check_supported_plan(plan: &LogicalPlan) -> Result<()> {
    plan.apply_with_subqueries(|node| {
        if matches!(node, LogicalPlan::RecursiveQuery(_)) {
            return plan_err!("WITH RECURSIVE is not supported");
        }
        for conjunct in node.expressions().iter().flat_map(split_conjunction) {
            check_in_subqueries(conjunct)?;
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(())
}

/// DataFusion's `NOT IN (subquery)` is null-aware only as a whole conjunct, and only if the subquery is uncorrelated.
/// The distributed form evaluates the subquery a second time, to find its nulls.
fn check_in_subqueries(conjunct: &Expr) -> Result<()> {
    if let Expr::InSubquery(test) = conjunct
        && let subquery = &test.subquery.subquery
        && !is_correlated(subquery)
        && !(test.negated && subquery.schema().field(0).is_nullable() && is_nondeterministic(subquery)?)
    {
        return Ok(());
    }
    let requires_null_awareness = |expression: &Expr| match expression {
        Expr::InSubquery(test) => Ok(test.negated),
        Expr::BinaryExpr(_) | Expr::Alias(_) => Ok(false),
        other => other.exists(|descendant| Ok(matches!(descendant, Expr::InSubquery(_)))),
    };
    if conjunct.exists(requires_null_awareness)? {
        return plan_err!(
            "NOT IN (subquery) can't be used here, since nulls would give a wrong answer; use NOT EXISTS"
        );
    }
    Ok(())
}

fn is_nondeterministic(plan: &LogicalPlan) -> Result<bool> {
    plan.exists(|node| {
        let is_unordered_limit =
            matches!(node, LogicalPlan::Limit(limit) if !limit.input.exists(|input| Ok(matches!(input, LogicalPlan::Sort(_))))?);
        Ok(is_unordered_limit || node.expressions().iter().any(Expr::is_volatile))
    })
}

/// Returns whether `plan` refers to a column of an enclosing query.
pub fn is_correlated(plan: &LogicalPlan) -> bool {
    let mut has_outer_reference = false;
    let _ = plan.apply_with_subqueries(|node| {
        has_outer_reference |= node.contains_outer_reference();
        Ok(TreeNodeRecursion::Continue)
    });
    has_outer_reference
}
