//! The pipeline's recent transactions. The state files that each one replaced are kept until it leaves this log.

use cupel_table::TableVersion;
use serde::{Deserialize, Serialize};

use super::transaction_id::TransactionId;

pub const MAX_UNDO_ENTRIES: usize = 100;
/// The descriptions of silver's commits are a stored format.
pub const RUN_PREFIX: &str = "cupel: run ";
pub const ROLLBACK_PREFIX: &str = "cupel: rollback of ";
pub const ERASE_DESCRIPTION: &str = "cupel: erase";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UndoEntry {
    pub transaction_id: TransactionId,
    /// The transaction whose checkpoint this one started from.
    pub previous_id: Option<TransactionId>,
    /// That of its commit to the target table.
    pub description: String,
    /// The target table's version before that commit, if it existed, and after it.
    pub base_version: Option<TableVersion>,
    pub version: TableVersion,
    /// In microseconds since 1970. No dead letter of this transaction is older, and none of an earlier one is as new.
    pub start_time: i64,
    pub superseded_files: Vec<String>,
    /// Whether a later rollback has undone it.
    pub is_undone: bool,
}

pub fn parse_run_id(description: &str) -> Option<&str> {
    description.strip_prefix(RUN_PREFIX)
}

impl UndoEntry {
    /// Returns the id of the run or the replay, unless it is undone.
    pub fn get_run_id(&self) -> Option<&str> {
        parse_run_id(&self.description).filter(|_| !self.is_undone)
    }
}
