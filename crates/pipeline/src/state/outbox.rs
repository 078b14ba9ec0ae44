//! What a transaction has yet to commit to the secondary tables.

use cupel_common::dlq::DlqEdit;
use cupel_common::summary::RunSummary;
use cupel_table::EncodedAppend;
use serde::{Deserialize, Serialize};

use crate::tables::SecondaryTable;

#[derive(Default, Serialize, Deserialize)]
pub struct Outbox {
    #[serde(rename = "deliveries")]
    pub pending_commits: Vec<PendingCommit>,
    pub run: Option<RunRecord>,
}

#[derive(Serialize, Deserialize)]
pub struct PendingCommit {
    pub table: SecondaryTable,
    /// The files to add. The metadata creates the table if that does not exist.
    #[serde(flatten)]
    pub append: EncodedAppend,
    pub edit: Option<DlqEdit>,
}

/// A row of the runs table, and the content of an alert.
#[derive(Clone, Serialize, Deserialize)]
pub struct RunRecord {
    pub summary: RunSummary,
    /// The pipeline file's `version`.
    pub version: Option<String>,
    /// The locations of the input.
    pub files: Vec<String>,
    /// The new fields that no earlier run had.
    pub unseen_fields: Vec<String>,
}

impl Outbox {
    pub fn list_tables(&self) -> Vec<SecondaryTable> {
        let runs_table = self.run.as_ref().map(|_| SecondaryTable::Runs);
        self.pending_commits.iter().map(|commit| commit.table).chain(runs_table).collect()
    }
}
