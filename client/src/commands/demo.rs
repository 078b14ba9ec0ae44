//! `cupel demo`: generates two days of clickstream, and runs the pipeline on each.

use std::path::Path;

use chrono::Days;
use cupel_common::Result;
use cupel_common::options::RunOptions;
use cupel_common::summary::RunReport;
use cupel_datagen::{ExpectedCounts, Workload};
use cupel_proto::request::{Command, Job};

use super::exit_code::SUCCESS;
use crate::cli::GlobalOptions;
use crate::environment::{find_unused_path, load_pipeline_file, resolve_date, resolve_path_argument};
use crate::output::run::format_run_report;
use crate::output::terminal::{print_result, print_stderr, print_stdout, quote_for_shell};
use crate::submit::{submit_command, submit_job};

pub async fn execute_demo(options: &GlobalOptions, output_directory: Option<String>) -> Result<u8> {
    let directory = output_directory.unwrap_or_else(|| find_unused_path("cupel-demo", '-'));
    let print_message = if options.json { print_stderr } else { print_stdout };
    print_message(&format!(
        "Generating a table of a million events, and two days of raw JSON with duplicate and invalid records, in \
         {directory}\n"
    ));
    let date = resolve_date(None) - Days::new(1);
    let workload = Workload {
        date,
        day_count: 14,
        batch_row_count: 250_000,
        batch_count: 2,
        drift_rate: 0.001,
        ..Workload::default()
    };
    let job = Job::Generate(resolve_path_argument(&directory)?, workload);
    let expected: ExpectedCounts = submit_job(options, job).await?;

    let pipeline_path = Path::new(&directory).join("pipeline.yaml");
    let config = load_pipeline_file(&pipeline_path)?;
    let mut summaries = Vec::new();
    for batch in &expected.batches {
        print_message(&format!("$ cupel run {} --date {}", quote_for_shell(&pipeline_path), batch.date));
        let command = Command::Run(RunOptions { date: batch.date, ..RunOptions::default() });
        let report: RunReport = submit_command(options, &config, command).await?;
        print_message(&format!("{}\n", format_run_report(&report, &pipeline_path)));
        summaries.push(report.summary);
    }
    print_result(options, &summaries, || format_next_steps(&pipeline_path));
    Ok(SUCCESS)
}

fn format_next_steps(pipeline_path: &Path) -> String {
    let path = quote_for_shell(pipeline_path);
    let steps = [
        ("Run it again, and see that no row is read or written twice", format!("run {path}")),
        ("Count the dead letters", format!("dlq summary {path}")),
        ("Repair some of them", format!("dlq replay {path} --reason NEGATIVE_AMOUNT --fix \"amount = abs(amount)\"")),
        ("Write an HTML report", format!("report {path} --out report.html")),
    ];
    let lines = steps.map(|(purpose, command)| format!("\n  {purpose}:\n    cupel {command}"));
    format!("What to try next{}", lines.concat())
}
