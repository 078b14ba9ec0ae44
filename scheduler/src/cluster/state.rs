//! The registered executors and the running stages, and which executor may take which task.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use cupel_pipeline::ClusterCapacity;
use tokio_util::sync::DropGuard;
use uuid::Uuid;

use super::task_set::TaskSetManager;

#[derive(Clone, Default)]
pub struct SharedState(Arc<Mutex<SchedulerState>>);

impl SharedState {
    pub(super) fn lock(&self) -> MutexGuard<'_, SchedulerState> {
        self.0.lock().expect("the lock is not poisoned")
    }
}

/// Identifies one Ballista job of a stage, and is that job's name. Each retry of some tasks is another submission.
pub(super) struct SubmissionId {
    pub stage_id: String,
    pub index: usize,
}

impl SubmissionId {
    pub fn parse(job_name: &str) -> Option<Self> {
        let (stage_id, index) = job_name.split_once('/')?;
        Some(Self { stage_id: stage_id.to_owned(), index: index.parse().ok()? })
    }
}

impl fmt::Display for SubmissionId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.stage_id, self.index)
    }
}

pub struct ClusterLoad {
    pub executor_count: usize,
    pub core_count: usize,
    /// Includes the tasks that are submitted to Ballista but have not started.
    pub pending_task_count: usize,
    pub running_task_count: usize,
}

#[derive(Default)]
pub(super) struct RegisteredExecutor {
    pub core_count: u32,
    pub memory_limit_bytes: u64,
    /// Of its shuffle service. An embedded executor has none.
    pub address: Option<String>,
    /// Distinguishes this registration from a later one by the same executor.
    pub registration_id: Uuid,
    /// Ends the executor's event stream when dropped, so that it registers again.
    pub _stream_guard: Option<DropGuard>,
    pub is_draining: bool,
    /// The staging areas in which it has run a task.
    pub staging_area_ids: HashSet<String>,
}

#[derive(Default)]
pub(super) struct SchedulerState {
    /// By executor id.
    pub executors: HashMap<String, RegisteredExecutor>,
    /// By stage id.
    pub task_sets: HashMap<String, TaskSetManager>,
}

impl SchedulerState {
    fn count_cores(&self) -> usize {
        self.executors.values().map(|executor| executor.core_count as usize).sum()
    }

    pub fn compute_load(&self) -> ClusterLoad {
        ClusterLoad {
            executor_count: self.executors.len(),
            core_count: self.count_cores(),
            pending_task_count: self.task_sets.values().map(TaskSetManager::count_waiting_tasks).sum(),
            running_task_count: self.task_sets.values().map(TaskSetManager::count_running_tasks).sum(),
        }
    }

    pub fn compute_capacity(&self) -> ClusterCapacity {
        let executors = self.executors.values();
        let compute_core_memory =
            |executor: &RegisteredExecutor| executor.memory_limit_bytes / u64::from(executor.core_count);
        ClusterCapacity {
            core_count: self.count_cores(),
            min_executor_memory_bytes: executors.clone().map(|executor| executor.memory_limit_bytes).min().unwrap_or(0),
            max_executor_core_count: executors.clone().map(|executor| executor.core_count).max().unwrap_or(1),
            min_core_memory_bytes: executors.map(compute_core_memory).min().unwrap_or(0),
        }
    }

    pub fn get_task_set(&mut self, stage_id: &str) -> &mut TaskSetManager {
        self.task_sets.get_mut(stage_id).expect("a running stage has a task set")
    }

    /// The submission with the lowest rank gets the next free core: that of the stage which occupies the fewest, and
    /// then of the one that has waited longest.
    pub fn get_fair_share_rank(&self, submission: &SubmissionId) -> (usize, Option<Instant>) {
        let task_set = self.task_sets.get(&submission.stage_id);
        task_set.map_or((0, None), |task_set| (task_set.count_occupied_cores(), task_set.last_assignment_time()))
    }

    /// Returns whether Ballista should send `partition` of `submission` to the executor.
    ///
    /// A partition whose task is obsolete goes to any executor, which is then refused its lease. So its job ends without
    /// a cancellation, for which Ballista would connect to a port that executors don't serve.
    pub fn try_assign_task(&mut self, submission: &SubmissionId, partition: usize, executor_id: &str) -> bool {
        let Some(task_set) = self.task_sets.get(&submission.stage_id) else { return true };
        let Some(task_index) = task_set.find_unassigned_task(submission.index, partition) else { return true };
        let Some(executor) = self.executors.get(executor_id) else { return false };
        if !self.is_eligible(executor, task_set, task_index) {
            return false;
        }
        let area_id = task_set.staging_area_id().map(str::to_owned);
        self.executors.entry(executor_id.to_owned()).and_modify(|executor| executor.staging_area_ids.extend(area_id));
        self.get_task_set(&submission.stage_id).assign_task(task_index, executor_id);
        true
    }

    /// Whether a submitted task of the stage could have started on some executor's idle core.
    pub fn has_idle_core_for(&self, stage_id: &str) -> bool {
        let task_set = &self.task_sets[stage_id];
        self.executors.iter().any(|(executor_id, executor)| {
            let running_count: usize = self.task_sets.values().map(|set| set.count_tasks_running_on(executor_id)).sum();
            running_count < executor.core_count as usize
                && task_set.list_submitted_tasks().any(|task_index| self.is_eligible(executor, task_set, task_index))
        })
    }

    fn is_eligible(&self, executor: &RegisteredExecutor, task_set: &TaskSetManager, task_index: usize) -> bool {
        if let Some(address) = task_set.get_preferred_address(task_index)
            && self.executors.values().any(|other| other.address.as_deref() == Some(address))
        {
            return executor.address.as_deref() == Some(address);
        }
        // A draining executor waits for the jobs whose files it has, so it has to finish them if no other can.
        let is_needed = || {
            self.executors.values().all(|other| other.is_draining)
                && task_set.staging_area_id().is_some_and(|area_id| executor.staging_area_ids.contains(area_id))
        };
        !executor.is_draining || is_needed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_state(executor_ids: &[&str]) -> SchedulerState {
        let create_executor = |id: &&str| {
            (id.to_string(), RegisteredExecutor { address: Some(format!("{id}:1")), ..RegisteredExecutor::default() })
        };
        SchedulerState { executors: executor_ids.iter().map(create_executor).collect(), ..SchedulerState::default() }
    }

    fn submit_stage(state: &mut SchedulerState, stage_id: &str, preferred_addresses: &[Option<&str>]) -> SubmissionId {
        let addresses = preferred_addresses.iter().map(|address| address.map(Arc::from));
        let mut task_set = TaskSetManager::new("scan", Some("area".to_owned()), addresses);
        let (index, _) = task_set.submit_pending_tasks().unwrap();
        state.task_sets.insert(stage_id.to_owned(), task_set);
        SubmissionId { stage_id: stage_id.to_owned(), index }
    }

    #[test]
    fn later_stage_gets_free_cores_until_the_shares_are_equal() {
        let mut state = create_state(&["a"]);
        let submissions = ["first", "second"].map(|stage_id| submit_stage(&mut state, stage_id, &[None; 10]));
        assert!((0..3).all(|partition| state.try_assign_task(&submissions[0], partition, "a")));
        let mut next_partitions = [3, 0];
        let mut served_stages = Vec::new();
        for _ in 0..6 {
            let stage = (0..2).min_by_key(|&stage| state.get_fair_share_rank(&submissions[stage])).unwrap();
            assert!(state.try_assign_task(&submissions[stage], next_partitions[stage], "a"));
            next_partitions[stage] += 1;
            served_stages.push(stage);
        }
        assert_eq!(served_stages, [1, 1, 1, 0, 1, 0]);
    }

    #[test]
    fn task_waits_for_its_preferred_executor_unless_that_is_gone() {
        let mut state = create_state(&["a", "b"]);
        let submission = submit_stage(&mut state, "write", &[Some("a:1"), Some("gone:1")]);
        assert!(!state.try_assign_task(&submission, 0, "b"));
        assert!(state.try_assign_task(&submission, 0, "a"));
        assert!(state.try_assign_task(&submission, 1, "b"));
    }

    #[test]
    fn draining_executor_takes_only_the_tasks_that_need_it() {
        let mut state = create_state(&["a", "b"]);
        let submission = submit_stage(&mut state, "write", &[None, Some("a:1"), None]);
        state.executors.get_mut("a").unwrap().is_draining = true;
        assert!(!state.try_assign_task(&submission, 0, "a"));
        assert!(state.try_assign_task(&submission, 1, "a"));
        state.executors.remove("b");
        assert!(state.try_assign_task(&submission, 2, "a"));
    }
}
