//! Rewrites the exchanges whose meaning Ballista's planner would change without an error.
//!
//! | Operator | What Ballista does | Replacement |
//! |---|---|---|
//! | A hash repartition that keeps an order | Its shuffle loses the order | A repartition, then a sort |
//! | A coalesce with a limit | It drops the limit on a broadcast side | A coalesce between two limits |
//! | A merge below another exchange | It plans that stage again, and no longer knows that the input is sorted | A coalesce, then a sort |
//! | The left side of a cross or nested-loop join | Each task evaluates it, and they can get different rows | A stage of its own |

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::joins::{CrossJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};

type PlanRef = Arc<dyn ExecutionPlan>;

pub fn rewrite_exchanges(plan: &PlanRef) -> Result<PlanRef> {
    rewrite_node(plan, true)
}

fn rewrite_node(node: &PlanRef, is_final_stage: bool) -> Result<PlanRef> {
    let is_exchange = node.is::<RepartitionExec>() || node.is::<CoalescePartitionsExec>();
    let is_child_final = is_final_stage && !is_exchange && node.children().len() == 1;
    let rewrite_child = |child| rewrite_node(child, is_child_final);
    let mut children = node.children().into_iter().map(rewrite_child).collect::<Result<Vec<_>>>()?;
    if let Some(repartition) = node.downcast_ref::<RepartitionExec>()
        && let Some(ordering) = node.output_ordering()
    {
        let shuffle = Arc::new(RepartitionExec::try_new(children.remove(0), repartition.partitioning().clone())?);
        return Ok(Arc::new(SortExec::new(ordering.clone(), shuffle).with_preserve_partitioning(true)));
    }
    if node.is::<CoalescePartitionsExec>() && node.fetch().is_some() {
        return Ok(limit_rows(coalesce_partitions(children.remove(0), node.fetch()), node.fetch()));
    }
    if let Some(merge) = node.downcast_ref::<SortPreservingMergeExec>()
        && !is_final_stage
    {
        // The limit is applied after the sort, since each partition's first rows would depend on a sort that Ballista
        // may remove.
        let sort = SortExec::new(merge.expr().clone(), coalesce_partitions(children.remove(0), None));
        return Ok(limit_rows(Arc::new(sort), node.fetch()));
    }
    if (node.is::<CrossJoinExec>() || node.is::<NestedLoopJoinExec>()) && !children[0].is::<CoalescePartitionsExec>() {
        children[0] = coalesce_partitions(children[0].clone(), None);
    }
    replace_children_if_necessary(node.clone(), children)
}

/// Takes at most `partition_limit` rows of each partition of `input`.
fn coalesce_partitions(mut input: PlanRef, partition_limit: Option<usize>) -> PlanRef {
    if let Some(limit) = partition_limit {
        input = Arc::new(LocalLimitExec::new(input, limit));
    }
    Arc::new(CoalescePartitionsExec::new(input))
}

fn limit_rows(input: PlanRef, limit: Option<usize>) -> PlanRef {
    if limit.is_some() { Arc::new(GlobalLimitExec::new(input, 0, limit)) } else { input }
}
