//! Decides which data files have their keys copied into the index.

use std::collections::HashSet;

use cupel_common::Result;
use cupel_engine::key_index::{KEY_COPY_DIRECTORY, TableKey};
use cupel_engine::stages::copy_keys::CopyKeysStage;
use cupel_storage::join_url;
use cupel_table::{DataFile, group_files, is_own_file, sum_file_sizes};

use crate::context::JobContext;

/// A data file gets a copy of its keys from the size at which indexes are merged, divided by this.
const MIN_SIZE_DIVISOR: u64 = 8;

/// Cupel's own files have small, and usually uncompressed, key pages. A small file is cheap to read from any writer.
pub fn is_worth_copying(context: &JobContext, file: &DataFile) -> bool {
    !is_own_file(&file.path) && file.size >= context.execution_options.min_index_merge_bytes / MIN_SIZE_DIVISOR
}

/// Returns those of `files` that should have a copy of their keys, and have none.
pub fn list_uncopied_files(context: &JobContext, key: &TableKey, files: &[DataFile]) -> Result<Vec<DataFile>> {
    let copies = context.storage.list(&join_url(&key.get_index_directory(), KEY_COPY_DIRECTORY), &|_, _| true)?;
    let names: HashSet<String> = copies.into_iter().flatten().map(|copy| copy.name).collect();
    let is_uncopied =
        |file: &&DataFile| is_worth_copying(context, file) && !names.contains(&TableKey::get_index_name(&file.path));
    Ok(files.iter().filter(is_uncopied).cloned().collect())
}

pub fn copy_keys(context: &JobContext, key: &TableKey, files: &[DataFile]) -> Result<()> {
    let create_task =
        |files: &[DataFile]| (sum_file_sizes(files), files.iter().map(DataFile::without_statistics).collect());
    let groups = group_files(&context.get_resource_limits()?, files);
    context.run_stage(&CopyKeysStage { key: key.clone() }, groups.into_iter().map(create_task)).map(drop)
}
