//! A window partition whose rows are on disk, and whose aggregates are computed as the rows arrive.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::execution::SpillFile;
use datafusion::logical_expr::Accumulator;
use datafusion::physical_expr::window::{AggregateWindowExpr, PlainAggregateWindowExpr, WindowExpr};
use datafusion::physical_plan::SpillManager;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

/// Rows are written to a new spill file whenever this many bytes are buffered.
const SPILL_FILE_BYTES: usize = 8 << 20;

pub struct SpilledPartition {
    spill_manager: SpillManager,
    aggregates: Vec<(Arc<dyn WindowExpr>, Box<dyn Accumulator>)>,
    files: Vec<Arc<dyn SpillFile>>,
    buffered_batches: Vec<RecordBatch>,
    buffered_bytes: usize,
}

/// Returns `function` if it is an aggregate whose frame is the whole partition.
fn as_partition_aggregate(function: &Arc<dyn WindowExpr>) -> Option<&PlainAggregateWindowExpr> {
    let aggregate = function.as_any().downcast_ref::<PlainAggregateWindowExpr>()?;
    (aggregate.is_constant_in_partition() && aggregate.get_aggregate_expr().order_bys().is_empty()).then_some(aggregate)
}

impl SpilledPartition {
    /// Returns `None` unless each of `functions` aggregates the whole partition.
    pub fn create(functions: &[Arc<dyn WindowExpr>], spill_manager: SpillManager) -> Result<Option<Self>> {
        let mut aggregates = Vec::new();
        for function in functions {
            let Some(aggregate) = as_partition_aggregate(function) else { return Ok(None) };
            aggregates.push((function.clone(), aggregate.get_accumulator()?));
        }
        Ok(Some(Self { spill_manager, aggregates, files: Vec::new(), buffered_batches: Vec::new(), buffered_bytes: 0 }))
    }

    pub fn count_accumulator_bytes(&self) -> usize {
        self.aggregates.iter().map(|(_, accumulator)| accumulator.size()).sum()
    }

    /// `batch` takes `batch_bytes` of memory.
    pub fn append(&mut self, batch: RecordBatch, batch_bytes: usize) -> Result<()> {
        for (function, accumulator) in &mut self.aggregates {
            let rows = match as_partition_aggregate(function).and_then(|aggregate| aggregate.filter_expr()) {
                Some(filter) => {
                    filter_record_batch(&batch, filter.evaluate(&batch)?.into_array(batch.num_rows())?.as_boolean())?
                }
                None => batch.clone(),
            };
            accumulator.update_batch(&function.evaluate_args(&rows)?)?;
        }
        self.buffered_batches.push(batch);
        self.buffered_bytes += batch_bytes;
        if self.buffered_bytes > SPILL_FILE_BYTES {
            self.flush()?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.files.extend(self.spill_manager.spill_record_batch_and_finish(&self.buffered_batches, "Window")?);
        self.buffered_batches.clear();
        self.buffered_bytes = 0;
        Ok(())
    }

    /// Returns the partition's rows followed by the aggregates, as batches of `schema`.
    pub fn finish(mut self, schema: SchemaRef) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        self.flush()?;
        let results = self.aggregates.iter_mut().map(|(_, accumulator)| accumulator.evaluate());
        let results = results.collect::<Result<Vec<_>>>()?;
        let append_results = move |batch: Result<RecordBatch>| {
            let (_, mut columns, row_count) = batch?.into_parts();
            for result in &results {
                columns.push(result.to_array_of_size(row_count)?);
            }
            Ok(RecordBatch::try_new(schema.clone(), columns)?)
        };
        let spill_manager = self.spill_manager;
        let streams =
            stream::iter(self.files).map(move |file| spill_manager.read_spill_as_stream_unbuffered(file, None));
        Ok(streams.try_flatten().map(append_results).boxed())
    }
}
