//! Decodes the rows of a source table. If Cupel wrote the table, the values in `_rescued_data` are restored to the
//! records that they came from.

use std::borrow::Cow;
use std::collections::BTreeMap;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::compute::{filter_record_batch, interleave, is_null};
use base64::prelude::{BASE64_STANDARD, Engine};
use cupel_common::Result;
use cupel_common::arrival::fill_missing_orders;
use cupel_common::schema::{
    ARRIVAL_ORDER, INGESTED_AT, PIPELINE_RUN_ID, RESCUED_DATA, build_landing_fields, is_lineage_column,
};
use cupel_common::text::push_json_string;
use serde_json::Value;
use serde_json::value::RawValue;

use super::decoded_batch::{DecodeError, DecodeErrorKind, DecodedBatch, TruncatedTimestamp};
use super::landing::CorruptRecord;
use super::raw_records::RawRecords;
use super::record_decoder::Decoder;
use super::render::RenderStyle;

/// Presents the rows of a table as the records that they were landed from.
pub struct TableRows<'a> {
    /// The rows without the metadata columns that Cupel added.
    batch: RecordBatch,
    rescued: Option<StringArray>,
    /// Present if `cupel land` wrote the table.
    arrival_orders: Option<ArrayRef>,
    first_row: u64,
    data_file: &'a str,
    render_style: RenderStyle,
    are_deletes: bool,
}

impl TableRows<'_> {
    /// Makes the rows changes to the table. A stored arrival order would not tell a row from its own delete.
    pub fn mark_as_changes(&mut self, are_deletes: bool) {
        self.are_deletes = are_deletes;
        self.arrival_orders = None;
    }

    fn get_rescued_json(&self, row: usize) -> Option<&str> {
        self.rescued.as_ref().filter(|rescued| rescued.is_valid(row)).map(|rescued| rescued.value(row))
    }
}

impl RawRecords for TableRows<'_> {
    fn offset(&self, row: usize) -> u64 {
        self.first_row + row as u64
    }

    fn is_delete(&self, _: usize) -> bool {
        self.are_deletes
    }

    fn origin(&self) -> &str {
        self.data_file
    }

    fn source_bytes(&self, row: usize) -> Option<Vec<u8>> {
        BASE64_STANDARD.decode(CorruptRecord::parse(self.get_rescued_json(row)?)?.base64_bytes?).ok()
    }

    fn arrival_orders(&self) -> Option<ArrayRef> {
        self.arrival_orders.clone()
    }

    /// Nulls are omitted, so that a row's payload does not change when its table gains columns.
    fn bytes(&self, row: usize) -> Cow<'_, [u8]> {
        let rescued = self.get_rescued_json(row);
        if let Some(record) = rescued.and_then(CorruptRecord::parse) {
            return record.text.into_bytes().into();
        }
        let rescued_fields = rescued.and_then(|json| serde_json::from_str::<BTreeMap<String, &RawValue>>(json).ok());
        // The object starts with the rescued fields, and is left open for the columns.
        let mut json = match (rescued, &rescued_fields) {
            (Some(object), Some(_)) => {
                let object = object.trim_end();
                object[..object.len() - "}".len()].trim_end().as_bytes().to_vec()
            }
            (Some(text), None) => format!("{{\"{RESCUED_DATA}\":{}", Value::from(text)).into_bytes(),
            (None, _) => b"{".to_vec(),
        };
        for (field, column) in self.batch.schema_ref().fields().iter().zip(self.batch.columns()) {
            // If a nested value or a timestamp was rescued, its column holds only a part of it.
            let may_be_partial = field.data_type().is_nested() || field.data_type().is_temporal();
            let is_partial =
                may_be_partial && rescued_fields.as_ref().is_some_and(|fields| fields.contains_key(field.name()));
            if column.is_valid(row) && !is_partial {
                if !json.ends_with(b"{") {
                    json.push(b',');
                }
                push_json_string(&mut json, field.name());
                json.push(b':');
                self.render_style.write_value(column, row, &mut json);
            }
        }
        json.push(b'}');
        json.into()
    }
}

impl Decoder {
    /// Decodes `batch`, which starts at the row number `first_row` of `data_file`. Also returns its raw records.
    pub fn read_table<'a>(
        &mut self,
        batch: &RecordBatch,
        first_row: u64,
        data_file: &'a str,
    ) -> Result<(DecodedBatch, TableRows<'a>)> {
        let rescued = batch.column_by_name(RESCUED_DATA).and_then(|column| column.as_string_opt::<i32>()).cloned();
        let is_landed = rescued.is_some();
        self.render_style = if is_landed { RenderStyle::Landed } else { RenderStyle::Full };
        let rows = TableRows {
            batch: self.drop_metadata_columns(batch, is_landed)?,
            rescued,
            arrival_orders: read_arrival_orders(batch),
            first_row,
            data_file,
            render_style: self.render_style,
            are_deletes: false,
        };
        let decoded = match &rows.rescued {
            Some(rescued) if rescued.null_count() < rescued.len() => self.read_with_rescued_data(&rows, rescued)?,
            _ => self.read_typed(&rows.batch)?,
        };
        Ok((decoded, rows))
    }

    /// Removes the columns that Cupel added to a landed table, unless the pipeline declares them.
    fn drop_metadata_columns(&self, batch: &RecordBatch, is_landed: bool) -> Result<RecordBatch> {
        let metadata_fields = build_landing_fields();
        let is_kept = |&index: &usize| {
            let name = batch.schema_ref().field(index).name();
            let is_metadata =
                is_landed && (is_lineage_column(name) || metadata_fields.iter().any(|field| field.name == *name));
            !is_metadata || self.resolver.is_declared(name)
        };
        Ok(batch.project(&Vec::from_iter((0..batch.num_columns()).filter(is_kept)))?)
    }

    /// Decodes the rows with rescued data as JSON records, and the others on the faster typed path.
    fn read_with_rescued_data(&mut self, rows: &TableRows<'_>, rescued: &StringArray) -> Result<DecodedBatch> {
        let typed_batch = self.read_typed(&filter_record_batch(&rows.batch, &is_null(rescued)?)?)?;
        let mut row_indexes = [Vec::new(), Vec::new()];
        let mut interleave_indexes = Vec::with_capacity(rescued.len());
        for (row, json) in rescued.iter().enumerate() {
            let batch_index = usize::from(json.is_some());
            interleave_indexes.push((batch_index, row_indexes[batch_index].len()));
            row_indexes[batch_index].push(row);
            let Some(json) = json else { continue };
            match CorruptRecord::parse(json) {
                Some(record) if !matches!(record.kind, DecodeErrorKind::Cast(_)) => {
                    self.push_unreadable(record.kind, record.detail)
                }
                _ => self.push_json(&rows.bytes(row)),
            }
        }
        interleave_batches([typed_batch, self.finish()], &row_indexes, &interleave_indexes)
    }
}

fn read_arrival_orders(batch: &RecordBatch) -> Option<ArrayRef> {
    batch.column_by_name(PIPELINE_RUN_ID)?;
    Some(fill_missing_orders(batch.column_by_name(ARRIVAL_ORDER), batch.column_by_name(INGESTED_AT), batch.num_rows()))
}

/// Merges two batches. `row_indexes` maps each batch's rows to output rows, and `interleave_indexes` is its inverse.
fn interleave_batches(
    batches: [DecodedBatch; 2],
    row_indexes: &[Vec<usize>; 2],
    interleave_indexes: &[(usize, usize)],
) -> Result<DecodedBatch> {
    let [left, right] = &batches;
    let interleave_arrays = |(left, right): (&ArrayRef, &ArrayRef)| interleave(&[left, right], interleave_indexes);
    let mut output = DecodedBatch {
        columns: left.columns.iter().zip(&right.columns).map(interleave_arrays).collect::<Result<_, _>>()?,
        rescued: interleave_arrays((&left.rescued, &right.rescued))?,
        errors: Vec::new(),
        truncated_timestamps: Vec::new(),
        raw_values: Vec::new(),
    };
    for (batch, output_rows) in batches.into_iter().zip(row_indexes) {
        for error in batch.errors {
            output.errors.push(DecodeError { row: output_rows[error.row], ..error });
        }
        for timestamp in batch.truncated_timestamps {
            output.truncated_timestamps.push(TruncatedTimestamp { row: output_rows[timestamp.row], ..timestamp });
        }
    }
    Ok(output)
}
