//! Limits the size of a predicate once the optimizer has pushed it down. Each column in it is then replaced by its
//! definition, so every nested `SELECT a + a AS a` doubles it.

use std::collections::HashMap;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::{Expr, LogicalPlan};

const MAX_ADDED_NODES: usize = 20_000;

/// By unqualified column name, the count of expression nodes that inlining the column's definition adds.
type AddedNodeCounts = HashMap<String, usize>;

pub fn check_predicate_expansion(plan: &LogicalPlan) -> Result<()> {
    measure_columns(plan).map(drop)
}

/// Checks the predicates in `plan`, and returns the counts for its computed columns.
fn measure_columns(plan: &LogicalPlan) -> Result<AddedNodeCounts> {
    plan.apply_subqueries(|subquery| measure_columns(subquery).map(|_| TreeNodeRecursion::Continue))?;
    let mut input_counts = AddedNodeCounts::new();
    for input in plan.inputs() {
        for (name, count) in measure_columns(input)? {
            // A union matches its inputs' columns by index.
            let output_name = match (plan, input.schema().index_of_column_by_name(None, &name)) {
                (LogicalPlan::Union(union), Some(index)) => union.schema.field(index).name().clone(),
                _ => name,
            };
            let max_count = input_counts.entry(output_name).or_default();
            *max_count = count.max(*max_count);
        }
    }
    let definitions = match plan {
        LogicalPlan::Projection(projection) => &projection.expr,
        LogicalPlan::Aggregate(aggregate) => &aggregate.group_expr,
        LogicalPlan::Limit(_) => return Ok(AddedNodeCounts::new()),
        LogicalPlan::Filter(_) | LogicalPlan::Join(_) => {
            for predicate in plan.expressions() {
                if count_nodes(&predicate, &input_counts)?.1 > MAX_ADDED_NODES {
                    return plan_err!(
                        "a condition grows by more than {MAX_ADDED_NODES} operators and operands once each column is \
                         replaced by its definition; store a subquery with --into, and read it with --table"
                    );
                }
            }
            return Ok(input_counts);
        }
        _ => return Ok(input_counts),
    };
    let mut counts = AddedNodeCounts::new();
    for (definition, field) in definitions.iter().zip(plan.schema().fields()) {
        let (own_count, added_count) = count_nodes(definition, &input_counts)?;
        let count = added_count.saturating_add(own_count - 1);
        if count > 0 {
            counts.insert(field.name().clone(), count);
        }
    }
    Ok(counts)
}

/// Returns the node count of `expression`, and the count that inlining its columns adds.
fn count_nodes(expression: &Expr, column_counts: &AddedNodeCounts) -> Result<(usize, usize)> {
    let mut own_count = 0;
    let mut added_count = 0usize;
    expression.apply(|node| {
        own_count += 1;
        if let Expr::Column(column) = node {
            added_count = added_count.saturating_add(column_counts.get(&column.name).copied().unwrap_or(0));
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok((own_count, added_count))
}

#[cfg(test)]
mod tests {
    use datafusion::logical_expr::{LogicalPlanBuilder, col, lit};

    use super::*;

    fn accepts_chain(definition: &Expr, depth: usize) -> bool {
        let mut builder = LogicalPlanBuilder::empty(true).project([lit(1).alias("a")]).unwrap();
        for _ in 0..depth {
            builder = builder.project([definition.clone().alias("a")]).unwrap();
        }
        check_predicate_expansion(builder.filter(col("a").gt(lit(0))).unwrap().plan()).is_ok()
    }

    #[test]
    fn only_exponential_definitions_are_rejected() {
        assert!(accepts_chain(&(col("a") + lit(1)), 70));
        assert!(accepts_chain(&(col("a") + col("a")), 8));
        assert!(!accepts_chain(&(col("a") + col("a")), 70));
    }
}
