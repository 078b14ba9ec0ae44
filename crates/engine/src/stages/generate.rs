//! Writes a generated workload: its history as data files of the silver table, and its batches as input files.

use std::io::Write;
use std::ops::Range;

use arrow::array::{RecordBatch, new_null_array};
use cupel_common::config::SourceFormat;
use cupel_common::schema::{FieldNaming, build_arrow_schema};
use cupel_common::summary::RowCounts;
use cupel_common::{BATCH_ROWS, Error, Result};
use cupel_datagen::Workload;
use cupel_table::DataFile;
use cupel_table::parquet::create_parquet_writer;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::stage::{Stage, TaskContext};
use crate::write_target::WriteTarget;

#[derive(Serialize, Deserialize)]
pub struct GenerateStage {
    pub workload: Workload,
    pub silver: WriteTarget,
}

#[derive(Serialize, Deserialize)]
pub enum GenerateTask {
    /// Writes the history events with these ordinals.
    History(Range<u64>),
    /// Writes the records `lines` of the batch with the index `batch` to a file at `url`.
    InputFile { batch: u32, lines: Range<u64>, url: Url },
}

impl Stage for GenerateStage {
    const NAME: &str = "generate";
    type Task = Vec<GenerateTask>;
    /// For each [`GenerateTask`], the data files of the history, or the counts that ingesting the input file must give.
    type Output = Vec<(Vec<DataFile>, RowCounts)>;

    fn run(&self, tasks: Vec<GenerateTask>, context: &TaskContext<'_>) -> Result<Self::Output> {
        let mut outputs = Vec::new();
        for task in tasks {
            outputs.push(match task {
                GenerateTask::History(ordinals) => (self.write_history(ordinals, context)?, RowCounts::default()),
                GenerateTask::InputFile { batch, lines, url } if self.workload.format == SourceFormat::Parquet => {
                    (Vec::new(), self.write_parquet_file(batch, lines, &url, context)?)
                }
                GenerateTask::InputFile { batch, lines, url } => {
                    (Vec::new(), self.write_text_file(batch, lines, &url, context)?)
                }
            });
        }
        Ok(outputs)
    }
}

impl GenerateStage {
    fn write_history(&self, ordinals: Range<u64>, context: &TaskContext<'_>) -> Result<Vec<DataFile>> {
        let schema = build_arrow_schema(&self.silver.descriptor.fields, FieldNaming::Logical);
        self.silver.write_files(context, |writer| {
            process_in_batches(ordinals, context, |range| {
                let events = self.workload.generate_history_rows(range)?;
                let mut columns = events.columns().to_vec();
                for lineage_field in &schema.fields()[events.num_columns()..] {
                    columns.push(new_null_array(lineage_field.data_type(), events.num_rows()));
                }
                writer.write(&RecordBatch::try_new(schema.clone(), columns)?)
            })
        })
    }

    fn write_parquet_file(
        &self,
        batch_index: u32,
        lines: Range<u64>,
        url: &Url,
        context: &TaskContext<'_>,
    ) -> Result<RowCounts> {
        let mut expected_counts = RowCounts::default();
        let schema = self.workload.generate_batch_rows(batch_index, 0..0, &mut expected_counts)?.schema();
        let mut writer = create_parquet_writer(context.storage.create(url)?, schema, None)?;
        process_in_batches(lines, context, |range| {
            let rows = self.workload.generate_batch_rows(batch_index, range, &mut expected_counts)?;
            writer.write(&rows).map_err(|error| Error::from_reader(&error))
        })?;
        writer.finish().map_err(|error| Error::from_reader(&error))?;
        writer.inner_mut().finish()?;
        Ok(expected_counts)
    }

    fn write_text_file(
        &self,
        batch_index: u32,
        lines: Range<u64>,
        url: &Url,
        context: &TaskContext<'_>,
    ) -> Result<RowCounts> {
        let mut expected_counts = RowCounts::default();
        let mut writer = context.storage.create(url)?;
        let mut buffer = match self.workload.format {
            SourceFormat::Csv => self.workload.format_csv_header().into_bytes(),
            _ => Vec::new(),
        };
        process_in_batches(lines, context, |range| {
            self.workload.write_batch_text(batch_index, range, &mut buffer, &mut expected_counts);
            writer.write_all(&buffer)?;
            buffer.clear();
            Ok(())
        })?;
        writer.finish()?;
        Ok(expected_counts)
    }
}

/// Calls `process` with consecutive subranges of `rows`, each of at most [`BATCH_ROWS`] rows, and reports progress.
fn process_in_batches(
    rows: Range<u64>,
    context: &TaskContext<'_>,
    mut process: impl FnMut(Range<u64>) -> Result<()>,
) -> Result<()> {
    for start in rows.clone().step_by(BATCH_ROWS) {
        let end = rows.end.min(start + BATCH_ROWS as u64);
        context.services.report_progress(end - start, end - start);
        process(start..end)?;
    }
    Ok(())
}
