//! The segments of one key's index, and which data files each one covers.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use cupel_common::Result;
use cupel_dedup::segment::SegmentManifest;
use cupel_engine::key_index::TableKey;
use cupel_engine::segment_store::{MANIFEST_DIRECTORY, MappedSegment, SegmentStore, is_index_unusable};
use cupel_engine::stages::audit::{AuditSegmentStage, IndexChecksum};
use cupel_storage::{join_url, try_par_map};
use cupel_table::DataFile;

use crate::context::JobContext;

/// The size of the shards that one task audits.
const MAX_AUDIT_TASK_BYTES: u64 = 256 << 20;

pub struct IndexCatalog<'a> {
    pub context: &'a JobContext,
    pub key: &'a TableKey,
    pub store: SegmentStore,
    /// The largest first.
    pub manifests: Vec<SegmentManifest>,
}

/// A segment, with the files that it is the first to cover.
pub struct Segment<'a> {
    pub manifest: &'a SegmentManifest,
    /// The value of a data file is its index in the list that was passed to [`IndexCatalog::assign_files`].
    pub mapped: MappedSegment,
    pub assigned_row_count: u64,
}

impl<'a> IndexCatalog<'a> {
    pub fn load(context: &'a JobContext, key: &'a TableKey) -> Result<Self> {
        let store = key.get_segment_store();
        let directory = join_url(&store.directory, MANIFEST_DIRECTORY);
        let listing = skip_unusable(context.storage.list(&directory, &|_, _| true))?.flatten().unwrap_or_default();
        let ids = Vec::from_iter(listing.iter().filter_map(|file| u128::from_str_radix(&file.name, 16).ok()));
        let load_manifest = |&id: &u128| {
            let bytes = context.storage.get(&store.get_manifest_url(id));
            let manifest = skip_unusable(bytes.and_then(|bytes| SegmentManifest::decode(&bytes)))?;
            Ok(manifest.filter(|manifest| manifest.layout.id == id))
        };
        let mut manifests = Vec::from_iter(try_par_map(&ids, load_manifest)?.into_iter().flatten());
        manifests.sort_by_key(|manifest| Reverse((manifest.layout.row_count, manifest.layout.id)));
        Ok(Self { context, key, store, manifests })
    }

    /// Returns each segment, and the indexes of the `files` that none covers.
    pub fn assign_files(&self, files: &[DataFile]) -> (Vec<Segment<'_>>, Vec<usize>) {
        if self.manifests.is_empty() {
            return (Vec::new(), (0..files.len()).collect());
        }
        let mut unassigned_files = HashMap::<u128, usize>::new();
        let mut uncovered_indexes = Vec::new();
        for (index, identity) in self.key.compute_index_identities(files).into_iter().enumerate() {
            // A file can be listed twice, with different deleted rows.
            uncovered_indexes.extend(unassigned_files.insert(identity, index));
        }
        let mut segments = Vec::new();
        for manifest in &self.manifests {
            let mut assigned_row_count = 0;
            let mapped = MappedSegment::new(manifest, |identity, row_count| {
                let index = *unassigned_files.get(&identity)?;
                if files[index].row_count().is_some_and(|expected| expected != row_count) {
                    return None;
                }
                unassigned_files.remove(&identity);
                assigned_row_count += row_count;
                Some(index as u32)
            });
            segments.push(Segment { manifest, mapped, assigned_row_count });
        }
        uncovered_indexes.extend(unassigned_files.into_values());
        uncovered_indexes.sort_unstable();
        (segments, uncovered_indexes)
    }

    /// Returns those of `files` that no segment covers.
    pub fn list_unmerged_files(&self, files: &[DataFile]) -> Vec<DataFile> {
        self.assign_files(files).1.into_iter().map(|index| files[index].clone()).collect()
    }

    /// Reads all of `segment`. Returns the checksum of each assigned file by its index, or `None` if it is unusable.
    pub fn audit_segment(&self, segment: &Segment<'_>) -> Result<Option<BTreeMap<u32, IndexChecksum>>> {
        let shard_count = segment.manifest.layout.count_shards() as usize;
        let sizes = vec![segment.mapped.count_bytes() / shard_count as u64; shard_count];
        let ranges = self.context.get_resource_limits()?.bin_pack(&sizes, MAX_AUDIT_TASK_BYTES);
        let tasks = ranges.into_iter().map(|shards| (shards.len() as u64, shards.start as u32..shards.end as u32));
        let stage = AuditSegmentStage { store: self.store.clone(), segment: segment.mapped.clone() };
        let mut checksums = BTreeMap::<u32, IndexChecksum>::new();
        for output in self.context.run_stage(&stage, tasks)? {
            let Some(output) = output else { return Ok(None) };
            for (file_index, checksum) in output {
                checksums.entry(file_index).or_default().add_checksum(checksum);
            }
        }
        Ok(Some(checksums))
    }

    /// Deletes those of `segments` that are corrupt, or that have no assigned file.
    pub fn delete_unusable_segments(&self, segments: &[Segment<'_>]) -> Result<()> {
        for segment in segments {
            if segment.assigned_row_count == 0 || self.audit_segment(segment)?.is_none() {
                self.delete_segment(segment.manifest.layout.id)?;
            }
        }
        Ok(())
    }

    pub fn delete_segment(&self, id: u128) -> Result<()> {
        self.context.storage.delete_file(&self.store.get_manifest_url(id))?;
        self.context.storage.delete_directory(&self.store.get_segment_directory(id))
    }
}

fn skip_unusable<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if is_index_unusable(&error) => Ok(None),
        result => result.map(Some),
    }
}
