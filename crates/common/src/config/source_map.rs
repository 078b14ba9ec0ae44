//! The line numbers of a pipeline file's keys, for error messages.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::iter;

use serde::{Deserialize, Serialize};

use crate::error::Error;

/// Maps the path of each key, such as `rules[1].check`, to its line number.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SourceMap {
    /// The name of the pipeline file, or the command whose arguments replace it.
    #[serde(rename = "file")]
    origin: String,
    lines: BTreeMap<String, u64>,
}

impl SourceMap {
    pub(super) fn new(origin: &str) -> Self {
        Self { origin: origin.to_owned(), lines: BTreeMap::new() }
    }

    pub(super) fn insert_line(&mut self, path: &str, line: u64) {
        self.lines.insert(path.to_owned(), line);
    }

    /// Returns an error that cites the line of the key at `path`, or of its nearest ancestor if the key is absent.
    pub fn create_error(&self, path: &str, message: impl Display) -> Error {
        let mut ancestors = iter::successors(Some(path), |path| path.rfind(['.', '[']).map(|end| &path[..end]));
        match ancestors.find_map(|path| self.lines.get(path)) {
            Some(line) => Error::invalid(format!("{}, line {line}, at {path}: {message}", self.origin)),
            None => Error::invalid(format!("{}: {message}", self.origin)),
        }
    }
}
