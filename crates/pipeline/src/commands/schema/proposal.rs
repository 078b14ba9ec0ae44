//! The changes that would make silver match the pipeline file, and every reason to reject them.

use chrono::Utc;
use cupel_common::config::{PipelineFile, WHOLE_ROW};
use cupel_common::evolution::{Migration, SchemaChange, SchemaChangeKind, evolve_schema};
use cupel_common::options::SchemaOptions;
use cupel_common::schema::{Field, is_lineage_column};
use cupel_common::text::{normalize_name, suggest_name, truncate};
use cupel_common::{Error, ErrorKind, Result};
use cupel_engine::query::list_identifiers;
use cupel_engine::stages::rewrite::Backfill;
use cupel_table::{ColumnMapping, Table, TableDescriptor, TableMetadata};

use super::fills::plan_rewrite;
use crate::commands::sql::check_query;
use crate::context::JobContext;
use crate::merge::PipelinePlan;
use crate::tables::PipelineTables;
use crate::transaction::Transaction;

const MAX_QUERY_EXCERPT_LENGTH: usize = 60;

pub struct Proposal {
    pub migration: Migration,
    /// The plan for silver after the migration. It is `None` only if the migration is rejected.
    pub plan: Option<PipelinePlan>,
    /// Set if data files have to be rewritten.
    pub backfill: Option<Backfill>,
    /// The indexes of the declared columns in which every stored value will come from the current `expr`.
    pub recomputed_columns: Vec<usize>,
}

impl Proposal {
    pub fn new(transaction: &Transaction<'_>, options: &SchemaOptions) -> Result<Self> {
        let config = transaction.config;
        let silver = &transaction.tables.target;
        let (metadata, mut migration) = plan_migration(config, silver, options)?;
        if !silver.exists() {
            migration.creates_table = true;
            migration.changes = evolve_schema(&mut Vec::new(), &config.columns, &[]);
        }
        let mut proposal = Self { migration, plan: None, backfill: None, recomputed_columns: Vec::new() };
        if proposal.migration.list_rejection_reasons().next().is_none() {
            proposal.plan_pipeline(transaction, metadata, options)?;
        }
        for change in &mut proposal.migration.changes {
            change.dependents = list_dependents(config, change);
        }
        Ok(proposal)
    }

    /// Plans the pipeline and the backfill for a silver that has `metadata`, and checks the consumers.
    fn plan_pipeline(
        &mut self,
        transaction: &Transaction<'_>,
        metadata: TableMetadata,
        options: &SchemaOptions,
    ) -> Result<()> {
        let Transaction { context, config, .. } = transaction;
        // The audit table is migrated after silver, so its columns are not checked here.
        let tables = PipelineTables { audit: None, ..transaction.tables.clone() };
        let plan = PipelinePlan::with_metadata(config, &tables, metadata, &[], Utc::now(), context)
            .map_err(|error| Error::new(error.kind, format!("after the change, {error}")));
        let Some(plan) = self.record_rejection(plan)? else { return Ok(()) };
        self.record_rejection(check_consumers(context, config, &plan.descriptor))?;
        self.recomputed_columns = list_recomputed_columns(config, &self.migration.changes, options);
        let backfill = plan_rewrite(transaction, &plan, &mut self.migration.changes, options);
        self.backfill = self.record_rejection(backfill)?.flatten();
        self.plan = Some(plan);
        Ok(())
    }

    /// Records an [`ErrorKind::Invalid`] error as a reason to reject the migration, and returns `None` for it.
    fn record_rejection<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if error.kind == ErrorKind::Invalid => {
                self.migration.rejection_reasons.push(error.message);
                Ok(None)
            }
            result => result.map(Some),
        }
    }
}

/// Returns silver's metadata after the migration, and the migration.
fn plan_migration(
    config: &PipelineFile,
    silver: &Table,
    options: &SchemaOptions,
) -> Result<(TableMetadata, Migration)> {
    let mut metadata = PipelinePlan::plan_silver_metadata(config, silver)?;
    let mut migration = Migration::default();
    let unmapped_changes = evolve_schema(&mut metadata.fields.clone(), &config.columns, &options.drops);
    if unmapped_changes.iter().any(SchemaChange::needs_column_mapping) {
        migration.enables_column_mapping = metadata.column_mapping == ColumnMapping::None;
        silver.plan_column_mapping(&mut metadata);
    }
    let mut fields = metadata.fields.clone();
    migration.changes = evolve_schema(&mut fields, &config.columns, &options.drops);
    check_dropped_columns(&metadata, &migration.changes, &options.drops)?;
    for change in &mut migration.changes {
        match change.kind {
            SchemaChangeKind::Rename => rename_partition_column(&mut metadata, change),
            SchemaChangeKind::Drop => reject_required_column_drop(config, &metadata, change),
            _ => {}
        }
    }
    for (key, value) in &config.silver.properties {
        let old_value = metadata.properties.insert(key.clone(), value.clone());
        if old_value.as_ref() != Some(value) {
            migration.changes.push(SchemaChange::new(SchemaChangeKind::Property, key, old_value, Some(value.clone())));
        }
    }
    let declared_names = config.index_column_names();
    let is_undeclared = |field: &&Field| declared_names.find(&field.name).is_none() && !is_lineage_column(&field.name);
    migration.undeclared = fields.iter().filter(is_undeclared).map(|field| field.name.clone()).collect();
    silver.plan_schema_update(&mut metadata, fields)?;
    Ok((metadata, migration))
}

/// Fails if one of `dropped_paths` is dropped neither by `changes` nor by an earlier revision.
fn check_dropped_columns(metadata: &TableMetadata, changes: &[SchemaChange], dropped_paths: &[String]) -> Result<()> {
    let revisions = metadata.list_revisions()?;
    for path in dropped_paths {
        let mut all_changes = revisions.iter().flat_map(|revision| &revision.changes).chain(changes);
        if !all_changes.any(|change| change.kind == SchemaChangeKind::Drop && is_same_name(&change.column, path)) {
            let suggestion = suggest_name(path, metadata.fields.iter().map(|field| field.name.as_str()));
            return Err(Error::invalid(format!("--drop: silver has no column `{path}`; {suggestion}")));
        }
    }
    Ok(())
}

fn rename_partition_column(metadata: &mut TableMetadata, rename: &SchemaChange) {
    let old_name = rename.from.as_ref().unwrap_or(&rename.column);
    if let Some(name) = metadata.partition_columns.iter_mut().find(|name| is_same_name(name, old_name)) {
        name.clone_from(&rename.column);
    }
}

/// Rejects `change` if it drops a partition column, or a part of a whole-row key.
fn reject_required_column_drop(config: &PipelineFile, metadata: &TableMetadata, change: &mut SchemaChange) {
    let name = &change.column;
    if metadata.partition_columns.iter().any(|partition_column| is_same_name(partition_column, name)) {
        change.rejection_reason = Some(format!("`{name}` partitions silver, so it can't be dropped"));
    } else if config.dedup.key == [WHOLE_ROW] {
        change.rejection_reason =
            Some(format!("`{name}` is part of the key, which is the whole row; name a key first"));
    }
}

/// Returns the indexes of the declared columns that `changes` add or that `--recompute` names.
fn list_recomputed_columns(config: &PipelineFile, changes: &[SchemaChange], options: &SchemaOptions) -> Vec<usize> {
    let is_recomputed = |&index: &usize| {
        let name = &config.columns[index].name;
        let is_added = changes.iter().any(|change| change.kind == SchemaChangeKind::Add && change.column == *name);
        is_added || options.recomputes.iter().any(|requested_name| is_same_name(requested_name, name))
    };
    (0..config.columns.len()).filter(is_recomputed).collect()
}

/// Fails if a query of `config.consumers` does not compile against a silver that has `descriptor`.
pub fn check_consumers(context: &JobContext, config: &PipelineFile, descriptor: &TableDescriptor) -> Result<()> {
    for (index, query) in config.consumers.iter().enumerate() {
        match check_query(context, config, descriptor, query) {
            Err(error) if error.kind == ErrorKind::Invalid => {
                let message = format!(
                    "this query doesn't fit the declared columns ({error}). Add the new column beside the old one, \
                     backfill it, switch the query to it, and only then drop the old one"
                );
                return Err(config.source_map.create_error(&format!("consumers[{index}]"), message));
            }
            result => result?,
        }
    }
    Ok(())
}

/// Returns a description of each part of the pipeline that refers to the column of `change`.
fn list_dependents(config: &PipelineFile, change: &SchemaChange) -> Vec<String> {
    let leaf_name = change.column.rsplit('.').next();
    let old_name = change.from.as_deref().filter(|_| change.kind == SchemaChangeKind::Rename);
    let names = Vec::from_iter([leaf_name, Some(&change.column), old_name].into_iter().flatten().map(normalize_name));
    let reads_column = |sql: &str| list_identifiers(sql).iter().any(|identifier| names.contains(identifier));

    let mut dependents = Vec::new();
    if config.dedup.key.iter().any(|name| is_same_name(name, &change.column)) {
        dependents.push("the key".to_owned());
    }
    for rule in config.rules.iter().filter(|rule| reads_column(&rule.check)) {
        dependents.push(format!("the rule {}", rule.name));
    }
    for column in config.columns.iter().filter(|column| column.expr.as_deref().is_some_and(reads_column)) {
        dependents.push(format!("the column {}", column.name));
    }
    for query in config.consumers.iter().filter(|query| reads_column(query)) {
        dependents.push(format!("the consumer `{}`", truncate(query.trim(), MAX_QUERY_EXCERPT_LENGTH)));
    }
    dependents
}

fn is_same_name(left: &str, right: &str) -> bool {
    normalize_name(left) == normalize_name(right)
}
