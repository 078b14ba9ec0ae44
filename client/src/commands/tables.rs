//! `cupel check`, `index`, `maintain`, `verify` and `report`.

use std::fs;
use std::path::Path;

use cupel_common::options::MaintainOptions;
use cupel_common::summary::{CheckResult, IndexResult, MaintainResult, VerifyResult};
use cupel_common::{Error, Result};
use cupel_proto::request::Command;
use serde_json::json;

use super::exit_code::{CRITICAL_ALERT, SUCCESS};
use crate::cli::{GlobalOptions, MaintainArgs};
use crate::environment::{load_pipeline_file, resolve_named_paths};
use crate::output::tables::{format_check_result, format_index_result, format_maintain_results, format_verify_result};
use crate::output::terminal::print_result;
use crate::submit::submit_command;

pub async fn execute_check(options: &GlobalOptions, pipeline_path: &Path) -> Result<u8> {
    let config = load_pipeline_file(pipeline_path)?;
    let result: CheckResult = submit_command(options, &config, Command::Check).await?;
    print_result(options, &result, || format_check_result(&result, pipeline_path));
    Ok(SUCCESS)
}

pub async fn execute_index(options: &GlobalOptions, pipeline_path: &Path) -> Result<u8> {
    let config = load_pipeline_file(pipeline_path)?;
    let result: IndexResult = submit_command(options, &config, Command::Index).await?;
    print_result(options, &result, || format_index_result(&result));
    Ok(SUCCESS)
}

pub async fn execute_maintain(options: &GlobalOptions, args: MaintainArgs) -> Result<u8> {
    let MaintainArgs { pipeline, zorder, rewrite, tables, dry_run } = args;
    let command = Command::Maintain(MaintainOptions {
        zorder,
        rewrite,
        dry_run,
        tables: resolve_named_paths(tables)?,
        ..MaintainOptions::default()
    });
    let results: Vec<MaintainResult> = submit_command(options, &load_pipeline_file(&pipeline)?, command).await?;
    print_result(options, &results, || format_maintain_results(&results, dry_run));
    Ok(SUCCESS)
}

pub async fn execute_verify(options: &GlobalOptions, pipeline_path: &Path) -> Result<u8> {
    let config = load_pipeline_file(pipeline_path)?;
    let result: VerifyResult = submit_command(options, &config, Command::Verify).await?;
    print_result(options, &result, || format_verify_result(&result));
    Ok(if result.findings.is_empty() { SUCCESS } else { CRITICAL_ALERT })
}

pub async fn execute_report(options: &GlobalOptions, pipeline_path: &Path, output_path: &Path) -> Result<u8> {
    let config = load_pipeline_file(pipeline_path)?;
    let html: String = submit_command(options, &config, Command::Report).await?;
    fs::write(output_path, html)
        .map_err(|error| Error::failed(format!("can't write --out {}: {error}", output_path.display())))?;
    let result = json!({"out": output_path.to_string_lossy()});
    print_result(options, &result, || format!("Wrote {}.", output_path.display()));
    Ok(SUCCESS)
}
