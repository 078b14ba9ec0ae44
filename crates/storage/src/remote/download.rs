//! Reads an object sequentially, with read-ahead.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::ops::Range;

use bytes::{Buf, Bytes};
use tokio_util::task::AbortOnDropHandle;

use super::path::{MAX_PARTS_IN_FLIGHT, PART_BYTES, RangeResponse, RemotePath};

const MIN_REQUEST_BYTES: u64 = 1 << 20;

pub struct Download {
    source: RemotePath,
    /// The range from the first unrequested byte to the offset at which the caller expects to stop.
    unrequested_range: Range<u64>,
    /// This is `None` until the first response.
    object_size: Option<u64>,
    requests: VecDeque<AbortOnDropHandle<object_store::Result<RangeResponse>>>,
    buffered_bytes: Bytes,
}

impl Download {
    pub fn start(source: RemotePath, expected_range: Range<u64>) -> Self {
        let mut download = Self {
            source,
            unrequested_range: expected_range,
            object_size: None,
            requests: VecDeque::new(),
            buffered_bytes: Bytes::new(),
        };
        download.request_next_part();
        download
    }

    fn request_next_part(&mut self) {
        let start = self.unrequested_range.start;
        let length = self.unrequested_range.end.saturating_sub(start).clamp(MIN_REQUEST_BYTES, PART_BYTES as u64);
        self.unrequested_range.start += length;
        let task = self.source.runtime.spawn(self.source.fetch_range(start..start + length));
        self.requests.push_back(AbortOnDropHandle::new(task));
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.buffered_bytes.is_empty() {
            if self.requests.is_empty() && self.object_size.is_some_and(|size| self.unrequested_range.start < size) {
                self.request_next_part();
            }
            let Some(request) = self.requests.pop_front() else { return Ok(0) };
            let response = self.source.run_request(async { request.await? })?;
            self.buffered_bytes = response.bytes;
            self.object_size = Some(response.object_size);
            let read_ahead_end = response.object_size.min(self.unrequested_range.end);
            while self.requests.len() < MAX_PARTS_IN_FLIGHT && self.unrequested_range.start < read_ahead_end {
                self.request_next_part();
            }
        }
        let byte_count = buffer.len().min(self.buffered_bytes.len());
        self.buffered_bytes.copy_to_slice(&mut buffer[..byte_count]);
        Ok(byte_count)
    }
}
