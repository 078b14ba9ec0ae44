//! Runs users' SQL. DataFusion optimizes a query, Ballista's planner splits it into [`QueryStage`]s, and Ballista's
//! shuffle moves the rows between them.
//!
//! The coordinator submits the stages in turn, and accepts one output for each task. So a lost executor costs a retry,
//! and cannot duplicate or lose a row.

mod codec;
mod cte_expansion;
mod distinct_expansion;
mod error;
mod exchanges;
mod input_batches;
mod parse;
mod plan_checks;
mod planner;
mod predicate_expansion;
mod pruning;
mod runtime_filter;
mod scan;
mod shuffle;
mod stages;
mod stored_nans;
mod strategy;
mod table;
mod task_resources;
mod window;

pub(crate) use codec::decode_plan;
pub use error::is_out_of_memory;
pub(crate) use error::map_datafusion_error;
pub use parse::list_identifiers;
pub use planner::{PlanOptions, QueryPlanner};
pub use shuffle::MapOutput;
pub(crate) use shuffle::{ShuffleFeed, create_shuffle_config};
pub use stages::{QueryStage, QueryTask, StageOutputs};
pub use strategy::PlanStrategy;
pub use table::{BinPacker, RegisteredTable};
pub(crate) use task_resources::TaskResources;
