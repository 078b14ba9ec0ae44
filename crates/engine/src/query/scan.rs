//! The operator that reads a table.
//!
//! Its input is an in-memory manifest with the splits of each partition. Ballista restricts that kind of leaf to a
//! task's partition, so each executor receives only its own splits.

use std::fmt;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{ArrayRef, AsArray, BinaryArray, RecordBatch};
use cupel_common::schema::{FieldNaming, build_arrow_schema};
use cupel_table::parquet::{DataFileReader, RowFilter, RowGroupFilter, ScanRange};
use cupel_table::{DataFile, TableDescriptor};
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, SchedulingType};
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties};
use futures::executor::block_on_stream;
use serde::{Deserialize, Serialize};

use super::error::{map_datafusion_error, wrap_external_error};
use super::input_batches::InputBatcher;
use super::pruning::{ScanPruner, list_filter_columns};
use super::runtime_filter::hash::hash_keys;
use super::stored_nans::normalize_stored_nans;
use super::task_resources::{RuntimeFilter, TaskResources};

const MAX_QUEUED_BATCHES: usize = 4;

/// What all partitions of a table scan share.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ScanSpec {
    /// Names the table in a displayed plan.
    pub label: String,
    pub descriptor: TableDescriptor,
    pub columns: Vec<usize>,
    /// Is encoded separately, as protobuf.
    #[serde(skip)]
    pub pruning_filter: Option<Expr>,
    pub runtime_filter: Option<PushedFilter>,
    /// Only the planner has it.
    #[serde(skip)]
    pub row_count: Precision<usize>,
}

/// A runtime filter that the scan applies to its `key_columns` before it decodes the other columns.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PushedFilter {
    pub filter_index: usize,
    pub key_columns: Vec<usize>,
}

/// The row groups of `file` that belong to the range `bytes`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DataFileSplit {
    pub file: DataFile,
    pub bytes: Range<u64>,
}

#[derive(Debug)]
pub struct ScanExec {
    pub spec: Arc<ScanSpec>,
    pub manifest: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
}

impl ScanExec {
    /// `partitions` must not be empty.
    pub fn from_splits(spec: ScanSpec, partitions: &[Vec<DataFileSplit>]) -> Result<Arc<dyn ExecutionPlan>> {
        let mut manifests = Vec::new();
        for splits in partitions {
            let json = serde_json::to_vec(splits).map_err(wrap_external_error)?;
            let column: ArrayRef = Arc::new(BinaryArray::from_vec(vec![&json]));
            manifests.push(vec![RecordBatch::try_from_iter([("splits", column)])?]);
        }
        let manifest = MemorySourceConfig::try_new_exec(&manifests, manifests[0][0].schema(), None)?;
        Ok(Self::from_manifest(Arc::new(spec), manifest))
    }

    pub fn from_manifest(spec: Arc<ScanSpec>, manifest: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        let fields = Vec::from_iter(spec.columns.iter().map(|&column| spec.descriptor.fields[column].clone()));
        let equivalences = EquivalenceProperties::new(build_arrow_schema(&fields, FieldNaming::Logical));
        let partitioning = Partitioning::UnknownPartitioning(manifest.properties().partitioning.partition_count());
        let properties =
            PlanProperties::new(equivalences, partitioning, EmissionType::Incremental, Boundedness::Bounded)
                .with_scheduling_type(SchedulingType::Cooperative);
        Arc::new(Self { spec, manifest, properties: Arc::new(properties) })
    }
}

impl DisplayAs for ScanExec {
    fn fmt_as(&self, _: DisplayFormatType, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spec = &self.spec;
        let fields = &spec.descriptor.fields;
        let column_names = Vec::from_iter(spec.columns.iter().map(|&column| fields[column].name.as_str()));
        write!(formatter, "Scan of {}: [{}]", spec.label, column_names.join(", "))?;
        if let Some(filter) = &spec.pruning_filter {
            for column in list_filter_columns(filter, &spec.descriptor) {
                write!(formatter, ", pruned by {}", fields[column].name)?;
            }
        }
        Ok(())
    }
}

impl ExecutionPlan for ScanExec {
    fn name(&self) -> &str {
        "ScanExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.manifest]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Self::from_manifest(self.spec.clone(), children.remove(0)))
    }

    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], args: &StatisticsArgs) -> Result<Arc<Statistics>> {
        let row_count = if args.partition().is_none() { self.spec.row_count } else { Precision::Absent };
        Ok(Arc::new(Statistics::new_unknown(&self.schema()).with_num_rows(row_count)))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let resources = TaskResources::from_context(&context)?;
        let mut batcher = InputBatcher::new(&context);
        let manifests = self.manifest.execute(partition, context)?;
        let spec = self.spec.clone();
        let mut stream = RecordBatchReceiverStreamBuilder::new(self.schema(), MAX_QUEUED_BATCHES);
        let sender = stream.tx();
        stream.spawn_blocking(move || {
            let mut splits = Vec::new();
            for manifest in block_on_stream(manifests) {
                for json in manifest?.column(0).as_binary::<i32>().iter().flatten() {
                    splits.extend(serde_json::from_slice::<Vec<DataFileSplit>>(json).map_err(wrap_external_error)?);
                }
            }
            let send = |batch| {
                let is_sent = batcher.resize_batch(batch).all(|batch| sender.blocking_send(batch).is_ok());
                if is_sent { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            };
            read_splits(&resources, &splits, &spec, send).map_err(wrap_external_error)
        });
        Ok(stream.build())
    }
}

fn read_splits(
    resources: &TaskResources,
    splits: &[DataFileSplit],
    spec: &ScanSpec,
    mut emit: impl FnMut(RecordBatch) -> ControlFlow<()>,
) -> cupel_common::Result<()> {
    let reader = DataFileReader::new(&resources.storage, &spec.descriptor, spec.columns.clone());
    let pruner = spec.pruning_filter.as_ref().map(|filter| ScanPruner::new(filter, &spec.descriptor));
    let pruner = pruner.transpose().map_err(map_datafusion_error)?;
    let row_group_filter = pruner.as_ref().map(|pruner| pruner as &dyn RowGroupFilter);
    let mut filters = None;
    if let Some(PushedFilter { filter_index, key_columns }) = &spec.runtime_filter {
        let runtime_filter = resources.get_filter(*filter_index).map_err(map_datafusion_error)?;
        filters = Some((create_row_filter(runtime_filter.clone(), key_columns.clone()), runtime_filter));
    }
    let mut is_stopped = false;
    for split in reader.read_ahead_ranges(splits, |split| Some((&split.file, split.bytes.clone()))) {
        let DataFileSplit { file, bytes } = split?;
        let range = ScanRange { bytes: bytes.clone(), row_group_filter };
        let mut emit_batch = |batch| {
            let flow = emit(normalize_stored_nans(&batch)?);
            is_stopped |= flow.is_break();
            Ok(flow)
        };
        match &filters {
            Some((row_filter, runtime_filter)) => {
                let removed_row_count = reader.read_with_row_filter(file, range, row_filter, emit_batch)?;
                runtime_filter.removed_row_count.fetch_add(removed_row_count, Relaxed);
            }
            None => _ = reader.read_range(file, range, &[], |batch, _| emit_batch(batch))?,
        }
        if is_stopped {
            break;
        }
    }
    resources.bytes_read.fetch_add(reader.bytes_read(), Relaxed);
    Ok(())
}

fn create_row_filter(filter: Arc<RuntimeFilter>, key_columns: Vec<usize>) -> RowFilter {
    let find_matching_rows = move |keys: &RecordBatch| {
        let mut rows = Vec::new();
        let keys = normalize_stored_nans(keys)?;
        let hashes = hash_keys(keys.columns(), keys.num_rows()).map_err(map_datafusion_error)?;
        filter.bloom_filter.probe(&hashes, |hash| hash, |row| rows.push(row));
        Ok(rows)
    };
    RowFilter { key_columns, predicate: Box::new(find_matching_rows) }
}
