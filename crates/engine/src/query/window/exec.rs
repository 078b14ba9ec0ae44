//! The window operator in a task's plan.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::windows::WindowAggExec;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};

use super::stream::create_window_stream;

/// Returns `node`, or its replacement if it is a [`WindowAggExec`].
pub fn replace_window_operator(node: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
    match node.downcast_ref::<WindowAggExec>() {
        Some(window) => Arc::new(SpillingWindowExec { window: window.clone() }),
        None => node,
    }
}

/// Has the properties and the result of `window`.
#[derive(Debug)]
struct SpillingWindowExec {
    window: WindowAggExec,
}

impl DisplayAs for SpillingWindowExec {
    fn fmt_as(&self, format: DisplayFormatType, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.window.fmt_as(format, formatter)
    }
}

impl ExecutionPlan for SpillingWindowExec {
    fn name(&self) -> &str {
        "SpillingWindowExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.window.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.window.children()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.window.apply_expressions(visit)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        replace_children_if_necessary(Arc::new(self.window.clone()), children).map(replace_window_operator)
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        create_window_stream(&self.window, self.window.input().execute(partition, context.clone())?, &context)
    }
}
