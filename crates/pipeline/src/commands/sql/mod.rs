//! `cupel sql`: plans a query over snapshots of its tables, runs it, and delivers its result.

mod gold;
mod query_runner;
mod result_rows;
mod tables;

use std::sync::Arc;

use cupel_common::Result;
use cupel_common::config::PipelineFile;
use cupel_common::options::{SqlOptions, SqlOutput};
use cupel_common::summary::QueryResult;
use cupel_engine::query::{PlanStrategy, QueryPlanner, QueryStage, RegisteredTable};
use cupel_engine::stages::query::QuerySink;
use cupel_table::{TableDescriptor, sum_file_sizes};
use datafusion::logical_expr::LogicalPlan;

use self::gold::GoldTable;
use self::query_runner::{QueryOutput, QueryRunner};
use self::result_rows::send_rows;
use self::tables::{open_query_tables, open_tables_for_check};
use crate::context::JobContext;

const MAX_PARTITION_COUNT: usize = 512;
/// Small tasks keep their hash tables in the CPU cache, but each task costs time to schedule.
const TARGET_TASKS_PER_CORE: u64 = 8;
/// Each task of a scan builds the hash table of a broadcast join again.
const TARGET_SCAN_TASKS_PER_CORE: u64 = 2;
const MIN_TARGET_TASK_BYTES: u64 = 32 << 20;
const MAX_SCAN_TASK_BYTES: u64 = 256 << 20;
/// A join's hash table takes up to about this many times the bytes that its rows take in Parquet.
const MEMORY_BYTES_PER_STORED_BYTE: u64 = 8;

pub fn run_query(context: &JobContext, config: &PipelineFile, options: &SqlOptions) -> Result<QueryResult> {
    let planner = create_planner(context, open_query_tables(context, config, options)?)?;
    let plan = planner.compile(&options.query, config.dialect)?;
    let gold_table = match &options.output {
        SqlOutput::Table { url, partition_by, format } => {
            Some(GoldTable::open(context, config, options, url, plan.schema().as_arrow(), partition_by, *format)?)
        }
        _ => None,
    };
    let (mut result, output) =
        context.retry_after_fetch_failure(|_| execute_plan(context, &planner, &plan, options, gold_table.as_ref()))?;
    if let Some(table) = gold_table {
        (result.table_version, result.partitions_replaced) = table.commit(output.files)?;
    }
    result.seconds = context.start_time.elapsed().as_secs_f64();
    Ok(result)
}

/// Runs `plan`, and sends the client its rows if `options` asks for them.
fn execute_plan(
    context: &JobContext,
    planner: &QueryPlanner,
    plan: &LogicalPlan,
    options: &SqlOptions,
    gold_table: Option<&GoldTable<'_>>,
) -> Result<(QueryResult, QueryOutput)> {
    context.staging.release_area();
    let runner = QueryRunner::new(context, planner, !options.no_runtime_filter);
    let plan = runner.inline_subqueries(plan.clone())?;
    let (stages, output) = match (&options.output, gold_table) {
        (SqlOutput::Plan, _) => (runner.plan_stages(&plan, PlanStrategy::Fastest)?, QueryOutput::default()),
        (_, Some(table)) => runner.run_plan(&plan, || QuerySink::Table(Box::new(table.create_write_target())))?,
        (SqlOutput::Analysis, _) => runner.run_plan(&plan, || QuerySink::Count)?,
        _ => runner.run_plan(&plan, || QuerySink::Rows)?,
    };
    if options.output == SqlOutput::Rows {
        send_rows(context, &stages[stages.len() - 1].schema(), &output.blocks)?;
    }
    let format_stage = |stage: &QueryStage| stage.format_plan(&stages, &output.removed_row_counts);
    let plan_text = Vec::from_iter(stages.iter().map(format_stage)).join("\n");
    Ok((QueryResult { rows: output.row_count, plan: plan_text, ..runner.into_metrics() }, output))
}

/// Fails if `query` does not compile against a silver that has `descriptor`.
pub fn check_query(
    context: &JobContext,
    config: &PipelineFile,
    descriptor: &TableDescriptor,
    query: &str,
) -> Result<()> {
    let tables = open_tables_for_check(context, config, descriptor)?;
    QueryPlanner::new(context.storage.runtime(), tables, 1, Arc::new(|_| Vec::new()))?
        .compile(query, config.dialect)?;
    Ok(())
}

/// Returns a planner whose partition count and task size suit the size of `tables` and of the cluster.
fn create_planner(context: &JobContext, tables: Vec<RegisteredTable>) -> Result<QueryPlanner> {
    let limits = context.get_resource_limits()?;
    let compute_task_bytes = move |total_bytes: u64, tasks_per_core: u64| {
        total_bytes.div_ceil(tasks_per_core * limits.core_count as u64).max(MIN_TARGET_TASK_BYTES)
    };
    let stored_bytes: u64 = tables.iter().map(|table| sum_file_sizes(&table.files)).sum();
    let task_bytes = compute_task_bytes(stored_bytes, TARGET_TASKS_PER_CORE);
    let task_memory_bytes = (task_bytes * MEMORY_BYTES_PER_STORED_BYTE).min(limits.task_memory_bytes);
    let task_count = limits.compute_task_count(stored_bytes * MEMORY_BYTES_PER_STORED_BYTE, task_memory_bytes);
    let split_scan = move |sizes: &[u64]| {
        let task_bytes = compute_task_bytes(sizes.iter().sum(), TARGET_SCAN_TASKS_PER_CORE);
        limits.bin_pack(sizes, task_bytes.min(MAX_SCAN_TASK_BYTES))
    };
    QueryPlanner::new(context.storage.runtime(), tables, task_count.min(MAX_PARTITION_COUNT), Arc::new(split_scan))
}
