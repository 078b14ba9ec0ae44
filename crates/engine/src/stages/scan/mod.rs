//! Reads the source, and in the same pass casts, validates and stages its records: valid rows with their keys, and
//! invalid ones as DLQ records.

mod changes;
mod definition;
mod envelope;
mod execution;
mod output;
mod router;
mod statistics;

pub(crate) use definition::CHANGE_FLAGS;
pub use definition::{RestoreFilter, ScanStage, ScanTask};
pub use output::ScanOutput;
pub use statistics::{BatchStatistics, KeyStatistics};
