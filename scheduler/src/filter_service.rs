//! The Arrow Flight service to which executors publish partial Bloom filters, and from which they fetch merged ones.

use std::sync::Arc;

use arrow_flight::decode::FlightRecordBatchStream;
use arrow_flight::flight_service_server::FlightService;
use arrow_flight::{
    Action, ActionType, Criteria, Empty, FlightData, FlightDescriptor, FlightInfo, HandshakeRequest, HandshakeResponse,
    PollInfo, PutResult, SchemaResult, Ticket,
};
use cupel_proto::flight::{decode_words, encode_words};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tonic::{Request, Response, Status, Streaming};

use crate::cluster::{FilterRegistry, PartialFilters};

type ResponseStream<T> = BoxStream<'static, Result<T, Status>>;
type RpcResult<T> = Result<Response<T>, Status>;

pub struct FilterService {
    pub filters: Arc<FilterRegistry>,
}

impl FilterService {
    fn get_filter(&self, filter_id: &str) -> Result<Arc<PartialFilters>, Status> {
        self.filters
            .find_filter(filter_id)
            .ok_or_else(|| Status::not_found(format!("no running job has a Bloom filter with the id {filter_id}")))
    }
}

fn reject_method<T>(method_name: &str) -> RpcResult<T> {
    Err(Status::unimplemented(format!("the Bloom filter service implements DoPut and DoGet, not {method_name}")))
}

#[tonic::async_trait]
impl FlightService for FilterService {
    type DoPutStream = ResponseStream<PutResult>;
    type DoGetStream = ResponseStream<FlightData>;
    type HandshakeStream = ResponseStream<HandshakeResponse>;
    type ListFlightsStream = ResponseStream<FlightInfo>;
    type DoExchangeStream = ResponseStream<FlightData>;
    type DoActionStream = ResponseStream<arrow_flight::Result>;
    type ListActionsStream = ResponseStream<ActionType>;

    /// Stores a partial filter. The first message's descriptor has the path `[filter_id, word_offset]`.
    async fn do_put(&self, request: Request<Streaming<FlightData>>) -> RpcResult<Self::DoPutStream> {
        let mut messages = request.into_inner();
        let first_message = messages.message().await?.unwrap_or_default();
        let path = first_message.flight_descriptor.clone().unwrap_or_default().path;
        let build_path_error =
            || Status::invalid_argument(format!("expected the path [filter_id, word_offset], found {path:?}"));
        let [filter_id, word_offset] = &path[..] else { return Err(build_path_error()) };
        let partials = self.get_filter(filter_id)?;
        let mut word_offset: u64 = word_offset.parse().map_err(|_| build_path_error())?;
        let messages = stream::iter([Ok(first_message)]).chain(messages).map_err(Into::into);
        let mut batches = FlightRecordBatchStream::new_from_flight_data(messages);
        while let Some(batch) = batches.try_next().await? {
            let words = decode_words(&batch).map_err(|error| Status::invalid_argument(error.message))?;
            partials.insert_chunk(word_offset, words);
            word_offset += words.len() as u64;
        }
        Ok(Response::new(stream::empty().boxed()))
    }

    /// Streams the merged filter whose id is the ticket.
    async fn do_get(&self, request: Request<Ticket>) -> RpcResult<Self::DoGetStream> {
        let ticket = request.into_inner().ticket;
        let chunks = self.get_filter(&String::from_utf8_lossy(&ticket))?.list_chunks();
        let messages = encode_words(chunks.into_iter().map(|words| words.to_vec()), None);
        Ok(Response::new(messages.map_err(Into::into).boxed()))
    }

    async fn handshake(&self, _: Request<Streaming<HandshakeRequest>>) -> RpcResult<Self::HandshakeStream> {
        reject_method("Handshake")
    }

    async fn list_flights(&self, _: Request<Criteria>) -> RpcResult<Self::ListFlightsStream> {
        reject_method("ListFlights")
    }

    async fn get_flight_info(&self, _: Request<FlightDescriptor>) -> RpcResult<FlightInfo> {
        reject_method("GetFlightInfo")
    }

    async fn poll_flight_info(&self, _: Request<FlightDescriptor>) -> RpcResult<PollInfo> {
        reject_method("PollFlightInfo")
    }

    async fn get_schema(&self, _: Request<FlightDescriptor>) -> RpcResult<SchemaResult> {
        reject_method("GetSchema")
    }

    async fn do_exchange(&self, _: Request<Streaming<FlightData>>) -> RpcResult<Self::DoExchangeStream> {
        reject_method("DoExchange")
    }

    async fn do_action(&self, _: Request<Action>) -> RpcResult<Self::DoActionStream> {
        reject_method("DoAction")
    }

    async fn list_actions(&self, _: Request<Empty>) -> RpcResult<Self::ListActionsStream> {
        reject_method("ListActions")
    }
}
