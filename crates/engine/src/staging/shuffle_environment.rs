//! The location of Ballista's shuffle files in a staging area.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use ballista_core::client_pool::BallistaClientPool;
use ballista_core::execution_plans::ShuffleReaderExec;
use ballista_core::extension::{EndpointOverrideFn, SessionConfigExt};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionConfig;

type PlanRef = Arc<dyn ExecutionPlan>;

/// Where an executor keeps the shuffle files of one staging area, and how it fetches those of others.
#[derive(Clone, Default)]
pub struct ShuffleEnvironment {
    pub work_directory: PathBuf,
    /// Names the subdirectory of `work_directory` that has the files.
    pub job_id: String,
    /// An embedded executor has none of the following.
    pub address: Option<SocketAddr>,
    pub client_pool: Option<Arc<dyn BallistaClientPool>>,
    /// Adds TLS to a connection.
    pub configure_endpoint: Option<EndpointOverrideFn>,
}

impl ShuffleEnvironment {
    pub(crate) fn enable_tls(&self, config: SessionConfig) -> SessionConfig {
        let Some(configure_endpoint) = self.configure_endpoint.clone() else { return config };
        config.with_ballista_use_tls(true).with_ballista_override_create_grpc_client_endpoint(configure_endpoint)
    }

    /// Returns `plan` with shuffle readers that can find their files.
    pub(crate) fn bind_readers(&self, plan: PlanRef) -> Result<PlanRef> {
        let bind_reader = |node: PlanRef| {
            let Some(reader) = node.downcast_ref::<ShuffleReaderExec>() else { return Ok(Transformed::no(node)) };
            let mut reader = reader.with_work_dir(self.work_directory.to_string_lossy().into_owned());
            if let Some(client_pool) = &self.client_pool {
                reader = reader.with_client_pool(client_pool.clone());
            }
            Ok(Transformed::yes(Arc::new(reader) as _))
        };
        Ok(plan.transform_up(bind_reader)?.data)
    }
}
