//! Creates a validated [`PipelineFile`].

use serde_json::json;
use url::Url;

use super::document::parse_document;
use super::pipeline_file::PipelineFile;
use super::source::SourceConfig;
use super::source_map::SourceMap;
use super::validate::{validate_paths, validate_pipeline};
use crate::error::Result;

impl PipelineFile {
    /// Parses and validates `text`. Error messages cite `file_name`, and `get_variable` returns the value of each
    /// `${NAME}`.
    pub fn parse(
        text: &str,
        file_name: &str,
        base_url: Url,
        get_variable: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self> {
        let (mut pipeline, source_map) = parse_document(text, file_name, get_variable)?;
        pipeline.apply_envelope();
        let config = Self { pipeline, source_map, base_url };
        validate_pipeline(&config)?;
        Ok(config)
    }

    /// Returns the pipeline of a `command` that takes a source and a table as arguments. It declares no columns.
    pub fn for_command(
        command: &str,
        name: &str,
        source: SourceConfig,
        table_path: &str,
        base_url: Url,
    ) -> Result<Self> {
        let sections = json!({
            "name": name, "source": source, "silver": {"path": table_path}, "columns": [], "dedup": {"key": []}
        });
        let config =
            Self { pipeline: serde_json::from_value(sections)?, source_map: SourceMap::new(command), base_url };
        validate_paths(&config)?;
        Ok(config)
    }
}
