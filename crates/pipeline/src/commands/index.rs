//! `cupel index`: builds the missing or corrupt parts of the key index, merges it, and deletes what is obsolete.

use std::collections::HashSet;

use chrono::Utc;
use cupel_common::Result;
use cupel_common::config::PipelineFile;
use cupel_common::summary::IndexResult;
use cupel_engine::key_index::{TableKey, get_index_root};
use cupel_engine::segment_store::{MANIFEST_DIRECTORY, SEGMENT_DIRECTORY};
use cupel_engine::stages::probe::{IndexMode, ProbeFilter, ProbeStage};
use cupel_table::{Table, TableDescriptor};

use crate::context::JobContext;
use crate::key_index::{
    IndexCatalog, copy_keys, delete_orphan_segments, list_uncopied_files, merge_index_if_due, probe_files,
};
use crate::merge::PipelinePlan;
use crate::tables::PipelineTables;

pub fn build_key_index(context: &JobContext, config: &PipelineFile) -> Result<IndexResult> {
    let tables = PipelineTables::open(context, config)?;
    let plan = PipelinePlan::new(context, config, &tables, &[], Utc::now())?;
    let key = plan.get_table_key(None);
    let unchecked_catalog = IndexCatalog::load(context, &key)?;
    let files = tables.target.refresh()?.list_files()?;
    delete_orphan_segments(&unchecked_catalog)?;
    unchecked_catalog.delete_unusable_segments(&unchecked_catalog.assign_files(&files).0)?;
    let catalog = IndexCatalog::load(context, &key)?;
    let (segments, unmerged_indexes) = catalog.assign_files(&files);
    let unmerged_files = Vec::from_iter(unmerged_indexes.iter().map(|&index| files[index].clone()));
    let stage = ProbeStage::new(key.clone(), ProbeFilter::PassNone, IndexMode::ReadAndBuild);
    let outputs = probe_files(context, stage, (0..).zip(&unmerged_files))?;
    merge_index_if_due(context, &key, &tables.target, &unmerged_files, 0)?;
    copy_keys(context, &key, &list_uncopied_files(context, &key, &files)?)?;
    delete_orphan_index_files(context, &tables.target, &key.descriptor, i64::MAX)?;
    let merged_key_count: u64 = segments.iter().map(|segment| segment.assigned_row_count).sum();
    Ok(IndexResult {
        files: files.len() as u64,
        files_indexed: outputs.iter().map(|output| output.scanned_file_indexes.len() as u64).sum(),
        keys: merged_key_count + outputs.iter().map(|output| output.probed_count).sum::<u64>(),
    })
}

/// Other pipelines may use other keys, so an index file of any key is deleted only once its data file is removed.
/// A file that was written after `cutoff_millis` is kept, since its data file may be about to be committed.
pub fn delete_orphan_index_files(
    context: &JobContext,
    table: &Table,
    descriptor: &TableDescriptor,
    cutoff_millis: i64,
) -> Result<()> {
    let index_root = &get_index_root(&descriptor.get_state_directory());
    let is_of_one_file = |name: &str, _| name != MANIFEST_DIRECTORY && name != SEGMENT_DIRECTORY;
    let mut index_files = context.storage.list(index_root, &is_of_one_file)?.unwrap_or_default();
    index_files.retain(|file| file.modified <= cutoff_millis);
    let data_files = table.refresh()?.list_files()?;
    let live_names: HashSet<String> = data_files.iter().map(|file| TableKey::get_index_name(&file.path)).collect();
    let is_orphan = |path: &&String| path.rsplit('/').next().is_some_and(|name| !live_names.contains(name));
    context.storage.delete(index_root, index_files.iter().map(|file| &file.name).filter(is_orphan))
}
