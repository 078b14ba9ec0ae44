//! Deletes the files that only a table's earlier snapshots have.

use std::collections::{BTreeSet, HashMap};

use cupel_common::{Error, Result};
use cupel_storage::{display_url, not_found_as_none, try_par_map};

use super::document::{MAIN_BRANCH, Snapshot};
use super::expiry::is_gc_enabled;
use super::files::ManifestReader;
use super::state::TableState;

/// The locations of data and delete files, of manifests, and of manifest lists. Each level refers to the one before.
type Locations = [BTreeSet<String>; 3];

/// Fails if something besides the main branch may need the table's old files.
pub fn check_purgeable(state: &TableState) -> Result<()> {
    let url = display_url(&state.location.url);
    if let Some(name) = state.refs.keys().find(|name| *name != MAIN_BRANCH) {
        return Err(Error::failed(format!("{url} can't be purged while it has the branch or tag `{name}`")));
    }
    if !is_gc_enabled(state) {
        return Err(Error::failed(format!("{url} can't be purged, because its property gc.enabled is false")));
    }
    Ok(())
}

/// A file is deleted before those that refer to it, so a second call after a crash finds all that remain.
pub fn delete_earlier_files(reader: ManifestReader<'_>, earlier: &[&Snapshot], current: &Snapshot) -> Result<()> {
    let mut needed = list_locations(reader, &[current])?;
    needed[0] = reader.list_live_entries(current)?.iter().map(|entry| entry.file.location.clone()).collect();
    for (locations, needed) in list_locations(reader, earlier)?.iter().zip(&needed) {
        let resolve_urls = |locations: &BTreeSet<String>| -> Result<BTreeSet<_>> {
            locations.iter().map(|location| reader.state.location.resolve_url(location)).collect()
        };
        let obsolete_urls = Vec::from_iter(&resolve_urls(locations)? - &resolve_urls(needed)?);
        try_par_map(&obsolete_urls, |url| reader.storage.delete_file(url))?;
        // A partition's directory has its values in its name.
        let table_depth = reader.state.location.url.path().trim_end_matches('/').matches('/').count();
        for directory in obsolete_urls.iter().filter_map(|url| url.join(".").ok()) {
            if let Some(parent_count) = directory.path().matches('/').count().checked_sub(table_depth + 2) {
                reader.storage.remove_empty_directories(&directory, parent_count);
            }
        }
    }
    Ok(())
}

fn list_locations(reader: ManifestReader<'_>, snapshots: &[&Snapshot]) -> Result<Locations> {
    let mut manifests = HashMap::new();
    for snapshot in snapshots {
        let list = not_found_as_none(reader.read_manifest_list(snapshot))?;
        manifests.extend(list.into_iter().flatten().map(|manifest| (manifest.location.clone(), manifest)));
    }
    let mut files = BTreeSet::new();
    for manifest in manifests.values() {
        let entries = not_found_as_none(reader.read_manifest(manifest))?.unwrap_or_default();
        files.extend(entries.iter().map(|entry| entry.file.location.clone()));
    }
    let lists = snapshots.iter().filter_map(|snapshot| snapshot.manifest_list.clone());
    Ok([files, manifests.into_keys().collect(), lists.collect()])
}
