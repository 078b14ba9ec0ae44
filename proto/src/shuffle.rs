//! Fetches byte ranges of staged files from an executor's shuffle service, which is Ballista's.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use arrow_flight::flight_service_client::FlightServiceClient;
use ballista_core::execution_plans::create_shuffle_path;
use ballista_core::serde::encode_protobuf;
use ballista_core::serde::scheduler::{Action, ByteRange, ShuffleFileKind, ShuffleLayout};
use cupel_common::fetch::{BlockFetcher, FetchFuture, build_fetch_error};
use cupel_common::{Error, Result};
use tonic::Status;

use crate::tls::Tls;
use crate::transport::{MAX_MESSAGE_BYTES, Transport, format_root_cause};

/// Ballista addresses a file by job, stage and partition. A staging area is a job with one stage and one partition.
const STAGE_ID: usize = 0;
const PARTITION_ID: usize = 0;
/// Autoscaling keeps adding addresses, so all connections are dropped at this count.
const MAX_CONNECTIONS: usize = 1024;

/// Returns the directory from which the shuffle service of `work_directory` serves the staging area `area_id`.
pub fn resolve_staging_directory(work_directory: &Path, area_id: &str) -> Result<PathBuf> {
    let path = create_shuffle_path(work_directory, &area_id.into(), STAGE_ID, PARTITION_ID, None, false);
    let mut path = path.map_err(Error::failed)?;
    path.pop();
    Ok(path)
}

pub struct AreaFetcher {
    pub client: Arc<ShuffleClient>,
    pub area_id: String,
}

impl BlockFetcher for AreaFetcher {
    fn fetch_ranges<'a>(&'a self, address: &'a str, file_id: u64, ranges: &'a [Range<u64>]) -> FetchFuture<'a> {
        Box::pin(self.client.fetch_ranges(address, &self.area_id, file_id, ranges))
    }
}

pub struct ShuffleClient {
    tls: Tls,
    /// By address.
    connections: Mutex<HashMap<String, Transport>>,
}

impl ShuffleClient {
    pub fn new(tls: Tls) -> Self {
        Self { tls, connections: Mutex::default() }
    }

    async fn fetch_ranges(&self, address: &str, area_id: &str, file_id: u64, ranges: &[Range<u64>]) -> Result<Vec<u8>> {
        let build_error = |cause: String| build_fetch_error(address, &cause);
        let expected_length: u64 = ranges.iter().map(|range| range.end - range.start).sum();
        let action = build_fetch_action(area_id, file_id, ranges)?;
        let bytes = receive_blocks(self.connect(address)?, action, expected_length as usize).await;
        let bytes = bytes.map_err(|status| build_error(format_root_cause(&status)))?;
        // The service truncates a range that passes the end of the file.
        if bytes.len() as u64 != expected_length {
            return Err(build_error(format!("it sent {} bytes instead of {expected_length}", bytes.len())));
        }
        Ok(bytes)
    }

    fn connect(&self, address: &str) -> Result<Transport> {
        let mut connections = self.connections.lock().expect("the lock is not poisoned");
        if let Some(transport) = connections.get(address) {
            return Ok(transport.clone());
        }
        if connections.len() == MAX_CONNECTIONS {
            connections.clear();
        }
        let transport = Transport::connect_lazy(address, &self.tls).map_err(Error::failed)?;
        connections.insert(address.to_owned(), transport.clone());
        Ok(transport)
    }
}

fn build_fetch_action(area_id: &str, file_id: u64, ranges: &[Range<u64>]) -> Result<arrow_flight::Action> {
    let to_byte_range = |range: &Range<u64>| ByteRange { offset: range.start, length: range.end - range.start };
    let action = Action::FetchPartition {
        job_id: area_id.into(),
        stage_id: STAGE_ID,
        partition_id: PARTITION_ID,
        // Only a proxy uses the host and the port.
        host: String::new(),
        port: 0,
        file_id: Some(file_id),
        layout: ShuffleLayout::Passthrough,
        file_kind: ShuffleFileKind::Data,
        byte_ranges: ranges.iter().map(to_byte_range).collect(),
    };
    Ok(arrow_flight::Action::new("IO_BLOCK_TRANSPORT", encode_protobuf(action).map_err(Error::failed)?))
}

async fn receive_blocks(
    transport: Transport,
    action: arrow_flight::Action,
    capacity: usize,
) -> Result<Vec<u8>, Status> {
    let mut client = FlightServiceClient::new(transport).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let mut blocks = client.do_action(action).await?.into_inner();
    let mut bytes = Vec::with_capacity(capacity);
    while let Some(block) = blocks.message().await? {
        bytes.extend_from_slice(&block.body);
    }
    Ok(bytes)
}
