//! A stage as a DataFusion execution plan, and the codec that sends it to executors.
//!
//! The plan is a [`StageExec`] over an in-memory table with one partition for each task. That is the only kind of leaf
//! that Ballista prunes by partition, so each executor receives only its own task.

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryArray, RecordBatch, UInt32Array};
use arrow::datatypes::{Schema, UInt32Type};
use cupel_storage::{AllowedRoots, CredentialScope};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DataFusionError, Result, internal_datafusion_err};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use datafusion_proto::physical_plan::{
    ComposedPhysicalExtensionCodec, PhysicalExtensionCodec, PhysicalProtoConverterExtension,
};
use futures::TryStreamExt;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use url::Url;

use crate::staging::StagingArea;

const TASK_INDEX_COLUMN: &str = "task_index";
const PAYLOAD_COLUMN: &str = "payload";

/// The settings that all tasks of one stage share.
#[derive(Debug, Serialize, Deserialize)]
pub struct StageDefinition {
    /// Identifies this execution of the stage.
    pub id: String,
    /// The stage's [`crate::Stage::NAME`].
    pub name: String,
    /// The memory limit of one task.
    pub memory_limit_bytes: u64,
    /// The JSON of the value that implements [`crate::Stage`].
    pub config: Box<RawValue>,
    /// Whether tasks get only the CPU time that other threads leave.
    pub is_background: bool,
    /// Appears in the executors' logs.
    pub run_id: String,
    pub allowed_roots: AllowedRoots,
    /// No plan has them. An executor gets them with each lease, and fills this scope.
    #[serde(skip)]
    pub credentials: CredentialScope,
    pub staging_area: StagingArea,
    /// Files that the coordinator wrote. An executor that can't find one has different storage, and fails the task.
    pub storage_probe_urls: Vec<Url>,
}

/// Runs a task and reports its result to the coordinator. The executor registers one in each DataFusion session.
pub struct TaskRunner(pub Box<RunTask>);

/// Takes the task's stage, its index and its payload.
type RunTask = dyn Fn(Arc<StageDefinition>, u32, Vec<u8>) -> BoxFuture<'static, ()> + Send + Sync;

impl TaskRunner {
    async fn run_tasks(&self, stage: &Arc<StageDefinition>, batch: &RecordBatch) {
        let task_indexes = batch[TASK_INDEX_COLUMN].as_primitive::<UInt32Type>().values();
        let tasks = batch[PAYLOAD_COLUMN].as_binary::<i32>();
        for (&task_index, payload) in task_indexes.iter().zip(tasks.iter().flatten()) {
            self.0(stage.clone(), task_index, payload.to_vec()).await;
        }
    }
}

/// Runs each input row as a task, and outputs no rows. Each result is sent directly to the coordinator.
#[derive(Debug)]
pub struct StageExec {
    stage: Arc<StageDefinition>,
    input: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
}

impl StageExec {
    /// `tasks` yields each task's index and payload, and must not be empty.
    pub fn create_plan<'a>(
        stage: Arc<StageDefinition>,
        tasks: impl Iterator<Item = (u32, &'a [u8])>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let mut partitions = Vec::new();
        for (task_index, payload) in tasks {
            let columns: [(&str, ArrayRef); 2] = [
                (TASK_INDEX_COLUMN, Arc::new(UInt32Array::from(vec![task_index]))),
                (PAYLOAD_COLUMN, Arc::new(BinaryArray::from_vec(vec![payload]))),
            ];
            partitions.push(vec![RecordBatch::try_from_iter(columns)?]);
        }
        let first_partition =
            partitions.first().ok_or_else(|| internal_datafusion_err!("stage {} has no tasks", stage.name))?;
        let input = MemorySourceConfig::try_new_exec(&partitions, first_partition[0].schema(), None)?;
        Ok(Arc::new(Self::new(stage, input)))
    }

    fn new(stage: Arc<StageDefinition>, input: Arc<dyn ExecutionPlan>) -> Self {
        let input_properties = input.properties();
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::new(Schema::empty())),
            input_properties.partitioning.clone(),
            input_properties.emission_type,
            input_properties.boundedness,
        );
        Self { stage, input, properties: Arc::new(properties) }
    }
}

impl DisplayAs for StageExec {
    fn fmt_as(&self, _: DisplayFormatType, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "StageExec: {}", self.stage.name)
    }
}

impl ExecutionPlan for StageExec {
    fn name(&self) -> &str {
        "StageExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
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
        Ok(Arc::new(Self::new(self.stage.clone(), children.remove(0))))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let runner = context
            .session_config()
            .get_extension::<TaskRunner>()
            .ok_or_else(|| internal_datafusion_err!("the session has no TaskRunner; start `cupel executor`"))?;
        let stage = self.stage.clone();
        let output = self.input.execute(partition, context)?.try_filter_map(move |batch| {
            let runner = runner.clone();
            let stage = stage.clone();
            async move {
                runner.run_tasks(&stage, &batch).await;
                Ok(None)
            }
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), output)))
    }
}

/// Returns `base_codec` extended with [`StageExec`]. The scheduler and the executors must use the same codec.
pub fn create_plan_codec(base_codec: impl PhysicalExtensionCodec) -> Arc<dyn PhysicalExtensionCodec> {
    Arc::new(ComposedPhysicalExtensionCodec::new(vec![Arc::new(base_codec), Arc::new(StageCodec)]))
}

#[derive(Debug)]
struct StageCodec;

impl PhysicalExtensionCodec for StageCodec {
    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        _: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let stage = serde_json::from_slice(bytes).map_err(|error| DataFusionError::External(error.into()))?;
        let input = inputs.first().ok_or_else(|| internal_datafusion_err!("StageExec expects 1 input, found 0"))?;
        Ok(Arc::new(StageExec::new(stage, input.clone())))
    }

    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let stage_exec = node
            .downcast_ref::<StageExec>()
            .ok_or_else(|| DataFusionError::NotImplemented(format!("expected StageExec, found {}", node.name())))?;
        serde_json::to_writer(bytes, &stage_exec.stage).map_err(|error| DataFusionError::External(error.into()))
    }
}
