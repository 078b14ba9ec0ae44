//! The options of `cupel offsets`.

use std::path::PathBuf;

use clap::Subcommand;
use cupel_common::config::OffsetSpec;

#[derive(Subcommand)]
pub enum OffsetsCommand {
    /// Print each partition's committed, earliest and latest offsets, and its lag
    Show {
        /// Path of the pipeline file
        pipeline: PathBuf,
    },
    /// Move the committed offset of every partition, and record that in the runs table
    Reset {
        /// Path of the pipeline file
        pipeline: PathBuf,
        /// Where the next run starts: earliest, latest, or a timestamp such as 2026-06-30T10:00:00Z
        #[arg(long = "to", value_name = "POSITION")]
        target: OffsetSpec,
    },
}
