//! The choice between DataFusion's fastest operators and those that can spill.
//!
//! | Fails when the memory pool is full | Replacement |
//! |---|---|
//! | Hash join | Sort-merge join |
//! | Top-k sort, for `ORDER BY` with `LIMIT` or `OFFSET` | A full sort, and then a limit |
//! | Top-k aggregation | A full aggregation |
//! | An accumulator's set of distinct values | A grouping by those values, in `distinct_expansion` |

use std::sync::Arc;

use arrow::datatypes::DataType;
use cupel_common::BATCH_ROWS;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{ExprSchemable, LogicalPlan};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::limit::LocalLimitExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::prelude::SessionConfig;

use super::stored_nans::contains_float;

/// A merge holds a few batches of each spilled run, so smaller batches let it fit wider rows.
const SPILLING_BATCH_ROWS: usize = 1024;
/// The row count of the last strategy's batches.
pub const MIN_BATCH_ROWS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum PlanStrategy {
    Fastest,
    /// For a query that has run out of memory under [`Self::Fastest`].
    Spilling,
    /// Like [`Self::Spilling`], for rows of hundreds of kilobytes.
    SmallBatches,
}

impl PlanStrategy {
    /// Returns the strategy to try if this one runs out of memory.
    pub fn get_fallback(self) -> Option<Self> {
        match self {
            Self::Fastest => Some(Self::Spilling),
            Self::Spilling => Some(Self::SmallBatches),
            Self::SmallBatches => None,
        }
    }

    pub(super) fn get_batch_rows(self) -> usize {
        match self {
            Self::Fastest => BATCH_ROWS,
            Self::Spilling => SPILLING_BATCH_ROWS,
            Self::SmallBatches => MIN_BATCH_ROWS,
        }
    }
}

pub fn prefer_spilling_operators(config: &mut SessionConfig, plan: &LogicalPlan) -> Result<()> {
    let options = &mut config.options_mut().optimizer;
    options.prefer_hash_join = plan.exists(has_composite_float_key)?;
    options.enable_topk_aggregation = false;
    Ok(())
}

/// A sort puts -0.0 before 0.0, but a sort-merge join takes them for equal. It would then miss the matches of a later key.
fn has_composite_float_key(node: &LogicalPlan) -> Result<bool> {
    let LogicalPlan::Join(join) = node else { return Ok(false) };
    let key_types = join.on.iter().map(|(key, _)| key.get_type(join.left.schema())).collect::<Result<Vec<_>>>()?;
    let is_composite = key_types.len() > 1 || key_types.iter().any(DataType::is_nested);
    Ok(is_composite && key_types.iter().any(contains_float))
}

pub fn replace_top_k_sorts(plan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    let replaced = plan.transform_up(|node| {
        if let Some(sort) = node.downcast_ref::<SortExec>()
            && let Some(limit) = sort.fetch()
        {
            return Ok(Transformed::yes(Arc::new(LocalLimitExec::new(Arc::new(sort.with_fetch(None)), limit)) as _));
        }
        Ok(Transformed::no(node))
    })?;
    Ok(replaced.data)
}
