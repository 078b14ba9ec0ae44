//! Classifies the errors of file systems and object stores.

use std::error::Error as StdError;
use std::path::Path;
use std::{io, iter};

use cupel_common::text::truncate;
use cupel_common::{Error, ErrorKind, Result};
use http::StatusCode;
use object_store::RetryError;
use tokio_util::sync::CancellationToken;
use url::Url;

use crate::redact::redact_urls;
use crate::urls::display_url;

const MAX_CAUSE_CHARACTERS: usize = 600;

/// Converts an error of the kind `NotFound` to `None`.
pub fn not_found_as_none<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub(crate) fn check_not_cancelled(cancellation: &CancellationToken) -> Result<()> {
    if cancellation.is_cancelled() { Err(Error::cancelled()) } else { Ok(()) }
}

/// Converts the error of an operation on the local `path`.
pub(crate) fn map_io_error(path: &Path, error: &io::Error) -> Error {
    if let Some(wrapped_error) = error.get_ref().and_then(|inner| inner.downcast_ref::<Error>()) {
        return wrapped_error.clone();
    }
    let kind = match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => ErrorKind::NotFound,
        _ => ErrorKind::Failed,
    };
    Error::new(kind, format!("{}: {error}", path.display()))
}

/// Converts the error of an operation on `url`, and removes the secrets from its message.
pub fn map_store_error(url: &Url, error: &object_store::Error) -> Error {
    // The credential provider and the HTTP layer classify their own errors.
    let (kind, cause) = match find_cause::<Error>(error) {
        Some(cause) => (cause.kind, cause.message.clone()),
        None => (classify_error(error), error.to_string()),
    };
    Error::new(kind, format!("{}: {}", display_url(url), truncate(&redact_urls(&cause), MAX_CAUSE_CHARACTERS)))
}

fn find_cause<T: StdError + 'static>(error: &object_store::Error) -> Option<&T> {
    let error: &(dyn StdError + 'static) = error;
    iter::successors(Some(error), |&cause| cause.source()).find_map(|cause| cause.downcast_ref())
}

fn classify_error(error: &object_store::Error) -> ErrorKind {
    use object_store::Error::{AlreadyExists, Generic, NotFound, Precondition};
    let response = find_cause::<RetryError>(error);
    let status = response.and_then(RetryError::status);
    let code = response.and_then(RetryError::body).and_then(parse_error_code);
    match error {
        // 409 reports a concurrent operation, except that Azure also uses it for a blob that exists.
        AlreadyExists { .. } if status == Some(StatusCode::CONFLICT) && code != Some("BlobAlreadyExists") => {
            ErrorKind::Transient
        }
        // A rejected create is reported only if the read-back finds the object deleted.
        NotFound { .. } | Precondition { .. } | AlreadyExists { .. } => ErrorKind::NotFound,
        // S3 responds to a stalled upload with 400 `RequestTimeout`.
        Generic { .. } if status != Some(StatusCode::BAD_REQUEST) || code == Some("RequestTimeout") => {
            ErrorKind::Transient
        }
        _ => ErrorKind::Failed,
    }
}

/// Returns the `Code` element of an XML error response. `object_store` exposes the body, but not the code.
fn parse_error_code(body: &str) -> Option<&str> {
    let (_, remainder) = body.split_once("<Code>")?;
    let (code, _) = remainder.split_once("</Code>")?;
    Some(code.trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn error_code_is_read_only_from_the_code_element() {
        for (body, expected) in [
            ("<Error><Code> RequestTimeout </Code></Error>", Some("RequestTimeout")),
            ("<Error><Key>RequestTimeout</Key><Code>InvalidArgument</Code></Error>", Some("InvalidArgument")),
            ("Bad Request", None),
        ] {
            assert_eq!(parse_error_code(body), expected);
        }
    }
}
