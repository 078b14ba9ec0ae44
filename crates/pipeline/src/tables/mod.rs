//! A pipeline's tables, and operations on any one table.

mod commit;
mod open;
mod pipeline_tables;
mod schema;

pub use commit::{MAX_ATTEMPTS, back_off, build_max_retries_error, commit_with_retry, compact_history_if_due};
pub use open::{prepare_for_writing, resolve_state_directory};
pub use pipeline_tables::{PipelineTables, SecondaryTable};
pub use schema::{add_missing_columns, build_type_mismatch_error, strip_field_metadata};
