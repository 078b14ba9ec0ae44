//! Tables of Parquet files, behind the traits [`Catalog`] and [`TableSnapshot`].
//!
//! The types at the top level are independent of the table format. [`delta`] and `iceberg` implement the traits,
//! `formats` selects the implementation, and [`parquet`] reads and writes the data files of every format.

mod calendar;
mod catalog;
mod change_feed;
mod commit;
mod constraint;
mod data_file;
mod delete_file;
mod delete_writer;
pub mod delta;
mod descriptor;
mod formats;
mod iceberg;
mod identity;
mod length_limits;
mod literal;
mod metadata;
pub mod parquet;
mod partition;
mod row_lineage;
mod snapshot;
mod statistics;
mod transform;
mod write_properties;

pub use catalog::{CachingCatalog, Catalog};
pub use commit::{
    CHANGE_DATA_DIRECTORY, ChangedFile, CommitOutcome, CommitSummary, EncodedAppend, RowRetraction, TableChanges,
    TableCommit,
};
pub use constraint::Constraint;
pub use data_file::{
    DataFile, DeletedRows, OPEN_COST_BYTES, encode_file_path, estimate_read_cost, group_files, is_own_file,
    parse_transaction_id, subtract_files, sum_file_sizes,
};
pub use delete_file::DeleteWriter;
pub use descriptor::{STATE_DIRECTORY_NAME, TableDescriptor};
pub use formats::{CatalogRegistry, PathCatalog, set_creation_format};
pub use identity::{IdentityColumn, IdentityRange};
pub use length_limits::LengthLimits;
pub use literal::format_write_default;
pub use metadata::{ColumnMapping, TableFormat, TableMetadata};
pub use snapshot::{MIN_RETENTION_MILLIS, Table, TableSnapshot, TableVersion};
pub use statistics::{ColumnStatistics, FileStatistics, StatValue};
