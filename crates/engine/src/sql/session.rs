//! The DataFusion session in which all SQL is planned and run.

use std::sync::{Arc, LazyLock};

use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::optimizer::Analyzer;

use super::idioms::IdiomPlanner;
use super::temporal::TemporalPlanner;
use super::{analyzer, functions, spark};
use cupel_common::schema::UTC;
use datafusion::prelude::SessionConfig;

/// Has Cupel's functions, planners and analyzer rules, and no tables.
pub static SESSION_STATE: LazyLock<SessionState> = LazyLock::new(|| {
    let mut builder = SessionStateBuilder::new().with_config(create_session_config()).with_default_features();
    builder.scalar_functions().get_or_insert_default().extend(functions::list_scalar_functions());
    builder
        .scalar_functions()
        .get_or_insert_default()
        .extend(spark::list_scalar_functions().chain([spark::SPARK_CALL.clone()]));
    builder.aggregate_functions().get_or_insert_default().extend(functions::list_aggregate_functions());
    builder
        .expr_planners()
        .get_or_insert_default()
        .splice(..0, [Arc::new(spark::SparkPlanner) as _, Arc::new(TemporalPlanner) as _, Arc::new(IdiomPlanner) as _]);
    *builder.analyzer() = Some(Analyzer::with_rules(analyzer::create_rules()));
    builder.with_type_planner(Arc::new(TemporalPlanner)).build()
});

/// Returns the configuration that the planner and the tasks share.
pub fn create_session_config() -> SessionConfig {
    SessionConfig::new()
        .set_bool("datafusion.optimizer.enable_round_robin_repartition", false)
        .set_bool("datafusion.optimizer.enable_dynamic_filter_pushdown", false)
        .set_str("datafusion.execution.time_zone", UTC)
        .set_bool("datafusion.sql_parser.collect_spans", true)
        .set_bool("datafusion.sql_parser.map_string_types_to_utf8view", false)
        // A scalar subquery that the optimizer creates becomes a join, since its value can't cross stages otherwise.
        .set_bool("datafusion.optimizer.enable_physical_uncorrelated_scalar_subquery", false)
}
