//! The dead-letter queue's table: its schema, its counts, and edits to its rows.

mod rewriter;
mod snapshot;
mod table;

pub use rewriter::DlqRewriter;
pub use snapshot::DlqSnapshot;
pub use table::{check_dlq_editable, create_dlq_target, create_outbox_target, plan_dlq_metadata};
