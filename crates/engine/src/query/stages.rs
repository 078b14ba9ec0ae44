//! The stages that Ballista plans for a query, and their tasks.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use ballista_core::execution_plans::UnresolvedShuffleExec;
use ballista_core::serde::scheduler::PartitionLocation;
use ballista_scheduler::planner::{DefaultDistributedPlanner, DistributedPlanner, remove_unresolved_shuffles};
use ballista_scheduler::state::task_builder::restrict_plan_to_partitions;
use cupel_common::text::{format_count, pluralize};
use cupel_common::{Error, Result};
use datafusion::common::config::ConfigOptions;
use datafusion::physical_optimizer::sanity_checker::check_input_requirements;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::{ExecutionPlan, displayable};
use prost::Message;

use super::codec::encode_plan;
use super::error::{map_ballista_error, map_datafusion_error};
use super::runtime_filter::exec::{FilterRole, RuntimeFilterExec};
use super::scan::ScanExec;
use super::shuffle::MapOutput;
use crate::stage::TaskPayload;

type PlanRef = Arc<dyn ExecutionPlan>;

#[derive(Message)]
pub struct QueryTask {
    /// A shuffle writer, whose input has only the task's partitions.
    #[prost(bytes = "vec", tag = "1")]
    pub plan: Vec<u8>,
    /// The index of the task's first partition in its stage.
    #[prost(uint64, tag = "2")]
    pub first_partition: u64,
}

impl TaskPayload for QueryTask {
    fn encode_payload(&self) -> Result<Vec<u8>> {
        Ok(self.encode_to_vec())
    }

    fn decode_payload(bytes: &[u8]) -> Result<Self> {
        Self::decode(bytes).map_err(Error::failed)
    }
}

/// The shuffle files of the finished stages, by stage id and partition.
#[derive(Default)]
pub struct StageOutputs(HashMap<usize, HashMap<usize, Vec<PartitionLocation>>>);

impl StageOutputs {
    pub fn insert_stage<'a>(&mut self, stage_id: usize, map_outputs: impl Iterator<Item = &'a MapOutput>) {
        let partitions = self.0.entry(stage_id).or_default();
        for (task_index, output) in map_outputs.enumerate() {
            for location in output.list_locations(stage_id, task_index) {
                partitions.entry(location.partition_id.partition_id).or_default().push(location);
            }
        }
    }
}

pub struct QueryStage {
    pub id: usize,
    /// The row count of the batches that its operators produce.
    pub batch_rows: usize,
    /// The shuffle writer at the root of the stage's plan.
    writer: PlanRef,
}

/// Returns the stages of `plan` in an order in which they can run. The last one produces the result.
pub fn plan_stages(plan: PlanRef, options: &ConfigOptions) -> Result<Vec<QueryStage>> {
    let writers = DefaultDistributedPlanner::new().plan_query_stages(&"query".into(), plan, options);
    let batch_rows = usize::from(options.execution.batch_size);
    let mut pending_stages = Vec::new();
    for writer in writers.map_err(map_ballista_error)? {
        pending_stages.push(QueryStage { id: writer.stage_id(), batch_rows, writer });
    }
    let mut stages = Vec::new();
    while !pending_stages.is_empty() {
        let is_ready = |stage: &QueryStage| !pending_stages.iter().any(|other| stage.depends_on(other));
        let index = pending_stages.iter().position(is_ready);
        stages.push(pending_stages.remove(index.ok_or_else(|| Error::failed("the query's stages form a cycle"))?));
    }
    Ok(stages)
}

/// Returns whether `stages` compute the result of `plan`. Ballista changes a join to or from a broadcast without regard
/// to the operators above it, which may rely on the join's order, or on its limit applying to a single partition.
pub(super) fn are_stages_equivalent(plan: &PlanRef, stages: &[QueryStage]) -> bool {
    let is_sensitive = |join: &HashJoinExec| {
        join.properties().output_ordering().is_some() || join.properties().partitioning.partition_count() == 1
    };
    let list_modes = |joins: Vec<&HashJoinExec>| {
        let mut modes =
            Vec::from_iter(joins.iter().map(|join| (*join.partition_mode() as u8, *join.join_type() as u8)));
        modes.sort_unstable();
        modes
    };
    let planned_joins = list_hash_joins(plan);
    let staged_joins = stages.iter().flat_map(|stage| list_hash_joins(&stage.writer)).collect();
    (!planned_joins.iter().copied().any(is_sensitive) || list_modes(planned_joins) == list_modes(staged_joins))
        && stages.iter().all(QueryStage::meets_requirements)
}

impl QueryStage {
    pub fn schema(&self) -> SchemaRef {
        self.get_input().schema()
    }

    /// Returns the index of the runtime filter whose keys this stage collects.
    pub fn find_collected_filter(&self) -> Option<usize> {
        self.list_filters(FilterRole::Collect).pop()
    }

    /// Returns the indexes of the runtime filters that this stage applies.
    pub fn list_applied_filters(&self) -> Vec<usize> {
        self.list_filters(FilterRole::Apply)
    }

    /// `stage_outputs` has to hold the stages that this one reads.
    pub fn create_tasks(&self, stage_outputs: &StageOutputs) -> Result<Vec<QueryTask>> {
        let plan = remove_unresolved_shuffles(self.writer.clone(), &stage_outputs.0).map_err(map_ballista_error)?;
        let task_count = self.count_tasks();
        let create_task = |partition: usize| {
            let mut plan = plan.clone();
            if task_count > 1 {
                plan = restrict_plan_to_partitions(plan, &[partition], None)?;
            }
            Ok(QueryTask { plan: encode_plan(plan)?.into(), first_partition: partition as u64 })
        };
        (0..task_count).map(|partition| create_task(partition).map_err(map_datafusion_error)).collect()
    }

    /// Returns whether each operator still gets the order and the distribution that it needs.
    fn meets_requirements(&self) -> bool {
        // A shuffle reader does not declare the order of its files.
        let is_valid = |node: &PlanRef| node.is::<SortPreservingMergeExec>() || check_input_requirements(node).is_ok();
        !self.has_repartition() && list_operators(self.get_input()).into_iter().all(is_valid)
    }

    /// `removed_row_counts` is by filter index, and is empty if `stages` have not run.
    pub fn format_plan(&self, stages: &[Self], removed_row_counts: &BTreeMap<usize, u64>) -> String {
        let mut lines = vec![format!("Stage {}, {}", self.id, pluralize(self.count_tasks() as u64, "task"))];
        let is_final = stages.last().is_some_and(|last| last.id == self.id);
        let mut stack = vec![(1, if is_final { self.get_input() } else { &self.writer })];
        while let Some((depth, node)) = stack.pop() {
            let mut line = format!("{}{}", "  ".repeat(depth), displayable(&**node).one_line().to_string().trim_end());
            if let Some(filter) = node.downcast_ref::<RuntimeFilterExec>()
                && filter.role == FilterRole::Apply
                && let Some(source) =
                    stages.iter().find(|stage| stage.find_collected_filter() == Some(filter.filter_index))
            {
                line += &format!(", from the keys of stage {}", source.id);
                if let Some(&row_count) = removed_row_counts.get(&filter.filter_index) {
                    line += &format!(": removed {} rows", format_count(row_count));
                }
            }
            lines.push(line);
            if !node.is::<ScanExec>() {
                stack.extend(node.children().into_iter().rev().map(|child| (depth + 1, child)));
            }
        }
        lines.join("\n")
    }

    fn get_input(&self) -> &PlanRef {
        self.writer.children()[0]
    }

    /// A repartition within a stage needs all of its input, so such a stage is one task.
    fn count_tasks(&self) -> usize {
        if self.has_repartition() { 1 } else { self.get_input().properties().partitioning.partition_count() }
    }

    fn has_repartition(&self) -> bool {
        list_operators(&self.writer).iter().any(|node| node.is::<RepartitionExec>())
    }

    fn list_filters(&self, role: FilterRole) -> Vec<usize> {
        let filters =
            list_operators(&self.writer).into_iter().filter_map(|node| node.downcast_ref::<RuntimeFilterExec>());
        filters.filter(|filter| filter.role == role).map(|filter| filter.filter_index).collect()
    }

    fn depends_on(&self, other: &Self) -> bool {
        let reads_other = |node: &PlanRef| {
            node.downcast_ref::<UnresolvedShuffleExec>().is_some_and(|input| input.stage_id == other.id)
        };
        list_operators(&self.writer).into_iter().any(reads_other)
            || other.find_collected_filter().is_some_and(|filter| self.list_applied_filters().contains(&filter))
    }
}

fn list_hash_joins(plan: &PlanRef) -> Vec<&HashJoinExec> {
    list_operators(plan).into_iter().filter_map(|node| node.downcast_ref()).collect()
}

fn list_operators(plan: &PlanRef) -> Vec<&PlanRef> {
    let mut operators = Vec::new();
    let mut stack = vec![plan];
    while let Some(node) = stack.pop() {
        operators.push(node);
        stack.extend(node.children());
    }
    operators
}
