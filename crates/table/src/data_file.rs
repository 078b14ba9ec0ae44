//! One Parquet file of a table.

use std::collections::{BTreeMap, HashSet};

use cupel_common::partitioning::Transform;
use cupel_common::resources::ResourceLimits;
use cupel_common::schema::{Field, Type};
use cupel_common::{Error, Result};
use cupel_storage::add_trailing_slash;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::calendar::widen_for_rebase;
use crate::descriptor::TableDescriptor;
use crate::row_lineage::RowLineage;
use crate::statistics::{ColumnStatistics, FileStatistics, StatValue};
use crate::transform::format_partition_key;

/// Starts the name of each data file that Cupel writes. The transaction id follows, in hexadecimal.
pub const OWN_FILE_PREFIX: &str = "cupel-";
/// The subdirectory of an Iceberg table that gets its new data files.
pub const ICEBERG_DATA_DIRECTORY: &str = "data";
/// What opening a file counts for when tasks are sized.
pub const OPEN_COST_BYTES: u64 = 32 << 10;
const MAX_TASK_BYTES: u64 = 256 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DataFile {
    /// A URL, or a URL-encoded path relative to the table.
    pub path: String,
    /// By physical column name, serialized as in a Hive directory name but not escaped. For an Iceberg table, the
    /// keys name a transform and a field id, and the values are the text of a `Literal`.
    pub partition_values: BTreeMap<String, Option<String>>,
    pub size: u64,
    /// In milliseconds since 1970. Iceberg stores no time, so there it is the data sequence number, which also
    /// orders files by age.
    pub modification_time: i64,
    pub statistics: FileStatistics,
    pub tags: BTreeMap<String, Option<String>>,
    pub deleted_rows: Option<DeletedRows>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub row_lineage: Option<RowLineage>,
}

/// Rows that a data file still holds, but that are no longer in the table.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DeletedRows {
    /// `None` if only reading the delete files would tell.
    pub count: Option<u64>,
    /// Tells the table's format where the row numbers are stored.
    pub reference: String,
}

impl DataFile {
    /// Returns the file's URL if the table is in `directory`.
    pub fn resolve_url(&self, directory: &Url) -> Result<Url> {
        let url = add_trailing_slash(directory).join(&self.path);
        url.map_err(|error| Error::failed(format!("the data file path `{}` is invalid: {error}", self.path)))
    }

    /// Equal for two entries that stand for the same rows.
    pub fn identity(&self) -> (String, Option<DeletedRows>) {
        (self.path.clone(), self.deleted_rows.clone())
    }

    /// Like [`Self::without_statistics`], but keeps the row count.
    pub fn without_column_statistics(&self) -> Self {
        let statistics = FileStatistics { row_count: self.row_count(), ..FileStatistics::default() };
        Self { statistics, ..self.without_statistics() }
    }

    /// Returns only what a task needs to read the file.
    pub fn without_statistics(&self) -> Self {
        Self {
            path: self.path.clone(),
            partition_values: self.partition_values.clone(),
            deleted_rows: self.deleted_rows.clone(),
            statistics: FileStatistics::default(),
            tags: BTreeMap::new(),
            ..*self
        }
    }

    /// Includes deleted rows.
    pub fn row_count(&self) -> Option<u64> {
        self.statistics.row_count
    }

    pub fn live_row_count(&self) -> Option<u64> {
        self.row_count()?.checked_sub(self.deleted_rows.as_ref().map_or(Some(0), |rows| rows.count)?)
    }

    /// Returns the value that every row has in `field`, if this file of an Iceberg table is partitioned by it.
    pub(crate) fn get_identity_value(&self, field: &Field) -> Option<&Option<String>> {
        self.partition_values.get(&format_partition_key(Transform::Identity, field.id?))
    }

    /// Returns the serialized value of the partition column `field`. An empty string is null.
    pub fn get_partition_text(&self, field: &Field) -> Option<&str> {
        self.partition_values.get(field.physical_name())?.as_deref().filter(|text| !text.is_empty())
    }

    pub fn get_column_statistics(&self, descriptor: &TableDescriptor, column: usize) -> ColumnStatistics {
        let field = &descriptor.fields[column];
        if descriptor.partition_by.contains(&column) {
            let text = self.get_partition_text(field);
            let value = text.and_then(|text| StatValue::parse(text, &field.ty));
            return ColumnStatistics { range: value.clone().zip(value), null_count: text.map(|_| 0) };
        }
        let mut statistics = self.statistics.get_column(field);
        if statistics.range.is_none()
            && let Some(Some(text)) = self.get_identity_value(field)
        {
            let value = StatValue::parse(text, if field.ty.is_temporal() { &Type::BigInt } else { &field.ty });
            return ColumnStatistics { range: value.clone().zip(value), null_count: Some(0) };
        }
        // An engine that took the statistics from a legacy-calendar file's footer may not have rebased them.
        if let Some((StatValue::Number(min), StatValue::Number(max))) = &mut statistics.range
            && !is_own_file(&self.path)
        {
            (*min, *max) = widen_for_rebase(&field.ty, *min, *max);
        }
        statistics
    }
}

/// Returns those of `files` whose identity is not among `others`.
pub fn subtract_files(files: &[DataFile], others: &[DataFile]) -> Vec<DataFile> {
    let identities: HashSet<_> = others.iter().map(DataFile::identity).collect();
    files.iter().filter(|file| !identities.contains(&file.identity())).cloned().collect()
}

pub fn sum_file_sizes(files: &[DataFile]) -> u64 {
    files.iter().map(|file| file.size).sum()
}

/// Returns what reading `file` counts for, in bytes, when tasks are sized.
pub fn estimate_read_cost(file: &DataFile) -> u64 {
    file.size + OPEN_COST_BYTES
}

/// Divides `files` into consecutive groups, one for each task.
pub fn group_files<'a>(limits: &ResourceLimits, files: &'a [DataFile]) -> Vec<&'a [DataFile]> {
    let costs = Vec::from_iter(files.iter().map(estimate_read_cost));
    limits.bin_pack(&costs, MAX_TASK_BYTES).into_iter().map(|indexes| &files[indexes]).collect()
}

/// Returns the [`DataFile::path`] of a file that Cupel wrote under `name`, which is escaped but for its `%` signs.
pub fn encode_file_path(name: &str) -> String {
    name.replace('%', "%25")
}

/// Returns the id of the transaction that wrote the file at `path`, if Cupel wrote it.
pub fn parse_transaction_id(path: &str) -> Option<i64> {
    let name = path.rsplit('/').next()?.strip_prefix(OWN_FILE_PREFIX)?;
    i64::from_str_radix(name.split_once('-')?.0, 16).ok()
}

/// Cupel never uses a file name twice, so the path of its own file identifies the content.
pub fn is_own_file(path: &str) -> bool {
    parse_transaction_id(path).is_some()
}
