//! Writes a local file.

use std::fs::{self, File};
use std::io::{BufWriter, Write};

use cupel_common::Result;

use super::path::{Durability, LocalPath};
use crate::writer::Output;

const WRITE_BUFFER_BYTES: usize = 256 << 10;

pub struct LocalOutput {
    file: BufWriter<File>,
    path: LocalPath,
    is_finished: bool,
}

impl LocalOutput {
    pub fn create(path: LocalPath) -> Result<Self> {
        // Overwriting an existing file in place would also change its other hard links.
        let _ = fs::remove_file(&path.0);
        let file = path.map_error(path.create_in_parent(Durability::Unsynced, || File::create(&path.0)))?;
        Ok(Self { file: BufWriter::with_capacity(WRITE_BUFFER_BYTES, file), path, is_finished: false })
    }
}

impl Output for LocalOutput {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.path.map_error(self.file.write_all(bytes))
    }

    fn finish(&mut self) -> Result<()> {
        self.path.map_error(self.file.flush())?;
        self.is_finished = true;
        Ok(())
    }

    #[cfg(target_os = "linux")]
    fn start_sync(&self) {
        use std::os::fd::AsRawFd;
        let descriptor = self.file.get_ref().as_raw_fd();
        // SAFETY: the file is open, and the call takes no pointers. The final sync reports any failure.
        unsafe { libc::sync_file_range(descriptor, 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
    }
}

impl Drop for LocalOutput {
    fn drop(&mut self) {
        if !self.is_finished {
            let _ = fs::remove_file(&self.path.0);
        }
    }
}
