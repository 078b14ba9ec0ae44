//! Where records come from, behind the traits [`Source`] and [`SplitReader`].
//!
//! The coordinator asks a [`Source`] for a [`MicroBatch`], which divides its input into [`SourceSplit`]s. Executors
//! decode each split with a [`SplitReader`]. `registry` selects the implementation: `file`, `table`,
//! `kafka` or `dlq`.

mod checkpoint;
mod dlq;
mod file;
mod kafka;
mod prefetch;
mod range_planner;
mod reader;
mod registry;
mod sample;
mod scan_tasks;
mod source;
mod split;
mod table;

pub use checkpoint::{RESTART_ADVICE, SourceCheckpoint};
pub use dlq::DlqSource;
pub use kafka::{KafkaSource, MessageOptions};
pub use prefetch::prefetch_splits;
pub use reader::{SplitReader, read_split};
pub use registry::{create_reader, create_source, detect_formats};
pub use sample::{SourceSample, sample_batch};
pub use source::{
    Backlog, BatchProperties, MicroBatch, ReadOptions, ReadPurpose, Retraction, ScanReport, ScanRunner, Source,
    SourceContext, WarningSink,
};
pub use split::{ReaderSpec, SourceSplit, SplitContent, SplitStatus};
