//! `cupel dlq discard` and `cupel dlq cleanup`. Each is the pipeline's next transaction, as a run is.

use chrono::{Days, NaiveDate, Utc};
use cupel_common::Result;
use cupel_common::config::PipelineFile;
use cupel_common::dlq::{
    DISCARDED, DlqEdit, DlqMutation, DlqPredicate, PARSE_ERROR_TOO_LARGE, PENDING, StatusFilter, get_string_column,
};
use cupel_table::parquet::DataFileReader;

use super::selection::{narrow_snapshot, resolve_condition};
use crate::context::JobContext;
use crate::dlq::{check_dlq_editable, plan_dlq_metadata};
use crate::merge::PipelinePlan;
use crate::state::{Outbox, PendingCommit, TransactionId};
use crate::tables::SecondaryTable;
use crate::transaction::{Transaction, TransactionOptions, run_transaction};

/// Returns how many pending dead letters match `predicate`.
pub fn discard_dlq_records(
    context: &JobContext,
    config: &PipelineFile,
    predicate: DlqPredicate,
    dry_run: bool,
) -> Result<u64> {
    let edit = DlqEdit {
        predicate: DlqPredicate {
            pipeline: config.name.clone(),
            status: StatusFilter::Is(PENDING.to_owned()),
            ..predicate
        },
        mutation: DlqMutation::SetStatus(DISCARDED.to_owned(), Utc::now()),
    };
    let options = TransactionOptions { dry_run, ..TransactionOptions::default() };
    run_transaction(context, config, options, |transaction| apply_edit(transaction, &edit, dry_run))
}

/// Deletes the replayed and discarded dead letters that are past their retention on `as_of`, and returns their count.
pub fn clean_up_dlq(context: &JobContext, config: &PipelineFile, as_of: NaiveDate, dry_run: bool) -> Result<u64> {
    let before = as_of.checked_sub_days(Days::new(config.dlq.retention_days.into())).unwrap_or(NaiveDate::MIN);
    let predicate = DlqPredicate {
        pipeline: config.name.clone(),
        status: StatusFilter::Resolved,
        before: Some(before),
        ..DlqPredicate::default()
    };
    let edit = DlqEdit { predicate, mutation: DlqMutation::Delete };
    run_transaction(context, config, TransactionOptions { dry_run, ..TransactionOptions::default() }, |transaction| {
        let record_count = apply_edit(transaction, &edit, dry_run)?;
        if !dry_run {
            delete_unreferenced_records(transaction)?;
        }
        Ok(record_count)
    })
}

/// Returns how many dead letters `edit` changes.
fn apply_edit(transaction: &mut Transaction<'_>, edit: &DlqEdit, dry_run: bool) -> Result<u64> {
    let Transaction { context, config, tables, .. } = &*transaction;
    check_dlq_editable(&tables.dlq)?;
    let dlq = transaction.load_dlq()?;
    let predicate = resolve_condition(context, &dlq, &edit.predicate)?;
    let record_count = narrow_snapshot(context, dlq, &predicate)?.count_records(&predicate);
    if record_count == 0 || dry_run {
        return Ok(record_count);
    }
    let append = tables.dlq.encode_append(&plan_dlq_metadata(&tables.dlq)?, &[])?;
    let pending_commit = PendingCommit {
        table: SecondaryTable::Dlq,
        append,
        edit: Some(DlqEdit { predicate, mutation: edit.mutation.clone() }),
    };
    // Silver's commit decides the transaction, so a deleted silver has to be created again.
    let mut metadata = None;
    if !tables.target.exists() {
        metadata = PipelinePlan::new(context, config, tables, &[], Utc::now())?.get_metadata_update(&tables.target);
    }
    let outbox = Outbox { pending_commits: vec![pending_commit], run: None };
    transaction.commit_without_rows(metadata, transaction.create_next_checkpoint(), outbox)?;
    Ok(record_count)
}

/// Deletes the oversized records of committed transactions that no dead letter refers to.
pub fn delete_unreferenced_records(transaction: &Transaction<'_>) -> Result<()> {
    let storage = &transaction.context.storage;
    let root = transaction.state.get_oversized_record_root(&transaction.tables.dlq);
    let mut names = Vec::from_iter(storage.list(&root, &|_, _| true)?.into_iter().flatten().map(|file| file.name));
    names.retain(|name| {
        let id = name.split('/').next().and_then(TransactionId::parse);
        id.is_some_and(|id| id <= transaction.previous.transaction_id)
    });
    if names.is_empty() {
        return Ok(());
    }
    let dlq = transaction.load_dlq()?;
    let reader = DataFileReader::new(storage, &dlq.descriptor, dlq.descriptor.find_columns(["error_details"])?);
    for file in dlq.list_files_with(|group| group.reasons.iter().any(|reason| reason == PARSE_ERROR_TOO_LARGE)) {
        reader.read_live_rows(&file, &[], |dlq_records| {
            for details in get_string_column(&dlq_records, "error_details").iter().flatten() {
                names.retain(|name| !details.ends_with(name));
            }
            Ok(())
        })?;
    }
    storage.delete(&root, names)
}
