//! Test fixtures: a lake with a real embedded cluster, input records, fault injection and `cupel` processes.

mod commands;
mod config;
pub mod external_writer;
mod lake;
pub mod process;
mod records;
pub mod store;

pub use config::{DATE, create_run_options, parse_columns};
pub use external_writer::assert_commits;
pub use lake::{RUNTIME, TestLake, declare_columns, resolve_repository_path};
pub use records::{create_row_counts, format_event, format_events};
