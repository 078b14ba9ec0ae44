//! Evaluates window functions over rows that are sorted by their window partition.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, UInt64Array};
use arrow::compute::{concat, concat_batches, take};
use arrow::datatypes::SchemaRef;
use cupel_table::parquet::estimate_batch_bytes;
use datafusion::common::Result;
use datafusion::common::utils::evaluate_partition_ranges;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::window::WindowExpr;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, SpillMetrics};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::windows::WindowAggExec;
use datafusion::physical_plan::{ExecutionPlan, SpillManager};
use futures::StreamExt;
use futures::stream::{self, BoxStream};

use super::spilled_partition::SpilledPartition;

/// The estimated memory of one function's result for one row.
const RESULT_BYTES: usize = 16;

pub fn create_window_stream(
    window: &WindowAggExec,
    input: SendableRecordBatchStream,
    context: &TaskContext,
) -> Result<SendableRecordBatchStream> {
    let metrics = SpillMetrics::new(&ExecutionPlanMetricsSet::new(), 0);
    let state = WindowStream {
        schema: window.schema(),
        functions: window.window_expr().to_vec(),
        partition_keys: window.partition_by_sort_keys()?,
        reservation: MemoryConsumer::new("WindowPartition").with_can_spill(true).register(context.memory_pool()),
        spill_manager: SpillManager::new(context.runtime_env(), metrics, input.schema()),
        input: Some(input),
        last_row: None,
        buffered_batches: Vec::new(),
        spilled_partition: None,
        outputs: VecDeque::new(),
    };
    let batches = stream::try_unfold(state, |mut state| async move {
        state.read_next_batch().await.map(|batch| batch.map(|batch| (batch, state)))
    });
    Ok(Box::pin(RecordBatchStreamAdapter::new(window.schema(), batches)))
}

/// The *open* partition is that of the last input row. Its rows are in `buffered_batches` or in `spilled_partition`.
struct WindowStream {
    schema: SchemaRef,
    functions: Vec<Arc<dyn WindowExpr>>,
    partition_keys: Vec<PhysicalSortExpr>,
    reservation: MemoryReservation,
    spill_manager: SpillManager,
    /// `None` after its end.
    input: Option<SendableRecordBatchStream>,
    last_row: Option<RecordBatch>,
    buffered_batches: Vec<RecordBatch>,
    spilled_partition: Option<SpilledPartition>,
    /// The results of complete partitions. They are drained before more input is read.
    outputs: VecDeque<BoxStream<'static, Result<RecordBatch>>>,
}

impl WindowStream {
    async fn read_next_batch(&mut self) -> Result<Option<RecordBatch>> {
        loop {
            while let Some(output) = self.outputs.front_mut() {
                if let Some(batch) = output.next().await {
                    return batch.map(Some);
                }
                self.outputs.pop_front();
            }
            let Some(input) = &mut self.input else { return Ok(None) };
            match input.next().await.transpose()? {
                Some(batch) if batch.num_rows() == 0 => {}
                Some(batch) => self.push_batch(&batch)?,
                None => {
                    self.input = None;
                    self.close_partition()?;
                }
            }
        }
    }

    fn find_partition_ranges(&self, batch: &RecordBatch) -> Result<Vec<Range<usize>>> {
        let keys = self.partition_keys.iter().map(|key| key.evaluate_to_sort_column(batch));
        evaluate_partition_ranges(batch.num_rows(), &keys.collect::<Result<Vec<_>>>()?)
    }

    fn push_batch(&mut self, batch: &RecordBatch) -> Result<()> {
        let slice_rows = |range: &Range<usize>| batch.slice(range.start, range.len());
        let all_ranges = self.find_partition_ranges(batch)?;
        let mut ranges = &all_ranges[..];
        if let Some(last_row) = self.last_row.replace(batch.slice(batch.num_rows() - 1, 1)) {
            let boundary_rows = concat_batches(batch.schema_ref(), [&last_row, &batch.slice(0, 1)])?;
            if self.find_partition_ranges(&boundary_rows)?.len() == 1 {
                self.extend_partition(slice_rows(&ranges[0]))?;
                ranges = &ranges[1..];
            }
        }
        let Some((last_range, complete_ranges)) = ranges.split_last() else { return Ok(()) };
        self.close_partition()?;
        if let Some(first_range) = complete_ranges.first() {
            let results = self.evaluate_functions(batch, complete_ranges)?;
            let columns = [slice_rows(&(first_range.start..last_range.start)).columns(), &results].concat();
            self.outputs.push_back(stream::iter([Ok(RecordBatch::try_new(self.schema.clone(), columns)?)]).boxed());
        }
        // A part of one input batch needs no reservation.
        self.buffered_batches.push(slice_rows(last_range));
        Ok(())
    }

    fn extend_partition(&mut self, rows: RecordBatch) -> Result<()> {
        // The rows are concatenated for evaluation, which doubles them.
        let required_bytes = 2 * estimate_batch_bytes(&rows) + rows.num_rows() * self.functions.len() * RESULT_BYTES;
        self.buffered_batches.push(rows);
        if self.spilled_partition.is_none()
            && let Err(error) = self.reservation.try_grow(required_bytes)
        {
            self.spilled_partition =
                Some(SpilledPartition::create(&self.functions, self.spill_manager.clone())?.ok_or(error)?);
        }
        if let Some(partition) = &mut self.spilled_partition {
            for batch in self.buffered_batches.drain(..) {
                let batch_bytes = estimate_batch_bytes(&batch);
                partition.append(batch, batch_bytes)?;
            }
            self.reservation.try_resize(partition.count_accumulator_bytes())?;
        }
        Ok(())
    }

    /// Adds the result of the open partition to `outputs`.
    fn close_partition(&mut self) -> Result<()> {
        self.reservation.free();
        if let Some(partition) = self.spilled_partition.take() {
            self.outputs.push_back(partition.finish(self.schema.clone())?);
        }
        let batches = mem::take(&mut self.buffered_batches);
        let Some(first_batch) = batches.first() else { return Ok(()) };
        let rows = concat_batches(first_batch.schema_ref(), &batches)?;
        let results = self.functions.iter().map(|function| function.evaluate(&rows)).collect::<Result<Vec<_>>>()?;
        let schema = self.schema.clone();
        let mut start = 0;
        let append_results = move |batch: RecordBatch| {
            let (_, mut columns, row_count) = batch.into_parts();
            // A later operator would account for the whole buffer of each slice, so the results are copied.
            let indexes = UInt64Array::from_iter_values(start..start + row_count as u64);
            start += row_count as u64;
            for result in &results {
                columns.push(take(result, &indexes, None)?);
            }
            Ok(RecordBatch::try_new(schema.clone(), columns)?)
        };
        self.outputs.push_back(stream::iter(batches).map(append_results).boxed());
        Ok(())
    }

    /// Returns each function's results for `ranges`, which are consecutive complete partitions of `batch`.
    fn evaluate_functions(&self, batch: &RecordBatch, ranges: &[Range<usize>]) -> Result<Vec<ArrayRef>> {
        let partitions = Vec::from_iter(ranges.iter().map(|range| batch.slice(range.start, range.len())));
        let evaluate_function = |function: &Arc<dyn WindowExpr>| {
            let results = partitions.iter().map(|rows| function.evaluate(rows)).collect::<Result<Vec<_>>>()?;
            Ok(concat(&Vec::from_iter(results.iter().map(|result| result as &dyn Array)))?)
        };
        self.functions.iter().map(evaluate_function).collect()
    }
}
