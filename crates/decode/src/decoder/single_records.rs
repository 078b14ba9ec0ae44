//! Decodes records that arrive one at a time as JSON text, such as messages and transcoded Avro data.

use arrow::array::ArrayRef;
use arrow::datatypes::SchemaRef;
use cupel_common::Result;
use cupel_common::config::{Column, SourceConfig, SourceFormat};
use cupel_common::schema::Field;
use serde_json::json;

use super::cast_context::Rounding;
use super::decoded_batch::DecodeErrorKind;
use super::limits::MAX_RECORD_BYTES;
use super::record_decoder::Decoder;

/// A batch ends when its records total this many bytes.
const MAX_PENDING_RECORD_BYTES: usize = 4 << 20;

impl Decoder {
    /// Decodes the JSON object `record` as the next row.
    #[inline]
    pub fn push_json_record(&mut self, record: &[u8]) {
        if record.len() <= MAX_RECORD_BYTES {
            return self.push_json(record);
        }
        let detail = format!("the record has {} bytes, above the limit of {MAX_RECORD_BYTES}", record.len());
        self.push_unreadable(DecodeErrorKind::TooLarge, detail);
    }

    /// Returns whether the pending rows, whose records total `byte_count`, fill a batch.
    #[inline]
    pub fn has_full_batch(&self, row_count: usize, byte_count: usize) -> bool {
        byte_count >= MAX_PENDING_RECORD_BYTES || row_count >= self.compute_batch_rows(0) || self.is_batch_full()
    }

    /// Merges the types that a writer's schema declares into [`Self::typed_schema`].
    pub fn observe_schema(&mut self, schema: &SchemaRef) {
        self.typed_schema.observe_arrow_schema(schema);
    }
}

/// Returns `texts` as values of `field`, and the index of the first one that it can't hold exactly. Those are null.
pub fn cast_texts(field: &Field, texts: &[String]) -> Result<(ArrayRef, Option<usize>)> {
    let source = SourceConfig::new("", SourceFormat::Jsonl);
    let mut decoder = Decoder::new(&[Column::new("value", field.ty.clone())], |_| true, &source)?;
    decoder.set_rounding(0, Rounding::Reject);
    for text in texts {
        decoder.push_json(json!({"value": text}).to_string().as_bytes());
    }
    let mut batch = decoder.finish();
    Ok((batch.columns.remove(0), batch.errors.first().map(|error| error.row)))
}
