//! The options for writing a table's data files.

use cupel_common::Result;
use cupel_storage::Storage;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::data_file::DataFile;
use crate::descriptor::TableDescriptor;

const DEFAULT_TARGET_FILE_SIZE: u64 = 256 << 20;

/// Each column is an index into the table's fields.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WriteOptions {
    /// The table's directory, or a staging directory from which the files are copied there.
    pub output_directory: Url,
    /// Is part of each file's name, so that the files of a failed transaction can be found.
    pub transaction_id: i64,
    pub target_file_size: u64,
    pub key_columns: Vec<usize>,
    pub bloom_columns: Vec<usize>,
    /// The columns that the rows are ordered by. Like the key columns, they always get statistics.
    pub clustering_columns: Vec<usize>,
    /// These get neither a dictionary nor statistics.
    pub high_cardinality_columns: Vec<usize>,
    /// Whether string columns outside the key may have statistics.
    pub has_string_stats: bool,
    /// The initial argument of `TableWriter::set_source_file`, for a task that gets a stored file's rows by shuffle.
    pub source_file: Option<DataFile>,
}

impl WriteOptions {
    pub fn new(output_directory: &Url, transaction_id: i64) -> Self {
        Self {
            output_directory: output_directory.clone(),
            transaction_id,
            target_file_size: DEFAULT_TARGET_FILE_SIZE,
            key_columns: Vec::new(),
            bloom_columns: Vec::new(),
            clustering_columns: Vec::new(),
            high_cardinality_columns: Vec::new(),
            has_string_stats: true,
            source_file: None,
        }
    }

    /// Makes `files`, which were written with these options, durable.
    pub fn sync_files<'a>(&self, storage: &Storage, files: impl IntoIterator<Item = &'a DataFile>) -> Result<()> {
        let urls = files.into_iter().map(|file| file.resolve_url(&self.output_directory));
        storage.sync(&urls.collect::<Result<Vec<_>>>()?)
    }

    /// A table's own property takes precedence. `silver.target_file_size` sets that property too.
    pub fn get_target_file_size(&self, descriptor: &TableDescriptor) -> u64 {
        descriptor.write_properties.target_file_size.unwrap_or(self.target_file_size)
    }
}
