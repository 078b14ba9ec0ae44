//! A table as an incremental source: each batch has the rows that were added since the version last read.

mod batch;
mod planner;
mod reader;

pub use planner::TableSource;
pub use reader::TableReader;
