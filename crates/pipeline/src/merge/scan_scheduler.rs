//! Runs a source's scan tasks as a stage.

use std::collections::BTreeMap;

use cupel_common::Result;
use cupel_common::resources::ResourceLimits;
use cupel_engine::SourceStage;
use cupel_source::{ScanRunner, SourceSplit, SplitStatus};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::context::JobContext;
use crate::scan_cache::{CachedOutput, ScanCache};

/// Keeps the latest output of each task. A [`MicroBatch`] decides which tasks run, and which run again.
pub struct ScanScheduler<'a, S: SourceStage> {
    context: &'a JobContext,
    pub stage: S,
    outputs: BTreeMap<usize, S::Output>,
    /// With the hash of the stage's settings.
    cache: Option<(&'a ScanCache, u64)>,
}

impl<'a, S: SourceStage> ScanScheduler<'a, S> {
    pub fn new(context: &'a JobContext, stage: S) -> Self {
        Self { context, stage, outputs: BTreeMap::new(), cache: None }
    }

    /// `settings_hash` has to cover all of the stage that can change a task's output.
    pub fn enable_cache(&mut self, cache: &'a ScanCache, settings_hash: u64) {
        self.cache = Some((cache, settings_hash));
    }

    fn execute_tasks(&self, tasks: impl Iterator<Item = Vec<SourceSplit>>) -> Result<Vec<S::Output>> {
        let weigh_task = |splits: Vec<SourceSplit>| (splits.iter().map(SourceSplit::size).sum(), splits.into());
        self.context.run_stage(&self.stage, tasks.map(weigh_task))
    }

    /// Returns the outputs of `tasks`, and executes only those that the cache lacks.
    fn compute_outputs(&self, tasks: Vec<Vec<SourceSplit>>) -> Result<Vec<S::Output>> {
        let Some((cache, settings_hash)) = self.cache else { return self.execute_tasks(tasks.into_iter()) };
        let mut keys = Vec::new();
        let mut missing_keys = Vec::new();
        let mut missing_tasks = Vec::new();
        for splits in tasks {
            let key = xxh3_128_with_seed(&serde_json::to_vec(&splits)?, settings_hash);
            keys.push(key);
            if !cache.has_output(key) {
                missing_keys.push(key);
                missing_tasks.push(splits);
            }
        }
        for (key, output) in missing_keys.into_iter().zip(self.execute_tasks(missing_tasks.into_iter())?) {
            let file = S::find_staged_file(&output).cloned();
            cache.insert_output(key, CachedOutput { json: serde_json::to_vec(&output)?, file });
        }
        keys.into_iter().map(|key| cache.parse_output(key)).collect()
    }

    /// Makes the next scan run the tasks again whose output `is_stale` selects.
    pub fn invalidate_outputs(&mut self, is_stale: impl Fn(&S::Output) -> bool) {
        let output_count = self.outputs.len();
        self.outputs.retain(|_, output| !is_stale(output));
        self.context.mark_orphans_possible(S::WRITES_DATA_FILES && self.outputs.len() < output_count);
    }

    pub fn outputs(&self) -> impl Iterator<Item = &S::Output> {
        self.outputs.values()
    }

    /// Returns the outputs in the order of the input.
    pub fn into_outputs(self) -> impl Iterator<Item = S::Output> {
        self.outputs.into_values()
    }
}

impl<S: SourceStage> ScanRunner for ScanScheduler<'_, S> {
    fn get_resource_limits(&self) -> Result<ResourceLimits> {
        match self.cache {
            Some((cache, _)) => cache.get_resource_limits(self.context),
            None => self.context.get_resource_limits(),
        }
    }

    fn has_output(&self, task_index: usize) -> bool {
        self.outputs.contains_key(&task_index)
    }

    fn run_tasks(&mut self, tasks: Vec<(usize, Vec<SourceSplit>)>) -> Result<Vec<Vec<SplitStatus>>> {
        let (task_indexes, tasks): (Vec<usize>, Vec<Vec<SourceSplit>>) = tasks.into_iter().unzip();
        let outputs = self.compute_outputs(tasks)?;
        let mut statuses = Vec::new();
        for (task_index, mut output) in task_indexes.into_iter().zip(outputs) {
            statuses.push(S::take_statuses(&mut output));
            let discarded_output = self.outputs.insert(task_index, output);
            self.context.mark_orphans_possible(S::WRITES_DATA_FILES && discarded_output.is_some());
        }
        Ok(statuses)
    }
}
