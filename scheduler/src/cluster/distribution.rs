//! Ballista's `DistributionPolicy`: binds tasks to the executor that polls, by fair share and locality.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use ballista_core::JobId;
use ballista_core::serde::protobuf::AvailableVcores;
use ballista_core::serde::protobuf::job_status::Status;
use ballista_core::serde::scheduler::TaskKey;
use ballista_scheduler::cluster::{BoundTask, DistributionPolicy};
use ballista_scheduler::state::execution_graph::{TaskDescription, create_task_info};
use ballista_scheduler::state::execution_stage::{PendingPartitions, RunningStage};
use ballista_scheduler::state::task_manager::JobInfoCache;

use super::state::{SharedState, SubmissionId};

pub struct FairLocalityPolicy(pub SharedState);

struct RunningJob<'a> {
    id: &'a JobId,
    info: &'a JobInfoCache,
    submission: SubmissionId,
}

#[tonic::async_trait]
impl DistributionPolicy for FairLocalityPolicy {
    async fn bind_tasks(
        &self,
        budgets: Vec<&mut AvailableVcores>,
        running_jobs: Arc<HashMap<JobId, JobInfoCache>>,
    ) -> datafusion::error::Result<Vec<BoundTask>> {
        let mut jobs = Vec::new();
        for (id, info) in running_jobs.iter().filter(|(_, info)| matches!(info.status, Some(Status::Running(_)))) {
            let submission = SubmissionId::parse(info.execution_graph.read().await.job_name());
            jobs.extend(submission.map(|submission| RunningJob { id, info, submission }));
        }
        let mut bound_tasks = Vec::new();
        for budget in budgets {
            while budget.vcores > 0
                && let Some(task) = self.bind_next_task(&mut jobs, &budget.executor_id).await
            {
                budget.vcores -= 1;
                bound_tasks.push((budget.executor_id.clone(), task));
            }
        }
        Ok(bound_tasks)
    }

    fn name(&self) -> &str {
        "FairLocalityPolicy"
    }
}

impl fmt::Debug for FairLocalityPolicy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl FairLocalityPolicy {
    async fn bind_next_task(&self, jobs: &mut [RunningJob<'_>], executor_id: &str) -> Option<TaskDescription> {
        jobs.sort_by_cached_key(|job| self.0.lock().get_fair_share_rank(&job.submission));
        for job in &*jobs {
            let mut graph = job.info.execution_graph.write().await;
            let session_id = graph.session_id().to_owned();
            let Some(stage) = graph.fetch_running_stage(&[]) else { continue };
            let mut state = self.0.lock();
            let try_assign = |partition| state.try_assign_task(&job.submission, partition, executor_id);
            if let Some(partition) = take_partition(&mut stage.pending, try_assign) {
                return Some(bind_partition(stage, partition, job.id, session_id, executor_id));
            }
        }
        None
    }
}

/// Removes the first partition that `is_accepted` accepts, and keeps the order of the others.
fn take_partition(pending: &mut PendingPartitions, mut is_accepted: impl FnMut(usize) -> bool) -> Option<usize> {
    let mut skipped_partitions = Vec::new();
    let accepted_partition = loop {
        match pending.next_slice(1).pop() {
            Some(partition) if !is_accepted(partition) => skipped_partitions.push(partition),
            partition => break partition,
        }
    };
    pending.reschedule(skipped_partitions);
    accepted_partition
}

/// Records a task for `partition` in `stage`. Ballista's own function for this is private.
fn bind_partition(
    stage: &mut RunningStage,
    partition: usize,
    job_id: &JobId,
    session_id: String,
    executor_id: &str,
) -> TaskDescription {
    let task_id = stage.task_infos.len();
    let mut task_info = create_task_info(executor_id.to_owned(), task_id);
    task_info.global_input_partition_ids = vec![partition];
    task_info.vcores_consumed = 1;
    stage.task_infos.push(task_info);
    TaskDescription {
        session_id,
        key: TaskKey { job_id: job_id.clone(), stage_id: stage.stage_id, task_id },
        stage_attempt_num: stage.stage_attempt_num,
        task_attempt: stage.task_failure_numbers[partition],
        global_input_partition_ids: vec![partition],
        vcores_consumed: 1,
        plan: stage.plan.clone(),
        session_config: stage.session_config.clone(),
    }
}
