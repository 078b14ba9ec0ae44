//! `cupel erase`, `history` and `rollback`.

use std::fs;
use std::path::Path;

use cupel_common::options::{EraseOptions, RollbackOptions};
use cupel_common::summary::{EraseResult, HistoryEntry, RollbackResult};
use cupel_common::{Error, Result};
use cupel_proto::request::Command;

use super::exit_code::SUCCESS;
use crate::cli::{EraseArgs, GlobalOptions, RollbackArgs};
use crate::environment::{load_pipeline_file, resolve_named_paths};
use crate::output::changes::{format_erase_result, format_history, format_rollback_result};
use crate::output::terminal::print_result;
use crate::submit::submit_command;

pub async fn execute_erase(options: &GlobalOptions, args: EraseArgs) -> Result<u8> {
    let EraseArgs { pipeline, column, mut values, values_file, tables, purge, dry_run } = args;
    if let Some(path) = values_file {
        values.extend(read_values(&path)?);
    }
    let command = Command::Erase(EraseOptions { column, values, tables: resolve_named_paths(tables)?, purge, dry_run });
    let result: EraseResult = submit_command(options, &load_pipeline_file(&pipeline)?, command).await?;
    print_result(options, &result, || format_erase_result(&result, dry_run));
    Ok(SUCCESS)
}

fn read_values(path: &Path) -> Result<Vec<String>> {
    let build_error = |cause: String| Error::invalid(format!("--values-file {}: {cause}", path.display()));
    let bytes = fs::read(path).map_err(|error| build_error(error.to_string()))?;
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(&bytes);
    let values =
        Vec::from_iter(text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty()).map(str::to_owned));
    if has_errors || values.is_empty() {
        return Err(build_error("expected UTF-8 text with one value on each line".to_owned()));
    }
    Ok(values)
}

pub async fn execute_history(options: &GlobalOptions, pipeline_path: &Path) -> Result<u8> {
    let entries: Vec<HistoryEntry> =
        submit_command(options, &load_pipeline_file(pipeline_path)?, Command::History).await?;
    print_result(options, &entries, || format_history(&entries));
    Ok(SUCCESS)
}

pub async fn execute_rollback(options: &GlobalOptions, args: RollbackArgs) -> Result<u8> {
    let RollbackArgs { pipeline, run_id, force, dry_run } = args;
    let command = Command::Rollback(RollbackOptions { run_id, force, dry_run });
    let result: RollbackResult = submit_command(options, &load_pipeline_file(&pipeline)?, command).await?;
    print_result(options, &result, || format_rollback_result(&result));
    Ok(SUCCESS)
}
