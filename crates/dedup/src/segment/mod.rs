//! An index segment: the key hashes of many data files, sorted, in which a lookup reads one block.
//!
//! ```text
//! manifest  "CUPELSG" version:u8  id:u128  shard_bits:u64  (identity:u128  rows:u64)…  crc32:u32
//! shard     block…
//! block     crc32:u32  entry_count:u16  continues:u16  base_hash:u64  entry:u64 × 126
//! ```
//!
//! The top bits of a hash select its shard, which is a file. The following bits select its *home* block there, so no
//! fence pointers have to be loaded. Blocks are 83% full on average. An entry that doesn't fit goes to the next block,
//! and `continues` then tells a reader to go on. An entry holds its hash as a distance from `base_hash`, above its
//! *ordinal*: its row number in the concatenation of the manifest's files. A block's checksum covers its position and
//! the segment's id. Numbers are little-endian.

mod block;
mod filter;
mod layout;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

pub use block::BLOCK_BYTES;
pub use filter::ShardFilter;
pub use layout::{MAX_SEGMENT_ROWS, SegmentEntry, SegmentLayout, SegmentManifest};
pub use reader::{ReadRanges, ShardReader, ShardScanner};
pub use writer::ShardWriter;
