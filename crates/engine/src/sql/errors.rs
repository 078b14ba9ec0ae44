//! The error messages that queries and expressions share.

use cupel_common::Error;
use cupel_common::schema::Field;
use cupel_common::text::{suggest_name, truncate};
use datafusion::common::DataFusionError;

use super::idioms::SPARK_ADVICE;
use super::spark::is_defined;

const MAX_MESSAGE_LENGTH: usize = 300;

/// Returns the first line of the root cause of `error`, without DataFusion's catalog name.
pub fn format_root_cause(error: &DataFusionError) -> String {
    let message = error.find_root().strip_backtrace().replace("datafusion.public.", "").replace("Arrow error: ", "");
    let first_line = truncate(message.lines().next().unwrap_or_default(), MAX_MESSAGE_LENGTH);
    let unknown_function = first_line.split_once("Invalid function '").and_then(|(_, rest)| rest.split_once('\''));
    match unknown_function {
        Some((name, _)) if is_defined(name) => format!("{first_line} Only Spark has it: {SPARK_ADVICE}"),
        _ => first_line.into_owned(),
    }
}

pub fn create_unknown_column_error(name: &str, columns: &[Field]) -> Error {
    let suggestion = suggest_name(name, columns.iter().map(|column| column.name.as_str()));
    Error::invalid(format!("there is no column `{name}`; {suggestion}"))
}
