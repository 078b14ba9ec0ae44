//! `cupel schema`. A migration is the pipeline's next transaction, so a concurrent run that has not committed yet
//! starts over.

mod apply;
mod audit_table;
mod fills;
mod proposal;

use cupel_common::config::PipelineFile;
use cupel_common::evolution::{Migration, SchemaChange, SchemaRevision};
use cupel_common::options::SchemaOptions;
use cupel_common::{Error, Result};
use cupel_table::{Table, sum_file_sizes};

use self::apply::apply_proposal;
use self::audit_table::migrate_audit_table;
use self::proposal::Proposal;
use crate::context::JobContext;
use crate::transaction::{TransactionOptions, run_transaction};

pub use proposal::check_consumers;

pub fn list_schema_history(context: &JobContext, config: &PipelineFile) -> Result<Vec<SchemaRevision>> {
    match context.open_table(config, &config.silver_url()?)?.metadata() {
        Some(metadata) => metadata.list_revisions(),
        None => Ok(Vec::new()),
    }
}

/// A dry run returns the reasons to reject the migration as part of it. Otherwise they are an error.
pub fn apply_schema(context: &JobContext, config: &PipelineFile, options: &SchemaOptions) -> Result<Migration> {
    let transaction_options = TransactionOptions { dry_run: options.dry_run, ..TransactionOptions::default() };
    run_transaction(context, config, transaction_options, |transaction| {
        let proposal = Proposal::new(transaction, options)?;
        if options.dry_run {
            return estimate_rewrite(proposal.migration, &transaction.tables.target);
        }
        let rejection_reasons = Vec::from_iter(proposal.migration.list_rejection_reasons().map(String::as_str));
        if !rejection_reasons.is_empty() {
            return Err(Error::invalid(format!("nothing was changed: {}", rejection_reasons.join("; "))));
        }
        let migration = apply_proposal(transaction, proposal, options)?;
        // Silver has changed by now. Exit code 2 promises that nothing was written, so no error keeps its kind.
        migrate_audit_table(transaction, options).map_err(Error::failed)?;
        Ok(migration)
    })
}

/// Returns `migration` with upper bounds for the files and bytes that it would rewrite.
fn estimate_rewrite(mut migration: Migration, silver: &Table) -> Result<Migration> {
    if migration.changes.iter().any(SchemaChange::rewrites_data) {
        let files = silver.list_files()?;
        migration.files_rewritten = files.len() as u64;
        migration.bytes_rewritten = sum_file_sizes(&files);
    }
    Ok(migration)
}
