//! Replaces DataFusion's `WindowAggExec`, which buffers its whole input outside the memory pool.
//!
//! The replacement holds one window partition at a time. If that does not fit and every function aggregates the whole
//! partition, the rows are spilled while they are aggregated, and are then read back.

mod exec;
mod spilled_partition;
mod stream;

pub use exec::replace_window_operator;
