//! Turns a [`DlqEdit`] into files to remove from the DLQ and files to add.

use cupel_common::Result;
use cupel_common::dlq::{DlqEdit, DlqMutation};
use cupel_engine::stages::rewrite::{RewriteOperation, RewriteStage};
use cupel_table::{Table, TableCommit};

use super::snapshot::DlqSnapshot;
use super::table::create_dlq_target;
use crate::context::JobContext;
use crate::rewrite::{FileReplacement, RewriteResults};
use crate::state::TransactionId;

pub struct DlqRewriter<'a> {
    context: &'a JobContext,
    edit: &'a DlqEdit,
    transaction_id: TransactionId,
    pub results: RewriteResults,
}

impl<'a> DlqRewriter<'a> {
    pub fn new(context: &'a JobContext, edit: &'a DlqEdit, transaction_id: TransactionId) -> Self {
        Self { context, edit, transaction_id, results: RewriteResults::default() }
    }

    /// When called again for a newer snapshot, it rewrites only the files that have changed.
    pub fn apply(&mut self, table: &Table) -> Result<TableCommit> {
        let predicate = &self.edit.predicate;
        let snapshot = DlqSnapshot::load(self.context, table)?;
        let (files, groups_by_file): (Vec<_>, Vec<_>) = snapshot.files.into_iter().unzip();
        let is_unprocessed = self.results.rebase(&files);
        // The counts do not tell the source file, the id or the run of a dead letter.
        let may_drop_files = matches!(self.edit.mutation, DlqMutation::Delete)
            && predicate.source_files.is_none()
            && !predicate.selects_within_groups();
        let mut files_to_rewrite = Vec::new();
        for (file, groups) in files.into_iter().zip(groups_by_file).filter(|(file, _)| is_unprocessed(file)) {
            match groups.iter().filter(|group| predicate.matches_group(group)).count() {
                0 => {}
                match_count if match_count == groups.len() && may_drop_files => {
                    self.results
                        .add_replacement(FileReplacement { replaced: vec![file], ..FileReplacement::default() });
                }
                _ => files_to_rewrite.push(file),
            }
        }
        if !files_to_rewrite.is_empty() {
            let stage = RewriteStage {
                target: create_dlq_target(snapshot.descriptor, table.url(), self.transaction_id)?,
                operation: RewriteOperation::EditDlq(Box::new(self.edit.clone())),
                source_descriptor: None,
            };
            self.results.rewrite_files(self.context, &stage, &files_to_rewrite)?;
        }
        Ok(self.results.to_commit())
    }
}
