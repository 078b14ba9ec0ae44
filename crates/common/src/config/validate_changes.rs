//! Validates the settings for deletes, and the table properties that decide how rows are changed.

use super::dedup::{DedupMode, WHOLE_ROW};
use super::pipeline_file::PipelineFile;
use super::source::SourceFormat;
use crate::error::Result;

/// The Delta properties that are true or false.
const DELTA_FLAGS: [&str; 7] = [
    "appendOnly",
    "autoOptimize.autoCompact",
    "autoOptimize.optimizeWrite",
    "enableChangeDataFeed",
    "enableDeletionVectors",
    "enableExpiredLogCleanup",
    "tuneFileSizesForRewrites",
];
/// Any property besides these and [`DELTA_FLAGS`] may need a protocol change or a backfill.
const DELTA_SETTINGS: [&str; 7] = [
    "checkpointInterval",
    "dataSkippingNumIndexedCols",
    "dataSkippingStatsColumns",
    "deletedFileRetentionDuration",
    "isolationLevel",
    "logRetentionDuration",
    "targetFileSize",
];

pub(super) fn validate_deletes(config: &PipelineFile) -> Result<()> {
    let (source, dedup) = (&config.source, &config.dedup);
    let fail = |path: &str, message: &str| Err(config.source_map.create_error(path, message));
    let settings = [
        ("source.envelope", source.envelope.is_some()),
        ("source.apply_deletes", source.apply_deletes),
        ("dedup.delete_when", dedup.delete_when.is_some()),
    ];
    let Some((path, _)) = settings.into_iter().find(|(_, is_set)| *is_set) else { return Ok(()) };
    if dedup.mode != DedupMode::Upsert {
        return fail(path, "deletes need `dedup.mode: upsert`");
    }
    if dedup.key == [WHOLE_ROW] {
        return fail(path, "deletes need a `dedup.key` that names columns");
    }
    if source.envelope.is_some() && source.format == SourceFormat::Csv {
        return fail(path, "a CSV file can't hold Debezium's events");
    }
    if source.envelope.is_some() && source.apply_deletes {
        return fail("source.apply_deletes", "remove this key, since Debezium's own events carry the deletes");
    }
    if source.apply_deletes && !source.is_table() && !source.is_kafka() {
        return fail(
            path,
            "only a Delta table, an Iceberg table or a Kafka topic has deletes; see `dedup.delete_when`",
        );
    }
    let is_of_message = |name: &String| {
        let path = config.find_column(name).and_then(|column| column.from.as_deref());
        path.is_some_and(|path| path.starts_with("_kafka."))
    };
    if source.apply_deletes && source.is_kafka() && !dedup.latest_by.iter().all(is_of_message) {
        return fail("dedup.latest_by", "a tombstone has no value, so these columns must be `from` a `_kafka` field");
    }
    Ok(())
}

pub(super) fn validate_table_properties(config: &PipelineFile) -> Result<()> {
    for (key, value) in &config.silver.properties {
        let message = match key.strip_prefix("delta.") {
            Some(name) if DELTA_FLAGS.contains(&name) && !matches!(value.as_str(), "true" | "false") => {
                format!("`{key}` must be true or false, but is `{value}`")
            }
            Some(name) if DELTA_FLAGS.contains(&name) || DELTA_SETTINGS.contains(&name) => continue,
            None if !key.starts_with("cupel.") && key != "format-version" => continue,
            _ => format!("Cupel can't set `{key}`; check its spelling, or set it with another engine"),
        };
        return Err(config.source_map.create_error("silver.properties", message));
    }
    Ok(())
}
