//! Publishes partial Bloom filters to the scheduler and fetches merged ones, over Arrow Flight.

use std::fmt::Display;

use arrow_flight::decode::FlightRecordBatchStream;
use arrow_flight::flight_service_client::FlightServiceClient;
use arrow_flight::{FlightDescriptor, Ticket};
use cupel_common::{Error, Result};
use cupel_dedup::bloom_filter::BloomFilter;
use cupel_proto::Transport;
use cupel_proto::flight::{WORDS_PER_MESSAGE, decode_words, encode_words};
use futures::{TryStreamExt, stream};

pub async fn publish_partial_filter(
    scheduler: &Transport,
    filter_id: &str,
    word_offset: u64,
    words: &[u64],
) -> Result<()> {
    let descriptor = FlightDescriptor::new_path(vec![filter_id.to_owned(), word_offset.to_string()]);
    let chunks: Vec<Vec<u64>> = words.chunks(WORDS_PER_MESSAGE).map(<[u64]>::to_vec).collect();
    let encoder = encode_words(chunks.into_iter(), Some(descriptor));
    let messages: Vec<_> = encoder.try_collect().await.map_err(|error| build_transfer_error(filter_id, error))?;
    let mut client = FlightServiceClient::new(scheduler.clone());
    client.do_put(stream::iter(messages)).await.map_err(|error| build_transfer_error(filter_id, error))?;
    Ok(())
}

pub async fn fetch_filter(scheduler: &Transport, filter_id: &str, block_count: u64) -> Result<BloomFilter> {
    let mut client = FlightServiceClient::new(scheduler.clone());
    let ticket = Ticket::new(filter_id.to_owned());
    let response = client.do_get(ticket).await.map_err(|error| build_transfer_error(filter_id, error))?;
    let mut batches = FlightRecordBatchStream::new_from_flight_data(response.into_inner().map_err(Into::into));
    let mut filter = BloomFilter::new(block_count);
    let mut unfilled_words = filter.words_mut();
    while let Some(batch) = batches.try_next().await.map_err(|error| build_transfer_error(filter_id, error))? {
        let words = decode_words(&batch)?;
        let Some(destination) = unfilled_words.split_off_mut(..words.len()) else {
            return Err(build_transfer_error(filter_id, format!("received more than {block_count} blocks")));
        };
        destination.copy_from_slice(words);
    }
    // A missing word would cause false negatives, and so let duplicates into the target table.
    if !unfilled_words.is_empty() {
        return Err(build_transfer_error(filter_id, format!("the last {} words are missing", unfilled_words.len())));
    }
    Ok(filter)
}

fn build_transfer_error(filter_id: &str, cause: impl Display) -> Error {
    Error::transient(format!("can't transfer Bloom filter {filter_id}: {cause}"))
}
