//! Formats the results of `cupel check`, `index`, `land`, `sql`, `maintain` and `verify`.

use std::path::Path;

use bytesize::ByteSize;
use console::style;
use cupel_common::options::SqlOutput;
use cupel_common::summary::{
    CheckResult, IndexResult, LandResult, MaintainResult, QueryResult, RunStatus, VerifyResult,
};
use cupel_common::text::{escape_for_display, format_count, pluralize};

use super::terminal::truncate_and_escape;

const MAX_COLUMN_LIST_LENGTH: usize = 400;

pub fn format_check_result(result: &CheckResult, pipeline_path: &Path) -> String {
    let columns = pluralize(result.columns as u64, "column");
    let rules = pluralize(result.rules as u64, "rule");
    let silver_state = match result.silver_version {
        Some(version) => format!("silver is at version {version}"),
        None => "the first run creates silver".to_owned(),
    };
    format!("{} is valid: {columns}, {rules}; {silver_state}.", pipeline_path.display())
}

pub fn format_index_result(result: &IndexResult) -> String {
    let keys = pluralize(result.keys, "key");
    let files = pluralize(result.files, "file");
    format!("The index covers {keys} in {files}; {} needed indexing.", format_count(result.files_indexed))
}

pub fn format_land_result(result: &LandResult) -> String {
    let title = match result.table_version {
        Some(version) if result.status == RunStatus::Committed => {
            let rows = pluralize(result.rows, "row");
            let files = pluralize(result.files.read, "file");
            format!("Landed {rows} from {files}, as version {version}.")
        }
        _ => "Nothing new was landed.".to_owned(),
    };
    let mut lines = vec![title];
    if !result.columns_added.is_empty() {
        let column_names = truncate_and_escape(&result.columns_added.join(", "), MAX_COLUMN_LIST_LENGTH);
        lines.push(format!("  New columns: {column_names}"));
    }
    if result.rows_rescued > 0 {
        lines.push(format!("  Rows with values in _rescued_data: {}", format_count(result.rows_rescued)));
    }
    if result.files.failed > 0 {
        let file_count = format_count(result.files.failed);
        lines.push(format!("  Unreadable files, which the next landing tries again: {file_count}"));
    }
    lines.join("\n")
}

pub fn format_query_result(result: &QueryResult, output: &SqlOutput) -> String {
    let plan = result.plan.lines().map(escape_for_display).collect::<Vec<_>>().join("\n");
    let rows = pluralize(result.rows, "row");
    match (output, result.table_version) {
        (SqlOutput::Table { .. }, Some(version)) => {
            format!("Wrote {rows} in {}, as version {version}.", pluralize(result.partitions_replaced, "partition"))
        }
        (SqlOutput::Analysis, _) => {
            let read_size = ByteSize(result.bytes_read);
            let shuffle_size = ByteSize(result.shuffle_bytes);
            format!("{plan}\n\n{rows} in {:.2} s; read {read_size}, shuffled {shuffle_size}.", result.seconds)
        }
        _ => plan,
    }
}

pub fn format_maintain_results(results: &[MaintainResult], dry_run: bool) -> String {
    if results.is_empty() {
        return "The pipeline has no tables yet.".to_owned();
    }
    let header = format!("  {:7}{:>10}{:>9}{:>9}{:>10}  freed", "files", "rewritten", "into", "indexed", "vacuumed");
    let mut lines = vec![style(header).dim().to_string()];
    for result in results {
        lines.push(format!(
            "  {:7}{:>10}{:>9}{:>9}{:>10}  {}",
            escape_for_display(&result.table),
            format_count(result.files_rewritten),
            format_count(result.files_written),
            format_count(result.files_indexed),
            format_count(result.files_vacuumed),
            ByteSize(result.bytes_vacuumed)
        ));
    }
    if dry_run {
        lines.push("A dry run: nothing was changed.".to_owned());
    }
    lines.join("\n")
}

pub fn format_verify_result(result: &VerifyResult) -> String {
    let rows = pluralize(result.rows, "row");
    let files = pluralize(result.files, "file");
    let runs = pluralize(result.runs, "run");
    let mut lines = vec![format!("Checked {rows} in {files}, and {runs}.")];
    for finding in &result.findings {
        lines.push(format!("{} {}. For example:", style("finding:").red().bold(), finding.message));
        lines.extend(finding.samples.iter().map(|sample| format!("  {}", escape_for_display(sample))));
    }
    if result.findings.is_empty() {
        lines.push("Every key is unique, the counts add up, and the index agrees with the data.".to_owned());
    }
    if result.files_unindexed > 0 {
        lines.push(format!("The next run builds the index of {}.", pluralize(result.files_unindexed, "file")));
    }
    lines.join("\n")
}
