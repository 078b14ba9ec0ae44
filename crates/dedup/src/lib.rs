//! Exact deduplication. Hashes and filters only exclude keys; [`resolve_duplicates`] compares the keys themselves.

pub mod bloom_filter;
pub mod changes;
mod hash_partition;
pub mod index;
mod key;
pub mod key_copy;
pub mod key_shuffle;
mod latest_by_key;
mod prefetch;
mod resolve;
mod row_id;
pub mod segment;
#[cfg(test)]
mod tests;

pub use key::{Keys, Versions, hash_key};
pub use latest_by_key::mix_hash;
pub use resolve::{DedupPolicy, DedupResult, DeleteTies, StoredRowState, resolve_duplicates};
pub use row_id::RowId;
