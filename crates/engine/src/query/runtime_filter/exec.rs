//! The operator at each end of a runtime filter.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr_common::utils::evaluate_expressions_to_arrays;
use datafusion::physical_plan::statistics::{ChildStats, StatisticsArgs};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::StreamExt;
use serde::{Deserialize, Serialize};

use super::hash::hash_keys;
use crate::query::task_resources::TaskResources;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum FilterRole {
    /// Passes all rows, and collects the hashes of their keys.
    Collect,
    /// Passes the rows whose key may be in the filter.
    Apply,
}

#[derive(Clone, Debug)]
pub struct RuntimeFilterExec {
    pub role: FilterRole,
    /// Identifies the filter within its query.
    pub filter_index: usize,
    pub keys: Vec<Arc<dyn PhysicalExpr>>,
    pub input: Arc<dyn ExecutionPlan>,
}

impl RuntimeFilterExec {
    fn process_batch(&self, batch: RecordBatch, resources: &TaskResources) -> Result<RecordBatch> {
        let hashes = hash_keys(&evaluate_expressions_to_arrays(&self.keys, &batch)?, batch.num_rows())?;
        if self.role == FilterRole::Collect {
            resources.collect_hashes(&hashes);
            return Ok(batch);
        }
        let filter = resources.get_filter(self.filter_index)?;
        let mut rows = Vec::new();
        filter.bloom_filter.probe(&hashes, |hash| hash, |row| rows.push(row as u32));
        if rows.len() == hashes.len() {
            return Ok(batch);
        }
        filter.removed_row_count.fetch_add((hashes.len() - rows.len()) as u64, Relaxed);
        Ok(take_record_batch(&batch, &UInt32Array::from(rows))?)
    }
}

impl DisplayAs for RuntimeFilterExec {
    fn fmt_as(&self, _: DisplayFormatType, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self.role {
            FilterRole::Collect => "Collect the keys for a filter",
            FilterRole::Apply => "Runtime Bloom filter",
        })
    }
}

impl ExecutionPlan for RuntimeFilterExec {
    fn name(&self) -> &str {
        "RuntimeFilterExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.keys.iter().try_fold(TreeNodeRecursion::Continue, |flow, key| flow.visit_sibling(|| visit(key)))
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self { input: children.remove(0), ..Self::clone(&self) }))
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        vec![ChildStats::At(partition)]
    }

    fn statistics_from_inputs(&self, inputs: &[Arc<Statistics>], _: &StatisticsArgs) -> Result<Arc<Statistics>> {
        Ok(Arc::new(Statistics::clone(&inputs[0]).to_inexact()))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let resources = TaskResources::from_context(&context)?;
        let operator = self.clone();
        let batches = self.input.execute(partition, context)?;
        let batches = batches.map(move |batch| operator.process_batch(batch?, &resources));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
