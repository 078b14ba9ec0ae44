//! The `runs` table: one row for each committed or aborted run.

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Int64Type, TimestampMicrosecondType};
use arrow::json::ReaderBuilder;
use chrono::Utc;
use cupel_common::schema::{Field, FieldNaming, Type, build_arrow_schema};
use cupel_common::summary::RunSummary;
use cupel_common::{Context, Result};
use cupel_storage::{Storage, try_par_map};
use cupel_table::parquet::{DataFileReader, TableWriter, WriteOptions};
use cupel_table::{DataFile, StatValue, Table, TableDescriptor, TableMetadata};
use serde_json::{Value, json};
use url::Url;

use crate::state::{RunRecord, TransactionId};
use crate::tables::add_missing_columns;

/// A table from before 0.3 gains these columns with its next run, and they are null in the earlier rows.
const NULLABLE_COUNT_COLUMNS: [&str; 2] = ["filtered_records", "deleted_records"];
const COLUMNS: [(&str, &str); 32] = [
    ("pipeline_name", "string"),
    ("pipeline_version", "string"),
    ("run_id", "string"),
    ("processing_date", "date"),
    ("status", "string"),
    ("alert", "string"),
    ("trend", "string"),
    ("total_records", "bigint"),
    ("clean_records", "bigint"),
    ("quarantined_records", "bigint"),
    ("written_records", "bigint"),
    ("updated_records", "bigint"),
    ("duplicates_in_batch", "bigint"),
    ("duplicates_in_history", "bigint"),
    ("quarantine_rate", "double"),
    ("quarantine_by_category", "map<string, bigint>"),
    ("quarantine_by_reason", "map<string, bigint>"),
    ("warnings_by_rule", "map<string, bigint>"),
    ("new_fields", "map<string, bigint>"),
    ("source_schema_hash", "string"),
    ("stopped_by", "string"),
    ("run_duration_seconds", "double"),
    ("recorded_at", "timestamp"),
    ("silver_version", "bigint"),
    ("files_read", "bigint"),
    ("files_failed", "bigint"),
    ("shuffle_bytes", "bigint"),
    ("executors", "bigint"),
    // The output of `run --json`, which includes the Bloom filter's counts and each stage's duration.
    ("summary", "string"),
    ("source_files", "array<string>"),
    ("filtered_records", "bigint"),
    ("deleted_records", "bigint"),
];
/// The total, quarantined and clean records, followed by the counts that the clean records are divided into.
const COUNT_COLUMNS: [&str; 7] = [
    "total_records",
    "quarantined_records",
    "clean_records",
    "written_records",
    "updated_records",
    "duplicates_in_batch",
    "duplicates_in_history",
];
const WRITER_MEMORY_BYTES: u64 = 64 << 20;

/// Returns the metadata that `table` needs to take a run's row.
pub fn plan_runs_metadata(table: &Table) -> Result<TableMetadata> {
    let fields = COLUMNS.map(|(name, ty)| Field::new(name, ty.parse::<Type>().expect("the types are valid")));
    match table.metadata() {
        Some(metadata) => add_missing_columns(table, metadata, &fields),
        None => Ok(table.plan_creation(&fields, &[])),
    }
}

pub fn write_run_row(
    storage: &Storage,
    table_url: &Url,
    metadata: &TableMetadata,
    run: &RunRecord,
    transaction_id: TransactionId,
) -> Result<Vec<DataFile>> {
    let descriptor = TableDescriptor::new(table_url, metadata)?;
    let schema = build_arrow_schema(&descriptor.fields, FieldNaming::Logical);
    let mut decoder = ReaderBuilder::new(schema).build_decoder()?;
    decoder.serialize(&[build_run_row(run)?])?;
    let options = WriteOptions {
        high_cardinality_columns: descriptor.find_columns(["summary"])?,
        ..WriteOptions::new(table_url, transaction_id.0)
    };
    let mut writer = TableWriter::new(storage, &descriptor, &options, &|_| Ok(None), WRITER_MEMORY_BYTES)?;
    if let Some(batch) = decoder.flush()? {
        writer.write(&batch)?;
    }
    writer.finish()
}

/// Returns a JSON object with the keys of [`COLUMNS`], among others.
fn build_run_row(run: &RunRecord) -> Result<Value> {
    let summary = &run.summary;
    let rows = &summary.rows;
    // A column that has the name of a field of the summary takes that field's value.
    let mut row = serde_json::to_value(summary)?;
    for (name, value) in [
        ("pipeline_name", json!(summary.pipeline)),
        ("pipeline_version", json!(run.version)),
        ("total_records", json!(rows.read)),
        ("clean_records", json!(rows.read - rows.quarantined)),
        ("quarantined_records", json!(rows.quarantined)),
        ("written_records", json!(rows.written)),
        ("updated_records", json!(rows.updated)),
        ("filtered_records", json!(rows.filtered)),
        ("deleted_records", json!(rows.deleted)),
        ("duplicates_in_batch", json!(rows.duplicates_in_batch)),
        ("duplicates_in_history", json!(rows.duplicates_in_history)),
        ("run_duration_seconds", json!(summary.seconds.total)),
        ("recorded_at", json!(Utc::now())),
        ("files_read", json!(summary.files.read)),
        ("files_failed", json!(summary.files.failed)),
        ("summary", json!(serde_json::to_string(summary)?)),
        ("source_files", json!(run.files)),
    ] {
        row[name] = value;
    }
    Ok(row)
}

/// Returns the runs of `pipeline`, oldest first. If `run_id` is set, it returns only those with that id.
pub fn load_run_summaries(
    storage: &Storage,
    table: &Table,
    pipeline: &str,
    run_id: Option<&str>,
) -> Result<Vec<RunSummary>> {
    let Some(descriptor) = table.get_descriptor()? else { return Ok(Vec::new()) };
    let may_contain = |file: &DataFile, column_index: usize, text: &str| {
        let value = StatValue::Text(text.to_owned());
        let range = file.get_column_statistics(&descriptor, column_index).range;
        range.is_none_or(|(min, max)| min <= value && value <= max)
    };
    let pipeline_column = descriptor.find_column("pipeline_name")?;
    let run_id_column = descriptor.find_column("run_id")?;
    let mut files = table.list_files()?;
    files.retain(|file| {
        may_contain(file, pipeline_column, pipeline) && run_id.is_none_or(|id| may_contain(file, run_id_column, id))
    });

    let reader = DataFileReader::new(storage, &descriptor, descriptor.find_columns(["recorded_at", "summary"])?);
    let runs_by_file = try_par_map(&files, |file| read_summaries(&reader, file))?;
    let mut runs = Vec::from_iter(runs_by_file.into_iter().flatten());
    runs.retain(|(_, run)| run.pipeline == pipeline && run_id.is_none_or(|id| run.run_id == id));
    runs.sort_by_key(|(recorded_at, _)| *recorded_at);
    Ok(runs.into_iter().map(|(_, run)| run).collect())
}

/// Returns the `recorded_at` and the `summary`, which `reader` projects, of each row of `file` that has a summary.
fn read_summaries(reader: &DataFileReader<'_>, file: &DataFile) -> Result<Vec<(Option<i64>, RunSummary)>> {
    let mut runs = Vec::new();
    reader.read_live_rows(file, &[], |batch| {
        let timestamps = batch.column(0).as_primitive::<TimestampMicrosecondType>();
        for (recorded_at, json) in timestamps.iter().zip(batch.column(1).as_string::<i32>()) {
            if let Some(json) = json {
                runs.push((recorded_at, serde_json::from_str::<RunSummary>(json).context("the `summary` of a run")?));
            }
        }
        Ok(())
    })?;
    Ok(runs)
}

/// Returns the locations of the files that the committed runs `run_ids` of `pipeline` have read.
pub fn list_source_files(storage: &Storage, table: &Table, pipeline: &str, run_ids: &[String]) -> Result<Vec<String>> {
    let Some(descriptor) = table.get_descriptor()? else { return Ok(Vec::new()) };
    let columns = descriptor.find_columns(["pipeline_name", "run_id", "status", "source_files"])?;
    let reader = DataFileReader::new(storage, &descriptor, columns);
    let read_locations = |file: &DataFile| {
        let mut locations = Vec::new();
        reader.read_live_rows(file, &[], |batch| {
            let [pipelines, ids, statuses] = [0, 1, 2].map(|index| batch.column(index).as_string::<i32>());
            for (row, files) in batch.column(3).as_list::<i32>().iter().enumerate() {
                let is_selected = pipelines.value(row) == pipeline
                    && statuses.value(row) == "committed"
                    && run_ids.iter().any(|id| id == ids.value(row));
                if let Some(files) = files.filter(|_| is_selected) {
                    locations.extend(files.as_string::<i32>().iter().flatten().map(str::to_owned));
                }
            }
            Ok(())
        })?;
        Ok(locations)
    };
    Ok(try_par_map(&table.list_files()?, read_locations)?.concat())
}

/// Returns the number of runs of `pipeline`, and the ids of those whose counts do not add up.
pub fn find_unbalanced_runs(storage: &Storage, table: &Table, pipeline: &str) -> Result<(u64, Vec<String>)> {
    let Some(descriptor) = table.get_descriptor()? else { return Ok((0, Vec::new())) };
    let mut columns = descriptor.find_columns(["pipeline_name", "run_id", "status"].iter().chain(&COUNT_COLUMNS))?;
    columns.extend(NULLABLE_COUNT_COLUMNS.iter().filter_map(|name| descriptor.find_column(name).ok()));
    let reader = DataFileReader::new(storage, &descriptor, columns);
    let check_file = |file: &DataFile| {
        let mut run_count = 0;
        let mut unbalanced_ids = Vec::new();
        reader.read_live_rows(file, &[], |batch| {
            let [pipelines, run_ids, statuses] = [0, 1, 2].map(|index| batch.column(index).as_string::<i32>());
            for row_index in (0..batch.num_rows()).filter(|&row_index| pipelines.value(row_index) == pipeline) {
                run_count += 1;
                if !is_run_balanced(&batch, row_index, statuses.value(row_index) == "committed") {
                    unbalanced_ids.push(run_ids.value(row_index).to_owned());
                }
            }
            Ok(())
        })?;
        Ok((run_count, unbalanced_ids))
    };
    let results = try_par_map(&table.list_files()?, check_file)?;
    let run_count = results.iter().map(|(run_count, _)| run_count).sum();
    Ok((run_count, results.into_iter().flat_map(|(_, unbalanced_ids)| unbalanced_ids).collect()))
}

fn is_run_balanced(batch: &RecordBatch, row_index: usize, is_committed: bool) -> bool {
    let [total, quarantined, clean, clean_outcomes @ ..] =
        COUNT_COLUMNS.map(|name| i128::from(batch[name].as_primitive::<Int64Type>().value(row_index)));
    let other_columns = NULLABLE_COUNT_COLUMNS.iter().filter_map(|name| batch.column_by_name(name));
    let other_outcomes = other_columns
        .filter(|counts| counts.is_valid(row_index))
        .map(|counts| i128::from(counts.as_primitive::<Int64Type>().value(row_index)));
    // An aborted run ends before its clean records are deduplicated and written.
    total == quarantined + clean && (!is_committed || clean == other_outcomes.chain(clean_outcomes).sum::<i128>())
}
