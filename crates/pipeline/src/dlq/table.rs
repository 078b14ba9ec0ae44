//! The DLQ's metadata and write options.

use cupel_common::dlq::{DLQ_PARTITION_COLUMNS, build_dlq_fields};
use cupel_common::{Error, Result};
use cupel_engine::stages::write::{SinkKind, WriteTarget};
use cupel_storage::display_url;
use cupel_table::parquet::WriteOptions;
use cupel_table::{Table, TableDescriptor, TableMetadata};
use url::Url;

use crate::state::{StateStore, TransactionId};
use crate::tables::{SecondaryTable, strip_field_metadata};

/// Returns the metadata that the DLQ needs for its next commit.
pub fn plan_dlq_metadata(table: &Table) -> Result<TableMetadata> {
    let expected_fields = build_dlq_fields();
    let partition_columns = DLQ_PARTITION_COLUMNS.map(str::to_owned);
    let Some(stored) = table.metadata() else { return Ok(table.plan_creation(&expected_fields, &partition_columns)) };
    let mut metadata = stored.clone();
    // A DLQ from before 0.3 lacks the last column.
    if stored.fields.len() + 1 == expected_fields.len() {
        table.plan_schema_update(
            &mut metadata,
            [&stored.fields[..], &expected_fields[stored.fields.len()..]].concat(),
        )?;
    }
    if strip_field_metadata(&metadata.fields) == expected_fields
        && metadata.partition_columns == partition_columns
        && !metadata.has_delta_column_mapping()
    {
        return Ok(metadata);
    }
    Err(Error::invalid(format!(
        "{} doesn't have the columns and partitions of a Cupel DLQ; set `dlq.path` to another directory",
        display_url(table.url())
    )))
}

pub fn check_dlq_editable(table: &Table) -> Result<()> {
    match table.find_delete_restriction() {
        Some(property) => Err(Error::invalid(format!(
            "{} has {property}, so the status of its dead letters can't be changed",
            display_url(table.url())
        ))),
        None => Ok(()),
    }
}

pub fn create_dlq_target(
    descriptor: TableDescriptor,
    output_directory: &Url,
    id: TransactionId,
) -> Result<WriteTarget> {
    let options = WriteOptions {
        high_cardinality_columns: descriptor.find_columns([
            "dlq_id",
            "raw_payload",
            "raw_bytes",
            "error_details",
            "source_offset",
        ])?,
        has_string_stats: false,
        ..WriteOptions::new(output_directory, id.0)
    };
    Ok(WriteTarget { descriptor, options, sink: SinkKind::DlqRecords })
}

/// Returns the target for the dead letters of the transaction `id`, which stay in its outbox until it has committed.
pub fn create_outbox_target(dlq: &Table, state: &StateStore, id: TransactionId) -> Result<WriteTarget> {
    let descriptor = TableDescriptor::new(dlq.url(), &plan_dlq_metadata(dlq)?)?;
    create_dlq_target(descriptor, &state.get_outbox_directory(id, SecondaryTable::Dlq), id)
}
