//! Z-orders a partition that is too large for one task: samples it, repartitions its rows by ranges of the Z-order
//! curve, and sorts each range in a task of its own.

use arrow::array::ArrayRef;
use cupel_common::text::suggest_name;
use cupel_common::{Error, Result};
use cupel_engine::stages::rewrite::{RangeRepartitionStage, RewriteInput, RewriteOperation, RewriteStage};
use cupel_engine::stages::write::WriteTarget;
use cupel_engine::staging::{RowBlock, merge_map_outputs};
use cupel_engine::zorder::{MAX_COLUMNS, SAMPLE_ROWS, ZOrderCurve};
use cupel_storage::try_par_map;
use cupel_table::parquet::DataFileReader;
use cupel_table::{DataFile, TableDescriptor, sum_file_sizes};

use crate::context::JobContext;
use crate::rewrite::{FileReplacement, plan_file_tasks};
use crate::scratch::ScratchDirectory;

const MAX_SAMPLED_FILES: usize = 16;
/// A row takes up to about this many times the bytes in Arrow that it takes in Parquet.
const MEMORY_BYTES_PER_STORED_BYTE: u64 = 4;
/// Sorting more in one task leaves the other cores idle.
const MAX_TASK_BYTES: u64 = 1 << 30;
/// A task also sorts at most this multiple of `ExecutionOptions::min_task_bytes`.
const MAX_TASK_SIZE_FACTOR: u64 = 1024;
const MAX_RANGE_COUNT: u64 = 4096;

/// Returns the indexes in `descriptor` of the columns that `--zorder` names.
pub fn resolve_zorder_columns(descriptor: &TableDescriptor, names: &[String]) -> Result<Vec<usize>> {
    if names.len() > MAX_COLUMNS {
        return Err(Error::invalid(format!("--zorder takes at most {MAX_COLUMNS} columns, but got {}", names.len())));
    }
    let resolve_column = |name: &String| {
        let Ok(index) = descriptor.find_column(name) else {
            let suggestion = suggest_name(name, descriptor.fields.iter().map(|field| field.name.as_str()));
            return Err(Error::invalid(format!("--zorder: silver has no column `{name}`; {suggestion}")));
        };
        if descriptor.partition_by.contains(&index) || descriptor.fields[index].ty.is_nested() {
            return Err(Error::invalid(format!("--zorder: `{name}` is nested, or already partitions silver")));
        }
        Ok(index)
    };
    names.iter().map(resolve_column).collect()
}

/// Returns the number of curve ranges, and so of sort tasks, for `files`.
pub fn compute_range_count(context: &JobContext, files: &[DataFile]) -> Result<usize> {
    let max_task_bytes = (context.get_resource_limits()?.task_memory_bytes / 2)
        .min(MAX_TASK_BYTES)
        .min(context.execution_options.min_task_bytes.saturating_mul(MAX_TASK_SIZE_FACTOR));
    let memory_bytes = sum_file_sizes(files) * MEMORY_BYTES_PER_STORED_BYTE;
    Ok(memory_bytes.div_ceil(max_task_bytes.max(1)).min(MAX_RANGE_COUNT) as usize)
}

/// Rewrites `files`, which belong to one partition, in up to `range_count` tasks.
pub fn sort_across_tasks(
    context: &JobContext,
    target: &WriteTarget,
    files: &[DataFile],
    range_count: usize,
) -> Result<FileReplacement> {
    let sample = read_sample(context, target, files)?;
    let curve = ZOrderCurve::from_sample(&sample, sample.iter().map(|columns| columns[0].len()).sum())?;
    let boundaries = compute_range_boundaries(&curve, &sample, range_count)?;

    let scratch = ScratchDirectory::in_table(context, &target.descriptor.url)?;
    context.staging.prefer_directory(scratch.url.clone());
    let repartition_stage = RangeRepartitionStage {
        descriptor: target.descriptor.clone(),
        columns: target.options.clustering_columns.clone(),
        curve,
        boundaries,
    };
    let map_outputs = context.run_stage(&repartition_stage, plan_file_tasks(context, files)?)?;
    let ranges = merge_map_outputs(map_outputs, range_count).into_iter().filter(|blocks| !blocks.is_empty());
    let create_task = |staged: Vec<RowBlock>| {
        (
            staged.iter().map(RowBlock::size).sum(),
            vec![RewriteInput { shuffle_blocks: staged, ..RewriteInput::default() }],
        )
    };

    let mut target = target.clone();
    // All of `files` have the same partition values, so the first one supplies them.
    target.options.source_file = files.first().map(DataFile::without_statistics);
    let sort_stage = RewriteStage { target, operation: RewriteOperation::Copy, source_descriptor: None };
    let outputs = context.run_stage(&sort_stage, ranges.map(create_task))?;
    context.staging.release_area();
    let written = outputs.into_iter().flatten().flat_map(|output| output.written_files).collect();
    let replacement = FileReplacement { replaced: files.to_vec(), written, ..FileReplacement::default() };
    replacement.check_row_count()?;
    Ok(replacement)
}

/// Returns batches of the Z-order columns, with about [`SAMPLE_ROWS`] evenly spaced rows in total.
fn read_sample(context: &JobContext, target: &WriteTarget, files: &[DataFile]) -> Result<Vec<Vec<ArrayRef>>> {
    let reader = DataFileReader::new(&context.storage, &target.descriptor, target.options.clustering_columns.clone());
    let sampled_files = Vec::from_iter(files.iter().step_by(files.len().div_ceil(MAX_SAMPLED_FILES)));
    let batches_by_file = try_par_map(&sampled_files, |file| {
        let row_count = file.row_count().unwrap_or(0);
        let stride = row_count as usize * sampled_files.len() / SAMPLE_ROWS + 1;
        let row_indexes = Vec::from_iter((0..row_count).step_by(stride));
        let mut batches = Vec::new();
        reader.read_rows(file, Some(&row_indexes), |batch| {
            batches.push(batch.columns().to_vec());
            Ok(())
        })?;
        Ok(batches)
    })?;
    Ok(batches_by_file.concat())
}

/// Returns the curve position at which each range but the first starts. They are quantiles of `sample`.
fn compute_range_boundaries(curve: &ZOrderCurve, sample: &[Vec<ArrayRef>], range_count: usize) -> Result<Vec<u64>> {
    let mut positions = Vec::new();
    for columns in sample {
        positions.extend(curve.compute_positions(columns)?);
    }
    positions.sort_unstable();
    let get_boundary = |range_index: usize| positions.get(range_index * positions.len() / range_count).copied();
    Ok((1..range_count).filter_map(get_boundary).collect())
}
