//! Rewritten data files that are not committed yet. After a commit conflict, only the rewrites of files that the other
//! writer changed are repeated.

use std::collections::{BTreeMap, HashSet};

use cupel_common::{Error, Result};
use cupel_engine::stages::fetch::FileRows;
use cupel_engine::stages::rewrite::{RewriteInput, RewriteOperation, RewriteStage};
use cupel_engine::stages::write::WriteTarget;
use cupel_storage::{Storage, display_url};
use cupel_table::{DataFile, Table, TableCommit, estimate_read_cost, group_files, sum_file_sizes};
use url::Url;

use crate::context::JobContext;

/// A task takes several groups of files up to this size.
const MAX_PACKED_TASK_BYTES: u64 = 64 << 20;

#[derive(Default)]
pub struct RewriteResults {
    replacements: Vec<FileReplacement>,
    /// The written files of the replacements that [`Self::rebase`] has discarded.
    unused_files: Vec<DataFile>,
    /// By column name, an example of a rescued value that a backfill could not cast.
    pub cast_failures: BTreeMap<String, String>,
}

#[derive(Default)]
pub struct FileReplacement {
    pub replaced: Vec<DataFile>,
    pub written: Vec<DataFile>,
    pub change_files: Vec<DataFile>,
    pub filled_row_count: u64,
}

/// Returns tasks that each get consecutive files, weighted by their size.
pub fn plan_file_tasks(context: &JobContext, files: &[DataFile]) -> Result<Vec<(u64, Vec<DataFile>)>> {
    let create_task =
        |files: &[DataFile]| (sum_file_sizes(files), files.iter().map(DataFile::without_statistics).collect());
    Ok(group_files(&context.get_resource_limits()?, files).into_iter().map(create_task).collect())
}

/// Returns `target` with the row lineage columns, if the rows that are copied from `files` have a lineage.
pub fn keep_row_lineage<'a>(mut target: WriteTarget, files: impl IntoIterator<Item = &'a DataFile>) -> WriteTarget {
    if files.into_iter().any(|file| file.row_lineage.is_some()) {
        target.descriptor.add_row_lineage_fields();
    }
    target
}

/// Returns the error for files that cannot be committed, because they were written for older metadata of `table`.
pub fn build_metadata_changed_error(table: &Table) -> Error {
    let url = display_url(table.url());
    Error::failed(format!("another writer changed the columns of {url} while this job ran; run it again"))
}

impl FileReplacement {
    /// Checks a replacement that should drop no row. A difference is a bug, and must not be committed.
    pub fn check_row_count(&self) -> Result<()> {
        let count_rows = |files: &[DataFile]| files.iter().map(DataFile::live_row_count).sum::<Option<u64>>();
        match (count_rows(&self.replaced), count_rows(&self.written)) {
            (Some(expected), Some(actual)) if expected != actual => {
                Err(Error::failed(format!("{expected} rows were rewritten as {actual}, so nothing was committed")))
            }
            _ => Ok(()),
        }
    }
}

impl RewriteResults {
    /// Discards each replacement of a file that is not in `live_files`. Returns a predicate that accepts the files
    /// which no remaining replacement covers.
    pub fn rebase(&mut self, live_files: &[DataFile]) -> impl Fn(&DataFile) -> bool + use<> {
        let live_identities: HashSet<_> = live_files.iter().map(DataFile::identity).collect();
        let is_live = |file: &DataFile| live_identities.contains(&file.identity());
        for stale in self.replacements.extract_if(.., |replacement| !replacement.replaced.iter().all(is_live)) {
            self.unused_files.extend(stale.written);
        }
        let replaced_identities: HashSet<_> = self.list_replaced_files().map(DataFile::identity).collect();
        move |file| !replaced_identities.contains(&file.identity())
    }

    pub fn add_replacement(&mut self, replacement: FileReplacement) {
        self.replacements.push(replacement);
    }

    /// Rebases onto the snapshot `table`, and rewrites those of its files that have no replacement yet.
    pub fn rewrite_remaining_files(&mut self, context: &JobContext, stage: &RewriteStage, table: &Table) -> Result<()> {
        let mut files = table.list_files()?;
        let is_unprocessed = self.rebase(&files);
        files.retain(is_unprocessed);
        self.rewrite_files(context, stage, &files)
    }

    pub fn rewrite_files(&mut self, context: &JobContext, stage: &RewriteStage, files: &[DataFile]) -> Result<()> {
        self.rewrite_groups(context, stage, &group_files(&context.get_resource_limits()?, files))
    }

    /// Makes a replacement for each of `groups`.
    pub fn rewrite_groups(&mut self, context: &JobContext, stage: &RewriteStage, groups: &[&[DataFile]]) -> Result<()> {
        let create_input = |files: &&[DataFile]| {
            let files_by_id = (0..).zip(files.iter().map(DataFile::without_column_statistics)).collect();
            RewriteInput { file_rows: FileRows { files: files_by_id, row_ids: Vec::new() }, shuffle_blocks: Vec::new() }
        };
        let create_task = |groups: &[&[DataFile]]| {
            (groups.iter().copied().map(sum_file_sizes).sum(), groups.iter().map(create_input).collect())
        };
        let costs = Vec::from_iter(groups.iter().map(|files| files.iter().map(estimate_read_cost).sum()));
        let task_ranges = context.get_resource_limits()?.bin_pack(&costs, MAX_PACKED_TASK_BYTES);
        let outputs = context.run_stage(stage, task_ranges.into_iter().map(|range| create_task(&groups[range])))?;
        let may_drop_rows = matches!(stage.operation, RewriteOperation::EditDlq(_) | RewriteOperation::Filter(_));
        for (files, output) in groups.iter().zip(outputs.into_iter().flatten()) {
            self.cast_failures.extend(output.cast_failures);
            let replacement = FileReplacement {
                replaced: output.replaced_file_indexes.iter().map(|&id| files[id as usize].clone()).collect(),
                written: output.written_files,
                change_files: output.change_files,
                filled_row_count: output.filled_row_count,
            };
            if !may_drop_rows {
                replacement.check_row_count()?;
            }
            self.add_replacement(replacement);
        }
        Ok(())
    }

    fn list_replaced_files(&self) -> impl Iterator<Item = &DataFile> {
        self.replacements.iter().flat_map(|replacement| &replacement.replaced)
    }

    fn list_written_files(&self) -> impl Iterator<Item = &DataFile> {
        self.replacements.iter().flat_map(|replacement| &replacement.written)
    }

    pub fn count_filled_rows(&self) -> u64 {
        self.replacements.iter().map(|replacement| replacement.filled_row_count).sum()
    }

    pub fn to_commit(&self) -> TableCommit {
        TableCommit {
            remove: self.list_replaced_files().cloned().collect(),
            add: self.list_written_files().cloned().collect(),
            change_files: self.replacements.iter().flat_map(|replacement| replacement.change_files.clone()).collect(),
            ..TableCommit::default()
        }
    }

    pub fn has_unused_files(&self) -> bool {
        !self.unused_files.is_empty()
    }

    /// Deletes the written files that no commit references. `is_committed` says whether the last result of
    /// [`Self::to_commit`] was committed.
    pub fn delete_unused_files(self, storage: &Storage, table_url: &Url, is_committed: bool) -> Result<()> {
        let uncommitted_files = self.list_written_files().filter(|_| !is_committed);
        for file in self.unused_files.iter().chain(uncommitted_files) {
            storage.delete_file(&file.resolve_url(table_url)?)?;
        }
        Ok(())
    }
}
