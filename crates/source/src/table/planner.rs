//! Finds the data files of a source table that a batch has to read.

use std::collections::BTreeMap;
use std::sync::Arc;

use chrono::NaiveDate;
use cupel_common::config::{SourceFormat, resolve_url};
use cupel_common::{Error, ErrorKind, Result};
use cupel_storage::display_url;
use cupel_table::{ChangedFile, Table, TableChanges, TableVersion, subtract_files};

use super::batch::{PARTIAL_READ_KEY, PartialRead, TableBatch, VERSIONS_KEY, list_files_in_order};
use crate::checkpoint::SourceCheckpoint;
use crate::source::{MicroBatch, ReadOptions, Source, SourceContext};

pub struct TableSource<'a> {
    context: SourceContext<'a>,
}

impl<'a> TableSource<'a> {
    pub fn new(context: SourceContext<'a>) -> Self {
        Self { context }
    }

    fn load_table(&self, date: NaiveDate) -> Result<Table> {
        let config = self.context.config;
        let url = resolve_url(&config.base_url, &config.source.format_path(date))?;
        let table = self.context.catalog.load_table(self.context.storage, config, &url)?;
        if !table.exists() {
            let url = display_url(&url);
            let kind = if config.source.format == SourceFormat::Iceberg { "an Iceberg" } else { "a Delta" };
            return Err(Error::failed(format!("the source {url} is not {kind} table; check `source.path`")));
        }
        Ok(table)
    }

    /// Returns the changes after `last_version`, or `None` if the whole table has to be read.
    fn list_changes(&self, table: &Table, last_version: Option<TableVersion>) -> Result<Option<TableChanges>> {
        let Some(version) = last_version else { return Ok(None) };
        if self.context.config.source.apply_deletes {
            return compare_snapshots(table, version).map(Some);
        }
        let changes = table.list_changes_since(version)?;
        if changes.is_none() {
            let message = format!("the source's history since version {version} is gone, so all of it is read");
            self.context.warnings.warn(message);
        }
        Ok(changes)
    }
}

impl Source for TableSource<'_> {
    fn plan_batch(&self, checkpoint: &SourceCheckpoint, options: &ReadOptions<'_>) -> Result<Box<dyn MicroBatch + '_>> {
        let latest = self.load_table(options.date)?;
        let table_id = latest.require_descriptor()?.table_id;
        let versions: BTreeMap<String, TableVersion> = checkpoint.get(VERSIONS_KEY)?;
        let restarts = options.reprocess && options.backlog.is_none();
        let partial_read = checkpoint.get::<Option<PartialRead>>(PARTIAL_READ_KEY)?;
        let partial_read = partial_read.filter(|read| read.table_id == table_id && !restarts);
        // A partly read range of commits is finished first, so that its files keep their indexes.
        let final_version = options.backlog.and_then(|backlog| backlog.get(&table_id).copied()).or(latest.version());
        let end_version = partial_read.as_ref().map(|read| read.end_version).or(final_version);
        let table = match end_version {
            Some(version) if end_version < latest.version() => latest.load_version(version).unwrap_or(latest),
            _ => latest,
        };
        let last_version = match &partial_read {
            Some(read) => read.start_version,
            None => versions.get(&table_id).copied().filter(|_| !restarts),
        };
        let changes = match self.list_changes(&table, last_version)? {
            Some(changes) => changes,
            None => {
                let files = list_files_in_order(&table)?.into_iter().map(ChangedFile::from).collect();
                TableChanges { files, repeats_rows: !versions.is_empty(), ..TableChanges::default() }
            }
        };

        let range = PartialRead::new(table_id.clone(), last_version, &table, &changes);
        let read_count =
            partial_read.filter(|read| read.paths_hash == range.paths_hash).map_or(0, |read| read.file_count);
        let reads_deletes = self.context.config.source.apply_deletes;
        let mut batch =
            TableBatch::new(table, changes, PartialRead { file_count: read_count, ..range }, options, reads_deletes)?;
        batch.properties.is_first_read = versions.is_empty() && read_count == 0;
        if let Some(version) = final_version.filter(|&version| !batch.reaches_version(version)) {
            batch.properties.backlog.insert(table_id, version);
        }
        Ok(Box::new(batch))
    }
}

/// Returns the files that `table` has lost since `version`, followed by those that it has gained. A row that has only
/// moved is in both, and its later copy wins.
fn compare_snapshots(table: &Table, version: TableVersion) -> Result<TableChanges> {
    let earlier = table.load_version(version).map_err(|error| match error.kind {
        ErrorKind::Transient | ErrorKind::Cancelled => error,
        _ => Error::new(ErrorKind::InputLost, format!(
            "the source's version {version} is gone, so its deletes since are unknown; to go on without them, run with --reprocess"
        )),
    })?;
    let (old_files, new_files) = (earlier.list_files()?, table.list_files()?);
    let former_descriptor = Some(Arc::new(earlier.require_descriptor()?));
    let to_removed = |file| ChangedFile { file, former_descriptor: former_descriptor.clone(), is_removed: true };
    let mut files = Vec::from_iter(subtract_files(&old_files, &new_files).into_iter().map(to_removed));
    let repeats_rows = !files.is_empty();
    let mut added_files = subtract_files(&new_files, &old_files);
    added_files
        .sort_by(|left, right| (left.modification_time, &left.path).cmp(&(right.modification_time, &right.path)));
    files.extend(added_files.into_iter().map(ChangedFile::from));
    Ok(TableChanges { files, repeats_rows, ..TableChanges::default() })
}
