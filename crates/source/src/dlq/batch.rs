//! Plans the scan of selected dead letters.

use std::collections::BTreeSet;

use cupel_common::Result;
use cupel_common::arrival::Arrival;
use cupel_common::dlq::DlqPredicate;
use cupel_storage::display_url;
use cupel_table::{DataFile, TableDescriptor, group_files};

use super::reader::DlqReader;
use crate::checkpoint::SourceCheckpoint;
use crate::kafka::MessageOptions;
use crate::source::{BatchProperties, MicroBatch, ReadOptions, ScanReport, ScanRunner, Source};
use crate::split::{Opaque, ReaderSpec, SourceKind, SourceSplit, SplitContent};

/// The dead letters in `files` that match `predicate`. It has no checkpoint, since a replay changes their status.
pub struct DlqSource {
    pub descriptor: TableDescriptor,
    pub files: Vec<DataFile>,
    pub predicate: DlqPredicate,
    /// For the dead letters that came from a Kafka topic.
    pub message_options: MessageOptions,
}

impl Source for DlqSource {
    fn plan_batch(&self, _: &SourceCheckpoint, _: &ReadOptions<'_>) -> Result<Box<dyn MicroBatch + '_>> {
        let properties =
            BatchProperties { is_empty: self.files.is_empty(), has_own_arrival_order: true, ..Default::default() };
        Ok(Box::new(DlqBatch { source: self, properties }))
    }
}

struct DlqBatch<'a> {
    source: &'a DlqSource,
    properties: BatchProperties,
}

impl DlqBatch<'_> {
    fn create_splits(&self, files: &[DataFile]) -> Result<Vec<SourceSplit>> {
        let create_split = |file: &DataFile| {
            Ok(SourceSplit {
                location: display_url(&self.source.descriptor.url),
                arrival: Arrival::default(),
                repeated_prefix: None,
                is_reread: false,
                bytes: 0..file.size,
                content: SplitContent::Records(Opaque::new(&file.without_statistics())?),
            })
        };
        files.iter().map(create_split).collect()
    }
}

impl MicroBatch for DlqBatch<'_> {
    fn properties(&self) -> &BatchProperties {
        &self.properties
    }

    fn get_reader_spec(&self) -> Result<ReaderSpec> {
        let DlqSource { descriptor, predicate, message_options, .. } = self.source;
        let reader = DlqReader {
            descriptor: descriptor.clone(),
            predicate: predicate.clone(),
            message_options: message_options.clone(),
        };
        ReaderSpec::new(SourceKind::Dlq, &reader)
    }

    fn sample_splits(&self, max_count: usize) -> Result<Vec<SourceSplit>> {
        self.create_splits(&self.source.files[..max_count.min(self.source.files.len())])
    }

    fn mark_as_reread(&mut self) {}

    fn scan(&mut self, runner: &mut dyn ScanRunner, _: &BTreeSet<String>) -> Result<ScanReport> {
        let groups = group_files(&runner.get_resource_limits()?, &self.source.files);
        let tasks = groups.into_iter().enumerate().map(|(index, files)| Ok((index, self.create_splits(files)?)));
        runner.run_tasks(tasks.collect::<Result<_>>()?)?;
        Ok(ScanReport::default())
    }

    fn update_checkpoint(&self, _: &mut SourceCheckpoint, _: i64) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}
