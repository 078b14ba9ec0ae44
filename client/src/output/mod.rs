//! Formats and prints the commands' output. Results go to standard output, and everything else to standard error.
//!
//! Text that comes from a file or a table must pass through `escape_for_display` before it is printed.

mod cells;
pub mod changes;
pub mod dlq;
pub mod jobs;
pub mod offsets;
pub mod progress;
mod reasons;
pub mod rows;
pub mod run;
pub mod schema;
pub mod tables;
pub mod terminal;
