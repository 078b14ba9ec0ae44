//! The scan tasks of a batch. A task's output is used whole or not at all, so a task runs again after any change to it.

use cupel_common::Result;

use crate::source::ScanRunner;
use crate::split::{SourceSplit, SplitStatus};

/// `S` is a source's own description of a split.
pub struct ScanTask<S> {
    pub splits: Vec<S>,
    /// The dead letters to create for unreadable inputs.
    unreadable_splits: Vec<SourceSplit>,
    /// One for each of `splits`. `None` if the task has to run.
    pub statuses: Option<Vec<SplitStatus>>,
}

pub struct ScanTasks<S>(pub Vec<ScanTask<S>>);

impl<S> ScanTasks<S> {
    pub fn new(tasks: impl IntoIterator<Item = Vec<S>>) -> Self {
        let to_task = |splits| ScanTask { splits, unreadable_splits: Vec::new(), statuses: None };
        Self(tasks.into_iter().map(to_task).collect())
    }

    /// Makes each task pending whose output `runner` lacks.
    pub fn invalidate_missing_outputs(&mut self, runner: &dyn ScanRunner) {
        for (index, task) in self.0.iter_mut().enumerate() {
            task.statuses.take_if(|_| !runner.has_output(index));
        }
    }

    pub fn has_pending_tasks(&self) -> bool {
        self.0.iter().any(|task| task.statuses.is_none())
    }

    /// Returns the indexes of the tasks that it ran.
    pub fn run_pending_tasks(
        &mut self,
        runner: &mut dyn ScanRunner,
        encode_split: impl Fn(&S) -> Result<SourceSplit>,
    ) -> Result<Vec<usize>> {
        let mut pending_tasks = Vec::new();
        for (index, task) in self.0.iter().enumerate().filter(|(_, task)| task.statuses.is_none()) {
            let mut splits = task.splits.iter().map(&encode_split).collect::<Result<Vec<_>>>()?;
            splits.extend_from_slice(&task.unreadable_splits);
            pending_tasks.push((index, splits));
        }
        let indexes = Vec::from_iter(pending_tasks.iter().map(|(index, _)| *index));
        for (&index, statuses) in indexes.iter().zip(runner.run_tasks(pending_tasks)?) {
            self.0[index].statuses = Some(statuses);
        }
        Ok(indexes)
    }

    /// Returns each split of the finished tasks with its status, in order.
    pub fn iter_statuses(&self) -> impl Iterator<Item = (&S, &SplitStatus)> {
        self.0.iter().flat_map(|task| task.splits.iter().zip(task.statuses.iter().flatten()))
    }

    /// Removes each split that `is_excluded` selects. `create_dead_letter` may return a replacement for it.
    pub fn exclude_splits(
        &mut self,
        is_excluded: impl Fn(&S) -> bool,
        mut create_dead_letter: impl FnMut(&S) -> Result<Option<SourceSplit>>,
    ) -> Result<()> {
        for task in &mut self.0 {
            for split in task.splits.extract_if(.., |split| is_excluded(split)) {
                task.unreadable_splits.extend(create_dead_letter(&split)?);
                task.statuses = None;
            }
        }
        Ok(())
    }
}
