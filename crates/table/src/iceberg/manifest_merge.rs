//! Chooses the manifests that a commit merges, so that their number stays small however many commits there are.

use std::collections::BTreeMap;

use super::manifest_list::ManifestFile;
use super::state::TableState;

const MERGE_ENABLED_KEY: &str = "commit.manifest-merge.enabled";
const MIN_COUNT_KEY: &str = "commit.manifest.min-count-to-merge";
const TARGET_SIZE_KEY: &str = "commit.manifest.target-size-bytes";
/// Lower than Java's 100, because each run reads every manifest.
const DEFAULT_MIN_COUNT: usize = 32;
const DEFAULT_TARGET_BYTES: i64 = 8 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum MergePolicy {
    /// Merges once enough small manifests have accumulated.
    WhenDue,
    /// Merges any two small manifests.
    Always,
}

/// Returns groups of indexes into `manifests`, each of which is to become one manifest.
pub fn plan_merges(state: &TableState, manifests: &[ManifestFile], policy: MergePolicy) -> Vec<Vec<usize>> {
    let min_count = match policy {
        MergePolicy::Always => 2,
        MergePolicy::WhenDue if state.parse_property(MERGE_ENABLED_KEY) == Some(false) => return Vec::new(),
        MergePolicy::WhenDue => state.parse_property(MIN_COUNT_KEY).unwrap_or(DEFAULT_MIN_COUNT),
    };
    let target_bytes = state.parse_property(TARGET_SIZE_KEY).unwrap_or(DEFAULT_TARGET_BYTES);
    let mut indexes_by_kind = BTreeMap::<_, Vec<usize>>::new();
    for (index, manifest) in manifests.iter().enumerate().filter(|(_, manifest)| manifest.size < target_bytes / 2) {
        indexes_by_kind.entry((manifest.spec_id, manifest.holds_deletes)).or_default().push(index);
    }
    let mut groups = Vec::<Vec<usize>>::new();
    for indexes in indexes_by_kind.into_values().filter(|indexes| indexes.len() >= min_count) {
        let mut free_bytes = i64::MIN;
        for index in indexes {
            let size = manifests[index].size.max(0);
            match groups.last_mut() {
                Some(group) if size <= free_bytes => group.push(index),
                _ => {
                    groups.push(vec![index]);
                    free_bytes = target_bytes;
                }
            }
            free_bytes -= size;
        }
    }
    groups.retain(|group| group.len() > 1);
    groups
}
