//! Converts between DataFusion's errors and Cupel's.

use ballista_core::error::BallistaError;
use cupel_common::fetch::build_fetch_error;
use cupel_common::text::truncate;
use cupel_common::{Error, ErrorKind};
use datafusion::common::DataFusionError;

use crate::sql::format_root_cause;

const MAX_FEATURE_NAME_LENGTH: usize = 80;
const OUT_OF_MEMORY_MESSAGE: &str = "the query needs more than --memory";

/// Reports every error that is not from storage or from the memory limit as an invalid query.
pub fn map_datafusion_error(error: DataFusionError) -> Error {
    match error.find_root() {
        DataFusionError::External(inner) if inner.is::<Error>() => Error::from_reader(&**inner),
        DataFusionError::External(inner) if let Some(error) = inner.downcast_ref::<BallistaError>() => {
            map_shuffle_error(error)
        }
        DataFusionError::ResourcesExhausted(message) => Error::failed(format!("{OUT_OF_MEMORY_MESSAGE}: {message}")),
        DataFusionError::IoError(inner) => {
            Error::failed(format!("the query can't spill to the temporary directory: {inner}"))
        }
        DataFusionError::NotImplemented(feature) => {
            Error::invalid(format!("this is not supported: {}", truncate(feature, MAX_FEATURE_NAME_LENGTH)))
        }
        _ => Error::invalid(format_root_cause(&error)),
    }
}

pub fn map_ballista_error(error: BallistaError) -> Error {
    match error {
        BallistaError::DataFusionError(inner) => map_datafusion_error(*inner),
        other => map_shuffle_error(&other),
    }
}

fn map_shuffle_error(error: &BallistaError) -> Error {
    match error {
        BallistaError::FetchFailed(address, _, _, cause) => build_fetch_error(address, cause),
        other => Error::failed(other),
    }
}

/// Returns whether `error` reports that a task's memory pool refused an operator.
pub fn is_out_of_memory(error: &Error) -> bool {
    error.kind == ErrorKind::Failed && error.message.contains(OUT_OF_MEMORY_MESSAGE)
}

/// Wraps `error` for DataFusion. [`map_datafusion_error`] unwraps one of Cupel's.
pub fn wrap_external_error(error: impl std::error::Error + Send + Sync + 'static) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}
