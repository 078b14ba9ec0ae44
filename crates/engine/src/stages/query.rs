//! Runs one task of one stage of a query.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{ArrayRef, AsArray, RecordBatch, new_null_array};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::FieldRef;
use cupel_common::schema::{FieldNaming, build_arrow_schema};
use cupel_common::{Error, Result, catch_panic};
use cupel_storage::TempDirectory;
use cupel_table::{DataFile, TableDescriptor};
use datafusion::execution::TaskContext as DataFusionContext;
use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionConfig;
use futures::StreamExt;
use futures::stream::select_all;
use serde::{Deserialize, Serialize};

use super::filter::FilterId;
use super::write::WriteTarget;
use crate::column_matching::match_columns;
use crate::query::{
    MapOutput, QueryTask, ShuffleFeed, TaskResources, create_shuffle_config, decode_plan, map_datafusion_error,
};
use crate::sql::{SESSION_STATE, create_session_config};
use crate::stage::{Stage, TaskContext};
use crate::staging::{BlockWriter, KeyShuffleFile, KeySpiller, RowBlock, ShuffleEnvironment};

/// The memory that a sort sets aside to merge its runs, unless the pool is small.
const MAX_MERGE_RESERVATION_BYTES: usize = 10 << 20;

#[derive(Serialize, Deserialize)]
pub struct QueryExecutionStage {
    pub stage_id: usize,
    /// The runtime filters that the stage applies, by filter index.
    pub filters: BTreeMap<usize, FilterId>,
    /// The row count of the batches that sorts, joins and aggregations produce.
    pub batch_rows: usize,
    pub sink: QuerySink,
}

#[derive(Serialize, Deserialize)]
pub enum QuerySink {
    /// Writes the input of a later stage.
    Shuffle,
    /// Stages the rows for the coordinator.
    Rows,
    /// Only counts the rows.
    Count,
    Table(Box<WriteTarget>),
}

#[derive(Default, Serialize, Deserialize)]
pub struct QueryTaskOutput {
    pub map_output: Option<MapOutput>,
    pub row_blocks: Vec<RowBlock>,
    pub data_files: Vec<DataFile>,
    /// The hashes for a runtime filter.
    pub key_files: Vec<KeyShuffleFile>,
    pub row_count: u64,
    /// By filter index, the count of rows that each runtime filter removed.
    pub removed_row_counts: BTreeMap<usize, u64>,
    pub bytes_read: u64,
}

impl Stage for QueryExecutionStage {
    const NAME: &str = "query";
    type Task = QueryTask;
    type Output = QueryTaskOutput;

    fn run(&self, task: QueryTask, context: &TaskContext<'_>) -> Result<QueryTaskOutput> {
        let mut filters = BTreeMap::new();
        for (&index, filter) in &self.filters {
            filters.insert(index, context.services.get_filter(&filter.id, filter.block_count)?);
        }
        let resources = Arc::new(TaskResources::new(context.storage.clone(), filters));
        let environment = context.staging.open_shuffle_environment()?;
        let config = create_session_config().with_batch_size(self.batch_rows).with_extension(resources.clone());
        let config = environment.enable_tls(create_shuffle_config(config, context.memory_limit_bytes));
        let spill_directory = TempDirectory::create()?;
        let datafusion_context = create_datafusion_context(config, spill_directory.path(), context.memory_limit_bytes)?;
        let writer = decode_plan(&task.plan, &datafusion_context).map_err(map_datafusion_error)?;
        let plan = environment.bind_readers(writer.children()[0].clone()).map_err(map_datafusion_error)?;
        let runner = TaskRunner { context, datafusion_context, resources, plan };
        match &self.sink {
            QuerySink::Shuffle => runner.write_shuffle(writer, self.stage_id, task.first_partition, &environment),
            QuerySink::Rows => runner.stage_rows(),
            QuerySink::Count => runner.execute(|_, _| Ok(())),
            QuerySink::Table(target) => runner.write_table(target),
        }
    }
}

fn create_datafusion_context(
    config: SessionConfig,
    spill_directory: &Path,
    memory_limit_bytes: u64,
) -> Result<Arc<DataFusionContext>> {
    // The remaining third is for the readers and writers, which do not use the pool.
    let pool_bytes = memory_limit_bytes as usize / 3 * 2;
    let runtime = RuntimeEnvBuilder::new()
        .with_temp_file_path(spill_directory)
        .with_memory_pool(Arc::new(FairSpillPool::new(pool_bytes)))
        .build_arc()
        .map_err(map_datafusion_error)?;
    let config = config.with_sort_spill_reservation_bytes((pool_bytes / 10).min(MAX_MERGE_RESERVATION_BYTES));
    Ok(Arc::new(DataFusionContext::from(&*SESSION_STATE).with_session_config(config).with_runtime(runtime)))
}

struct TaskRunner<'a> {
    context: &'a TaskContext<'a>,
    datafusion_context: Arc<DataFusionContext>,
    resources: Arc<TaskResources>,
    plan: Arc<dyn ExecutionPlan>,
}

impl TaskRunner<'_> {
    fn write_table(&self, target: &WriteTarget) -> Result<QueryTaskOutput> {
        let mut output = QueryTaskOutput::default();
        let data_files = target.write_files(self.context, |writer| {
            output = self.execute(|_, batch| {
                let batch = cast_to_table_schema(&batch, &target.descriptor)?;
                check_partition_values(&batch, &target.descriptor)?;
                writer.write(&batch)
            })?;
            Ok(())
        })?;
        Ok(QueryTaskOutput { data_files, ..output })
    }

    fn stage_rows(&self) -> Result<QueryTaskOutput> {
        let mut writer = BlockWriter::new(&self.context.staging, 1, self.context.memory_limit_bytes);
        let output = self.execute(|_, batch| writer.write_batch(0, batch))?;
        Ok(QueryTaskOutput { row_blocks: writer.finish()?.concat(), ..output })
    }

    fn write_shuffle(
        &self,
        writer: Arc<dyn ExecutionPlan>,
        stage_id: usize,
        first_partition: u64,
        environment: &ShuffleEnvironment,
    ) -> Result<QueryTaskOutput> {
        let runtime = self.context.storage.runtime();
        let partitions = Vec::from_iter((first_partition as usize..).take(self.count_partitions()));
        let config = self.datafusion_context.session_config();
        let feed = runtime.block_on(async { ShuffleFeed::start(writer, stage_id, &partitions, environment, config) });
        let feed = feed.map_err(map_datafusion_error)?;
        let mut has_writer_failed = false;
        let result = self.execute(|partition, batch| {
            has_writer_failed = !feed.send_batch(partition, batch);
            if has_writer_failed { Err(Error::failed("the shuffle writer has stopped")) } else { Ok(()) }
        });
        if !has_writer_failed && result.is_err() {
            return result;
        }
        let map_output = runtime.block_on(feed.finish()).map_err(map_datafusion_error)?;
        Ok(QueryTaskOutput { map_output: Some(map_output), ..result? })
    }

    fn count_partitions(&self) -> usize {
        self.plan.properties().partitioning.partition_count()
    }

    /// Passes each batch of the plan to `emit`, with its partition.
    fn execute(&self, mut emit: impl FnMut(usize, RecordBatch) -> Result<()>) -> Result<QueryTaskOutput> {
        let storage = &self.context.storage;
        let start_stream = |partition| {
            let stream = self.plan.execute(partition, self.datafusion_context.clone()).map_err(map_datafusion_error)?;
            Ok(stream.map(move |batch| (partition, batch)))
        };
        // Operators spawn tasks when they start, which requires the runtime's context.
        let start_streams = async { (0..self.count_partitions()).map(start_stream).collect::<Result<Vec<_>>>() };
        let mut batches = select_all(storage.runtime().block_on(start_streams)?);
        let mut key_spiller = KeySpiller::new(&self.context.staging, self.context.memory_limit_bytes);
        let mut row_count = 0;
        loop {
            let next = catch_panic(|| storage.runtime().block_on(storage.run_until_cancelled(batches.next())));
            let next = next.ok_or_else(|| Error::invalid("a value is out of range for the query"))?;
            for hash in self.resources.take_collected_hashes() {
                key_spiller.push_hash(hash)?;
            }
            let Some((partition, batch)) = next? else { break };
            let batch = batch.map_err(map_datafusion_error)?;
            row_count += batch.num_rows() as u64;
            self.context.services.report_progress(0, batch.num_rows() as u64);
            emit(partition, batch)?;
        }
        Ok(QueryTaskOutput {
            key_files: key_spiller.finish()?,
            row_count,
            removed_row_counts: self.resources.count_removed_rows(),
            bytes_read: self.resources.bytes_read.load(Relaxed),
            ..QueryTaskOutput::default()
        })
    }
}

/// A column of the table that `batch` lacks is null.
fn cast_to_table_schema(batch: &RecordBatch, descriptor: &TableDescriptor) -> Result<RecordBatch> {
    let schema = build_arrow_schema(&descriptor.fields, FieldNaming::Logical);
    let options = CastOptions { safe: false, ..CastOptions::default() };
    let cast_column = |(field, array): (&FieldRef, Option<&ArrayRef>)| match array {
        Some(array) => cast_with_options(array, field.data_type(), &options)
            .map_err(|error| Error::invalid(format!("the column `{}`: {error}", field.name()))),
        None => Ok(new_null_array(field.data_type(), batch.num_rows())),
    };
    let arrays = schema.fields().iter().zip(match_columns(batch, &schema)).map(cast_column).collect::<Result<_>>()?;
    Ok(RecordBatch::try_new(schema, arrays)?)
}

fn check_partition_values(batch: &RecordBatch, descriptor: &TableDescriptor) -> Result<()> {
    for &column in &descriptor.partition_by {
        let strings = batch.column(column).as_string_opt::<i32>();
        if strings.is_some_and(|strings| strings.iter().any(|value| value == Some(""))) {
            let name = &descriptor.fields[column].name;
            return Err(Error::invalid(format!(
                "the partition column `{name}` would store empty strings as null; select NULLIF({name}, '') instead"
            )));
        }
    }
    Ok(())
}
