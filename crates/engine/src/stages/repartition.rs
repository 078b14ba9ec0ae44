//! Repartitions a table's rows by ranges of a Z-order curve, when they are too many for one task to sort.

use cupel_common::Result;
use cupel_table::parquet::DataFileReader;
use cupel_table::{DataFile, TableDescriptor};
use serde::{Deserialize, Serialize};

use crate::stage::{Stage, TaskContext};
use crate::staging::{BlockWriter, RowBlock};
use crate::zorder::{ZOrderCurve, select_columns};

#[derive(Serialize, Deserialize)]
pub struct RangeRepartitionStage {
    pub descriptor: TableDescriptor,
    /// The indexes of the clustering columns.
    pub columns: Vec<usize>,
    pub curve: ZOrderCurve,
    /// The position on `curve` at which each partition except the first starts.
    pub boundaries: Vec<u64>,
}

impl Stage for RangeRepartitionStage {
    const NAME: &str = "scatter";
    type Task = Vec<DataFile>;
    /// The shuffle blocks of each partition.
    type Output = Vec<Vec<RowBlock>>;

    fn run(&self, files: Vec<DataFile>, context: &TaskContext<'_>) -> Result<Self::Output> {
        let reader = DataFileReader::new(context.storage, &self.descriptor, self.descriptor.list_column_indexes());
        let partition_count = self.boundaries.len() + 1;
        let mut writer = BlockWriter::new(&context.staging, partition_count, context.memory_limit_bytes);
        let find_partition = |position: &u64| self.boundaries.partition_point(|boundary| boundary <= position);
        for file in reader.read_ahead(&files) {
            let file = file?;
            reader.read_live_rows(file, &[], |batch| {
                let positions = self.curve.compute_positions(&select_columns(&batch, &self.columns))?;
                context.services.report_progress(0, positions.len() as u64);
                writer.write_rows(&batch, positions.iter().map(find_partition).enumerate())
            })?;
            context.services.report_progress(file.size, 0);
        }
        writer.finish()
    }
}
