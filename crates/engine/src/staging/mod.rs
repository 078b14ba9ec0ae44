//! Intermediate files that one stage writes for the next: chunks of rows, key shuffle files and row id files. They are
//! deleted when their transaction ends.

mod blocks;
mod keys;
mod row_ids;
mod rows;
mod shuffle_environment;
mod store;

pub use blocks::{BlockWriter, RowBlock, merge_map_outputs};
pub use keys::{BatchKeys, HashRange, KeyShuffleFile, KeySpiller, LoadedKeys};
pub use row_ids::{FileRows, RowIdFile, RowIdRange, RowIdSet};
pub use rows::{ChunkWriter, SkippedRows, StagedChunk};
pub use shuffle_environment::ShuffleEnvironment;
pub use store::{StagedFile, Staging, StagingArea};
