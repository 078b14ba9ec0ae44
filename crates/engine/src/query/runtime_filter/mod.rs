//! Runtime Bloom joins.
//!
//! In `small JOIN large`, the stage of the small side runs first and stages the hashes of its keys. A filter is built
//! from them and broadcast as a run's is. The large side then drops the rows that it excludes, before any shuffle:
//!
//! ```text
//! stage 1  scan small ─ collect keys ─ shuffle by key
//! stage 2  scan large ─ apply filter ─ shuffle by key
//! stage 3  join the rows of stages 1 and 2
//! ```

pub mod exec;
pub mod hash;
pub mod rule;
