//! Scans a batch until every unread byte of every readable file is covered exactly once.
//!
//! When a file turns out to be unreadable or changed, or a split began inside a quoted cell, the tasks that touched
//! it are corrected and run again.

use std::collections::{BTreeMap, BTreeSet};

use cupel_common::config::SourceFormat;
use cupel_common::resources::ResourceLimits;
use cupel_common::{Error, Result};
use cupel_storage::{Storage, display_url, try_par_map};

use super::identity::FileMatcher;
use super::input_file::InputFile;
use super::reader::{FileRead, FileSplit};
use crate::range_planner::{PlannedRange, plan_task_ranges};
use crate::scan_tasks::{ScanTask, ScanTasks};
use crate::source::ScanRunner;
use crate::split::SplitStatus;

/// A split, and the index of its file in the batch.
struct IndexedSplit {
    file_index: usize,
    split: FileSplit,
}

/// Files are identified by their index in the batch.
#[derive(Default)]
pub struct FileScan {
    tasks: Option<ScanTasks<IndexedSplit>>,
    /// For each file that was read, the results of all its splits together.
    pub completed: BTreeMap<usize, FileRead>,
    /// With the cause.
    pub unreadable: BTreeMap<usize, String>,
    /// These changed during the scan, and stay unread.
    pub changed: BTreeSet<usize>,
}

impl FileScan {
    pub fn run(
        &mut self,
        runner: &mut dyn ScanRunner,
        matcher: &FileMatcher<'_>,
        files: &[InputFile],
        quarantined: &BTreeSet<String>,
    ) -> Result<()> {
        let mut tasks = match self.tasks.take() {
            Some(tasks) => tasks,
            None => plan_tasks(files, matcher.config.source.format, &runner.get_resource_limits()?),
        };
        tasks.invalidate_missing_outputs(runner);
        while tasks.has_pending_tasks() {
            let encode_split = |indexed: &IndexedSplit| files[indexed.file_index].encode_split(&indexed.split);
            for task_index in tasks.run_pending_tasks(runner, encode_split)? {
                self.review_task(&mut tasks.0[task_index], matcher.storage)?;
            }
            self.unreadable.retain(|index, _| !self.changed.contains(index));
            realign_splits(&mut tasks, files)?;
            self.exclude_failed_files(&mut tasks, files, quarantined)?;
            if !tasks.has_pending_tasks() {
                self.merge_results(&tasks, files)?;
                self.verify_results(matcher, files)?;
                self.exclude_failed_files(&mut tasks, files, quarantined)?;
            }
        }
        self.tasks = Some(tasks);
        Ok(())
    }

    fn review_task(&mut self, task: &mut ScanTask<IndexedSplit>, storage: &Storage) -> Result<()> {
        let mut must_repeat = false;
        for (IndexedSplit { file_index, split }, status) in task.splits.iter_mut().zip(task.statuses.iter().flatten()) {
            match status {
                SplitStatus::Complete(_) => {}
                SplitStatus::Unreadable(cause) => {
                    self.unreadable.entry(*file_index).or_insert_with(|| cause.clone());
                }
                SplitStatus::Changed => match storage.head(&split.url)? {
                    Some(current) if current.version == split.version => {
                        return Err(Error::failed(format!(
                            "an executor doesn't see {} as the scheduler does; they need the same storage",
                            display_url(&split.url)
                        )));
                    }
                    // An object that is being appended to has a new version for each request.
                    Some(current) if current.size > split.size && !split.is_unpinned => {
                        split.is_unpinned = true;
                        must_repeat = true;
                    }
                    _ => {
                        self.changed.insert(*file_index);
                    }
                },
            }
        }
        task.statuses.take_if(|_| must_repeat);
        Ok(())
    }

    fn exclude_failed_files(
        &self,
        tasks: &mut ScanTasks<IndexedSplit>,
        files: &[InputFile],
        quarantined: &BTreeSet<String>,
    ) -> Result<()> {
        let has_failed = |indexed: &IndexedSplit| {
            self.changed.contains(&indexed.file_index) || self.unreadable.contains_key(&indexed.file_index)
        };
        let mut reported_indexes = BTreeSet::new();
        tasks.exclude_splits(has_failed, |IndexedSplit { file_index, split }| {
            let file = &files[*file_index];
            match self.unreadable.get(file_index) {
                Some(cause) if !quarantined.contains(&file.path) && reported_indexes.insert(*file_index) => {
                    Ok(Some(file.encode_split(split)?.into_unreadable(file.size, &file.version, cause)))
                }
                _ => Ok(None),
            }
        })
    }

    fn merge_results(&mut self, tasks: &ScanTasks<IndexedSplit>, files: &[InputFile]) -> Result<()> {
        self.completed.clear();
        for (indexed, status) in tasks.iter_statuses() {
            let SplitStatus::Complete(result) = status else { continue };
            let mut read: FileRead = result.parse()?;
            match self.completed.get_mut(&indexed.file_index) {
                Some(total) => total.append(read),
                None => {
                    read.coverage.checksum = files[indexed.file_index].resume.prefix.concat(read.coverage.checksum);
                    self.completed.insert(indexed.file_index, read);
                }
            }
        }
        Ok(())
    }

    /// Moves a file to `changed` if it no longer starts with what was read.
    fn verify_results(&mut self, matcher: &FileMatcher<'_>, files: &[InputFile]) -> Result<()> {
        let is_covered = |index: usize, read: &FileRead| read.coverage.bytes.end >= files[index].unread_bytes().end;
        let unverified = Vec::from_iter(self.completed.iter().filter(|(_, read)| read.may_have_changed));
        let changed_indexes = try_par_map(&unverified, |&(&index, read)| {
            let checksum = matcher.compute_checksum(&files[index], read.coverage.checksum.length)?;
            Ok((!is_covered(index, read) || checksum != Some(read.coverage.checksum)).then_some(index))
        })?;
        for index in changed_indexes.into_iter().flatten() {
            self.completed.remove(&index);
            self.changed.insert(index);
        }
        match self.completed.iter().find(|&(&index, read)| !is_covered(index, read)) {
            Some((&index, read)) => {
                let InputFile { path, size, .. } = &files[index];
                Err(Error::failed(format!("{path}: {} of its {size} bytes were read", read.coverage.bytes.end)))
            }
            None => Ok(()),
        }
    }
}

fn plan_tasks(files: &[InputFile], format: SourceFormat, limits: &ResourceLimits) -> ScanTasks<IndexedSplit> {
    let inputs = Vec::from_iter(files.iter().map(|file| file.to_input_range(format)));
    let create_split = |PlannedRange { input_index, bytes }| IndexedSplit {
        file_index: input_index,
        split: files[input_index].create_split(bytes),
    };
    ScanTasks::new(
        plan_task_ranges(&inputs, limits).into_iter().map(|task| task.into_iter().map(create_split).collect()),
    )
}

/// Makes each split start where the previous one of its file has ended, if it guessed another record boundary.
fn realign_splits(tasks: &mut ScanTasks<IndexedSplit>, files: &[InputFile]) -> Result<()> {
    // By file, where its last split so far has ended, if that is known.
    let mut end_offsets = Vec::from_iter(files.iter().map(|file| Some(file.unread_bytes().start)));
    for task in &mut tasks.0 {
        let mut must_repeat = false;
        for (split_index, IndexedSplit { file_index, split }) in task.splits.iter_mut().enumerate() {
            let expected_start = end_offsets[*file_index].take();
            let status = task.statuses.as_ref().map(|statuses| &statuses[split_index]);
            let Some(SplitStatus::Complete(result)) = status else { continue };
            let covered_bytes = result.parse::<FileRead>()?.coverage.bytes;
            if let Some(start) = expected_start.filter(|&start| start != covered_bytes.start) {
                split.range.bytes = start..split.range.bytes.end.max(start);
                split.range.is_aligned = true;
                must_repeat = true;
            }
            end_offsets[*file_index] = Some(covered_bytes.end);
        }
        task.statuses.take_if(|_| must_repeat);
    }
    Ok(())
}
