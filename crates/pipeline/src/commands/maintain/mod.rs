//! `cupel maintain`. It commits like any other writer, so a concurrent run only has to check the new files.

mod compact;
mod tiers;
mod zorder;

use chrono::Utc;
use cupel_common::config::{DedupMode, PipelineFile};
use cupel_common::options::MaintainOptions;
use cupel_common::summary::MaintainResult;
use cupel_common::{Error, Result};
use cupel_engine::stages::write::{SinkKind, WriteTarget};
use cupel_storage::display_url;
use cupel_table::parquet::WriteOptions;
use cupel_table::{MIN_RETENTION_MILLIS, Table, TableDescriptor, is_own_file};

use self::compact::Compaction;
use self::zorder::resolve_zorder_columns;
use super::index::{build_key_index, delete_orphan_index_files};
use crate::context::JobContext;
use crate::dlq::create_dlq_target;
use crate::key_index::{IndexCatalog, merge_index_if_due};
use crate::merge::PipelinePlan;
use crate::scratch::get_scratch_root;
use crate::state::TransactionId;
use crate::tables::PipelineTables;
use crate::transaction::{TransactionOptions, run_transaction};

/// Far more than a rollback reaches back, while an Iceberg metadata file stays below a megabyte.
const MAX_RETAINED_COMMITS: usize = 1000;
/// If a slower run loses the index of a file that it is about to commit, the next run builds it again.
const MIN_ORPHAN_INDEX_AGE_MILLIS: i64 = 600_000;

#[derive(Clone, Copy, PartialEq)]
enum TableRole<'a> {
    Silver,
    Dlq,
    Runs,
    Audit,
    /// A table that `--table` gives this name.
    External(&'a str),
}

impl<'a> TableRole<'a> {
    const BUILT_IN: [Self; 4] = [Self::Silver, Self::Dlq, Self::Runs, Self::Audit];

    fn name(self) -> &'a str {
        match self {
            Self::Silver => "silver",
            Self::Dlq => "dlq",
            Self::Runs => "runs",
            Self::Audit => "audit",
            Self::External(name) => name,
        }
    }
}

struct Maintenance<'a> {
    context: &'a JobContext,
    config: &'a PipelineFile,
    options: &'a MaintainOptions,
    plan: PipelinePlan,
    silver_target: WriteTarget,
}

pub fn maintain_tables(
    context: &JobContext,
    config: &PipelineFile,
    options: &MaintainOptions,
) -> Result<Vec<MaintainResult>> {
    if options.is_incremental {
        context.move_to_background();
    }
    // The transaction applies the pending commits of a crashed run, before any file is considered unreferenced.
    // An incremental job vacuums nothing, and leaves those commits to the watcher that is applying them.
    let dry_run = options.dry_run || options.is_incremental;
    let transaction_options = TransactionOptions { dry_run, ..TransactionOptions::default() };
    let tables = run_transaction(context, config, transaction_options, |transaction| Ok(transaction.tables.clone()))?;
    let plan = PipelinePlan::new(context, config, &tables, &[], Utc::now())?;
    let mut silver_target = plan.create_write_target(config, TransactionId::NONE)?;
    silver_target.options.clustering_columns = resolve_zorder_columns(&plan.descriptor, &options.zorder)?;

    let maintenance = Maintenance { context, config, options, plan, silver_target };
    let mut results = Vec::new();
    for (role, table) in list_tables(context, config, &tables, options)? {
        // Silver stays at the snapshot of the plan, so that the commit detects a later change of its columns.
        let table = if role == TableRole::Silver { table } else { table.refresh()? };
        if let Some(descriptor) = table.get_descriptor()? {
            results.push(maintenance.maintain_table(role, &table, descriptor)?);
        }
    }
    Ok(results)
}

fn list_tables<'a>(
    context: &JobContext,
    config: &PipelineFile,
    pipeline_tables: &PipelineTables,
    options: &'a MaintainOptions,
) -> Result<Vec<(TableRole<'a>, Table)>> {
    let PipelineTables { target, dlq, runs, audit } = pipeline_tables.clone();
    let mut tables = vec![(TableRole::Silver, target), (TableRole::Dlq, dlq), (TableRole::Runs, runs)];
    if let Some(audit) = audit {
        tables.push((TableRole::Audit, audit));
    }
    for (name, url) in &options.tables {
        tables.push((
            TableRole::External(name),
            check_external_table(context.open_table(config, url)?, pipeline_tables, name)?,
        ));
    }
    Ok(tables)
}

fn check_external_table(table: Table, pipeline_tables: &PipelineTables, name: &str) -> Result<Table> {
    let table_id = table.require_descriptor()?.table_id;
    let has_reserved_name = TableRole::BUILT_IN.iter().any(|role| role.name() == name);
    let is_pipeline_table =
        pipeline_tables.iter().filter_map(|table| table.metadata()).any(|metadata| metadata.id == table_id);
    if has_reserved_name || is_pipeline_table {
        return Err(Error::invalid(format!("--table {name}: the pipeline's own tables need no --table")));
    }
    table.check_writable()?;
    Ok(table)
}

impl Maintenance<'_> {
    fn maintain_table(
        &self,
        role: TableRole<'_>,
        table: &Table,
        descriptor: TableDescriptor,
    ) -> Result<MaintainResult> {
        let dry_run = self.options.dry_run;
        let is_silver = role == TableRole::Silver;
        let compaction = Compaction {
            context: self.context,
            table,
            target: self.create_write_target(role, table, descriptor)?,
            metadata_update: if is_silver { self.plan.get_metadata_update(table) } else { None },
            rewrites_all: is_silver && self.options.rewrite,
            is_tiered: self.options.is_incremental,
        };
        let file_counts = compaction.execute(dry_run)?;
        let mut result = MaintainResult {
            table: role.name().to_owned(),
            files_rewritten: file_counts.removed,
            files_written: file_counts.added,
            ..MaintainResult::default()
        };
        if self.options.is_incremental {
            if !dry_run {
                if is_silver && let Err(error) = self.merge_own_indexes(&table.refresh()?) {
                    tracing::info!("a later job will merge the key index: {error}");
                }
                self.trim_history(role, &table.refresh()?)?;
            }
            return Ok(result);
        }
        if !dry_run {
            if is_silver {
                result.files_indexed = build_key_index(self.context, self.config)?.files_indexed;
            }
            table.compact_history()?;
        }
        self.vacuum_table(table, &mut result)
            .map_err(|error| Error::failed(format!("{} can't be vacuumed: {error}", display_url(table.url()))))?;
        Ok(result)
    }

    /// Merges the indexes that a watcher's runs have left. Only Cupel's own files are known to have one.
    fn merge_own_indexes(&self, table: &Table) -> Result<()> {
        let key = self.plan.get_table_key(None);
        let mut files = table.list_files()?;
        files.retain(|file| is_own_file(&file.path));
        let unmerged_files = IndexCatalog::load(self.context, &key)?.list_unmerged_files(&files);
        merge_index_if_due(self.context, &key, table, &unmerged_files, 0)
    }

    fn trim_history(&self, role: TableRole<'_>, table: &Table) -> Result<()> {
        // When a file or a table retracts rows, an upsert restores what those replaced from silver's history.
        let needs_history =
            role == TableRole::Silver && self.config.dedup.mode == DedupMode::Upsert && !self.config.source.is_kafka();
        table.trim_history(if needs_history { usize::MAX } else { MAX_RETAINED_COMMITS })?;
        if self.options.expires_history {
            table.refresh()?.expire_history()?;
            if role == TableRole::Silver {
                let cutoff_millis = Utc::now().timestamp_millis() - MIN_ORPHAN_INDEX_AGE_MILLIS;
                delete_orphan_index_files(self.context, table, &self.plan.descriptor, cutoff_millis)?;
            }
        }
        Ok(())
    }

    fn create_write_target(
        &self,
        role: TableRole<'_>,
        table: &Table,
        descriptor: TableDescriptor,
    ) -> Result<WriteTarget> {
        match role {
            TableRole::Silver => Ok(self.silver_target.clone()),
            TableRole::Dlq => create_dlq_target(descriptor, table.url(), TransactionId::NONE),
            TableRole::Runs | TableRole::Audit | TableRole::External(_) => {
                let options = WriteOptions::new(table.url(), TransactionId::NONE.0);
                Ok(WriteTarget { descriptor, options, sink: SinkKind::Rows(None) })
            }
        }
    }

    /// Deletes the expired files of `table`, which it counts in `result`, and the scratch files of crashed jobs.
    fn vacuum_table(&self, table: &Table, result: &mut MaintainResult) -> Result<()> {
        let expired_files = table.list_expired_files()?;
        result.files_vacuumed = expired_files.len() as u64;
        result.bytes_vacuumed = expired_files.iter().map(|file| file.size).sum();
        if self.options.dry_run {
            return Ok(());
        }
        let storage = &self.context.storage;
        let scratch_root = get_scratch_root(table.url());
        let scratch_files = storage.list(&scratch_root, &|_, _| true)?.unwrap_or_default();
        let cutoff_millis = Utc::now().timestamp_millis() - MIN_RETENTION_MILLIS;
        let abandoned_files = scratch_files.iter().filter(|file| file.modified < cutoff_millis);
        storage.delete(&scratch_root, abandoned_files.map(|file| &file.name))?;
        storage.delete(table.url(), expired_files.iter().map(|file| &file.name))
    }
}
