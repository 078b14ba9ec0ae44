//! Merges the indexes of single data files, and the smaller segments, into a new segment.
//!
//! Each segment stays at least [`SIZE_RATIO`] times as large as all smaller ones together. So a table has
//! logarithmically many segments, and a key is rewritten a logarithmic number of times.

use std::collections::{BTreeSet, HashSet};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use cupel_common::Result;
use cupel_dedup::segment::{MAX_SEGMENT_ROWS, SegmentLayout, SegmentManifest};
use cupel_engine::key_index::TableKey;
use cupel_engine::segment_store::{MappedSegment, SEGMENT_DIRECTORY, is_index_damaged};
use cupel_engine::stages::merge_index::{MergeIndexStage, SORT_BYTES_PER_ROW, SortIndexStage, generate_segment_id};
use cupel_engine::stages::probe::{IndexMode, ProbeFilter, ProbeStage};
use cupel_storage::join_url;
use cupel_table::{DataFile, Table, is_own_file};
use url::Url;
use uuid::Uuid;

use super::catalog::{IndexCatalog, Segment};
use super::probe::probe_files;
use crate::context::JobContext;

const SIZE_RATIO: u64 = 4;
const INDEX_BYTES_PER_ROW: u64 = 8;
/// What opening the index of a data file counts for.
const OPEN_COST_BYTES: u64 = 128 << 10;
/// A run with more keys than this tolerates proportionally more unmerged indexes, whose reading stays a small part of it.
const SMALL_BATCH_KEYS: u64 = 16 << 10;
/// A watcher's background job merges the indexes of Cupel's own files. Its runs do so only at this multiple of the usual
/// cost, which means that the job has fallen behind.
const DEFERRED_MERGE_FACTOR: u64 = 32;
/// How long a background job keeps the inputs of a merge. A concurrent run that has listed them, and then finds them
/// deleted, has to scan their data files.
const DELETION_DELAY: Duration = Duration::from_secs(2);
/// A shard has at most the size at which indexes are merged, divided by this, in rows. That is 20 MB by default.
const SHARD_ROWS_DIVISOR: u64 = 4;
const MIN_SHARD_ROWS: u64 = 256;
/// A merge task has a file open for each of its inputs.
const MAX_SORT_TASKS: usize = 256;
const MAX_MERGE_TASK_ROWS: u64 = 16 << 20;
/// Shards without a manifest belong to a merge that has failed, or to one that is still running.
const ORPHAN_AGE: Duration = Duration::from_hours(24);

fn estimate_row_count(file: &DataFile) -> u64 {
    file.row_count().unwrap_or(file.size / INDEX_BYTES_PER_ROW)
}

/// Returns whether reading the indexes of `unmerged_files` costs too much for a batch with `batch_key_count` keys.
fn should_merge(context: &JobContext, unmerged_files: &[DataFile], batch_key_count: u64) -> bool {
    let options = context.execution_options;
    let batch_factor = (batch_key_count / SMALL_BATCH_KEYS).max(1);
    let estimate_cost = |file: &DataFile| {
        let is_deferred = options.is_watcher && !context.is_background() && is_own_file(&file.path);
        let factor = if is_deferred { batch_factor.max(DEFERRED_MERGE_FACTOR) } else { batch_factor };
        (estimate_row_count(file) * INDEX_BYTES_PER_ROW + OPEN_COST_BYTES) / factor
    };
    unmerged_files.iter().map(estimate_cost).sum::<u64>() > options.min_index_merge_bytes
}

/// Moves the indexes of `files` into a segment, if a batch with `batch_key_count` keys would spend too long reading them.
/// The entries of files that `table` no longer has are dropped from each segment that is merged with them.
pub fn merge_index_if_due(
    context: &JobContext,
    key: &TableKey,
    table: &Table,
    files: &[DataFile],
    batch_key_count: u64,
) -> Result<()> {
    if !should_merge(context, files, batch_key_count) {
        return Ok(());
    }
    // A purge deletes the whole index, and so this marker. The hashes that were read before it must not be stored again.
    let marker_directory = key.get_segment_store().get_segment_directory(generate_segment_id());
    let marker_url = join_url(&marker_directory, "merge");
    context.storage.put(&marker_url, Default::default())?;
    let result = merge_files(context, key, table, files, &marker_url);
    result.and(context.create_cleanup_storage().delete_directory(&marker_directory))
}

fn merge_files(
    context: &JobContext,
    key: &TableKey,
    table: &Table,
    files: &[DataFile],
    marker_url: &Url,
) -> Result<()> {
    // A catalog that was loaded before the marker was written may list segments that a purge has deleted.
    let catalog = &IndexCatalog::load(context, key)?;
    // In this order, the snapshot has each live file of a segment that another writer has just merged.
    let live_files = &table.refresh()?.list_files()?;
    let unmerged_files = &catalog.list_unmerged_files(files);
    let mut inputs = sort_file_indexes(catalog, unmerged_files)?;
    let sorted_identities: HashSet<u128> = inputs.iter().flat_map(|input| &input.files).map(|file| file.0).collect();
    let (segments, _) = catalog.assign_files(live_files);
    let new_row_count = inputs.iter().map(|input| input.layout.row_count).sum();
    let merged_segments = select_segments(segments, new_row_count);
    let mut obsolete_ids = Vec::from_iter(merged_segments.iter().map(|segment| segment.manifest.layout.id));
    let output = if inputs.is_empty() {
        return Ok(());
    } else if inputs.len() == 1 && merged_segments.iter().all(|segment| segment.assigned_row_count == 0) {
        inputs.remove(0)
    } else {
        obsolete_ids.extend(inputs.iter().map(|input| input.layout.id));
        let live_inputs = merged_segments.iter().filter(|segment| segment.assigned_row_count > 0);
        let all_inputs = Vec::from_iter(inputs.iter().chain(live_inputs.map(|segment| segment.manifest)));
        let live_identities = catalog.key.compute_index_identities(live_files).into_iter().collect();
        let result = merge_segments(catalog, &all_inputs, live_identities);
        if let Err(error) = &result {
            delete_segments(catalog, &inputs);
            // Every later merge would fail on the same block.
            if is_index_damaged(error) {
                catalog.delete_unusable_segments(&merged_segments)?;
            }
        }
        result?
    };
    let storage = &catalog.context.storage;
    if output.files.is_empty() {
        obsolete_ids.push(output.layout.id);
    } else {
        storage.put(&catalog.store.get_manifest_url(output.layout.id), output.encode().into())?;
    }
    if storage.head(marker_url)?.is_none() {
        obsolete_ids.push(output.layout.id);
        return obsolete_ids.into_iter().try_for_each(|id| catalog.delete_segment(id));
    }
    if context.is_background() {
        storage.sleep(DELETION_DELAY);
    }
    let identities = catalog.key.compute_index_identities(unmerged_files);
    let (sorted_files, omitted_files): (Vec<_>, Vec<_>) =
        unmerged_files.iter().zip(identities).partition(|(_, identity)| sorted_identities.contains(identity));
    // Nothing else deletes the index of a live file.
    context
        .create_cleanup_storage()
        .delete(&catalog.store.directory, sorted_files.iter().map(|(file, _)| TableKey::get_index_name(&file.path)))?;
    obsolete_ids.into_iter().try_for_each(|id| catalog.delete_segment(id))?;
    // A run does not notice that a stored index is gone while its cache has a copy.
    let stage = ProbeStage::new(key.clone(), ProbeFilter::PassNone, IndexMode::ReadAndBuild);
    probe_files(context, stage, (0..).zip(omitted_files.into_iter().map(|(file, _)| file)))?;
    delete_orphan_segments(catalog)
}

fn compute_max_shard_rows(context: &JobContext) -> u64 {
    (context.execution_options.min_index_merge_bytes / SHARD_ROWS_DIVISOR).max(MIN_SHARD_ROWS)
}

/// Returns segments without a stored manifest. It leaves the files that exceed one merge's limits to the next.
fn sort_file_indexes(catalog: &IndexCatalog<'_>, files: &[DataFile]) -> Result<Vec<SegmentManifest>> {
    let limits = catalog.context.get_resource_limits()?;
    let mut costs = Vec::new();
    let mut row_count = 0;
    for file in files {
        row_count += estimate_row_count(file);
        if row_count > MAX_SEGMENT_ROWS / 2 {
            break;
        }
        costs.push(estimate_row_count(file) * SORT_BYTES_PER_ROW);
    }
    let mut groups = limits.bin_pack(&costs, limits.task_memory_bytes);
    // One task needs no second stage.
    if costs.iter().sum::<u64>() <= limits.task_memory_bytes / 2 {
        groups = Vec::from_iter(Some(0..costs.len()));
    }
    let tasks = groups
        .into_iter()
        .take(MAX_SORT_TASKS)
        .map(|group| (1, files[group].iter().map(DataFile::without_column_statistics).collect()));
    let stage = SortIndexStage { key: catalog.key.clone(), max_shard_rows: compute_max_shard_rows(catalog.context) };
    catalog.context.run_stage(&stage, tasks)
}

/// Returns the segments to merge with `new_row_count` new rows: the small ones, and those that are half obsolete.
fn select_segments(mut segments: Vec<Segment<'_>>, new_row_count: u64) -> Vec<Segment<'_>> {
    segments.sort_by_key(|segment| segment.assigned_row_count);
    let mut merged_row_count = new_row_count;
    segments.retain(|segment| {
        let row_count = segment.assigned_row_count;
        let is_selected = (row_count < merged_row_count * SIZE_RATIO
            || row_count * 2 < segment.manifest.layout.row_count)
            && merged_row_count + row_count < MAX_SEGMENT_ROWS;
        if is_selected {
            merged_row_count += row_count;
        }
        is_selected
    });
    segments
}

/// Returns the manifest of the output, which has each of `live_identities` at most once.
fn merge_segments(
    catalog: &IndexCatalog<'_>,
    inputs: &[&SegmentManifest],
    mut live_identities: HashSet<u128>,
) -> Result<SegmentManifest> {
    let mut files = Vec::new();
    let mut row_count = 0;
    let mut assign_ordinals = |identity, file_row_count| {
        if row_count + file_row_count >= MAX_SEGMENT_ROWS || !live_identities.remove(&identity) {
            return None;
        }
        files.push((identity, file_row_count));
        row_count += file_row_count;
        Some((row_count - file_row_count) as u32)
    };
    let inputs = Vec::from_iter(inputs.iter().map(|input| MappedSegment::new(input, &mut assign_ordinals)));
    let mut layout = SegmentLayout::new(generate_segment_id(), row_count, compute_max_shard_rows(catalog.context));
    layout.shard_bits = inputs.iter().map(|input| input.layout.shard_bits).fold(layout.shard_bits, u32::max);
    let costs = vec![(row_count >> layout.shard_bits) + 1; layout.count_shards() as usize];
    let ranges = catalog.context.get_resource_limits()?.bin_pack(&costs, MAX_MERGE_TASK_ROWS);
    let tasks = ranges.into_iter().map(|shards| (shards.len() as u64, shards.start as u32..shards.end as u32));
    let manifest = SegmentManifest { layout, files };
    let stage = MergeIndexStage { store: catalog.store.clone(), inputs, output: layout };
    catalog.context.run_stage(&stage, tasks).inspect_err(|_| delete_segments(catalog, [&manifest]))?;
    Ok(manifest)
}

/// Cleans up after a failure. What it can't delete is found later by [`delete_orphan_segments`].
fn delete_segments<'a>(catalog: &IndexCatalog<'_>, manifests: impl IntoIterator<Item = &'a SegmentManifest>) {
    for manifest in manifests {
        let _ = catalog.delete_segment(manifest.layout.id);
    }
}

pub fn delete_orphan_segments(catalog: &IndexCatalog<'_>) -> Result<()> {
    let shards = catalog.context.storage.list(&join_url(&catalog.store.directory, SEGMENT_DIRECTORY), &|_, _| true)?;
    let is_old = |id: u128| {
        let seconds = Uuid::from_u128(id).get_timestamp().map_or(0, |timestamp| timestamp.to_unix().0);
        UNIX_EPOCH + Duration::from_secs(seconds) + ORPHAN_AGE < SystemTime::now()
    };
    let is_orphan = |&id: &u128| is_old(id) && catalog.manifests.iter().all(|manifest| manifest.layout.id != id);
    let parse_id = |name: &str| u128::from_str_radix(name.split('/').next()?, 16).ok();
    let ids = BTreeSet::from_iter(shards.iter().flatten().filter_map(|shard| parse_id(&shard.name)));
    ids.into_iter().filter(is_orphan).try_for_each(|id| catalog.delete_segment(id))
}
