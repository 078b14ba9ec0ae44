//! A parsed pipeline file, and the URLs of its tables.

use std::ops::Deref;

use serde::{Deserialize, Serialize};
use url::Url;

use super::path::resolve_url;
use super::pipeline::Pipeline;
use super::source_map::SourceMap;
use crate::error::{Error, Result};

/// A validated pipeline, with its base URL and the line number of each key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PipelineFile {
    pub pipeline: Pipeline,
    pub source_map: SourceMap,
    /// The directory against which relative paths are resolved.
    pub base_url: Url,
}

impl Deref for PipelineFile {
    type Target = Pipeline;

    fn deref(&self) -> &Pipeline {
        &self.pipeline
    }
}

impl PipelineFile {
    pub fn silver_url(&self) -> Result<Url> {
        resolve_url(&self.base_url, &self.silver.path)
    }

    pub fn dlq_url(&self) -> Result<Url> {
        self.resolve_secondary_url(self.dlq.path.as_deref(), "_dlq")
    }

    pub fn runs_url(&self) -> Result<Url> {
        self.resolve_secondary_url(self.runs.path.as_deref(), "_runs")
    }

    pub fn audit_url(&self) -> Result<Option<Url>> {
        self.dedup.audit_path.as_deref().map(|path| resolve_url(&self.base_url, path)).transpose()
    }

    pub fn state_url(&self) -> Result<Option<Url>> {
        self.state.path.as_deref().map(|path| resolve_url(&self.base_url, path)).transpose()
    }

    /// Returns the URLs of silver, the DLQ, the runs table and, if it is configured, the audit table.
    pub fn table_urls(&self) -> Result<Vec<Url>> {
        Ok([self.silver_url()?, self.dlq_url()?, self.runs_url()?].into_iter().chain(self.audit_url()?).collect())
    }

    /// Resolves `path`, which defaults to silver's path with `suffix` appended.
    fn resolve_secondary_url(&self, path: Option<&str>, suffix: &str) -> Result<Url> {
        if let Some(path) = path {
            return resolve_url(&self.base_url, path);
        }
        let mut url = self.silver_url()?;
        if url.path().len() <= 1 {
            return Err(Error::invalid(
                "silver is a whole bucket, so `dlq.path` and `runs.path` have no default; set them",
            ));
        }
        url.set_path(&format!("{}{suffix}", url.path()));
        Ok(url)
    }
}
