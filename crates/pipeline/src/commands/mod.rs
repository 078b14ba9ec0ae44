//! One function for each request of a client.

mod check;
mod dlq;
mod erase;
mod generate;
mod history;
mod index;
mod init;
mod land;
mod maintain;
mod offsets;
mod report;
mod rollback;
mod run;
mod schema;
mod sql;
mod verify;

pub use check::check_pipeline;
pub use dlq::{clean_up_dlq, discard_dlq_records, replay_dlq_records, show_dlq_records, summarize_dlq};
pub use erase::erase_values;
pub use generate::generate_workload;
pub use history::list_history;
pub use index::build_key_index;
pub use init::draft_pipeline;
pub use land::land_source;
pub use maintain::maintain_tables;
pub use offsets::{reset_offsets, show_offsets};
pub use report::render_report;
pub use rollback::roll_back_run;
pub use run::run_pipeline;
pub use schema::{apply_schema, list_schema_history};
pub use sql::run_query;
pub use verify::verify_tables;
