//! The DLQ's files at one version, with the counts of their dead letters.

use cupel_common::Result;
use cupel_common::dlq::{DlqGroupCount, DlqPredicate};
use cupel_engine::stages::dlq_stats::{CollectDlqStatsStage, read_tagged_groups};
use cupel_table::{DataFile, Table, TableDescriptor};

use super::table::plan_dlq_metadata;
use crate::context::JobContext;
use crate::rewrite::plan_file_tasks;

pub struct DlqSnapshot {
    pub descriptor: TableDescriptor,
    /// Oldest first.
    pub files: Vec<(DataFile, Vec<DlqGroupCount>)>,
}

impl DlqSnapshot {
    pub fn load(context: &JobContext, table: &Table) -> Result<Self> {
        let descriptor = TableDescriptor::new(table.url(), &plan_dlq_metadata(table)?)?;
        let mut files = Vec::new();
        let mut untagged_files = Vec::new();
        for file in table.list_files()? {
            match read_tagged_groups(&file) {
                Some(groups) => files.push((file, groups)),
                None => untagged_files.push(file),
            }
        }
        if !untagged_files.is_empty() {
            let stage = CollectDlqStatsStage { descriptor: descriptor.clone() };
            let counts = context.run_stage(&stage, plan_file_tasks(context, &untagged_files)?)?;
            files.extend(untagged_files.into_iter().zip(counts.into_iter().flatten()));
        }
        files.sort_by_cached_key(|(file, groups)| {
            (groups.iter().map(|group| group.quarantined_at).min(), file.modification_time, file.path.clone())
        });
        Ok(Self { descriptor, files })
    }

    pub fn list_groups<'a>(&'a self, predicate: &'a DlqPredicate) -> impl Iterator<Item = &'a DlqGroupCount> {
        self.files.iter().flat_map(|(_, groups)| groups).filter(|group| predicate.matches_group(group))
    }

    pub fn count_records(&self, predicate: &DlqPredicate) -> u64 {
        self.list_groups(predicate).map(|group| group.count).sum()
    }

    /// Returns the files that have a group which `is_selected` accepts.
    pub fn list_files_with(&self, is_selected: impl Fn(&DlqGroupCount) -> bool) -> Vec<DataFile> {
        let selected_files = self.files.iter().filter(|(_, groups)| groups.iter().any(&is_selected));
        selected_files.map(|(file, _)| file.clone()).collect()
    }
}
