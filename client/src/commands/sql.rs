//! `cupel sql`.

use std::ops::ControlFlow;

use cupel_common::Result;
use cupel_common::options::{SqlOptions, SqlOutput, TimeTravel};
use cupel_common::schema::split_top_level;
use cupel_common::summary::QueryResult;
use cupel_proto::request::{Command, Job};

use super::exit_code::SUCCESS;
use crate::cli::{GlobalOptions, RowFormat, SqlArgs};
use crate::environment::{load_pipeline_file, resolve_named_paths, resolve_path_argument};
use crate::output::rows::RowPrinter;
use crate::output::tables::format_query_result;
use crate::output::terminal::print_result;
use crate::submit::Client;

pub async fn execute_sql(options: &GlobalOptions, args: SqlArgs) -> Result<u8> {
    let config = load_pipeline_file(&args.pipeline)?;
    let output = match &args.into {
        Some(path) => {
            // The comma in `bucket(16, id)` separates no entries.
            let list = args.partition_by.join(",");
            let partition_by =
                split_top_level(&list, ',').into_iter().filter(|entry| !entry.is_empty()).map(str::to_owned).collect();
            SqlOutput::Table { url: resolve_path_argument(path)?, partition_by, format: args.table_format }
        }
        None if args.analyze => SqlOutput::Analysis,
        None if args.explain => SqlOutput::Plan,
        None => SqlOutput::Rows,
    };
    let sql_options = SqlOptions {
        query: args.query,
        tables: resolve_named_paths(args.tables)?,
        output: output.clone(),
        no_runtime_filter: args.no_runtime_filter,
        time_travel: args.silver_version.map(TimeTravel::Version).or(args.as_of.map(TimeTravel::AsOf)),
    };
    let default_format = if options.json { RowFormat::Json } else { RowFormat::Table };
    let mut printer = RowPrinter::new(args.format.unwrap_or(default_format));
    let job = Job::Pipeline(Box::new(config), Command::Sql(sql_options));
    match stream_rows(options, job, &mut printer).await? {
        // A closed pipe, as after `| head`, is not an error.
        ControlFlow::Break(()) => {}
        ControlFlow::Continue(_) if matches!(output, SqlOutput::Rows) => printer.print_footer()?,
        ControlFlow::Continue(result) => print_result(options, &result, || format_query_result(&result, &output)),
    }
    Ok(SUCCESS)
}

/// Runs `job` and passes its rows to `printer`. If standard output is closed, cancels `job` and returns `Break`.
async fn stream_rows(
    options: &GlobalOptions,
    job: Job,
    printer: &mut RowPrinter,
) -> Result<ControlFlow<(), QueryResult>> {
    let mut client = Client::connect(options).await?;
    let cancellation = client.cancellation.clone();
    let mut printer_result = Ok(ControlFlow::Continue(()));
    let on_rows = |ipc_stream: &[u8]| {
        if matches!(printer_result, Ok(ControlFlow::Continue(()))) {
            printer_result = printer.print_rows(ipc_stream);
        }
        if matches!(printer_result, Ok(ControlFlow::Break(())) | Err(_)) {
            cancellation.cancel();
        }
    };
    let job_result = client.submit_streaming_job(job, on_rows).await;
    client.close().await;
    // If the printer stopped, `job_result` reports only the cancellation.
    match printer_result? {
        ControlFlow::Break(()) => Ok(ControlFlow::Break(())),
        ControlFlow::Continue(()) => job_result.map(ControlFlow::Continue),
    }
}
