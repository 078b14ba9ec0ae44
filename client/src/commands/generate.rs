//! `cupel generate`.

use cupel_common::Result;
use cupel_datagen::ExpectedCounts;
use cupel_proto::request::Job;

use super::exit_code::SUCCESS;
use crate::cli::{GlobalOptions, WorkloadArgs};
use crate::environment::{resolve_date, resolve_path_argument};
use crate::output::run::format_expected_counts;
use crate::output::terminal::print_result;
use crate::submit::submit_job;

pub async fn execute_generate(options: &GlobalOptions, output_directory: &str, args: WorkloadArgs) -> Result<u8> {
    let first_date = resolve_date(args.date);
    let job = Job::Generate(resolve_path_argument(output_directory)?, args.into_workload(first_date));
    let expected: ExpectedCounts = submit_job(options, job).await?;
    print_result(options, &expected, || format_expected_counts(&expected, output_directory));
    Ok(SUCCESS)
}
