//! Compiles a query's text to a logical plan, and that to stages.

use std::sync::Arc;

use ballista_core::extension::SessionConfigExt;
use cupel_common::config::Dialect;
use cupel_common::schema::Field;
use cupel_common::{Error, Result, catch_panic};
use datafusion::catalog::MemoryCatalogProviderList;
use datafusion::common::TableReference;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::{SQLOptions, SessionContext};
use datafusion::scalar::ScalarValue;
use tokio::runtime::Handle;

use super::distinct_expansion::expand_distinct_aggregates;
use super::error::{map_datafusion_error, wrap_external_error};
use super::exchanges::rewrite_exchanges;
use super::parse::{READ_ONLY_MESSAGE, build_located_error, find_described_table, parse_query};
use super::plan_checks::{check_supported_plan, create_optimizer_rules, is_correlated};
use super::predicate_expansion::check_predicate_expansion;
use super::runtime_filter::rule::InsertRuntimeFilters;
use super::shuffle::create_shuffle_config;
use super::stages::{QueryStage, are_stages_equivalent, plan_stages};
use super::strategy::{PlanStrategy, prefer_spilling_operators, replace_top_k_sorts};
use super::table::{BinPacker, RegisteredTable, SnapshotTableProvider, widen_empty_series_scans};
use crate::sql::{
    SESSION_STATE, check_set_operations, create_session_config, describe_columns, format_root_cause,
    replace_distinct_counts, rewrite_expressions,
};

const MAX_BROADCAST_BYTES: u64 = 10 << 20;
/// A broadcast input takes at most a task's memory divided by this.
const BROADCAST_MEMORY_DIVISOR: u64 = 16;
/// Converts the broadcast limit to rows, for inputs of which only the row count is estimated.
const BROADCAST_BYTES_PER_ROW: u64 = 64;

/// How a query is to be divided into stages.
#[derive(Clone, Copy)]
pub struct PlanOptions {
    pub strategy: PlanStrategy,
    pub uses_runtime_filters: bool,
    pub task_memory_bytes: u64,
}

pub struct QueryPlanner {
    context: SessionContext,
    runtime: Handle,
    /// The name of every table, column and nested field, in its declared letter case.
    known_names: Vec<String>,
}

impl QueryPlanner {
    /// `partition_count` is the number of tasks of a join or an aggregation.
    pub fn new(
        runtime: &Handle,
        tables: Vec<RegisteredTable>,
        partition_count: usize,
        bin_packer: BinPacker,
    ) -> Result<Self> {
        let config = create_session_config()
            .with_target_partitions(partition_count.max(2))
            // `parse_query` normalizes the identifiers.
            .set_bool("datafusion.sql_parser.enable_ident_normalization", false);
        let state = SessionStateBuilder::new_from_existing(SESSION_STATE.clone())
            .with_config(config)
            .with_optimizer_rules(create_optimizer_rules())
            .with_catalog_list(Arc::new(MemoryCatalogProviderList::new()))
            .build();
        let context = SessionContext::new_with_state(state);
        let mut known_names = Vec::new();
        for table in tables {
            known_names.extend(list_field_names(&table.descriptor.fields));
            known_names.push(table.name.clone());
            let reference = TableReference::bare(table.name.as_str());
            let provider = SnapshotTableProvider::new(table, bin_packer.clone());
            context.register_table(reference, Arc::new(provider)).map_err(map_datafusion_error)?;
        }
        Ok(Self { context, runtime: runtime.clone(), known_names })
    }

    /// Parses, checks and analyzes `sql`. Fails for a statement that would write anything.
    pub fn compile(&self, sql: &str, dialect: Dialect) -> Result<LogicalPlan> {
        catch_planner_panic(|| {
            let state = self.context.state();
            let plan = self.create_logical_plan(&state, sql, dialect)?;
            if dialect == Dialect::Spark {
                check_set_operations(&plan).map_err(map_datafusion_error)?;
            }
            let read_only = SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false);
            read_only.verify_plan(&plan).map_err(|_| Error::invalid(READ_ONLY_MESSAGE))?;
            check_supported_plan(&plan).map_err(map_datafusion_error)?;
            check_predicate_expansion(&plan).map_err(map_datafusion_error)?;
            let analyzed = state.analyzer().execute_and_check(plan, state.config_options(), |_, _| {});
            let plan = analyzed.map_err(map_datafusion_error)?;
            // This only reports the optimizer's errors. The plan is optimized once its subqueries are inlined.
            state.optimizer().optimize(plan.clone(), &state, |_, _| {}).map_err(map_datafusion_error)?;
            Ok(plan)
        })
    }

    fn create_logical_plan(&self, state: &SessionState, sql: &str, dialect: Dialect) -> Result<LogicalPlan> {
        let statement = parse_query(sql, dialect, &self.known_names)?;
        if let (Dialect::Spark, Some(table)) = (dialect, find_described_table(&statement)) {
            let plan = self.create_logical_plan(state, &format!("SELECT * FROM {table}"), dialect)?;
            return describe_columns(&plan).map_err(map_datafusion_error);
        }
        let references = state.resolve_table_references(&statement).unwrap_or_default();
        self.runtime.block_on(state.statement_to_plan(statement)).map_err(|error| {
            let mut message = format_root_cause(&error);
            if references.iter().any(|reference| self.is_unknown_table(state, reference)) {
                message += "; the tables are silver, dlq, runs and those of --table";
            }
            match error.diagnostic().and_then(|diagnostic| diagnostic.span) {
                Some(span) => build_located_error(sql, &message, span.start.line, span.start.column),
                None => Error::invalid(message),
            }
        })
    }

    fn is_unknown_table(&self, state: &SessionState, reference: &TableReference) -> bool {
        let is_function = state.table_functions().contains_key(reference.table());
        !is_function && !self.context.table_exist(reference.clone()).unwrap_or(false)
    }

    /// Replaces each uncorrelated scalar subquery with the value that `evaluate` returns for it. That value then prunes
    /// files like any literal, and tasks need not share it.
    pub fn inline_scalar_subqueries(
        &self,
        plan: LogicalPlan,
        evaluate: &dyn Fn(&LogicalPlan) -> Result<ScalarValue>,
    ) -> Result<LogicalPlan> {
        let inline_subquery = |expression: Expr| match &expression {
            Expr::ScalarSubquery(scalar) if !is_correlated(&scalar.subquery) => {
                let value = evaluate(&scalar.subquery).map_err(wrap_external_error)?;
                Ok(Transformed::yes(Expr::Literal(value, None)))
            }
            _ => Ok(Transformed::no(expression)),
        };
        let inlined = plan.transform_up_with_subqueries(|node| {
            rewrite_expressions(node, |expression| Ok(expression.transform_up(inline_subquery)?.data))
                .map(Transformed::yes)
        });
        Ok(inlined.map_err(map_datafusion_error)?.data)
    }

    /// Returns the stages of the analyzed `plan` in execution order. The last one produces the result.
    pub fn plan_stages(&self, plan: &LogicalPlan, options: PlanOptions) -> Result<Vec<QueryStage>> {
        catch_planner_panic(|| {
            let broadcast_bytes = (options.task_memory_bytes / BROADCAST_MEMORY_DIVISOR).min(MAX_BROADCAST_BYTES);
            if options.strategy == PlanStrategy::Fastest
                && let Ok((physical_plan, stages)) = self.plan_with_broadcast_limit(plan, options, broadcast_bytes)
                && are_stages_equivalent(&physical_plan, &stages)
            {
                return Ok(stages);
            }
            Ok(self.plan_with_broadcast_limit(plan, options, 0)?.1)
        })
    }

    fn plan_with_broadcast_limit(
        &self,
        plan: &LogicalPlan,
        options: PlanOptions,
        broadcast_bytes: u64,
    ) -> Result<(Arc<dyn ExecutionPlan>, Vec<QueryStage>)> {
        let mut state = self.context.state();
        let config = state.config().clone().with_batch_size(options.strategy.get_batch_rows());
        *state.config_mut() = create_shuffle_config(config, options.task_memory_bytes)
            .with_ballista_broadcast_join_threshold_bytes(broadcast_bytes as usize)
            .set_u64("datafusion.optimizer.hash_join_single_partition_threshold", broadcast_bytes)
            .set_u64(
                "datafusion.optimizer.hash_join_single_partition_threshold_rows",
                broadcast_bytes / BROADCAST_BYTES_PER_ROW,
            );
        let physical_plan = self.create_physical_plan(&mut state, plan, options).map_err(map_datafusion_error)?;
        Ok((physical_plan.clone(), plan_stages(physical_plan, state.config_options())?))
    }

    fn create_physical_plan(
        &self,
        state: &mut SessionState,
        plan: &LogicalPlan,
        options: PlanOptions,
    ) -> datafusion::common::Result<Arc<dyn ExecutionPlan>> {
        let is_spilling = options.strategy != PlanStrategy::Fastest;
        let mut optimized = state.optimizer().optimize(plan.clone(), state, |_, _| {})?;
        if is_spilling {
            prefer_spilling_operators(state.config_mut(), &optimized)?;
            optimized = state.optimizer().optimize(expand_distinct_aggregates(optimized)?, state, |_, _| {})?;
        }
        let logical_plan = widen_empty_series_scans(replace_distinct_counts(optimized)?)?;
        let mut plan = self.runtime.block_on(state.query_planner().create_physical_plan(&logical_plan, state))?;
        if is_spilling {
            plan = replace_top_k_sorts(plan)?;
        }
        plan = rewrite_exchanges(&plan)?;
        if options.uses_runtime_filters {
            plan = InsertRuntimeFilters.optimize(plan, state.config_options())?;
        }
        Ok(plan)
    }
}

fn catch_planner_panic<T>(plan: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_panic(plan).ok_or_else(|| Error::invalid("the query can't be planned"))?
}

/// Returns the names of `fields` and of all fields nested in them.
fn list_field_names(fields: &[Field]) -> Vec<String> {
    let mut names = Vec::new();
    let mut stack = Vec::from_iter(fields);
    while let Some(field) = stack.pop() {
        names.push(field.name.clone());
        stack.extend(field.ty.children());
    }
    names
}
