//! Reads the manifests of a snapshot, and lists its data files.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard};

use cupel_common::{Context, Error, Result};
use cupel_storage::{Storage, display_url, try_par_map};

use super::deletes::{DeleteIndex, check_file_format};
use super::document::Snapshot;
use super::manifest::{Content, Entry, parse_manifest};
use super::manifest_list::{ManifestFile, parse_manifest_list};
use super::state::TableState;
use crate::data_file::DataFile;
use crate::row_lineage::RowLineage;
use crate::statistics::FileStatistics;

pub type Manifest = Arc<[Entry]>;
/// A manifest's location and its first row id, which an upgrade to format version 3 assigns later.
type ManifestKey = (String, Option<i64>);

/// The manifests of the snapshot whose files were last listed. A manifest never changes, and most stay in the table
/// for many snapshots.
#[derive(Default)]
pub struct ManifestCache(Mutex<HashMap<ManifestKey, Manifest>>);

impl ManifestCache {
    fn lock(&self) -> MutexGuard<'_, HashMap<ManifestKey, Manifest>> {
        self.0.lock().expect("the lock is not poisoned")
    }
}

fn get_key(manifest: &ManifestFile) -> ManifestKey {
    (manifest.location.clone(), manifest.first_row_id)
}

#[derive(Clone, Copy)]
pub struct ManifestReader<'a> {
    pub storage: &'a Storage,
    pub state: &'a TableState,
    pub cache: &'a ManifestCache,
}

impl ManifestReader<'_> {
    fn read_file<T>(self, location: &str, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        let url = self.state.location.resolve_url(location)?;
        parse(&self.storage.get(&url)?).context(display_url(&url))
    }

    pub fn read_manifest_list(self, snapshot: &Snapshot) -> Result<Vec<ManifestFile>> {
        let Some(location) = &snapshot.manifest_list else {
            let id = snapshot.snapshot_id;
            return Err(Error::invalid(format!("the snapshot {id} has no manifest list, which Cupel needs")));
        };
        self.read_file(location, parse_manifest_list)
    }

    pub fn read_manifest(self, manifest: &ManifestFile) -> Result<Manifest> {
        if let Some(entries) = self.cache.lock().get(&get_key(manifest)) {
            return Ok(entries.clone());
        }
        self.read_file(&manifest.location, |bytes| parse_manifest(bytes, manifest)).map(Arc::from)
    }

    /// Returns the entries of the data files and delete files in `snapshot`.
    pub fn list_live_entries(self, snapshot: &Snapshot) -> Result<Vec<Entry>> {
        let mut manifests = self.read_manifest_list(snapshot)?;
        manifests.retain(ManifestFile::may_have_live_files);
        let contents = try_par_map(&manifests, |manifest| self.read_manifest(manifest))?;
        *self.cache.lock() = manifests.iter().map(get_key).zip(contents.iter().cloned()).collect();
        // A manifest list has the newest manifest first.
        Ok(contents.iter().rev().flat_map(|entries| entries.iter()).filter(|entry| entry.is_live()).cloned().collect())
    }

    /// Returns the entries of the files that `snapshot` itself has added or deleted.
    pub fn list_changed_entries(self, snapshot: &Snapshot) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for manifest in self.read_manifest_list(snapshot)? {
            if manifest.added_snapshot_id == snapshot.snapshot_id {
                let is_changed = |entry: &&Entry| entry.snapshot_id == snapshot.snapshot_id;
                entries.extend(self.read_manifest(&manifest)?.iter().filter(is_changed).cloned());
            }
        }
        Ok(entries)
    }

    /// Returns the data files among the live `entries`, each with the delete files among them that apply to it.
    pub fn to_data_files(self, entries: &[Entry]) -> Result<Vec<DataFile>> {
        let deletes = DeleteIndex::new(self.state, entries)?;
        let data_entries = entries.iter().filter(|entry| entry.file.content == Content::Data);
        data_entries.map(|entry| self.to_data_file(entry, &deletes)).collect()
    }

    fn to_data_file(self, entry: &Entry, deletes: &DeleteIndex<'_>) -> Result<DataFile> {
        let file = &entry.file;
        check_file_format(file)?;
        let sequence_number = entry.sequence_number;
        Ok(DataFile {
            path: self.state.location.to_file_path(&file.location)?,
            partition_values: self.state.get_spec(file.spec_id)?.to_partition_values(&file.partition),
            size: file.size as u64,
            modification_time: sequence_number,
            statistics: FileStatistics {
                row_count: u64::try_from(file.record_count).ok(),
                stored: Some(file.clone()),
                ..FileStatistics::default()
            },
            tags: file.tags.clone(),
            deleted_rows: deletes.find_deleted_rows(self.state, entry)?,
            row_lineage: file.first_row_id.map(|first_row_id| RowLineage { first_row_id, sequence_number }),
        })
    }

    pub fn list_data_files(self, snapshot: &Snapshot) -> Result<Vec<DataFile>> {
        self.to_data_files(&self.list_live_entries(snapshot)?)
    }

    /// Returns the data files that `snapshot` has removed, as its parent had them. Once the parent has expired, they
    /// may have been deleted, and none is returned.
    pub fn list_removed_files(self, snapshot: &Snapshot) -> Result<Vec<DataFile>> {
        let changed_entries = self.list_changed_entries(snapshot)?;
        let removed_entries = changed_entries.iter().filter(|entry| !entry.is_live());
        let locations: HashSet<&str> = removed_entries.map(|entry| entry.file.location.as_str()).collect();
        let Some(parent) = self.state.get_parent(snapshot).filter(|_| !locations.is_empty()) else {
            return Ok(Vec::new());
        };
        let mut entries = self.list_live_entries(parent)?;
        entries.retain(|entry| entry.file.content != Content::Data || locations.contains(&*entry.file.location));
        self.to_data_files(&entries)
    }
}
