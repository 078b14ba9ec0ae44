//! Extracts a table's keys, and locates and writes its key index.
//!
//! A data file has one index file, at `_cupel/index/<hash of the key definition>/<hash of the data file's path>`, until
//! that is merged into a segment.

use std::slice;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int16Array, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, Int16Type, Int64Type};
use cupel_common::Result;
use cupel_common::arrival::fill_missing_orders;
use cupel_common::dictionary::decode_dictionaries;
use cupel_decode::decoder::sort_rescued_fields;
use cupel_dedup::changes::DELETE_FLAG;
use cupel_dedup::index::IndexWriter;
use cupel_dedup::{Keys, Versions};
use cupel_storage::{ObjectWriter, Storage, join_url};
use cupel_table::parquet::{DataFileReader, FileWriteListener};
use cupel_table::{DataFile, TableDescriptor, is_own_file};
use serde::{Deserialize, Serialize};
use serde_json::json;
use url::Url;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::segment_store::SegmentStore;
use crate::staging::BatchKeys;
use crate::value_versions::encode_stored_versions;

/// Holds the copies of keys, under the names of the data files' indexes.
pub const KEY_COPY_DIRECTORY: &str = "keys";

/// Defines how keys and versions are extracted from a record batch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeyColumns {
    /// The indexes of the key's columns.
    pub indexes: Vec<usize>,
    pub version: VersionColumns,
    /// Whether strings are compared without leading and trailing whitespace.
    pub trims_strings: bool,
    /// Whether the key's last column is `_rescued_data`, which is compared regardless of the order of its fields.
    pub ends_with_rescued_data: bool,
    pub hash_mask: u64,
}

/// The indexes of the columns that order the rows of one key, from the most significant to the least.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct VersionColumns {
    pub latest_by: Option<usize>,
    /// The nanoseconds of a timestamp `latest_by`. They are 0 if this column is absent.
    pub latest_by_nanos: Option<usize>,
    /// The further columns of `dedup.latest_by`.
    pub tie_breakers: Vec<usize>,
    /// Whether a delete sorts after the rows that are equal in the columns above.
    pub sorts_deletes_last: bool,
    pub arrival_order: Option<usize>,
    /// The fallback for a null `arrival_order`, which otherwise sorts first.
    pub ingested_at: Option<usize>,
    /// See [`cupel_dedup::changes`]. Only staged rows have them.
    pub change_flags: Option<usize>,
    /// `_value_versions`. Only stored rows have it, and they then have no `arrival_order`.
    pub value_versions: Option<usize>,
    /// By column ordinal, the physical names that `value_versions` uses.
    pub fillable_names: Vec<String>,
}

impl VersionColumns {
    fn list_indexes_mut(&mut self) -> impl Iterator<Item = &mut usize> {
        let Self { latest_by, latest_by_nanos, tie_breakers, arrival_order, ingested_at, change_flags, .. } = self;
        let single_columns = [latest_by, latest_by_nanos, arrival_order, ingested_at, change_flags];
        single_columns.into_iter().flatten().chain(tie_breakers).chain(&mut self.value_versions)
    }

    /// Returns the part of the version that `dedup.latest_by` defines.
    pub(crate) fn select_event_columns(&self, batch: &RecordBatch) -> Vec<ArrayRef> {
        let [latest_by, nanos] = [self.latest_by, self.latest_by_nanos].map(|index| Some(batch.column(index?)));
        let mut columns = Vec::from_iter(latest_by.cloned());
        if latest_by.is_some_and(|values| matches!(values.data_type(), DataType::Timestamp(..))) {
            columns.push(Arc::new(fill_missing_nanos(nanos, batch.num_rows())));
        }
        columns.extend(self.tie_breakers.iter().map(|&index| batch.column(index).clone()));
        columns
    }

    pub(crate) fn compute_versions(&self, batch: &RecordBatch) -> Result<Versions> {
        let [arrival_order, ingested_at, change_flags] =
            [self.arrival_order, self.ingested_at, self.change_flags].map(|index| Some(batch.column(index?)));
        let mut columns = self.select_event_columns(batch);
        if let Some(index) = self.value_versions {
            return encode_stored_versions(&columns, batch.column(index), &self.fillable_names);
        }
        if let Some(flags) = change_flags.filter(|_| self.sorts_deletes_last) {
            columns.push(Arc::new(BooleanArray::from(find_deletes(flags))));
        }
        if arrival_order.is_some() {
            columns.push(fill_missing_orders(arrival_order, ingested_at, batch.num_rows()));
        }
        columns.extend(change_flags.cloned());
        Versions::new(&columns)
    }
}

pub(crate) fn find_deletes(change_flags: &ArrayRef) -> BooleanBuffer {
    change_flags.as_primitive::<Int64Type>().values().iter().map(|&flags| flags as u64 & DELETE_FLAG != 0).collect()
}

/// Returns `nanos` with 0 in place of each null, or `row_count` zeros if the column is absent.
fn fill_missing_nanos(nanos: Option<&ArrayRef>, row_count: usize) -> Int16Array {
    match nanos.filter(|nanos| nanos.null_count() < nanos.len()) {
        Some(nanos) => nanos.as_primitive::<Int16Type>().iter().map(Option::unwrap_or_default).collect(),
        None => Int16Array::from_value(0, row_count),
    }
}

impl KeyColumns {
    /// Returns the indexes of the key's columns, followed by those of the version's columns.
    pub fn list_indexes(&self) -> Vec<usize> {
        self.indexes.iter().copied().chain(self.version.clone().list_indexes_mut().map(|index| *index)).collect()
    }

    /// Returns the same key for batches that are projected to [`Self::list_indexes`].
    pub fn project(&self) -> Self {
        let mut version = self.version.clone();
        for (index, projected_index) in version.list_indexes_mut().zip(self.indexes.len()..) {
            *index = projected_index;
        }
        Self { indexes: (0..self.indexes.len()).collect(), version, ..*self }
    }

    pub(crate) fn encode_keys(&self, batch: &RecordBatch) -> Keys {
        let mut columns = Vec::from_iter(self.indexes.iter().map(|&index| batch.column(index).clone()));
        if self.ends_with_rescued_data
            && let Some(rescued_data) = columns.last_mut()
        {
            *rescued_data = sort_rescued_fields(rescued_data);
        }
        Keys::new(&columns, self.trims_strings)
    }

    pub fn extract_keys(&self, batch: &RecordBatch) -> Result<BatchKeys> {
        let keys = self.encode_keys(batch);
        let hashes = keys.compute_hashes(self.hash_mask);
        Ok(BatchKeys { keys, hashes, versions: self.version.compute_versions(batch)? })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableKey {
    pub descriptor: TableDescriptor,
    /// Its indexes refer to the fields of `descriptor`.
    pub columns: KeyColumns,
}

pub fn get_index_root(state_directory: &Url) -> Url {
    join_url(state_directory, "index")
}

impl TableKey {
    /// Returns every setting that affects the hashes of a file's keys. Columns are identified by their physical names,
    /// which a rename does not change. Existing indexes are found by a hash of this text, so its format is fixed.
    fn format_definition(&self) -> String {
        let describe_column = |&index: &usize| {
            let field = &self.descriptor.fields[index];
            (field.physical_name(), self.descriptor.get_matching_id(field), field.ty.to_string())
        };
        let key_columns = Vec::from_iter(self.columns.indexes.iter().map(describe_column));
        let mut definition = json!([key_columns, self.columns.trims_strings, self.columns.hash_mask]).to_string();
        if self.columns.ends_with_rescued_data {
            definition.push_str(" in name order");
        }
        definition
    }

    pub fn get_index_directory(&self) -> Url {
        let definition_hash = xxh3_64(self.format_definition().as_bytes());
        join_url(&get_index_root(&self.descriptor.get_state_directory()), &format!("{definition_hash:016x}"))
    }

    pub fn get_index_name(data_file_path: &str) -> String {
        format!("{:032x}", xxh3_128(data_file_path.as_bytes()))
    }

    pub fn get_index_url(&self, file: &DataFile) -> Url {
        join_url(&self.get_index_directory(), &Self::get_index_name(&file.path))
    }

    /// Returns the identity that the header of an index must contain for the index to be valid for `file`.
    pub fn compute_index_identity(&self, file: &DataFile) -> u128 {
        self.compute_index_identities(slice::from_ref(file))[0]
    }

    pub fn compute_index_identities(&self, files: &[DataFile]) -> Vec<u128> {
        let definition = self.format_definition();
        let compute_identity = |file: &DataFile| {
            // Another writer may reuse a file name, so the size and modification time of its files are included. Release
            // 0.2.0 hashed legacy-calendar values without rebasing them, so "rebased" keeps its indexes from matching.
            let fingerprint = (!is_own_file(&file.path)).then_some((file.size, file.modification_time, "rebased"));
            let identity = (&definition, &self.descriptor.table_id, &file.path, &file.partition_values, fingerprint);
            xxh3_128(&serde_json::to_vec(&identity).expect("strings and numbers can be serialized"))
        };
        files.iter().map(compute_identity).collect()
    }

    pub fn get_segment_store(&self) -> SegmentStore {
        SegmentStore { directory: self.get_index_directory() }
    }

    pub fn get_key_copy_url(&self, file: &DataFile) -> Url {
        join_url(&self.get_index_directory(), &format!("{KEY_COPY_DIRECTORY}/{}", Self::get_index_name(&file.path)))
    }

    pub fn create_index_writer(&self, storage: &Storage, file: &DataFile) -> Result<IndexWriter<ObjectWriter>> {
        IndexWriter::new(storage.create(&self.get_index_url(file))?, self.compute_index_identity(file))
    }

    /// Returns a listener that writes the index of `file` while that file is written.
    pub fn create_index_listener(&self, storage: &Storage, file: &DataFile) -> Result<Box<dyn FileWriteListener>> {
        let writer = self.create_index_writer(storage, file)?;
        Ok(Box::new(IndexListener {
            key_indexes: self.columns.indexes.clone(),
            columns: self.columns.project(),
            writer,
        }))
    }
}

struct IndexListener {
    key_indexes: Vec<usize>,
    /// Refers to batches that are projected to `key_indexes`.
    columns: KeyColumns,
    writer: IndexWriter<ObjectWriter>,
}

impl IndexListener {
    /// `key_batch` has the columns at `key_indexes`.
    fn push_keys(&mut self, key_batch: &RecordBatch) -> Result<()> {
        self.writer.push(&self.columns.encode_keys(key_batch).compute_hashes(self.columns.hash_mask))
    }
}

impl FileWriteListener for IndexListener {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.push_keys(&decode_dictionaries(&batch.project(&self.key_indexes)?)?)
    }

    fn copy_file(&mut self, storage: &Storage, descriptor: &TableDescriptor, file: &DataFile) -> Result<()> {
        let reader = DataFileReader::new(storage, descriptor, self.key_indexes.clone());
        reader.read_rows(file, None, |key_batch| self.push_keys(&key_batch))
    }

    fn finish(self: Box<Self>, _: &mut DataFile) -> Result<()> {
        self.writer.finish()?.finish()?;
        Ok(())
    }
}
