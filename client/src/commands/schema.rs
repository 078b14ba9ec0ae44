//! `cupel schema`.

use cupel_common::evolution::{Migration, SchemaRevision};
use cupel_common::options::SchemaOptions;
use cupel_common::{Error, Result};
use cupel_proto::request::Command;

use super::exit_code::SUCCESS;
use crate::cli::{GlobalOptions, SchemaChangeArgs, SchemaCommand};
use crate::environment::load_pipeline_file;
use crate::output::schema::{format_migration, format_schema_history};
use crate::output::terminal::print_result;
use crate::submit::submit_command;

pub async fn execute_schema(options: &GlobalOptions, command: SchemaCommand) -> Result<u8> {
    match command {
        SchemaCommand::Diff(changes) => {
            let dry_run = true;
            run_migration(options, changes, None, dry_run).await?;
        }
        SchemaCommand::Apply { changes, message, dry_run } => {
            let migration = run_migration(options, changes, message, dry_run).await?;
            if let Some(reason) = migration.list_rejection_reasons().next() {
                return Err(Error::invalid(reason));
            }
        }
        SchemaCommand::History { pipeline } => {
            let config = load_pipeline_file(&pipeline)?;
            let revisions: Vec<SchemaRevision> = submit_command(options, &config, Command::SchemaHistory).await?;
            print_result(options, &revisions, || format_schema_history(&revisions));
        }
    }
    Ok(SUCCESS)
}

/// Plans the migration, applies it unless `dry_run` is set, and prints it.
async fn run_migration(
    options: &GlobalOptions,
    changes: SchemaChangeArgs,
    message: Option<String>,
    dry_run: bool,
) -> Result<Migration> {
    let SchemaChangeArgs { pipeline, drops, backfills, recomputes } = changes;
    let command = Command::Schema(SchemaOptions { drops, backfills, recomputes, message, dry_run });
    let migration: Migration = submit_command(options, &load_pipeline_file(&pipeline)?, command).await?;
    print_result(options, &migration, || format_migration(&migration));
    Ok(migration)
}
