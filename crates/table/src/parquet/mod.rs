//! Reads and writes Parquet files: those of a source, and the data files of a table.

mod batch_sizing;
mod chunk_reader;
mod column_writers;
mod delete_reader;
mod encoding;
mod error;
mod file_reader;
mod file_writer;
mod footer_statistics;
mod memory_size;
mod partition_buffer;
mod read_ahead;
mod row_filter;
mod row_group_copy;
mod row_group_pruning;
mod schema_adapter;
mod string_dictionaries;
mod table_reader;
mod table_writer;
mod temporal;
mod variant_annotation;
mod write_options;

pub use file_reader::ParquetFile;
pub use file_writer::{FileWriteListener, create_parquet_writer};
pub use memory_size::estimate_batch_bytes;
pub use partition_buffer::SpillDirectory;
pub use row_filter::RowFilter;
pub use row_group_pruning::{RowGroupFilter, RowGroupStatistics};
pub use table_reader::{DataFileReader, ScanRange};
pub use table_writer::{ListenerFactory, TableWriter};
pub use write_options::WriteOptions;
