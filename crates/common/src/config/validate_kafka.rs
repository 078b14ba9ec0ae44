//! The checks of the settings that concern a Kafka source.

use super::kafka::{KafkaTopic, MessageField};
use super::pipeline_file::PipelineFile;
use super::source::SourceFormat;
use crate::error::Result;

pub fn validate_kafka_source(config: &PipelineFile) -> Result<()> {
    let source = &config.source;
    let create_error = |path: &str, message: &str| config.source_map.create_error(path, message);
    if !source.is_kafka() {
        return match (&source.kafka, source.format) {
            (Some(_), _) => Err(create_error("source.kafka", "this section needs a kafka:// URL in source.path")),
            (_, SourceFormat::Protobuf) => Err(create_error("source.format", "protobuf needs a kafka:// source")),
            _ => Ok(()),
        };
    }
    KafkaTopic::parse(&source.path).map_err(|message| create_error("source.path", message))?;
    let registry_url = source.kafka.clone().unwrap_or_default().parse_registry_url();
    let registry_url = registry_url.map_err(|message| create_error("source.kafka.schema_registry", message))?;
    match source.format {
        SourceFormat::Json | SourceFormat::Jsonl => {}
        SourceFormat::Avro | SourceFormat::Protobuf if registry_url.is_some() => {}
        SourceFormat::Avro | SourceFormat::Protobuf => {
            let message = "this format needs source.kafka.schema_registry, or --schema-registry for `init` and `land`";
            return Err(create_error("source.format", message));
        }
        _ => return Err(create_error("source.format", "expected json, avro or protobuf for a Kafka topic")),
    }
    if source.encoding.is_some() {
        return Err(create_error("source.encoding", "the text in Kafka messages must be UTF-8"));
    }
    for (index, column) in config.columns.iter().enumerate() {
        MessageField::parse(column.from.as_deref().unwrap_or_default())
            .map_err(|message| create_error(&format!("columns[{index}].from"), &message))?;
    }
    Ok(())
}
