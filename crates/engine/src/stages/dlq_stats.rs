//! Counts the records of DLQ data files. Cupel tags the files that it writes with their counts, so this stage is
//! needed only for a file without a usable tag, such as one that another engine wrote or deleted rows from.

use cupel_common::Result;
use cupel_common::dlq::{DLQ_ARRIVAL_ORDER, DlqGroupCount, DlqPredicate, DlqStatsCollector};
use cupel_table::parquet::DataFileReader;
use cupel_table::{DataFile, TableDescriptor};
use serde::{Deserialize, Serialize};

pub use crate::dlq_stats_tag::{MAX_TAGGED_GROUPS, read_tagged_groups};
use crate::stage::{Stage, TaskContext};

/// The columns that a [`DlqPredicate`] reads but by which records are not grouped.
const UNGROUPED_COLUMNS: [&str; 4] = ["dlq_id", "run_id", "source_file", DLQ_ARRIVAL_ORDER];

#[derive(Serialize, Deserialize)]
pub struct CollectDlqStatsStage {
    pub descriptor: TableDescriptor,
}

impl Stage for CollectDlqStatsStage {
    const NAME: &str = "count";
    type Task = Vec<DataFile>;
    /// The counts of each file of the task.
    type Output = Vec<Vec<DlqGroupCount>>;

    fn run(&self, files: Vec<DataFile>, context: &TaskContext<'_>) -> Result<Self::Output> {
        let column_names = DlqPredicate::COLUMNS.into_iter().filter(|name| !UNGROUPED_COLUMNS.contains(name));
        let reader =
            DataFileReader::new(context.storage, &self.descriptor, self.descriptor.find_columns(column_names)?);
        files.iter().map(|file| count_records(&reader, file)).collect()
    }
}

fn count_records(reader: &DataFileReader<'_>, file: &DataFile) -> Result<Vec<DlqGroupCount>> {
    let mut collector = DlqStatsCollector::default();
    reader.read_live_rows(file, &[], |dlq_records| {
        collector.add(&dlq_records);
        Ok(())
    })?;
    Ok(collector.into_groups())
}
