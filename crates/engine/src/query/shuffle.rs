//! Connects a task to Ballista's shuffle, whose files lie in the job's staging area.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use ballista_core::JobId;
use ballista_core::config::{
    BALLISTA_CLIENT_IO_RETRY_WAIT_TIME_MS, BALLISTA_SHUFFLE_COLLECT_DISTINCT_COUNTS,
    BALLISTA_SHUFFLE_COMPRESSION_CODEC, BALLISTA_SHUFFLE_READER_MAX_BYTES_IN_FLIGHT,
    BALLISTA_SHUFFLE_SORT_BASED_BATCH_SIZE, BALLISTA_SHUFFLE_SORT_BASED_MEMORY_LIMIT_PER_TASK_BYTES,
    BALLISTA_SHUFFLE_WRITER_CHANNEL_CAPACITY, BallistaConfig,
};
use ballista_core::execution_plans::{SortShuffleWriterExec, compute_global_output_partition_ids};
use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::protobuf::ShuffleWritePartition;
use ballista_core::serde::scheduler::{ExecutorEndpoint, PartitionId, PartitionLocation, PartitionStats};
use ballista_executor::execution_engine::{DefaultExecutionEngine, ExecutionEngine};
use datafusion::common::Result;
use datafusion::common::runtime::SpawnedTask;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::prelude::SessionConfig;
use futures::stream::poll_fn;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::{Receiver, Sender, channel};
use uuid::Uuid;

use super::error::wrap_external_error;
use crate::staging::ShuffleEnvironment;

/// The writer buffers, and the reader fetches, at most the task's memory limit divided by this.
const MEMORY_LIMIT_DIVISOR: u64 = 6;
const MAX_QUEUED_BATCHES: usize = 2;
/// The count of shuffle blocks that a task has open at once.
const MAX_OPEN_BLOCKS: usize = 4;
const FETCH_RETRY_MILLISECONDS: u64 = 100;

type PlanRef = Arc<dyn ExecutionPlan>;

/// Returns `config` with the settings of Ballista's shuffle for a task that has `memory_limit_bytes`.
pub fn create_shuffle_config(config: SessionConfig, memory_limit_bytes: u64) -> SessionConfig {
    let buffer_bytes = memory_limit_bytes / MEMORY_LIMIT_DIVISOR;
    let batch_rows = config.batch_size();
    config
        .with_option_extension(BallistaConfig::default())
        .with_ballista_shuffle_reader_maximum_concurrent_requests(MAX_OPEN_BLOCKS)
        .set_u64(BALLISTA_SHUFFLE_SORT_BASED_MEMORY_LIMIT_PER_TASK_BYTES, buffer_bytes)
        .set_u64(BALLISTA_SHUFFLE_READER_MAX_BYTES_IN_FLIGHT, buffer_bytes)
        .set_usize(BALLISTA_SHUFFLE_SORT_BASED_BATCH_SIZE, batch_rows)
        .set_usize(BALLISTA_SHUFFLE_WRITER_CHANNEL_CAPACITY, MAX_QUEUED_BATCHES)
        .set_u64(BALLISTA_CLIENT_IO_RETRY_WAIT_TIME_MS, FETCH_RETRY_MILLISECONDS)
        .set_bool(BALLISTA_SHUFFLE_COLLECT_DISTINCT_COUNTS, false)
        .set_str(BALLISTA_SHUFFLE_COMPRESSION_CODEC, "none")
}

/// The shuffle files of one task.
#[derive(Serialize, Deserialize)]
pub struct MapOutput {
    job_id: String,
    address: Option<SocketAddr>,
    file_id: u64,
    is_sort_shuffle: bool,
    /// The index, the row count and the size of each partition that has rows.
    partitions: Vec<(usize, u64, u64)>,
}

impl MapOutput {
    pub fn count_bytes(&self) -> u64 {
        self.partitions.iter().map(|(_, _, byte_count)| byte_count).sum()
    }

    pub(super) fn list_locations(&self, stage_id: usize, task_index: usize) -> impl Iterator<Item = PartitionLocation> {
        let executor = Arc::new(ExecutorEndpoint {
            id: self.address.map_or_else(|| "embedded".to_owned(), |address| address.to_string()),
            host: match self.address {
                Some(SocketAddr::V6(address)) => format!("[{}]", address.ip()),
                address => address.map(|address| address.ip().to_string()).unwrap_or_default(),
            },
            port: self.address.map_or(0, |address| address.port()),
        });
        self.partitions.iter().map(move |&(partition_id, row_count, byte_count)| PartitionLocation {
            map_partition_id: task_index,
            partition_id: PartitionId { job_id: self.job_id.as_str().into(), stage_id, partition_id },
            executor_meta: executor.clone(),
            partition_stats: PartitionStats::new(Some(row_count), None, Some(byte_count)),
            file_id: Some(self.file_id),
            is_sort_shuffle: self.is_sort_shuffle,
        })
    }
}

/// Feeds batches to one of Ballista's shuffle writers.
///
/// A writer would run its input on the runtime's worker threads, which carry the leases, and report its errors as text.
/// So the task's own thread runs the input.
pub struct ShuffleFeed {
    /// By the task's partition.
    senders: Vec<Sender<RecordBatch>>,
    writer: SpawnedTask<Result<Vec<ShuffleWritePartition>>>,
    output: MapOutput,
}

impl ShuffleFeed {
    /// `partitions` are the indexes, within its stage, of the partitions of the input of `writer`. Must be called within
    /// the runtime.
    pub fn start(
        writer: PlanRef,
        stage_id: usize,
        partitions: &[usize],
        environment: &ShuffleEnvironment,
        config: &SessionConfig,
    ) -> Result<Self> {
        let schema = writer.children()[0].schema();
        let mut senders = Vec::new();
        let mut streams: Vec<Arc<dyn PartitionStream>> = Vec::new();
        for _ in partitions {
            let (sender, receiver) = channel(MAX_QUEUED_BATCHES);
            senders.push(sender);
            streams.push(Arc::new(ChannelPartition { schema: schema.clone(), receiver: Mutex::new(Some(receiver)) }));
        }
        let input = Arc::new(StreamingTableExec::try_new(schema, streams, None, [], false, None)?);
        let job_id = JobId::from(environment.job_id.as_str());
        // Ballista's engine gives every writer but this kind the task's job id.
        let writer: PlanRef = match writer.downcast_ref::<SortShuffleWriterExec>() {
            Some(sorter) => Arc::new(SortShuffleWriterExec::try_new_with_routing(
                job_id.clone(),
                stage_id,
                input,
                String::new(),
                sorter.routing().clone(),
                sorter.config().clone(),
            )?),
            None => replace_children_if_necessary(writer, vec![input])?,
        };
        // Ballista names the files by the task id, so a random one keeps two attempts apart.
        let (high_bits, low_bits) = Uuid::new_v4().as_u64_pair();
        let file_id = high_bits ^ low_bits;
        let task_id = file_id as usize;
        let executor = DefaultExecutionEngine::new().create_query_stage_exec(
            job_id,
            stage_id,
            task_id,
            compute_global_output_partition_ids(&writer, partitions),
            writer,
            &environment.work_directory.to_string_lossy(),
            config,
        )?;
        // The writer has a limit of its own, and stays outside the operators' memory pool.
        let context = Arc::new(TaskContext::default().with_session_config(config.clone()));
        let writer = SpawnedTask::spawn(async move { executor.execute_query_stage(task_id, context).await });
        let output = MapOutput {
            job_id: environment.job_id.clone(),
            address: environment.address,
            file_id,
            is_sort_shuffle: false,
            partitions: Vec::new(),
        };
        Ok(Self { senders, writer, output })
    }

    /// Returns false if the writer has failed, for which [`Self::finish`] has the error.
    pub fn send_batch(&self, partition: usize, batch: RecordBatch) -> bool {
        self.senders[partition].blocking_send(batch).is_ok()
    }

    pub async fn finish(self) -> Result<MapOutput> {
        let Self { senders, writer, mut output } = self;
        drop(senders);
        for written in writer.join().await.map_err(wrap_external_error)?? {
            if written.num_rows > 0 {
                output.is_sort_shuffle = written.is_sort_shuffle;
                output.partitions.push((written.partition_id as usize, written.num_rows, written.num_bytes));
            }
        }
        Ok(output)
    }
}

#[derive(Debug)]
struct ChannelPartition {
    schema: SchemaRef,
    receiver: Mutex<Option<Receiver<RecordBatch>>>,
}

impl PartitionStream for ChannelPartition {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let receiver = self.receiver.lock().expect("the lock is not poisoned").take();
        let mut receiver = receiver.expect("a shuffle writer executes each partition once");
        let batches = poll_fn(move |context| receiver.poll_recv(context).map(|batch| batch.map(Ok)));
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches))
    }
}
