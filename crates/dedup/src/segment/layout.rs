//! The parameters that place a hash in a segment, and the manifest that stores them.

use std::ops::RangeInclusive;

use cupel_common::options::HASH_MASK;
use cupel_common::{Error, Result};
use serde::{Deserialize, Serialize};

const MANIFEST_MAGIC: &[u8; 8] = b"CUPELSG\x01";
const MANIFEST_FILE_BYTES: usize = size_of::<u128>() + size_of::<u64>();
/// Ordinals have 32 bits.
pub const MAX_SEGMENT_ROWS: u64 = 1 << 32;
const MAX_SHARD_BITS: u32 = 16;
/// With this mean, about 2% of the blocks overflow.
const MEAN_BLOCK_ENTRIES: u64 = 104;

/// A hash and its ordinal.
pub type SegmentEntry = (u64, u32);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SegmentLayout {
    /// Is never used twice.
    pub id: u128,
    pub row_count: u64,
    pub shard_bits: u32,
}

impl SegmentLayout {
    /// Returns the layout with the fewest shards that have on average at most `max_shard_rows`.
    pub fn new(id: u128, row_count: u64, max_shard_rows: u64) -> Self {
        let shard_bits = row_count.div_ceil(max_shard_rows.max(1)).next_power_of_two().ilog2();
        Self { id, row_count, shard_bits: shard_bits.min(MAX_SHARD_BITS) }
    }

    pub fn count_shards(&self) -> u32 {
        1 << self.shard_bits
    }

    #[inline]
    pub fn find_shard(&self, hash: u64) -> u32 {
        hash.unbounded_shr(u64::BITS - self.shard_bits) as u32
    }

    pub fn get_hash_range(&self, shard: u32) -> RangeInclusive<u64> {
        let first_hash = u64::from(shard).unbounded_shl(u64::BITS - self.shard_bits);
        first_hash..=first_hash | u64::MAX >> self.shard_bits
    }

    /// A shard has more blocks if its last one overflows.
    #[inline]
    pub fn count_shard_blocks(&self) -> u64 {
        (self.row_count >> self.shard_bits) / MEAN_BLOCK_ENTRIES + 1
    }

    #[inline]
    pub(super) fn find_home_block(&self, hash: u64) -> u64 {
        ((u128::from(hash << self.shard_bits) * u128::from(self.count_shard_blocks())) >> u64::BITS) as u64
    }

    /// The low bits of a hash are zero, so an ordinal has at least that many.
    #[inline]
    pub(super) fn count_ordinal_bits(&self) -> u32 {
        self.row_count.next_power_of_two().ilog2().max(HASH_MASK.trailing_zeros())
    }

    #[inline]
    pub(super) fn compute_checksum_seed(&self, shard: u32, block_index: u64) -> u32 {
        self.id as u32 ^ (shard << (u32::BITS - MAX_SHARD_BITS)) ^ block_index as u32
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SegmentManifest {
    pub layout: SegmentLayout,
    /// The index identity and the row count of each data file, in the order of their ordinals.
    pub files: Vec<(u128, u64)>,
}

impl SegmentManifest {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = MANIFEST_MAGIC.to_vec();
        for (id, count) in [(self.layout.id, self.layout.shard_bits.into())].iter().chain(&self.files) {
            bytes.extend(id.to_le_bytes());
            bytes.extend(count.to_le_bytes());
        }
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        Self::try_decode(bytes).ok_or_else(|| Error::corrupt("the manifest of an index segment is invalid"))
    }

    fn try_decode(bytes: &[u8]) -> Option<Self> {
        let (content, checksum) = bytes.split_last_chunk()?;
        if crc32fast::hash(content) != u32::from_le_bytes(*checksum) {
            return None;
        }
        let decode_pair = |pair: &[u8; MANIFEST_FILE_BYTES]| {
            Some((u128::from_le_bytes(*pair.first_chunk()?), u64::from_le_bytes(*pair.last_chunk()?)))
        };
        let mut pairs = content.strip_prefix(MANIFEST_MAGIC)?.as_chunks().0.iter().map(decode_pair);
        let (id, shard_bits) = pairs.next()??;
        let files: Vec<(u128, u64)> = pairs.collect::<Option<_>>()?;
        let row_count = files.iter().try_fold(0u64, |sum, (_, row_count)| sum.checked_add(*row_count))?;
        let is_valid = row_count <= MAX_SEGMENT_ROWS && shard_bits <= MAX_SHARD_BITS.into();
        is_valid.then_some(Self { layout: SegmentLayout { id, row_count, shard_bits: shard_bits as u32 }, files })
    }
}
