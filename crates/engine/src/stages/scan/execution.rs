//! Runs a scan task.

use std::mem;

use cupel_common::Result;
use cupel_decode::decoder::RawRecords;
use cupel_source::{SplitContent, SplitStatus, create_reader, prefetch_splits, read_split};
use cupel_table::parquet::{DataFileReader, TableWriter};

use super::definition::{ScanStage, ScanTask};
use super::envelope::create_source_decoder;
use super::output::ScanOutput;
use super::router::RowRouter;
use crate::oversized::OversizedRecordSink;
use crate::stage::{SourceStage, Stage, TaskContext};
use crate::staging::StagedFile;

impl SourceStage for ScanStage {
    const WRITES_DATA_FILES: bool = false;

    fn find_staged_file(output: &ScanOutput) -> Option<&StagedFile> {
        output.chunks.iter().chain(&output.dlq_chunks).map(|chunk| &chunk.file).next()
    }

    fn take_statuses(output: &mut ScanOutput) -> Vec<SplitStatus> {
        mem::take(&mut output.statuses)
    }
}

impl Stage for ScanStage {
    const NAME: &str = "scan";
    type Task = ScanTask;
    type Output = ScanOutput;

    fn run(&self, task: ScanTask, context: &TaskContext<'_>) -> Result<ScanOutput> {
        let mut output = ScanOutput::default();
        let dlq_files = self.dlq_target.write_files(context, |dlq_writer| {
            output = self.scan_input(&task, dlq_writer, context)?;
            Ok(())
        })?;
        Ok(ScanOutput { dlq_files, ..output })
    }
}

impl ScanStage {
    fn scan_input(
        &self,
        task: &ScanTask,
        dlq_writer: &mut TableWriter<'_>,
        context: &TaskContext<'_>,
    ) -> Result<ScanOutput> {
        let compiled = self.spec.compile().map_err(|(_, error)| error)?;
        let mut decoder = create_source_decoder(&self.spec, &compiled)?;
        let mut router = RowRouter::new(self, &compiled, dlq_writer, context)?;
        if let Some(restore) = &self.restore {
            let reader = DataFileReader::new(context.storage, &restore.silver, restore.silver.list_column_indexes());
            for file in &task.replaced_files {
                reader.read_live_rows(file, &[], |rows| router.stage_replaced_rows(&rows, restore.ingested_before))?;
            }
        }
        let reader = create_reader(&self.reader)?;
        let report_progress = |weight, row_count| context.services.report_progress(weight, row_count);
        let oversized_record_directory = (!self.dry_run).then_some(&self.oversized_record_directory);
        let mut statuses = Vec::new();
        for prefetched in prefetch_splits(&*reader, &task.splits, context.storage, context.memory_limit_bytes) {
            let (split, storage) = prefetched?;
            if let SplitContent::Unreadable { description, cause } = &split.content {
                router.quarantine_unreadable_split(split, description, cause)?;
                continue;
            }
            let route_batch = |decoded, raw_records: &dyn RawRecords| router.route_batch(decoded, raw_records, split);
            let mut sink = OversizedRecordSink::new(context.storage, oversized_record_directory, route_batch);
            statuses.push(read_split(&*reader, split, &storage, &mut decoder, &report_progress, &mut sink)?);
        }
        Ok(ScanOutput { statuses, ..router.finish(&decoder)? })
    }
}
