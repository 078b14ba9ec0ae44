//! The arguments of `erase` and `rollback`.

use std::path::PathBuf;

use clap::{ArgGroup, Args};

use super::values::parse_named_path;

#[derive(Args)]
#[command(group(ArgGroup::new("erased").args(["values", "values_file"]).required(true).multiple(true)))]
pub struct EraseArgs {
    /// Path of the pipeline file
    pub pipeline: PathBuf,
    /// Column of silver that identifies the rows to erase
    #[arg(long)]
    pub column: String,
    /// Value to erase; repeatable
    #[arg(long = "value", value_name = "VALUE", allow_hyphen_values = true)]
    pub values: Vec<String>,
    /// Text file with one value to erase on each line
    #[arg(long, value_name = "FILE")]
    pub values_file: Option<PathBuf>,
    /// Name and path of another table to erase from, such as bronze or gold; repeatable
    #[arg(long = "table", value_name = "NAME=PATH", value_parser = parse_named_path)]
    pub tables: Vec<(String, String)>,
    /// Also delete every old file that holds the rows. This ends time travel and rollback to before now
    #[arg(long)]
    pub purge: bool,
    /// Count the rows and dead letters that match, without deleting any
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
pub struct RollbackArgs {
    /// Path of the pipeline file
    pub pipeline: PathBuf,
    /// Id of the earliest run to undo, as `cupel history` shows it
    #[arg(long, value_name = "ID")]
    pub run_id: String,
    /// Undo the runs even if their input no longer exists
    #[arg(long)]
    pub force: bool,
    /// List the runs that would be undone, without undoing any
    #[arg(long)]
    pub dry_run: bool,
}
