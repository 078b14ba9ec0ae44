//! The hash of a join key in a runtime filter.

use arrow::array::ArrayRef;
use cupel_common::options::HASH_MASK;
use datafusion::common::Result;
use datafusion::common::hash_utils::create_hashes;
use datafusion::physical_plan::repartition::REPARTITION_RANDOM_STATE;
use xxhash_rust::xxh3::xxh3_64;

/// Keys that a join matches have the same hash, so a runtime filter passes every row that could match.
pub fn hash_keys(key_arrays: &[ArrayRef], row_count: usize) -> Result<Vec<u64>> {
    let mut hashes = vec![0; row_count];
    create_hashes(key_arrays, REPARTITION_RANDOM_STATE.random_state(), &mut hashes)?;
    // DataFusion's hash is designed for hash tables, but a Bloom filter needs every bit to be uniformly distributed.
    for hash in &mut hashes {
        *hash = xxh3_64(&hash.to_le_bytes()) & HASH_MASK;
    }
    Ok(hashes)
}
