//! Rewrites `DISTINCT` aggregates as groupings, which spill. DataFusion does so only if they share one argument.
//!
//! Each input row is repeated for each *branch*, as in Spark's `Expand`. Branch 0 computes the other aggregates:
//!
//! ```text
//! SELECT g, count(DISTINCT a), count(DISTINCT b), sum(c) FROM t GROUP BY g
//!
//! SELECT g, count(a), count(b), first_value(c) FILTER (branch = 0) FROM (
//!     SELECT g, branch, IF(branch = 1, a) AS a, IF(branch = 2, b) AS b, sum(c) FILTER (branch = 0) AS c
//!     FROM t, unnest([0, 1, 2]) AS branch GROUP BY 1, 2, 3, 4
//! ) GROUP BY g
//! ```

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::functions_aggregate::first_last::first_value;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{Aggregate, Expr, ExprFunctionExt, LogicalPlan, LogicalPlanBuilder, ident, lit, when};

const BRANCH_COLUMN: &str = "distinct branch";
/// These ignore nulls, and so ignore the rows of other branches.
const EXPANDED_FUNCTIONS: [&str; 3] = ["avg", "count", "sum"];

pub fn expand_distinct_aggregates(plan: LogicalPlan) -> Result<LogicalPlan> {
    let expanded = plan.transform_up_with_subqueries(|node| match &node {
        LogicalPlan::Aggregate(aggregate) => {
            Ok(expand_aggregate(aggregate)?.map_or_else(|| Transformed::no(node.clone()), Transformed::yes))
        }
        _ => Ok(Transformed::no(node)),
    })?;
    Ok(expanded.data)
}

fn is_expandable(call: &AggregateFunction) -> bool {
    let parameters = &call.params;
    parameters.distinct
        && parameters.args.len() == 1
        && parameters.order_by.is_empty()
        && EXPANDED_FUNCTIONS.contains(&call.func.name())
}

/// `UnnestExec` finds its columns by name, so of two with one name, it would give one the other's partitioning.
fn get_input_name(index: usize) -> String {
    format!("distinct input {index}")
}

fn rename_input_columns(expression: Expr, input_schema: &DFSchema) -> Result<Expr> {
    let renamed = expression.transform_up(|node| match &node {
        Expr::Column(column) => Ok(Transformed::yes(ident(get_input_name(input_schema.index_of_column(column)?)))),
        _ => Ok(Transformed::no(node)),
    })?;
    Ok(renamed.data)
}

/// Returns `None` if `aggregate` has no expandable call, or has grouping sets.
fn expand_aggregate(aggregate: &Aggregate) -> Result<Option<LogicalPlan>> {
    let mut calls = Vec::new();
    for expression in &aggregate.aggr_expr {
        let expression = rename_input_columns(expression.clone().unalias_nested().data, aggregate.input.schema())?;
        let Expr::AggregateFunction(call) = expression else { return Ok(None) };
        calls.push(call);
    }
    let distinct_count = calls.iter().filter(|call| is_expandable(call)).count();
    if distinct_count == 0 || aggregate.group_expr.iter().any(|key| matches!(key, Expr::GroupingSet(_))) {
        return Ok(None);
    }
    let key_count = aggregate.group_expr.len();
    let get_name = |index: usize| format!("distinct column {index}");
    let keys = Vec::from_iter((0..key_count).map(|index| ident(get_name(index))));
    let mut inner_keys = [keys.clone(), vec![ident(BRANCH_COLUMN)]].concat();
    let mut inner_calls = Vec::new();
    let mut outer_calls = Vec::new();
    let mut results = keys.clone();
    let mut branches = Vec::from_iter((distinct_count < calls.len()).then_some(0));
    for (index, mut call) in (key_count..).zip(calls) {
        let branch = if is_expandable(&call) { index as i64 + 1 } else { 0 };
        let is_in_branch = ident(BRANCH_COLUMN).eq(lit(branch));
        let is_selected =
            call.params.filter.take().into_iter().fold(is_in_branch.clone(), |left, right| left.and(*right));
        let name = get_name(index);
        let result_name = format!("distinct result {index}");
        let mut result = ident(&result_name);
        if branch == 0 {
            call.params.filter = Some(Box::new(is_selected));
            inner_calls.push(Expr::AggregateFunction(call).alias(&name));
            outer_calls.push(first_value(ident(name), Vec::new()).filter(is_in_branch).build()?.alias(result_name));
            // An empty input has no row in branch 0, but a count of it is zero.
            let field = aggregate.schema.field(index);
            if !field.is_nullable() {
                let zero = lit(ScalarValue::new_default(field.data_type())?);
                result = when(result.clone().is_null(), zero).otherwise(result)?;
            }
        } else {
            branches.push(branch);
            inner_keys.push(when(is_selected, call.params.args.remove(0)).end()?.alias(&name));
            call.params.args.push(ident(name));
            call.params.distinct = false;
            outer_calls.push(Expr::AggregateFunction(call).alias(result_name));
        }
        results.push(result);
    }

    // Keys are computed before the rows are repeated, so that a volatile one is equal in all branches.
    let input_columns = aggregate.input.schema().columns().into_iter().enumerate();
    let mut inputs =
        Vec::from_iter(input_columns.map(|(index, column)| Expr::from(column).alias(get_input_name(index))));
    inputs.extend(
        aggregate.group_expr.iter().enumerate().map(|(index, key)| key.clone().unalias().alias(get_name(index))),
    );
    let branches = Vec::from_iter(branches.into_iter().map(ScalarValue::from));
    inputs
        .push(lit(ScalarValue::List(ScalarValue::new_list_nullable(&branches, &DataType::Int64))).alias(BRANCH_COLUMN));
    let outputs = results.into_iter().zip(aggregate.schema.columns());
    LogicalPlanBuilder::from(aggregate.input.clone())
        .project(inputs)?
        .unnest_column(BRANCH_COLUMN)?
        .aggregate(inner_keys, inner_calls)?
        .aggregate(keys, outer_calls)?
        .project(outputs.map(|(result, column)| result.alias_qualified(column.relation, column.name)))?
        .build()
        .map(Some)
}
