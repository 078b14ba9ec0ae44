//! What a pipeline stores in its target table's state directory, where no vacuum reaches. For a Delta table, that is
//! `_cupel` in the table's directory:
//!
//! ```text
//! _cupel/state/<pipeline>/<id>.json       the checkpoint that the target table's transaction names
//!                         <id>.fields     the new fields that alerts have mentioned
//!                         <id>.erasures   the hashes of the erased values
//!                         <id>.tombstones/ the keys and versions of deletes
//!                         <id>.*          state files of the source
//!                         <id>.outbox/    the pending commits of the secondary tables
//!                         alerts/         the alerts that a channel has yet to accept
//! _cupel/staging/<pipeline>/<id>/         a transaction's marker and its staged rows
//! ```
//!
//! The serialized names of these types are stored formats.

mod checkpoint;
mod outbox;
mod store;
#[cfg(test)]
mod stored_format_tests;
mod transaction_id;
mod undo_log;

pub use checkpoint::{ExpressionHistory, PipelineCheckpoint, RecordedExpression, TombstoneFile};
pub use outbox::{Outbox, PendingCommit, RunRecord};
pub use store::{StateStore, load_versioned, save_versioned};
pub use transaction_id::TransactionId;
pub use undo_log::{ERASE_DESCRIPTION, MAX_UNDO_ENTRIES, ROLLBACK_PREFIX, RUN_PREFIX, UndoEntry, parse_run_id};
