//! Executes a parsed command line. Each `execute_*` function returns the exit code of the process.

mod background_compaction;
mod changes;
mod demo;
mod dlq;
mod exit_code;
mod generate;
mod jobs;
mod offsets;
mod roles;
mod run;
mod schema;
mod source;
mod sql;
mod tables;

use clap::CommandFactory;
use clap_complete::Shell;
use cupel_common::Result;

use crate::cli::{Cli, Command};
use crate::output::terminal::print_stdout;

const PIPELINE_JSON_SCHEMA: &str = include_str!("../../../docs/pipeline.schema.json");

pub async fn execute_command(cli: Cli) -> Result<u8> {
    let options = &cli.options;
    match cli.command {
        Command::Run(args) => run::execute_run(options, args).await,
        Command::Jobs(command) => jobs::execute_jobs(options, command).await,
        Command::Init(args) => source::execute_init(options, args).await,
        Command::Land(args) => source::execute_land(options, args).await,
        Command::Dlq(command) => dlq::execute_dlq(options, command).await,
        Command::Schema(command) => schema::execute_schema(options, command).await,
        Command::Offsets(command) => offsets::execute_offsets(options, command).await,
        Command::Sql(args) => sql::execute_sql(options, args).await,
        Command::Erase(args) => changes::execute_erase(options, args).await,
        Command::History { pipeline } => changes::execute_history(options, &pipeline).await,
        Command::Rollback(args) => changes::execute_rollback(options, args).await,
        Command::Check { pipeline } => tables::execute_check(options, &pipeline).await,
        Command::Index { pipeline } => tables::execute_index(options, &pipeline).await,
        Command::Maintain(args) => tables::execute_maintain(options, args).await,
        Command::Verify { pipeline } => tables::execute_verify(options, &pipeline).await,
        Command::Report { pipeline, output_path } => tables::execute_report(options, &pipeline, &output_path).await,
        Command::Generate { output_directory, workload } => {
            generate::execute_generate(options, &output_directory, workload).await
        }
        Command::Demo { output_directory } => demo::execute_demo(options, output_directory).await,
        Command::Scheduler(args) => roles::execute_scheduler(options, args).await,
        Command::Executor(args) => roles::execute_executor(options, args).await,
        Command::Completions { shell } => {
            print_completions(shell);
            Ok(exit_code::SUCCESS)
        }
        Command::JsonSchema => {
            print_stdout(PIPELINE_JSON_SCHEMA.trim_end());
            Ok(exit_code::SUCCESS)
        }
    }
}

fn print_completions(shell: Shell) {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "cupel", &mut script);
    print_stdout(String::from_utf8_lossy(&script).trim_end());
}
