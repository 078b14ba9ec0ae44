//! The types that all crates share: errors, column types and schema evolution, the pipeline file, and the options and
//! results of commands.

pub mod arrival;
pub mod batch_size;
pub mod config;
mod dialect;
pub mod dictionary;
pub mod dlq;
mod error;
pub mod evolution;
pub mod fetch;
pub mod options;
mod panic;
pub mod partitioning;
pub mod resources;
pub mod schema;
pub mod summary;
pub mod text;
pub mod value_format;
pub mod variant;

pub use batch_size::BATCH_ROWS;
pub use error::{Context, Error, ErrorKind, Result};
pub use panic::catch_panic;
