//! Detects whether a changed file still starts with the records that were landed from it, where a byte checksum
//! cannot: in a Parquet file that was rewritten with more rows, or in any file that a 0.2 release landed.

use cupel_common::Result;
use cupel_common::config::SourceConfig;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::raw_records::RawRecords;

/// A hash of a file's records and their offsets. It is a sum, so the digests of splits can be added in any order.
///
/// Its value is stored in users' tables, so its inputs must not change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RowDigest {
    pub sum: u64,
    /// The last record is also tracked separately, because its writer may not have finished it.
    pub last_offset: u64,
    pub last_hash: u64,
}

impl RowDigest {
    pub fn add(&mut self, other: Self) {
        let last = if other.last_offset >= self.last_offset && other != Self::default() { other } else { *self };
        *self = Self { sum: self.sum.wrapping_add(other.sum), ..last };
    }
}

/// Computes the digest of a file's current version, and compares it with that of a previous version.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct AppendDetector {
    digest: RowDigest,
    /// The sum of the hashes of the records before the previous version's `last_offset`.
    prefix_sum: u64,
}

impl AppendDetector {
    /// Adds a batch to the digest. Returns the number of its leading rows that `previous` covers, which is valid only
    /// if [`Self::is_append_of`] holds after the last batch.
    pub fn observe(
        &mut self,
        raw_records: &dyn RawRecords,
        row_count: usize,
        source: &SourceConfig,
        previous: Option<RowDigest>,
    ) -> Result<usize> {
        // With another delimiter or encoding, the same bytes are different records.
        let settings_hash = xxh3_64(&serde_json::to_vec(&(source.delimiter, &source.encoding))?);
        let mut known_row_count = 0;
        for (row, record_hash) in raw_records.hashes(row_count)?.into_iter().enumerate() {
            let offset = raw_records.offset(row);
            let hash = xxh3_64_with_seed(&(record_hash ^ settings_hash).to_le_bytes(), offset);
            self.digest.add(RowDigest { sum: hash, last_offset: offset, last_hash: hash });
            let Some(previous) = previous else { continue };
            if offset < previous.last_offset {
                self.prefix_sum = self.prefix_sum.wrapping_add(hash);
                known_row_count = row + 1;
            } else if offset == previous.last_offset && hash == previous.last_hash {
                known_row_count = row + 1;
            }
        }
        Ok(known_row_count)
    }

    /// Returns whether the file is empty, or starts with all records of `previous` except possibly the last.
    pub fn is_append_of(&self, previous: RowDigest) -> bool {
        self.digest == RowDigest::default() || self.prefix_sum.wrapping_add(previous.last_hash) == previous.sum
    }

    /// Returns the digest of all observed records.
    pub fn digest(&self) -> RowDigest {
        self.digest
    }
}
