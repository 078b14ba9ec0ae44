//! Generates a seeded clickstream whose expected counts are known by construction.
//!
//! Every event is a function of its ordinal, and every line of a batch is a function of its index, so any task can
//! generate any range. The ordinals below `history_row_count` are the stored history. Line `n` of the first batch
//! introduces the ordinal `history_row_count + n`.

mod columns;
mod event;
mod generator;
mod record_batch;
#[cfg(test)]
mod tests;
mod text;
mod workload;

pub use workload::{ExpectedBatchCounts, ExpectedCounts, Workload};
