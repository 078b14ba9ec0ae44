//! The status and metrics that are served without TLS. They hold counts and names, never row data or error text.

use std::sync::Arc;

use cupel_common::summary::{JobState, JobStatus};
use cupel_proto::RELEASE;
use prometheus_client::encoding::prometheus_text::encode;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use serde_json::{Value, json};

use crate::cluster::{Cluster, count_jobs_in_state};

const MAX_LISTED_JOBS: usize = 100;

#[derive(Clone)]
pub struct Monitor {
    pub(crate) cluster: Arc<Cluster>,
}

impl Monitor {
    pub fn get_status(&self) -> Value {
        let load = self.cluster.task_scheduler.compute_load();
        let jobs = self.cluster.job_queue.list_jobs();
        let mut waiting_job_count = count_jobs_in_state(&jobs, JobState::Queued);
        if load.executor_count == 0 {
            waiting_job_count += count_jobs_in_state(&jobs, JobState::Running);
        }
        let recent_jobs: Vec<Value> = jobs.iter().rev().take(MAX_LISTED_JOBS).map(select_public_fields).collect();
        json!({
            "release": RELEASE,
            "executors": load.executor_count,
            "cores": load.core_count,
            "pending_tasks": load.pending_task_count,
            "running_tasks": load.running_task_count,
            "active_tasks": load.pending_task_count + load.running_task_count + waiting_job_count,
            "jobs": recent_jobs,
        })
    }

    /// Returns the metrics in the Prometheus text format.
    pub fn encode_metrics(&self) -> String {
        let load = self.cluster.task_scheduler.compute_load();
        let mut registry = Registry::with_prefix("cupel");
        for (name, help, value) in [
            ("executors", "Registered executors", load.executor_count),
            ("cores", "Cores of the registered executors", load.core_count),
            ("pending_tasks", "Tasks that are waiting for a core", load.pending_task_count),
            ("running_tasks", "Tasks that are running on an executor", load.running_task_count),
        ] {
            let gauge: Gauge = Gauge::default();
            gauge.set(value as i64);
            registry.register(name, help, gauge);
        }
        self.cluster.metrics.register_families(&mut registry, &self.cluster.job_queue.list_jobs());
        let mut text = String::new();
        encode(&mut text, &registry).expect("writing to a String does not fail");
        text
    }
}

fn select_public_fields(job: &JobStatus) -> Value {
    json!({
        "id": job.id,
        "pipeline": job.pipeline,
        "command": job.command,
        "state": job.state,
        "seconds": job.seconds,
        "progress": job.progress,
    })
}
