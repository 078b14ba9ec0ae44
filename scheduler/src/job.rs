//! Connects one job to the cluster and to its client.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use cupel_common::summary::Progress;
use cupel_common::{Error, Result};
use cupel_engine::stage_exec::StageDefinition;
use cupel_engine::staging::Staging;
use cupel_pipeline::{
    BroadcastFilter, ClusterCapacity, JobContext, JobListener, JobSettings, StageOutput, StageRunner, TaskDefinition,
    TaskProgress,
};
use cupel_proto::request::{Event, Request};
use cupel_proto::shuffle::AreaFetcher;
use cupel_storage::Storage;
use tokio::sync::mpsc::Sender;
use tokio_util::sync::CancellationToken;

use crate::cluster::{Cluster, MergedFilter};

const MAX_RETAINED_WARNINGS: usize = 100;

#[derive(Clone)]
pub struct JobHandle {
    pub id: String,
    pub cluster: Arc<Cluster>,
    pub cancellation: CancellationToken,
    pub event_sender: Sender<Event>,
}

impl JobHandle {
    pub fn create_context(&self, request: &Request, run_id: String) -> JobContext {
        let settings = JobSettings {
            run_id,
            memory_limit_bytes: request.memory_limit_bytes,
            execution_options: request.execution_options,
            storage: self.create_storage(),
        };
        JobContext::new(settings, self.cluster.coordinator.clone(), Arc::new(self.clone()), Arc::new(self.clone()))
    }

    fn create_storage(&self) -> Storage {
        self.cluster.coordinator.storage.with_cancellation(self.cancellation.clone())
    }

    /// Blocks while the client's event queue is full.
    fn send_event(&self, event: Event) -> Result<()> {
        let storage = self.create_storage();
        let send_result = storage.runtime().block_on(storage.run_until_cancelled(self.event_sender.send(event)))?;
        send_result.map_err(|_| Error::cancelled())
    }
}

impl JobListener for JobHandle {
    fn on_warning(&self, message: String) {
        self.cluster.job_queue.update_status(&self.id, |status| {
            if status.warnings.len() < MAX_RETAINED_WARNINGS && !status.warnings.contains(&message) {
                status.warnings.push(message.clone());
            }
        });
        let _ = self.send_event(Event::Warning(message));
    }

    fn on_progress(&self, progress: Progress) {
        self.cluster.job_queue.update_status(&self.id, |status| status.progress = Some(progress.clone()));
        let _ = self.event_sender.try_send(Event::Progress(progress));
    }

    fn on_rows(&self, ipc_stream: Bytes) -> Result<()> {
        self.send_event(Event::Rows(ipc_stream))
    }
}

impl StageRunner for JobHandle {
    fn get_capacity(&self) -> Result<ClusterCapacity> {
        self.cluster.task_scheduler.wait_for_capacity(&self.cancellation)
    }

    fn run_tasks(
        &self,
        stage: StageDefinition,
        tasks: &[TaskDefinition],
        report_progress: &dyn Fn(&[TaskProgress]),
    ) -> Result<StageOutput> {
        let start_time = Instant::now();
        let stage_name = stage.name.clone();
        tracing::debug!(step = stage_name, tasks = tasks.len(), "step started");
        let output = self.cluster.task_scheduler.run_stage(stage, tasks, &self.cancellation, report_progress)?;
        let seconds = start_time.elapsed().as_secs_f64();
        tracing::debug!(step = stage_name, tasks = tasks.len(), seconds, "step done");
        self.cluster.metrics.record_stage_duration(&stage_name, seconds);
        Ok(output)
    }

    fn create_broadcast_filter(&self, block_count: u64) -> Box<dyn BroadcastFilter> {
        Box::new(MergedFilter::new(self.cluster.filters.clone(), block_count))
    }

    fn open_staging_area(&self, area_id: String) -> Result<Staging> {
        let client = self.cluster.options.shuffle_client.clone();
        let client = client.ok_or_else(|| Error::failed("an embedded cluster has no shuffle service"))?;
        Ok(Staging::for_coordinator(self.create_storage(), Box::new(AreaFetcher { client, area_id })))
    }

    fn release_staging_area(&self, area_id: String) {
        self.cluster.task_scheduler.release_staging_area(area_id);
    }

    fn list_executor_addresses(&self) -> Vec<Arc<str>> {
        self.cluster.task_scheduler.list_executor_addresses()
    }

    fn is_embedded(&self) -> bool {
        self.cluster.options.shuffle_client.is_none()
    }
}
