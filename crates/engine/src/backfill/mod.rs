//! Sets columns of stored rows, from an expression or from `_rescued_data`, and validates the rows that change.

mod compiled;
mod fill;
mod spec;

pub use compiled::CompiledBackfill;
pub use spec::{Backfill, Fill, FillRows};
