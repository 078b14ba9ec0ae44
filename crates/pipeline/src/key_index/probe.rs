//! Reads the indexes of single data files, and builds those that are missing.

use std::ops::Range;

use cupel_common::Result;
use cupel_engine::stages::probe::{HistoryFile, ProbeOutput, ProbeStage};
use cupel_table::DataFile;

use crate::context::JobContext;
use crate::key_shuffle::estimate_open_cost;

pub const HASH_BYTES: u64 = 8;
/// The probe of a file without a row count is estimated to cost its size divided by this.
const PROBE_COST_DIVISOR: u64 = 4;
const MAX_PROBE_TASK_BYTES: u64 = 256 << 20;

/// Runs `stage` on `files`, each with its id.
pub fn probe_files<'a>(
    context: &JobContext,
    mut stage: ProbeStage,
    files: impl Iterator<Item = (u32, &'a DataFile)>,
) -> Result<Vec<ProbeOutput>> {
    let files = Vec::from_iter(files);
    let open_cost = estimate_open_cost(&stage.key.descriptor.url);
    let estimate_size = |(_, file): &(u32, &DataFile)| {
        file.row_count().map_or(file.size / PROBE_COST_DIVISOR, |rows| rows * HASH_BYTES)
    };
    stage.index_bytes = files.iter().map(estimate_size).sum();
    let costs = Vec::from_iter(files.iter().map(|file| estimate_size(file) + open_cost));
    let create_history_file = |&(file_index, file): &(u32, &DataFile)| HistoryFile {
        file_index,
        file: file.without_statistics(),
        row_count: file.row_count(),
    };
    let create_task = |indexes: Range<usize>| {
        (costs[indexes.clone()].iter().sum(), files[indexes].iter().map(create_history_file).collect())
    };
    let groups = context.get_resource_limits()?.bin_pack(&costs, MAX_PROBE_TASK_BYTES);
    context.run_stage(&stage, groups.into_iter().map(create_task))
}
