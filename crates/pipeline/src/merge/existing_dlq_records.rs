//! The dead letters that the DLQ already holds for a batch's input. Usually there are none, and finding that is free.

use std::collections::BTreeSet;

use cupel_common::Result;
use cupel_common::arrival::ArrivalRange;
use cupel_common::config::PipelineFile;
use cupel_common::dlq::{
    DLQ_KEY_COLUMNS, DlqEdit, DlqMutation, DlqPredicate, FILE_ERROR, PENDING, REPLAYED, StatusFilter, get_string_column,
};
use cupel_dedup::DedupPolicy;
use cupel_engine::RunMetadata;
use cupel_engine::key_index::{KeyColumns, TableKey, VersionColumns};
use cupel_engine::stages::probe::IndexMode;
use cupel_engine::stages::resolve::DedupOutput;
use cupel_engine::staging::StagedChunk;
use cupel_source::{MicroBatch, ScanReport};
use cupel_table::DataFile;
use cupel_table::parquet::DataFileReader;

use super::anti_join::AntiJoin;
use crate::dlq::DlqSnapshot;
use crate::state::PipelineCheckpoint;
use crate::transaction::Transaction;

#[derive(Default)]
pub struct ExistingDlqRecords {
    /// The DLQ's files that may hold a dead letter of the batch, and the key that identifies one.
    pub candidates: Option<(Vec<DataFile>, TableKey)>,
    /// The locations that a pending dead letter calls unreadable.
    pub unreadable_locations: BTreeSet<String>,
}

fn select_file_errors(config: &PipelineFile) -> DlqPredicate {
    DlqPredicate {
        pipeline: config.name.clone(),
        status: StatusFilter::Is(PENDING.to_owned()),
        category: Some(FILE_ERROR.to_owned()),
        ..DlqPredicate::default()
    }
}

impl ExistingDlqRecords {
    pub fn find(
        transaction: &Transaction<'_>,
        batch: &mut dyn MicroBatch,
        checkpoint: &mut PipelineCheckpoint,
    ) -> Result<Self> {
        let has_reread_input = batch.properties().has_reread_input;
        let is_history_unknown = batch.properties().is_first_read || transaction.is_rewound;
        if !has_reread_input && !is_history_unknown && checkpoint.untracked_dlq_max_timestamp.is_none() {
            return Ok(Self::default());
        }
        let dlq = transaction.load_dlq()?;
        let own_records = DlqPredicate { pipeline: transaction.config.name.clone(), ..DlqPredicate::default() };
        if is_history_unknown {
            checkpoint.untracked_dlq_max_timestamp =
                dlq.list_groups(&own_records).map(|group| group.quarantined_at).max();
        }
        if checkpoint.untracked_dlq_max_timestamp.is_some() {
            batch.mark_as_reread();
        }
        let files = dlq.list_files_with(|group| {
            let is_untracked = Some(group.quarantined_at) <= checkpoint.untracked_dlq_max_timestamp;
            own_records.matches_group(group) && (has_reread_input || is_untracked)
        });
        if files.is_empty() {
            return Ok(Self::default());
        }

        let unreadable_locations = list_unreadable_locations(transaction, &dlq)?;
        let columns = KeyColumns {
            indexes: dlq.descriptor.find_columns(DLQ_KEY_COLUMNS)?,
            version: VersionColumns::default(),
            trims_strings: false,
            ends_with_rescued_data: false,
            hash_mask: transaction.context.execution_options.hash_mask,
        };
        Ok(Self { candidates: Some((files, TableKey { descriptor: dlq.descriptor, columns })), unreadable_locations })
    }

    /// Finds those of the staged dead letters in `chunks` that the DLQ holds.
    pub fn find_duplicates(&self, transaction: &Transaction<'_>, chunks: &[StagedChunk]) -> Result<DedupOutput> {
        let Some((files, key)) = self.candidates.clone() else { return Ok(DedupOutput::default()) };
        AntiJoin::new(transaction, chunks, key, IndexMode::Disabled, DedupPolicy::KeepBatchDuplicates)
            .execute(files, &[])
    }
}

fn list_unreadable_locations(transaction: &Transaction<'_>, dlq: &DlqSnapshot) -> Result<BTreeSet<String>> {
    let predicate = select_file_errors(transaction.config);
    let columns = dlq.descriptor.find_columns(DlqPredicate::COLUMNS)?;
    let reader = DataFileReader::new(&transaction.context.storage, &dlq.descriptor, columns);
    let mut locations = BTreeSet::new();
    for file in dlq.list_files_with(|group| predicate.matches_group(group)) {
        reader.read_live_rows(&file, &[], |dlq_records| {
            let source_files = get_string_column(&dlq_records, "source_file");
            let is_selected = predicate.evaluate(&dlq_records);
            locations.extend(is_selected.values().set_indices().map(|row| source_files.value(row).to_owned()));
            Ok(())
        })?;
    }
    Ok(locations)
}

/// Returns the edit that marks as replayed the dead letters which a batch supersedes: those of `retracted` records,
/// and those that call an input unreadable which it has now read.
pub fn plan_superseded_edit(
    config: &PipelineFile,
    run: &RunMetadata,
    existing: &ExistingDlqRecords,
    report: &ScanReport,
    retracted: &[ArrivalRange],
) -> Option<DlqEdit> {
    let read_locations = report.read_locations.iter();
    let source_files: BTreeSet<String> =
        read_locations.filter(|location| existing.unreadable_locations.contains(*location)).cloned().collect();
    let failed_ranges = report.failed_reads.iter().map(|&arrival| ArrivalRange { arrival, start_offset: 0 });
    let arrival_ranges = Vec::from_iter(failed_ranges.chain(retracted.iter().copied()));
    if source_files.is_empty() && arrival_ranges.is_empty() {
        return None;
    }
    Some(DlqEdit {
        predicate: DlqPredicate { source_files: Some(source_files), arrival_ranges, ..select_file_errors(config) },
        mutation: DlqMutation::SetStatus(REPLAYED.to_owned(), run.now),
    })
}
