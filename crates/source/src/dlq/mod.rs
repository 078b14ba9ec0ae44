//! Dead letters as the input of a replay.

mod batch;
mod reader;

pub use batch::DlqSource;
pub use reader::DlqReader;
