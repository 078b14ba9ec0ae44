//! Serializes the plan of a task.

use std::sync::Arc;

use arrow::datatypes::Schema;
use ballista_core::serde::BallistaPhysicalExtensionCodec;
use bytes::Bytes;
use datafusion::common::{DataFusionError, Result, internal_datafusion_err};
use datafusion::execution::TaskContext;
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion_proto::bytes::{
    Serializeable, physical_plan_from_bytes_with_proto_converter, physical_plan_to_bytes_with_proto_converter,
};
use datafusion_proto::physical_plan::{
    ComposedPhysicalExtensionCodec, DefaultPhysicalProtoConverter, PhysicalExtensionCodec, PhysicalPlanDecodeContext,
    PhysicalPlanNodeExt, PhysicalProtoConverterExtension,
};
use datafusion_proto::protobuf::physical_plan_node::PhysicalPlanType;
use datafusion_proto::protobuf::{PhysicalExprNode, PhysicalExtensionNode, PhysicalPlanNode};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::error::wrap_external_error;
use super::runtime_filter::exec::{FilterRole, RuntimeFilterExec};
use super::scan::{ScanExec, ScanSpec};
use super::window::replace_window_operator;
use crate::sql::enable_chain_overflow_checks;

/// Starts an extension node that holds a join as a message of its own. No protobuf message starts with it.
const NESTED_PLAN_MARKER: u8 = 0;

pub fn encode_plan(plan: Arc<dyn ExecutionPlan>) -> Result<Bytes> {
    physical_plan_to_bytes_with_proto_converter(plan, &create_codec(), &TaskPlanConverter)
}

pub fn decode_plan(bytes: &[u8], context: &TaskContext) -> Result<Arc<dyn ExecutionPlan>> {
    physical_plan_from_bytes_with_proto_converter(bytes, context, &create_codec(), &TaskPlanConverter)
}

fn create_codec() -> ComposedPhysicalExtensionCodec {
    ComposedPhysicalExtensionCodec::new(vec![
        Arc::new(OperatorCodec),
        Arc::new(BallistaPhysicalExtensionCodec::default()),
    ])
}

/// Encodes each of Cupel's operators as a line of JSON, followed by its expressions as protobuf.
#[derive(Debug)]
struct OperatorCodec;

#[derive(Serialize, Deserialize)]
enum OperatorHeader {
    Scan(Arc<ScanSpec>),
    RuntimeFilter { role: FilterRole, filter_index: usize },
}

impl PhysicalExtensionCodec for OperatorCodec {
    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let input = inputs.first().cloned().ok_or_else(|| internal_datafusion_err!("expected 1 input, found 0"))?;
        let mut parts = bytes.splitn(2, |&byte| byte == b'\n');
        let header = serde_json::from_slice(parts.next().unwrap_or_default()).map_err(wrap_external_error)?;
        let mut payload = parts.next().unwrap_or_default();
        match header {
            OperatorHeader::Scan(mut spec) => {
                if !payload.is_empty() {
                    Arc::make_mut(&mut spec).pruning_filter = Some(Expr::from_bytes_with_ctx(payload, context)?);
                }
                Ok(ScanExec::from_manifest(spec, input))
            }
            OperatorHeader::RuntimeFilter { role, filter_index } => {
                let decode_context = PhysicalPlanDecodeContext::new(context, self);
                let mut keys = Vec::new();
                while !payload.is_empty() {
                    let key = PhysicalExprNode::decode_length_delimited(&mut payload).map_err(wrap_external_error)?;
                    keys.push(converter.proto_to_physical_expr(&key, &input.schema(), &decode_context)?);
                }
                Ok(Arc::new(RuntimeFilterExec { role, filter_index, keys, input }))
            }
        }
    }

    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let mut payload = Vec::new();
        let header = if let Some(scan) = node.downcast_ref::<ScanExec>() {
            if let Some(filter) = &scan.spec.pruning_filter {
                payload = filter.to_bytes()?.into();
            }
            OperatorHeader::Scan(scan.spec.clone())
        } else if let Some(filter) = node.downcast_ref::<RuntimeFilterExec>() {
            for key in &filter.keys {
                payload.extend(converter.physical_expr_to_proto(key, self)?.encode_length_delimited_to_vec());
            }
            OperatorHeader::RuntimeFilter { role: filter.role, filter_index: filter.filter_index }
        } else {
            return Err(DataFusionError::NotImplemented(node.name().to_owned()));
        };
        serde_json::to_writer(&mut *bytes, &header).map_err(wrap_external_error)?;
        bytes.push(b'\n');
        bytes.extend(payload);
        Ok(())
    }
}

/// Decodes arithmetic so that it fails on overflow, for which the protobuf encoding has no field, and windows so that
/// they use the memory pool. Each join is a message of its own, because messages can be nested only 100 levels deep.
struct TaskPlanConverter;

impl PhysicalProtoConverterExtension for TaskPlanConverter {
    fn proto_to_execution_plan(
        &self,
        proto: &PhysicalPlanNode,
        context: &PhysicalPlanDecodeContext<'_>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        if let Some(PhysicalPlanType::Extension(extension)) = &proto.physical_plan_type
            && let [NESTED_PLAN_MARKER, message @ ..] = extension.node.as_slice()
        {
            let nested_plan = PhysicalPlanNode::decode(message).map_err(wrap_external_error)?;
            return self.default_proto_to_execution_plan(&nested_plan, context);
        }
        self.default_proto_to_execution_plan(proto, context).map(replace_window_operator)
    }

    fn proto_to_physical_expr(
        &self,
        proto: &PhysicalExprNode,
        schema: &Schema,
        context: &PhysicalPlanDecodeContext<'_>,
    ) -> Result<Arc<dyn PhysicalExpr>> {
        // This is called for each operand, and a chain of one operator is encoded as a single list of operands.
        self.default_proto_to_physical_expr(proto, schema, context).map(enable_chain_overflow_checks)
    }

    fn execution_plan_to_proto(
        &self,
        plan: &Arc<dyn ExecutionPlan>,
        codec: &dyn PhysicalExtensionCodec,
    ) -> Result<PhysicalPlanNode> {
        let proto = PhysicalPlanNode::try_from_physical_plan_with_converter(plan.clone(), codec, self)?;
        if plan.children().len() < 2 {
            return Ok(proto);
        }
        let node = [vec![NESTED_PLAN_MARKER], proto.encode_to_vec()].concat();
        let extension = PhysicalExtensionNode { node, ..PhysicalExtensionNode::default() };
        Ok(PhysicalPlanNode { physical_plan_type: Some(PhysicalPlanType::Extension(extension)) })
    }

    fn physical_expr_to_proto(
        &self,
        expression: &Arc<dyn PhysicalExpr>,
        codec: &dyn PhysicalExtensionCodec,
    ) -> Result<PhysicalExprNode> {
        DefaultPhysicalProtoConverter {}.physical_expr_to_proto(expression, codec)
    }
}
