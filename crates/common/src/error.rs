//! The error type of all crates. Its kind tells the caller how to handle it.

use std::error::Error as StdError;
use std::fmt::Display;
use std::io;

use arrow::error::ArrowError;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

const FAILURE_EXIT_CODE: u8 = 1;
const USAGE_EXIT_CODE: u8 = 2;
pub(crate) const ABORTED_EXIT_CODE: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// The user has to correct a command, a pipeline file or a table's schema.
    Invalid,
    /// The operation failed, and an immediate retry would fail too.
    Failed,
    /// The operation failed, and a retry may succeed.
    Transient,
    /// An object is absent, or is no longer the version that was listed.
    NotFound,
    /// Another writer committed first, so the transaction has to restart.
    CommitConflict,
    /// An executor's staged files are lost or unreachable, so the tasks that wrote them have to run again.
    FetchFailed,
    /// A store lacks a capability that Cupel needs.
    Unsupported,
    /// A file's bytes are malformed, although the store delivered them.
    Corrupt,
    /// The job was cancelled.
    Cancelled,
    /// The source no longer has the input that follows the checkpoint, so the user has to move the checkpoint.
    InputLost,
}

#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub fn failed(message: impl Display) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    pub fn transient(message: impl Display) -> Self {
        Self::new(ErrorKind::Transient, message)
    }

    pub fn corrupt(message: impl Display) -> Self {
        Self::new(ErrorKind::Corrupt, message)
    }

    pub fn not_found(message: impl Display) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    pub fn commit_conflict(message: impl Display) -> Self {
        Self::new(ErrorKind::CommitConflict, message)
    }

    pub fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "cancelled")
    }

    pub fn exit_code(&self) -> u8 {
        match self.kind {
            ErrorKind::Invalid => USAGE_EXIT_CODE,
            ErrorKind::InputLost => ABORTED_EXIT_CODE,
            _ => FAILURE_EXIT_CODE,
        }
    }

    /// Returns the store's error that a decompressor or a Parquet reader has wrapped in `error`. Without one, the bytes
    /// were delivered and are corrupt.
    pub fn from_reader(error: &(dyn StdError + 'static)) -> Self {
        Self::find_source(error).unwrap_or_else(|| Self::corrupt(error))
    }

    fn find_source(error: &(dyn StdError + 'static)) -> Option<Self> {
        if let Some(cupel_error) = error.downcast_ref::<Self>() {
            return Some(cupel_error.clone());
        }
        // The `source` of an I/O error skips the error that it wraps.
        match error.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
            Some(wrapped_error) => Self::find_source(wrapped_error),
            None => Self::find_source(error.source()?),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::from_reader(&error)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        Self::find_source(&error).unwrap_or_else(|| Self::failed(error))
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::corrupt(error)
    }
}

pub trait Context<T> {
    /// Prefixes an error's message with `location`, and keeps its kind.
    fn context(self, location: impl Display) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context(self, location: impl Display) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            Error::new(error.kind, format!("{location}: {error}"))
        })
    }
}
