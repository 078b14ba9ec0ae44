//! What each step of the commit protocol works on.

use cupel_common::config::PipelineFile;

use crate::context::JobContext;
use crate::state::{PipelineCheckpoint, StateStore, TransactionId};
use crate::tables::PipelineTables;

#[derive(Clone, Copy)]
pub struct TransactionScope<'a> {
    pub context: &'a JobContext,
    pub config: &'a PipelineFile,
    pub tables: &'a PipelineTables,
    pub state: &'a StateStore,
    /// Of the current attempt.
    pub id: TransactionId,
    /// Of the last transaction that is known to have committed.
    pub committed: &'a PipelineCheckpoint,
}
