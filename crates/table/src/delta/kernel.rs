//! Connects the Delta kernel to Cupel's storage and errors.

use std::fmt::Display;
use std::sync::Arc;

use cupel_common::{Error, Result};
use cupel_storage::{Storage, display_url, map_store_error, redact_urls};
use delta_kernel::{Engine, KernelError};
use delta_kernel_engine::DefaultEngineBuilder;
use delta_kernel_engine::executor::tokio::TokioMultiThreadExecutor;
use url::Url;

pub fn create_engine(storage: &Storage, table_url: &Url) -> Result<impl Engine + use<>> {
    let executor = TokioMultiThreadExecutor::new(storage.runtime().clone());
    Ok(DefaultEngineBuilder::new(storage.get_object_store(table_url)?).with_task_executor(Arc::new(executor)).build())
}

pub fn map_kernel_error(table_url: &Url, error: impl Into<delta_kernel::Error>) -> Error {
    let table = display_url(table_url);
    let build_read_error = |cause: &dyn Display| {
        Error::failed(format!("{table}: can't read the Delta log: {}", redact_urls(&cause.to_string())))
    };
    let cause = match error.into() {
        delta_kernel::Error::Kernel(cause) => cause,
        delta_kernel::Error::Delta(error) => match error.try_into_kernel_error() {
            Ok(cause) => cause,
            Err(error) => return build_read_error(&error),
        },
        other => return build_read_error(&other),
    };
    match cause {
        KernelError::Backtraced { source, .. } => map_kernel_error(table_url, *source),
        KernelError::ObjectStore(error) => map_store_error(table_url, &error),
        KernelError::Unsupported(cause) => {
            Error::invalid(format!("{table} uses a Delta feature that Cupel doesn't support: {cause}"))
        }
        KernelError::FileNotFound(path) => Error::not_found(format!("{table}: the Delta log lacks {path}")),
        other => build_read_error(&other),
    }
}
