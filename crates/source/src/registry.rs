//! Selects the implementation of a source. A new source adds its cases here.

use chrono::NaiveDate;
use cupel_common::Result;
use cupel_common::config::{SourceFormat, TableFormat, is_catalog_url, resolve_url};

use crate::dlq::DlqReader;
use crate::file::{FileReader, FileSource, guess_file_formats};
use crate::kafka::{KafkaReader, KafkaSource, guess_message_formats};
use crate::reader::SplitReader;
use crate::source::{Source, SourceContext};
use crate::split::{ReaderSpec, SourceKind};
use crate::table::{TableReader, TableSource};

/// Returns the source that `context.config` describes.
pub fn create_source(context: SourceContext<'_>) -> Box<dyn Source + '_> {
    match context.config.source.format {
        _ if context.config.source.is_kafka() => Box::new(KafkaSource::new(context)),
        SourceFormat::Delta | SourceFormat::Iceberg => Box::new(TableSource::new(context)),
        _ => Box::new(FileSource::new(context)),
    }
}

pub fn create_reader(spec: &ReaderSpec) -> Result<Box<dyn SplitReader>> {
    Ok(match spec.kind {
        SourceKind::File => Box::new(spec.options.parse::<FileReader>()?),
        SourceKind::Table => Box::new(spec.options.parse::<TableReader>()?),
        SourceKind::Dlq => Box::new(spec.options.parse::<DlqReader>()?),
        SourceKind::Kafka => Box::new(spec.options.parse::<KafkaReader>()?),
    })
}

/// Returns the formats that the source's path may have on `date`, most likely first.
pub fn detect_formats(context: SourceContext<'_>, date: NaiveDate) -> Result<Vec<SourceFormat>> {
    if context.config.source.is_kafka() {
        return Ok(guess_message_formats(&context.config.source));
    }
    if is_catalog_url(&resolve_url(&context.config.base_url, &context.config.source.path)?) {
        return Ok(vec![SourceFormat::Iceberg]);
    }
    let (directory, formats) = guess_file_formats(context, date)?;
    let table = directory.map(|url| context.catalog.load_table(context.storage, context.config, &url)).transpose()?;
    Ok(match table.filter(|table| table.exists()).map(|table| table.format()) {
        Some(TableFormat::Delta) => vec![SourceFormat::Delta],
        Some(TableFormat::Iceberg) => vec![SourceFormat::Iceberg],
        None => formats,
    })
}
