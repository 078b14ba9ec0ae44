//! Writes an object with one request if it is small, and with a multipart upload otherwise.

use std::mem;

use bytes::Bytes;
use cupel_common::Result;
use object_store::{ObjectStoreExt, WriteMultipart};

use super::path::{MAX_PARTS_IN_FLIGHT, PART_BYTES, RemotePath};
use crate::writer::Output;

pub struct Upload {
    target: RemotePath,
    buffer: Vec<u8>,
    multipart: Option<WriteMultipart>,
}

impl Upload {
    pub fn new(target: RemotePath) -> Self {
        Self { target, buffer: Vec::new(), multipart: None }
    }
}

impl Output for Upload {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.buffer.extend_from_slice(bytes);
        if self.buffer.len() < PART_BYTES {
            return Ok(());
        }
        let part = mem::take(&mut self.buffer);
        let target = &self.target;
        target.run_request(async {
            let multipart = match &mut self.multipart {
                Some(multipart) => multipart,
                empty_slot => {
                    let upload = target.store.put_multipart(&target.path).await?;
                    empty_slot.insert(WriteMultipart::new_with_chunk_size(upload, PART_BYTES))
                }
            };
            multipart.wait_for_capacity(MAX_PARTS_IN_FLIGHT + 1).await?;
            multipart.put(part.into());
            Ok(())
        })
    }

    fn finish(&mut self) -> Result<()> {
        let remaining_bytes = Bytes::from(mem::take(&mut self.buffer));
        let Some(mut multipart) = self.multipart.take() else { return self.target.put(remaining_bytes) };
        self.target.run_request(async {
            multipart.put(remaining_bytes);
            multipart.finish().await.map(drop)
        })
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(multipart) = self.multipart.take() {
            self.target.runtime.spawn(multipart.abort());
        }
    }
}
