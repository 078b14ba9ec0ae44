//! Encodes and decodes the 64-bit words of a Bloom filter as Arrow Flight messages.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt64Array};
use arrow::datatypes::UInt64Type;
use arrow_flight::FlightDescriptor;
use arrow_flight::encode::{FlightDataEncoder, FlightDataEncoderBuilder};
use cupel_common::{Error, Result};
use futures::stream;

pub const WORDS_PER_MESSAGE: usize = 64 << 10;

/// Encodes each of `chunks` as one message. `chunks` is consumed lazily, so a large filter is not copied whole.
pub fn encode_words(
    chunks: impl Iterator<Item = Vec<u64>> + Send + 'static,
    descriptor: Option<FlightDescriptor>,
) -> FlightDataEncoder {
    let batches = chunks.map(|words| {
        let column: ArrayRef = Arc::new(UInt64Array::from(words));
        Ok(RecordBatch::try_from_iter([("words", column)])?)
    });
    FlightDataEncoderBuilder::new().with_flight_descriptor(descriptor).build(stream::iter(batches))
}

pub fn decode_words(batch: &RecordBatch) -> Result<&[u64]> {
    match batch.columns().first().and_then(|column| column.as_primitive_opt::<UInt64Type>()) {
        Some(words) => Ok(words.values()),
        None => Err(Error::failed(format!("expected a UInt64 column of Bloom filter words, found {}", batch.schema()))),
    }
}
