//! `cupel offsets show` and `reset`.

use cupel_common::Result;
use cupel_common::summary::{OffsetReset, PartitionOffsets};
use cupel_proto::request::Command;

use super::exit_code::SUCCESS;
use crate::cli::{GlobalOptions, OffsetsCommand};
use crate::environment::load_pipeline_file;
use crate::output::offsets::{format_offset_resets, format_offsets};
use crate::output::terminal::print_result;
use crate::submit::submit_command;

pub async fn execute_offsets(options: &GlobalOptions, command: OffsetsCommand) -> Result<u8> {
    match command {
        OffsetsCommand::Show { pipeline } => {
            let config = load_pipeline_file(&pipeline)?;
            let offsets: Vec<PartitionOffsets> = submit_command(options, &config, Command::ShowOffsets).await?;
            print_result(options, &offsets, || format_offsets(&offsets));
        }
        OffsetsCommand::Reset { pipeline, target } => {
            let config = load_pipeline_file(&pipeline)?;
            let resets: Vec<OffsetReset> = submit_command(options, &config, Command::ResetOffsets(target)).await?;
            print_result(options, &resets, || format_offset_resets(&resets));
        }
    }
    Ok(SUCCESS)
}
