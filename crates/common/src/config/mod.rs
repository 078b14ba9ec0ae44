//! The pipeline file: its keys and their defaults. `docs/pipeline-file.md` describes each.

mod alerts;
mod byte_count;
mod catalog;
mod column;
mod column_ddl;
mod date_placeholder;
mod dedup;
mod document;
mod kafka;
mod load;
mod path;
mod pipeline;
mod pipeline_file;
mod source;
mod source_map;
#[cfg(test)]
mod tests;
mod validate;
mod validate_changes;
mod validate_kafka;
mod yaml_node;

pub use alerts::{AlertChannel, AlertService, AlertsConfig, Secret, TimeSpan};
pub use byte_count::ByteCount;
pub use catalog::{CatalogConfig, StateConfig, TableFormat, is_catalog_url};
pub use column::{Column, FileField};
pub use dedup::{BloomConfig, DedupConfig, DedupMode, Lookback, WHOLE_ROW};
pub use kafka::{KAFKA_PREFIX, KafkaConfig, KafkaTopic, MessageField, OffsetSpec};
pub use path::resolve_url;
pub use pipeline::{DlqConfig, OnNewColumns, Pipeline, Rule, RuleAction, RunsConfig, SilverConfig};
pub use pipeline_file::PipelineFile;
pub use source::{Envelope, NO_CHARACTER, SourceConfig, SourceFormat};
pub use source_map::SourceMap;
pub use validate::MAX_COLUMNS;

pub use crate::dialect::Dialect;
