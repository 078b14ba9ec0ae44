//! Keeps the candidates whose full hash occurs in the batch. This removes the Bloom filter's false positives, so the
//! fetch stage reads few keys besides those of true duplicates.

use cupel_common::Result;
use cupel_dedup::mix_hash;
use hashbrown::HashTable;
use serde::{Deserialize, Serialize};

use crate::stage::{Stage, TaskContext};
pub use crate::staging::HashRange;
use crate::staging::RowIdFile;

#[derive(Serialize, Deserialize)]
pub struct ConfirmStage;

struct CandidateHash {
    hash: u64,
    is_in_batch: bool,
}

impl Stage for ConfirmStage {
    const NAME: &str = "confirm";
    type Task = HashRange;
    /// The row ids of the confirmed candidates.
    type Output = Option<RowIdFile>;

    fn run(&self, range: HashRange, context: &TaskContext<'_>) -> Result<Self::Output> {
        let staging = &context.staging;
        let batch_keys = staging.load_keys(&range.batch, false)?;
        let candidate_keys = staging.load_keys(&range.history, true)?;
        let mut confirmed_row_ids = Vec::new();
        // There are usually far fewer candidates than batch keys, so the candidates are the join's build side.
        let mut table = HashTable::<CandidateHash>::new();
        for partition_index in 0..range.partition_count {
            let candidates = candidate_keys.get_partition(partition_index)?;
            table.clear();
            for hash in candidates.iter().flat_map(|partition| partition.hashes()) {
                table
                    .entry(mix_hash(hash), |candidate| candidate.hash == hash, |candidate| mix_hash(candidate.hash))
                    .or_insert(CandidateHash { hash, is_in_batch: false });
            }
            for hash in batch_keys.get_partition(partition_index)?.iter().flat_map(|partition| partition.hashes()) {
                if let Some(candidate) = table.find_mut(mix_hash(hash), |candidate| candidate.hash == hash) {
                    candidate.is_in_batch = true;
                }
            }
            for entry in candidates.into_iter().flatten() {
                let candidate = table.find(mix_hash(entry.hash), |candidate| candidate.hash == entry.hash);
                if candidate.is_some_and(|candidate| candidate.is_in_batch) {
                    confirmed_row_ids.push(entry.row_id);
                }
            }
        }
        staging.write_row_ids(confirmed_row_ids)
    }
}
