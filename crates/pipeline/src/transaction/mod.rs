//! The commit protocol. No table format has transactions across tables, so the commit to the target table decides.
//!
//! 1. A transaction loads a snapshot of the target table, and finishes the transaction that this snapshot names.
//! 2. It plans from the same snapshot, and writes its data files, its checkpoint and its outbox.
//! 3. It commits exactly the next version of the target table, naming its checkpoint. This is the commit point.
//! 4. It applies the outbox to the DLQ, the audit table and the runs table, each guarded by that same name.
//!
//! `docs/guarantees.md` gives the reasons.

mod cleanup;
mod marker;
mod protocol;
mod scope;
mod secondary_commits;

pub use protocol::{Transaction, TransactionOptions, run_transaction};
