//! One attempt at a pipeline's next transaction, from its snapshot to its commit.

use std::time::Instant;

use chrono::{DateTime, NaiveDate, Utc};
use cupel_common::config::PipelineFile;
use cupel_common::{Error, ErrorKind, Result};
use cupel_engine::RunMetadata;
use cupel_source::RESTART_ADVICE;
use cupel_storage::{display_url, not_found_as_none, try_par_map};
use cupel_table::{CommitOutcome, Table, TableCommit, TableMetadata};
use growable_bloom_filter::GrowableBloom;
use xxhash_rust::xxh3::xxh3_128;

use super::cleanup::{clean_up_committed_transaction, clean_up_decided_transactions, roll_back};
use super::marker::write_marker;
use super::scope::TransactionScope;
use super::secondary_commits::{apply_outbox, record_run, recover_outbox};
use crate::context::JobContext;
use crate::dlq::DlqSnapshot;
use crate::reporting::AlertOutbox;
use crate::reporting::mask_error;
use crate::scan_cache::ScanCache;
use crate::state::{
    Outbox, PipelineCheckpoint, RunRecord, StateStore, TransactionId, UndoEntry, load_versioned, save_versioned,
};
use crate::tables::{MAX_ATTEMPTS, PipelineTables, back_off, build_max_retries_error, compact_history_if_due};

#[derive(Clone, Copy, Default)]
pub struct TransactionOptions {
    /// Commits nothing, not even what an earlier transaction left unfinished.
    pub dry_run: bool,
    /// Starts over if the pipeline's state files are lost.
    pub accepts_lost_state: bool,
}

pub struct Transaction<'a> {
    pub context: &'a JobContext,
    pub config: &'a PipelineFile,
    pub tables: PipelineTables,
    pub state: StateStore,
    pub id: TransactionId,
    /// Of the last transaction, or empty if there is none.
    pub previous: PipelineCheckpoint,
    /// Whether a secondary table has transactions that the target table lacks, as after a restore from a backup.
    pub is_rewound: bool,
    /// The value of `now()`, which has to stay the same when the work of a lost executor is repeated.
    pub start_time: DateTime<Utc>,
    pub scan_cache: ScanCache,
    previous_id: Option<TransactionId>,
    options: TransactionOptions,
    phase: Phase,
    conflict_count: u32,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Phase {
    Planning,
    MarkerWritten,
    /// Data files may exist in the target table's directory.
    Writing,
    /// A commit was sent and its outcome is unknown, so nothing may be deleted.
    InDoubt,
    Committed,
}

/// Runs `work` as the pipeline's next transaction, and again whenever another writer commits first.
pub fn run_transaction<'a, T>(
    context: &'a JobContext,
    config: &'a PipelineFile,
    options: TransactionOptions,
    mut work: impl FnMut(&mut Transaction<'a>) -> Result<T>,
) -> Result<T> {
    let mut attempt = 1;
    loop {
        let mut transaction = Transaction::begin(context, config, options)?;
        let initial_tables = transaction.tables.clone();
        let result = transaction.recover().and_then(|()| transaction.execute(&mut work));
        transaction.end();
        let error = match result {
            Err(error) if transaction.phase < Phase::InDoubt => error,
            result => return result,
        };
        // Another writer deletes files only after it commits, so a missing file is a conflict only if a version has
        // changed.
        let is_conflict = matches!(error.kind, ErrorKind::CommitConflict | ErrorKind::NotFound)
            && initial_tables.iter().any(|table| table.is_outdated());
        if !is_conflict || attempt == MAX_ATTEMPTS {
            return Err(error);
        }
        tracing::info!(pipeline = config.name, "starting over: {}", mask_error(config, error));
        back_off(attempt);
        attempt += 1;
    }
}

fn format_application_id(config: &PipelineFile, metadata: &TableMetadata) -> String {
    format!("cupel/{}/{}", config.name, metadata.id)
}

fn get_last_transaction_id(target: &Table, config: &PipelineFile) -> Result<Option<TransactionId>> {
    let Some(metadata) = target.metadata() else { return Ok(None) };
    Ok(target.get_transaction_version(&format_application_id(config, metadata))?.map(TransactionId))
}

impl<'a> Transaction<'a> {
    fn begin(context: &'a JobContext, config: &'a PipelineFile, options: TransactionOptions) -> Result<Self> {
        let tables = PipelineTables::open(context, config)?;
        tables.check_writable()?;
        let state = StateStore::new(config, &tables.target)?;
        let mut previous_id = None;
        let mut latest_id = None;
        if let Some(metadata) = tables.target.metadata() {
            let application_id = format_application_id(config, metadata);
            let versions =
                try_par_map(&Vec::from_iter(tables.iter()), |table| table.get_transaction_version(&application_id))?;
            previous_id = get_last_transaction_id(&tables.target, config)?;
            if previous_id.is_none() && tables.target.may_expire_transactions() {
                previous_id = state.find_committed_transaction(&context.storage, &application_id)?;
            }
            // The id has to be above that of every table, or the table would take the transaction for applied.
            latest_id = versions.into_iter().max().flatten().map(TransactionId).max(previous_id);
        }
        Ok(Self {
            context,
            config,
            tables,
            state,
            id: TransactionId::generate_after(latest_id),
            previous: PipelineCheckpoint::default(),
            is_rewound: latest_id > previous_id,
            previous_id,
            options,
            phase: Phase::Planning,
            conflict_count: 0,
            start_time: Utc::now(),
            scan_cache: ScanCache::default(),
        })
    }

    fn scope(&self) -> TransactionScope<'_> {
        let Self { context, config, tables, state, id, previous, .. } = self;
        TransactionScope { context, config, tables, state, id: *id, committed: previous }
    }

    /// Loads the last checkpoint, and finishes what a crash may have left undone of its transaction.
    fn recover(&mut self) -> Result<()> {
        let Some(previous_id) = self.previous_id else { return Ok(()) };
        let Some(checkpoint) = not_found_as_none(self.state.load_checkpoint(&self.context.storage, previous_id))?
        else {
            return self.check_lost_state();
        };
        self.previous = checkpoint;
        // Another process may have purged the tables since this one, if it is embedded, filled its cache.
        if let Some(purge_id) = self.previous.purge_id {
            let pipeline_key = xxh3_128(self.previous.application_id.as_bytes());
            if let Err(error) = self.context.storage.apply_purge(pipeline_key, &purge_id.to_string()) {
                self.context.warn(format!("the index cache may still have hashes of purged keys: {error}"));
            }
        }
        if !self.options.dry_run {
            recover_outbox(self.scope())?;
            clean_up_decided_transactions(self.scope());
        }
        Ok(())
    }

    /// Calls `work`, and again after the loss of an executor. The scan tasks of the other executors are then reused.
    fn execute<T>(&mut self, work: &mut impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        self.context.retry_after_fetch_failure(|is_retry| {
            if is_retry {
                self.scan_cache.evict_lost_outputs(self.context)?;
            }
            match work(self) {
                // Work that may have committed must never be repeated.
                Err(error) if error.kind == ErrorKind::FetchFailed && self.phase >= Phase::InDoubt => {
                    Err(Error::failed(error))
                }
                result => result,
            }
        })
    }

    /// Decides whether to go on without a missing state file. A newer transaction may just have replaced that file.
    pub fn check_lost_state(&self) -> Result<()> {
        if self.options.accepts_lost_state
            && get_last_transaction_id(&self.tables.target.refresh()?, self.config)? <= self.previous_id
        {
            return Ok(());
        }
        let directory = display_url(&self.state.directory);
        Err(Error::not_found(format!(
            "the pipeline's checkpoint or source log is missing from {directory}. Restore it, or {RESTART_ADVICE}"
        )))
    }

    /// Returns the new fields that earlier runs had. A producer that puts ids in field names makes this set grow
    /// without bound, so it is a Bloom filter: a false positive only omits a field from an alert.
    pub fn load_seen_fields(&self) -> Result<GrowableBloom> {
        let load =
            |id| not_found_as_none(load_versioned(&self.context.storage, &self.state.get_file_url(id, "fields")));
        let seen_fields = self.previous.seen_fields_id.map(load).transpose()?.flatten();
        Ok(seen_fields.unwrap_or_else(|| GrowableBloom::new(1e-6, 256)))
    }

    /// Adds `names` to the seen fields of `checkpoint`, and returns those that are new.
    pub fn record_seen_fields(&self, names: Vec<String>, checkpoint: &mut PipelineCheckpoint) -> Result<Vec<String>> {
        if names.is_empty() {
            return Ok(names);
        }
        let mut seen_fields = self.load_seen_fields()?;
        let new_names = Vec::from_iter(names.into_iter().filter(|name| seen_fields.insert(name.as_str())));
        if !new_names.is_empty() {
            save_versioned(&self.context.storage, &self.state.get_file_url(self.id, "fields"), &seen_fields)?;
            let old_id = checkpoint.seen_fields_id.replace(self.id);
            checkpoint.superseded_files.extend(old_id.map(|id| format!("{id}.fields")));
        }
        Ok(new_names)
    }

    /// Returns the start time in microseconds, or one just after the last batch's if the clock has gone back since.
    fn get_batch_time(&self) -> i64 {
        self.start_time.timestamp_micros().max(self.previous.last_batch_time + 1)
    }

    pub fn create_run_metadata(&self, date: NaiveDate) -> RunMetadata {
        let micros = self.get_batch_time();
        self.context.create_run_metadata(self.config, date, DateTime::from_timestamp_micros(micros).unwrap_or_default())
    }

    /// Returns the DLQ, with all that the last transaction has committed to it.
    pub fn load_dlq(&self) -> Result<DlqSnapshot> {
        DlqSnapshot::load(self.context, &self.tables.dlq.refresh()?)
    }

    /// Must be called before any state file or staged row is written.
    pub fn write_marker(&mut self) -> Result<()> {
        if self.phase > Phase::Planning {
            return Ok(());
        }
        self.phase = Phase::MarkerWritten;
        self.context.staging.prefer_directory(self.state.get_staging_url(self.id));
        write_marker(self.scope())
    }

    /// Must be called before data files are written into the target table's directory.
    pub fn start_writing(&mut self) -> Result<()> {
        self.write_marker()?;
        self.phase = Phase::Writing;
        Ok(())
    }

    pub fn create_next_checkpoint(&self) -> PipelineCheckpoint {
        self.previous.create_successor(self.id)
    }

    pub fn create_alert_outbox(&self) -> AlertOutbox<'_> {
        AlertOutbox::new(self.context, self.config, &self.state)
    }

    /// Adds the row of a run that committed nothing to the runs table.
    pub fn record_aborted_run(&self, run: &RunRecord) -> Result<()> {
        record_run(self.scope(), run, None)
    }

    /// Commits to the target table, and then to the secondary tables. After a conflict, which means that another
    /// writer has changed the target table's files, `tables.target` is the newer snapshot.
    pub fn commit(
        &mut self,
        mut commit: TableCommit,
        mut checkpoint: PipelineCheckpoint,
        outbox: &mut Outbox,
    ) -> Result<CommitOutcome> {
        self.write_marker()?;
        let start_time = Instant::now();
        let metadata = commit.metadata.as_ref().or(self.tables.target.metadata());
        checkpoint.application_id = format_application_id(self.config, metadata.expect("a first commit has metadata"));
        checkpoint.secondary_tables = outbox.list_tables();
        checkpoint.push_undo_entry(UndoEntry {
            transaction_id: self.id,
            previous_id: self.previous.recent_transaction_ids.last().copied(),
            description: commit.description.clone(),
            base_version: self.tables.target.version(),
            version: self.tables.target.next_version(),
            start_time: self.get_batch_time(),
            superseded_files: Vec::new(),
            is_undone: false,
        });
        commit.transaction = Some((checkpoint.application_id.clone(), self.id.0));
        self.state.save(&self.context.storage, &checkpoint, outbox)?;
        if self.commit_target(&commit)? == CommitOutcome::Conflict {
            self.rebase()?;
            return Ok(CommitOutcome::Conflict);
        }

        // From here on, any process that finishes the transaction may delete the marker.
        self.context.unregister_storage_probe(&self.state.get_marker_url(self.id));
        self.previous = checkpoint;
        // Exit code 2 promises that nothing was written, so no error keeps its kind.
        apply_outbox(self.scope(), outbox, Some(start_time)).map_err(Error::failed)?;
        compact_history_if_due(&self.tables.target);
        clean_up_committed_transaction(self.scope(), &commit);
        Ok(CommitOutcome::Committed)
    }

    fn commit_target(&mut self, commit: &TableCommit) -> Result<CommitOutcome> {
        let table = &self.tables.target;
        // Another engine may have deleted old commits, so an unused version number alone proves nothing.
        if table.refresh()?.get_commit_id() != table.get_commit_id() {
            return Ok(CommitOutcome::Conflict);
        }
        let result = table.commit(commit);
        match result {
            Ok(CommitOutcome::Committed) => self.phase = Phase::Committed,
            // If the commit is known to have failed, cleanup can run at once, which matters on a full disk.
            Err(_) if !table.is_known_unchanged() => self.phase = Phase::InDoubt,
            Ok(CommitOutcome::Conflict) | Err(_) => {}
        }
        result
    }

    /// Moves to the target table's latest snapshot, or fails if the transaction has to start over.
    fn rebase(&mut self) -> Result<()> {
        let current = &self.tables.target;
        self.conflict_count += 1;
        if self.conflict_count == MAX_ATTEMPTS {
            return Err(build_max_retries_error(current));
        }
        // Sleeping before the refresh gives the new snapshot the best chance to stay current.
        back_off(self.conflict_count);
        let latest = current.refresh()?;
        let list_constraints =
            |table: &Table| table.metadata().map(|metadata| table.list_constraints(metadata)).transpose();
        let is_compatible = latest.metadata() == current.metadata()
            && latest.check_writable().is_ok()
            && list_constraints(&latest)? == list_constraints(current)?
            && get_last_transaction_id(&latest, self.config)? == get_last_transaction_id(current, self.config)?;
        if !is_compatible {
            return Err(Error::commit_conflict("another run of the pipeline, or a change to the table, came first"));
        }
        self.tables.target = latest;
        Ok(())
    }

    /// Commits a transaction that adds no rows to the target table, and so has none to check against other writers.
    pub fn commit_without_rows(
        &mut self,
        metadata: Option<TableMetadata>,
        checkpoint: PipelineCheckpoint,
        mut outbox: Outbox,
    ) -> Result<()> {
        let commit =
            TableCommit { description: format!("cupel: {}", self.config.name), metadata, ..Default::default() };
        while self.commit(commit.clone(), checkpoint.clone(), &mut outbox)? == CommitOutcome::Conflict {}
        Ok(())
    }

    /// Rolls the transaction back, unless it may have committed.
    fn end(&self) {
        self.context.staging.release_area();
        self.context.unregister_storage_probe(&self.state.get_marker_url(self.id));
        if matches!(self.phase, Phase::MarkerWritten | Phase::Writing) {
            roll_back(self.scope(), self.id, self.phase == Phase::Writing);
        }
    }
}
