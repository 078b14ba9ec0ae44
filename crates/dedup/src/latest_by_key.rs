//! A hash table that keeps the latest entry of each key.

use std::mem;

use cupel_common::dictionary::FIBONACCI_MULTIPLIER;
use cupel_common::options::HASH_MASK;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use crate::hash_partition::{HashPartition, KeyEntry};
use crate::row_id::RowId;

/// Prevents a partition with many copies of one key from reserving capacity for each copy.
const MAX_INITIAL_CAPACITY: usize = 1 << 16;

/// Returns a hash for a hash table, which needs entropy in both the high and the low bits. The key hashes of one
/// partition have equal high bits, and their low bits are zero.
#[inline]
pub fn mix_hash(hash: u64) -> u64 {
    (hash >> HASH_MASK.trailing_zeros()).wrapping_mul(FIBONACCI_MULTIPLIER)
}

/// For each key, the entry with the greatest version. The greater row id breaks a tie.
pub(crate) struct LatestByKey<'a> {
    pub entries: Vec<KeyEntry<'a>>,
    /// Indexes into `entries`.
    table: HashTable<u32>,
}

impl<'a> LatestByKey<'a> {
    /// Calls `on_duplicate` with the row id of each entry that is not the latest of its key.
    pub fn new(
        partitions: impl IntoIterator<Item = HashPartition<'a>> + Clone,
        mut on_duplicate: impl FnMut(RowId),
    ) -> Self {
        let entry_count: usize = partitions.clone().into_iter().map(|partition| partition.hashes().len()).sum();
        let capacity = entry_count.min(MAX_INITIAL_CAPACITY);
        let mut entries = Vec::<KeyEntry>::with_capacity(capacity);
        let mut table = HashTable::with_capacity(capacity);
        for entry in partitions.into_iter().flatten() {
            let has_same_key = |&index: &u32| have_equal_keys(&entries[index as usize], &entry);
            let rehash_entry = |&index: &u32| mix_hash(entries[index as usize].hash);
            match table.entry(mix_hash(entry.hash), has_same_key, rehash_entry) {
                Entry::Vacant(slot) => {
                    slot.insert(entries.len() as u32);
                    entries.push(entry);
                }
                Entry::Occupied(slot) => {
                    let latest = &mut entries[*slot.get() as usize];
                    let is_later = (entry.version, entry.row_id) > (latest.version, latest.row_id);
                    let duplicate = if is_later { mem::replace(latest, entry) } else { entry };
                    on_duplicate(duplicate.row_id);
                }
            }
        }
        Self { entries, table }
    }

    /// Returns the index in `entries` of the key of `entry`.
    #[inline]
    pub fn find_index(&self, entry: &KeyEntry<'_>) -> Option<usize> {
        let has_same_key = |&index: &u32| have_equal_keys(&self.entries[index as usize], entry);
        self.table.find(mix_hash(entry.hash), has_same_key).map(|&index| index as usize)
    }
}

#[inline]
fn have_equal_keys(left: &KeyEntry<'_>, right: &KeyEntry<'_>) -> bool {
    left.hash == right.hash && left.key == right.key
}
