//! The errors of Spark SQL.

use std::fmt::Display;

use cupel_common::text::truncate;
use datafusion::common::DataFusionError;

const MAX_CONSTRUCT_LENGTH: usize = 120;
const MAX_VALUE_LENGTH: usize = 60;

/// Returns the error for a `construct` whose value in Spark is not reproduced. A `try_` function doesn't turn it into
/// null, as it does the errors that Spark raises too.
pub fn create_unsupported_error(construct: impl Display, advice: &str) -> DataFusionError {
    let text = construct.to_string();
    let construct = truncate(&text, MAX_CONSTRUCT_LENGTH);
    DataFusionError::Plan(format!("{construct} is not supported in Spark SQL; {advice}"))
}

pub fn create_invalid_value_error(text: &str, expected: impl Display) -> DataFusionError {
    DataFusionError::Execution(format!("'{}' is not a valid {expected}", truncate(text, MAX_VALUE_LENGTH)))
}

pub fn create_overflow_error() -> DataFusionError {
    DataFusionError::Execution("the result is out of range for its type".to_owned())
}

pub fn create_division_error() -> DataFusionError {
    DataFusionError::Execution("division by zero; use try_divide to get NULL instead".to_owned())
}
