//! Merges each partition's small files into files of the target size.

use std::collections::BTreeMap;

use cupel_common::Result;
use cupel_engine::stages::dlq_stats::{MAX_TAGGED_GROUPS, read_tagged_groups};
use cupel_engine::stages::rewrite::{RewriteOperation, RewriteStage};
use cupel_engine::stages::write::WriteTarget;
use cupel_table::{DataFile, Table, TableCommit, TableMetadata};

use super::tiers::list_full_tiers;
use super::zorder::{compute_range_count, sort_across_tasks};
use crate::context::JobContext;
use crate::rewrite::{RewriteResults, build_metadata_changed_error, keep_row_lineage};
use crate::scratch::ScratchDirectory;
use crate::tables::commit_with_retry;

/// A file is small if it would fill less than this fraction of a new file.
const SMALL_FILE_FILL_RATIO: f64 = 0.5;

pub struct Compaction<'a> {
    pub context: &'a JobContext,
    pub table: &'a Table,
    pub target: WriteTarget,
    /// The metadata that `target` needs, unless `table` already has it.
    pub metadata_update: Option<TableMetadata>,
    pub rewrites_all: bool,
    /// Whether only files of similar sizes are merged.
    pub is_tiered: bool,
}

pub struct CompactedFileCounts {
    pub removed: u64,
    pub added: u64,
}

impl Compaction<'_> {
    /// A dry run estimates one added file for each bin.
    pub fn execute(&self, dry_run: bool) -> Result<CompactedFileCounts> {
        let bins = self.plan_bins()?;
        if dry_run || bins.is_empty() {
            let removed = bins.iter().map(|bin| bin.len() as u64).sum();
            return Ok(CompactedFileCounts { removed, added: bins.len() as u64 });
        }
        let _storage_probe = ScratchDirectory::in_table(self.context, self.table.url())?;
        let mut results = self.rewrite_bins(&bins)?;
        let version = commit_with_retry(self.table, |latest| self.prepare_commit(latest, &mut results))?;
        let commit = results.to_commit();
        results.delete_unused_files(&self.context.storage, self.table.url(), version.is_some())?;
        Ok(CompactedFileCounts { removed: commit.remove.len() as u64, added: commit.add.len() as u64 })
    }

    fn is_zordering(&self) -> bool {
        !self.target.options.clustering_columns.is_empty()
    }

    /// Returns the groups of files that are rewritten together. Z-ordering takes each partition whole.
    fn plan_bins(&self) -> Result<Vec<Vec<DataFile>>> {
        let mut files = self.table.list_files()?;
        // Rows keep their arrival order, which keeps the min/max statistics selective.
        files.sort_by(|left, right| (left.modification_time, &left.path).cmp(&(right.modification_time, &right.path)));
        let mut files_by_partition = BTreeMap::<_, Vec<DataFile>>::new();
        for file in files {
            files_by_partition.entry(file.get_rewritten_partition(&self.target.descriptor)?).or_default().push(file);
        }
        let partitions = files_by_partition.into_values();
        if self.is_zordering() {
            return Ok(partitions.collect());
        }
        if self.is_tiered {
            let tiers = partitions.flat_map(|files| list_full_tiers(files, |file| self.compute_fill_ratio(file)));
            return Ok(tiers.flat_map(|files| self.bin_pack_partition(files)).collect());
        }
        Ok(partitions.flat_map(|files| self.bin_pack_partition(files)).collect())
    }

    /// Returns the groups of one partition's `files` that are each worth writing as one file.
    fn bin_pack_partition(&self, files: Vec<DataFile>) -> Vec<Vec<DataFile>> {
        let needs_rewrite = |file: &DataFile| self.rewrites_all || file.deleted_rows.is_some();
        let mut bins = Vec::<Vec<DataFile>>::new();
        let mut last_bin_ratio = 0.0;
        for file in files {
            let file_ratio = self.compute_fill_ratio(&file);
            let is_small = file_ratio < SMALL_FILE_FILL_RATIO;
            if !is_small && !needs_rewrite(&file) {
                continue;
            }
            if let Some(last_bin) = bins.last_mut()
                && last_bin_ratio + file_ratio <= 1.0
            {
                last_bin.push(file);
                last_bin_ratio += file_ratio;
            } else {
                bins.push(vec![file]);
                last_bin_ratio = file_ratio;
            }
        }
        bins.retain(|bin| bin.len() > 1 || needs_rewrite(&bin[0]));
        bins
    }

    /// Returns the fraction of a new file that `file` would fill. A DLQ file is also full at [`MAX_TAGGED_GROUPS`],
    /// above which it would lose the counts that let a summary skip reading it.
    fn compute_fill_ratio(&self, file: &DataFile) -> f64 {
        let group_count = read_tagged_groups(file).map_or(0, |groups| groups.len());
        let group_ratio = group_count as f64 / MAX_TAGGED_GROUPS as f64;
        let size_ratio = file.size as f64 / self.target.options.get_target_file_size(&self.target.descriptor) as f64;
        group_ratio.max(size_ratio)
    }

    fn rewrite_bins(&self, bins: &[Vec<DataFile>]) -> Result<RewriteResults> {
        let mut results = RewriteResults::default();
        let target = keep_row_lineage(self.target.clone(), bins.iter().flatten());
        let mut single_task_bins: Vec<&[DataFile]> = Vec::new();
        for bin in bins {
            let range_count = if self.is_zordering() { compute_range_count(self.context, bin)? } else { 1 };
            if range_count > 1 {
                let sort_bin = |_| sort_across_tasks(self.context, &target, bin, range_count);
                results.add_replacement(self.context.retry_after_fetch_failure(sort_bin)?);
            } else {
                single_task_bins.push(bin);
            }
        }
        let reencodes = self.rewrites_all || self.is_zordering();
        let operation = if reencodes { RewriteOperation::Copy } else { RewriteOperation::Concatenate };
        let stage = RewriteStage { target, operation, source_descriptor: None };
        results.rewrite_groups(self.context, &stage, &single_task_bins)?;
        Ok(results)
    }

    /// Returns the commit of those `results` that still apply to the snapshot `latest`, if any do.
    fn prepare_commit(&self, latest: &Table, results: &mut RewriteResults) -> Result<Option<TableCommit>> {
        if latest.metadata() != self.table.metadata() {
            return Err(build_metadata_changed_error(latest));
        }
        // The files that another writer has changed are left for the next compaction.
        let _ = results.rebase(&latest.list_files()?);
        let commit = TableCommit {
            description: "cupel: maintain".to_owned(),
            metadata: self.metadata_update.clone(),
            is_compaction: true,
            ..results.to_commit()
        };
        Ok((!commit.remove.is_empty()).then_some(commit))
    }
}
