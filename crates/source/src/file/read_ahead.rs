//! Reads on a thread of its own. One compressed file can't be split, but can be inflated while it is parsed.

use std::io;
use std::io::{Cursor, Read};
use std::sync::mpsc::{Receiver, sync_channel};

const BLOCK_BYTES: u64 = 1 << 20;

pub struct ReadAhead {
    /// An empty block is the end. A thread that died sends none, so its file is never taken for whole.
    blocks: Option<Receiver<io::Result<Vec<u8>>>>,
    current: Cursor<Vec<u8>>,
}

impl ReadAhead {
    pub fn new(mut reader: impl Read + Send + 'static) -> Self {
        let (sender, blocks) = sync_channel(2);
        std::thread::spawn(move || {
            loop {
                let mut block = Vec::with_capacity(BLOCK_BYTES as usize);
                let read = reader.by_ref().take(BLOCK_BYTES).read_to_end(&mut block);
                let is_last = !matches!(read, Ok(1..));
                if sender.send(read.map(|_| block)).is_err() || is_last {
                    break;
                }
            }
        });
        Self { blocks: Some(blocks), current: Cursor::default() }
    }
}

impl Read for ReadAhead {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(blocks) =
            self.blocks.as_ref().filter(|_| self.current.position() == self.current.get_ref().len() as u64)
        {
            let block = blocks
                .recv()
                .map_err(|_| cupel_common::Error::failed("the thread that decompresses has stopped"))??;
            self.blocks.take_if(|_| block.is_empty());
            self.current = Cursor::new(block);
        }
        self.current.read(buffer)
    }
}
