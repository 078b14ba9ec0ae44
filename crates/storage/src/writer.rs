//! Sequential writes of one file.

use std::io::{self, Write};

use cupel_common::Result;
use tokio_util::sync::CancellationToken;

use crate::error::check_not_cancelled;

/// A smaller write skips the cancellation check, which takes a lock.
const MIN_CANCELLABLE_WRITE_BYTES: usize = 4096;

pub(crate) trait Output: Send {
    fn write(&mut self, bytes: &[u8]) -> Result<()>;
    fn finish(&mut self) -> Result<()>;
    fn start_sync(&self) {}
}

/// A file that is open for writing. Dropping it before [`Self::finish`] discards the file.
pub struct ObjectWriter {
    output: Box<dyn Output>,
    position: u64,
    cancellation: CancellationToken,
}

impl ObjectWriter {
    pub(crate) fn new(output: Box<dyn Output>, cancellation: CancellationToken) -> Self {
        Self { output, position: 0, cancellation }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// Starts the writeback of the bytes written so far, which shortens the final sync.
    pub fn start_sync(&self) {
        self.output.start_sync();
    }

    /// Completes the file, and returns its size.
    pub fn finish(&mut self) -> Result<u64> {
        check_not_cancelled(&self.cancellation)?;
        self.output.finish()?;
        Ok(self.position)
    }
}

impl Write for ObjectWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.len() >= MIN_CANCELLABLE_WRITE_BYTES {
            check_not_cancelled(&self.cancellation)?;
        }
        self.output.write(bytes)?;
        self.position += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
