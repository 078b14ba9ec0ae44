//! The optimizer rule that adds a runtime filter to each join of a small and a large input.

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{JoinType, Result};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};
use datafusion::physical_plan::{ExecutionPlan, Partitioning};

use super::exec::{FilterRole, RuntimeFilterExec};
use crate::query::scan::{PushedFilter, ScanExec, ScanSpec};

type PlanRef = Arc<dyn ExecutionPlan>;
type Keys = Vec<Arc<dyn PhysicalExpr>>;

/// A runtime filter is worth its cost if the filtered side has at least this many times the rows of the other.
const MIN_ROW_COUNT_RATIO: usize = 4;
/// The output of these operators for one key does not depend on the rows of other keys.
const PER_KEY_OPERATORS: [&str; 4] = ["AggregateExec", "FilterExec", "ProjectionExec", "SortExec"];

/// Runs after all other rules. The keys are collected directly below an exchange, so their stage reads all of them.
#[derive(Debug)]
pub struct InsertRuntimeFilters;

impl PhysicalOptimizerRule for InsertRuntimeFilters {
    fn optimize(&self, plan: PlanRef, _: &ConfigOptions) -> Result<PlanRef> {
        let mut filter_count = 0;
        let rewritten = plan.transform_up(|node| {
            let Some(join) = node.downcast_ref::<HashJoinExec>() else { return Ok(Transformed::no(node)) };
            let Some(source_side) = choose_filter_source(join) else { return Ok(Transformed::no(node)) };
            let mut children = Vec::new();
            for (side, child) in join.children().into_iter().enumerate() {
                let role = if side == source_side { FilterRole::Collect } else { FilterRole::Apply };
                let insert = |input, keys| insert_operator(role, filter_count, input, keys);
                children.push(match join.mode {
                    PartitionMode::Partitioned => insert_below_shuffle(child, &insert)?,
                    _ => insert(child.clone(), list_join_keys(join, side))?,
                });
            }
            filter_count += 1;
            replace_children_if_necessary(node, children).map(Transformed::yes)
        })?;
        Ok(rewritten.data)
    }

    fn name(&self) -> &str {
        "InsertRuntimeFilters"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Returns the index of the child whose keys should filter the other child. The join type must discard the unmatched
/// rows of that other child.
fn choose_filter_source(join: &HashJoinExec) -> Option<usize> {
    use JoinType::{Inner, Left, LeftAnti, LeftMark, LeftSemi, Right, RightAnti, RightMark, RightSemi};
    // The result of `NOT IN` also depends on unmatched rows: on whether there is any, and on whether one is null.
    if join.null_aware {
        return None;
    }
    let left_row_count = estimate_row_count(join.left());
    let right_row_count = estimate_row_count(join.right());
    let is_left_small = left_row_count.saturating_mul(MIN_ROW_COUNT_RATIO) <= right_row_count;
    let is_right_small = right_row_count.saturating_mul(MIN_ROW_COUNT_RATIO) <= left_row_count;
    let source_side = match join.join_type {
        Inner | LeftSemi | RightSemi | Left | LeftAnti | LeftMark if is_left_small => 0,
        Inner | LeftSemi | RightSemi | Right | RightAnti | RightMark if is_right_small => 1,
        _ => return None,
    };
    let is_useful = match (join.mode, join.join_type) {
        (PartitionMode::Partitioned, _) => is_shuffle_output(join.left()) && is_shuffle_output(join.right()),
        _ if source_side == 1 => false,
        // A broadcast join shuffles no row of its probe side, so only a scan can save work.
        (_, Inner | RightSemi) => find_scan_key_columns(join.right(), &list_join_keys(join, 1)).is_some(),
        // Ballista can't broadcast the left side of these, and shuffles both.
        _ => true,
    };
    is_useful.then_some(source_side)
}

fn list_join_keys(join: &HashJoinExec, side: usize) -> Keys {
    join.on.iter().map(|(left, right)| [left, right][side].clone()).collect()
}

fn get_shuffle_keys(plan: &PlanRef) -> Option<&Keys> {
    match plan.downcast_ref::<RepartitionExec>()?.partitioning() {
        Partitioning::Hash(keys, _) => Some(keys),
        _ => None,
    }
}

/// Returns whether `plan` is a shuffle, or reads one through nothing but [`PER_KEY_OPERATORS`].
fn is_shuffle_output(plan: &PlanRef) -> bool {
    let is_per_key = PER_KEY_OPERATORS.contains(&plan.name()) && plan.fetch().is_none();
    get_shuffle_keys(plan).is_some() || (is_per_key && is_shuffle_output(plan.children()[0]))
}

/// `plan` has to satisfy [`is_shuffle_output`].
fn insert_below_shuffle(plan: &PlanRef, insert: &dyn Fn(PlanRef, Keys) -> Result<PlanRef>) -> Result<PlanRef> {
    let input = plan.children()[0];
    let new_input = match get_shuffle_keys(plan) {
        Some(keys) => insert(input.clone(), keys.clone())?,
        None => insert_below_shuffle(input, insert)?,
    };
    replace_children_if_necessary(plan.clone(), vec![new_input])
}

fn insert_operator(role: FilterRole, filter_index: usize, mut input: PlanRef, keys: Keys) -> Result<PlanRef> {
    // Ballista broadcasts the input of a coalesce on the build side, which then needs no stage of its own.
    if role == FilterRole::Collect && input.name() == "CoalescePartitionsExec" {
        let collector = insert_operator(role, filter_index, input.children()[0].clone(), keys)?;
        return replace_children_if_necessary(input, vec![collector]);
    }
    if role == FilterRole::Apply
        && let Some(key_columns) = find_scan_key_columns(&input, &keys)
    {
        let runtime_filter = Some(PushedFilter { filter_index, key_columns });
        let push_filter = |node: PlanRef| {
            let Some(scan) = node.downcast_ref::<ScanExec>() else { return Ok(Transformed::no(node)) };
            let spec = ScanSpec { runtime_filter: runtime_filter.clone(), ..ScanSpec::clone(&scan.spec) };
            Ok(Transformed::yes(ScanExec::from_manifest(Arc::new(spec), scan.manifest.clone())))
        };
        input = input.transform_up(push_filter)?.data;
    }
    Ok(Arc::new(RuntimeFilterExec { role, filter_index, keys, input }))
}

fn estimate_row_count(plan: &PlanRef) -> usize {
    let statistics = StatisticsContext::new().compute(&**plan, &StatisticsArgs::new());
    let row_count = statistics.ok().and_then(|statistics| statistics.num_rows.get_value().copied());
    row_count.unwrap_or_else(|| plan.children().into_iter().map(estimate_row_count).max().unwrap_or(0))
}

/// Returns the index of each of `keys` among the columns of the scan below `plan`. Returns `None` if one is computed,
/// or if an operator in between does more than select rows and columns.
fn find_scan_key_columns(plan: &PlanRef, keys: &Keys) -> Option<Vec<usize>> {
    keys.iter().map(|key| find_scan_column(plan, get_column_index(key)?)).collect()
}

fn get_column_index(expression: &Arc<dyn PhysicalExpr>) -> Option<usize> {
    expression.downcast_ref::<Column>().map(Column::index)
}

/// Traces the output `column` of `node` to a column of a scan.
fn find_scan_column(node: &PlanRef, column: usize) -> Option<usize> {
    if node.is::<ScanExec>() {
        return Some(column);
    }
    if let Some(filter) = node.downcast_ref::<FilterExec>()
        && node.fetch().is_none()
    {
        let input_column = filter.projection().as_ref().map_or(column, |projection| projection[column]);
        return find_scan_column(filter.input(), input_column);
    }
    let projection = node.downcast_ref::<ProjectionExec>()?;
    find_scan_column(projection.input(), get_column_index(&projection.expr()[column].expr)?)
}
