//! Decodes Arrow data, such as the batches of a Parquet source or the results of an expression.
//!
//! A column whose values need no parsing is converted as a whole array. The others are rendered as JSON and decoded
//! like a text record, so that one set of rules governs field resolution and casts.

use std::borrow::Cow;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::row::{RowConverter, SortField};
use cupel_common::batch_size::split_batch;
use cupel_common::{Error, Result};
use jiter::Jiter;
use xxhash_rust::xxh3::xxh3_64;

use super::array_conversion::convert_array;
use super::cast_context::Rounding;
use super::decoded_batch::{DecodeError, DecodedBatch, TruncatedTimestamp};
use super::raw_records::RawRecords;
use super::record_decoder::Decoder;
use super::render::{render_row, render_value};
use super::value_span::{ValueKind, ValueSpan};

/// Presents the rows of a batch as raw JSON records.
pub struct TypedRows<'a> {
    pub batch: &'a RecordBatch,
    /// The row number of the batch's first row in its input.
    pub first_row: u64,
}

impl RawRecords for TypedRows<'_> {
    fn offset(&self, row: usize) -> u64 {
        self.first_row + row as u64
    }

    fn bytes(&self, row: usize) -> Cow<'_, [u8]> {
        let mut json = Vec::new();
        render_row(self.batch.schema_ref().fields(), self.batch.columns(), row, &mut json);
        json.into()
    }

    /// Hashes Arrow's row format, because rendering each row as JSON would take as long as landing it. If Arrow
    /// changes that format, a file that was rewritten with the same rows is landed again.
    fn hashes(&self, _row_count: usize) -> Result<Vec<u64>> {
        let fields = self.batch.schema_ref().fields();
        // The row format does not encode names, scales or units.
        let signatures = Vec::from_iter(fields.iter().map(|field| format!("{}\0{}", field.name(), field.data_type())));
        let schema_hash = xxh3_64(signatures.join("\0").as_bytes());
        let sort_fields = fields.iter().map(|field| SortField::new(field.data_type().clone())).collect();
        let rows = RowConverter::new(sort_fields)?.convert_columns(self.batch.columns())?;
        Ok(rows.iter().map(|row| xxh3_64(row.data()) ^ schema_hash).collect())
    }
}

/// The result of converting a batch's arrays as a whole, where that is possible.
struct ConvertedColumns {
    /// For each of the decoder's columns, its values if they were converted.
    arrays: Vec<Option<ArrayRef>>,
    errors: Vec<DecodeError>,
    /// The indexes of the batch's columns that must be decoded row by row.
    remaining_indexes: Vec<usize>,
}

impl Decoder {
    /// Splits `batch` into slices that each decode to a bounded size, with the index of each slice's first row.
    pub fn split_typed_batch(&self, batch: RecordBatch) -> impl Iterator<Item = (usize, RecordBatch)> + use<> {
        // Rescued data repeats the names of the fields in each row.
        let name_bytes = batch.schema_ref().fields().iter().map(|field| field.name().len()).sum();
        split_batch(batch, self.compute_batch_rows(name_bytes))
    }

    /// Decodes `batch`. The decoder must have no pending rows.
    pub fn read_typed(&mut self, batch: &RecordBatch) -> Result<DecodedBatch> {
        if self.last_batch_schema.as_ref() != Some(batch.schema_ref()) {
            self.typed_schema.observe_arrow_schema(batch.schema_ref());
        }
        self.last_batch_schema = Some(batch.schema());
        let mut converted = self.convert_columns(batch)?;
        self.push_remaining_columns(&batch.project(&converted.remaining_indexes)?, &converted.arrays)?;
        let mut decoded = self.finish();
        decoded.errors.append(&mut converted.errors);
        for (column, array) in decoded.columns.iter_mut().zip(converted.arrays) {
            if let Some(array) = array {
                *column = array;
            }
        }
        Ok(decoded)
    }

    /// Converts each array of `batch` that is the only source of exactly one column.
    fn convert_columns(&mut self, batch: &RecordBatch) -> Result<ConvertedColumns> {
        self.resolver.evict_mappings_if_full();
        let fields = batch.schema_ref().fields();
        let mapping_ids = Vec::from_iter(fields.iter().map(|field| self.resolver.resolve_top_level_name(field.name())));
        let mut source_counts = vec![0; self.builders.len()];
        for target in mapping_ids.iter().flat_map(|&mapping_id| &self.resolver.get_mapping(mapping_id).targets) {
            source_counts[target.column_index] += 1;
        }

        let mut arrays = vec![None; self.builders.len()];
        let mut errors = Vec::new();
        let mut remaining_indexes = Vec::new();
        for (index, array) in batch.columns().iter().enumerate() {
            let mapping = self.resolver.get_mapping(mapping_ids[index]);
            match (&*mapping.targets, mapping.object_level.or(mapping.array_level)) {
                ([], None) if mapping.is_ignored || array.logical_null_count() == array.len() => {}
                ([target], None) if source_counts[target.column_index] == 1 => {
                    let column_index = target.column_index;
                    let builder = &self.builders[column_index];
                    arrays[column_index] = convert_array(array, builder, column_index, &self.context, &mut errors)?
                        .or_else(|| self.cast_string_array(array, column_index, &mut errors));
                    if arrays[column_index].is_none() {
                        remaining_indexes.push(index);
                    }
                }
                _ => remaining_indexes.push(index),
            }
        }
        Ok(ConvertedColumns { arrays, errors, remaining_indexes })
    }

    /// Pushes the rows of `remaining` to each column that has no array in `converted`.
    fn push_remaining_columns(&mut self, remaining: &RecordBatch, converted: &[Option<ArrayRef>]) -> Result<()> {
        let row_count = remaining.num_rows();
        if remaining.num_columns() == 0 && !self.has_partition_values() {
            for (builder, _) in self.builders.iter_mut().zip(converted).filter(|(_, array)| array.is_none()) {
                for _ in 0..row_count {
                    builder.push_null();
                }
            }
            self.context.rescued_data.push_nulls(row_count);
            return Ok(());
        }
        let mut json = Vec::new();
        for row in 0..row_count {
            json.clear();
            self.render_style.write_row(remaining.schema_ref().fields(), remaining.columns(), row, &mut json);
            let record = simdutf8::basic::from_utf8(&json).expect("rendered JSON is UTF-8");
            self.context.structural_index.attach(&json);
            if !self.resolver.resolve_object(record, &mut self.context.structural_index) {
                self.context.structural_index.detach();
                return Err(Error::corrupt("a row is nested too deeply to be decoded"));
            }
            self.push_resolved_row(record, |column_index| converted[column_index].is_some());
            self.context.structural_index.detach();
        }
        Ok(())
    }

    /// Casts an expression's results to the type of the column at `column_index`, and appends to `errors` and
    /// `truncated_timestamps`. The decoder must have no pending rows.
    pub fn cast_array(
        &mut self,
        array: &ArrayRef,
        column_index: usize,
        errors: &mut Vec<DecodeError>,
        truncated_timestamps: &mut Vec<TruncatedTimestamp>,
    ) -> Result<ArrayRef> {
        let builder = &mut self.builders[column_index];
        if let Some(converted) = convert_array(array, builder, column_index, &self.context, errors)? {
            return Ok(converted);
        }
        let mut context = self.context.for_expression();
        let mut json = Vec::new();
        for row in 0..array.len() {
            json.clear();
            render_value(array, row, &mut json);
            let mut parser = Jiter::new(&json);
            let value =
                parser.peek().and_then(|peek| ValueSpan::parse_next(&mut parser, peek)).map_err(Error::corrupt)?;
            let text = simdutf8::basic::from_utf8(&json).expect("rendered JSON is UTF-8");
            context.element_bytes = 0;
            context.structural_index.attach(&json);
            if let Err(detail) = builder.push_value(value, text, &mut context) {
                errors.push(DecodeError::from_failed_cast(row, column_index, detail));
            }
        }
        truncated_timestamps.append(&mut context.truncated_timestamps);
        Ok(builder.finish())
    }

    /// Casts a string array without rendering it as JSON. Returns `None` if `array` has another type, or if a value
    /// might have to be rescued. The decoder must have no pending rows.
    fn cast_string_array(
        &mut self,
        array: &ArrayRef,
        column_index: usize,
        errors: &mut Vec<DecodeError>,
    ) -> Option<ArrayRef> {
        let builder = &mut self.builders[column_index];
        if builder.ty().is_nested() || self.context.is_landing || builder.rounding() == Rounding::RescueOriginal {
            return None;
        }
        for (row, text) in array.as_string_opt::<i32>()?.iter().enumerate() {
            let value = text.map_or(ValueSpan::new(ValueKind::Null, 0..0), ValueSpan::from_text);
            if let Err(detail) = builder.push_value(value, text.unwrap_or_default(), &mut self.context) {
                errors.push(DecodeError::from_failed_cast(row, column_index, detail));
            }
        }
        Some(builder.finish())
    }
}
