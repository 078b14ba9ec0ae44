//! The order in which records arrived. It breaks ties between rows with equal keys and `latest_by` values.
//!
//! A record's arrival order is one `decimal(38,0)`, so it survives compaction and sorts in any engine:
//!
//! ```text
//! 1782813600000000 0000002 000000004096
//! batch time (µs)  file    offset in the file
//! ```

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Decimal128Array, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{Decimal128Type, TimestampMicrosecondType};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::schema::{ARRIVAL_ORDER, ARRIVAL_ORDER_TYPE, FieldNaming};

const FILE_STRIDE: u64 = 10u64.pow(12);
const BATCH_STRIDE: i128 = 10i128.pow(19);

/// One read of one file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Arrival {
    /// The batch's time, in microseconds since 1970. It increases with each batch of a pipeline.
    pub batch_time: i64,
    pub file_index: u32,
}

impl Arrival {
    pub fn compute_order(self, offset: u64) -> i128 {
        let file_start = i128::from(self.file_index) * i128::from(FILE_STRIDE);
        i128::from(self.batch_time) * BATCH_STRIDE + file_start + i128::from(offset.min(FILE_STRIDE - 1))
    }
}

/// The records of one [`Arrival`] from `start_offset` on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArrivalRange {
    pub arrival: Arrival,
    pub start_offset: u64,
}

impl ArrivalRange {
    pub fn to_orders(self) -> Range<i128> {
        self.arrival.compute_order(self.start_offset)..self.arrival.compute_order(u64::MAX) + 1
    }
}

/// Returns whether `order` lies in one of `ranges`.
pub fn contains_order(ranges: &[ArrivalRange], order: i128) -> bool {
    ranges.iter().any(|range| range.to_orders().contains(&order))
}

pub fn build_order_array(orders: impl IntoIterator<Item = i128>) -> ArrayRef {
    let data_type = ARRIVAL_ORDER_TYPE.to_arrow(FieldNaming::Logical);
    Arc::new(Decimal128Array::from_iter_values(orders).with_data_type(data_type))
}

/// Returns `orders` without nulls. A row that was stored without an order gets the first one of its `batch_times`
/// value, or 0 if it has no time either.
pub fn fill_missing_orders(orders: Option<&ArrayRef>, batch_times: Option<&ArrayRef>, row_count: usize) -> ArrayRef {
    let orders = orders.and_then(|orders| orders.as_primitive_opt::<Decimal128Type>());
    let batch_times = batch_times.and_then(|times| times.as_primitive_opt::<TimestampMicrosecondType>());
    build_order_array((0..row_count).map(|row| match (orders, batch_times) {
        (Some(orders), _) if orders.is_valid(row) => orders.value(row),
        (_, Some(times)) if times.is_valid(row) => i128::from(times.value(row).max(0)) * BATCH_STRIDE,
        _ => 0,
    }))
}

/// Selects the rows of a bronze table by their arrival order.
#[derive(Clone, Default, Serialize, Deserialize)]
pub enum ArrivalFilter {
    #[default]
    All,
    Only(Vec<ArrivalRange>),
    Except(Vec<ArrivalRange>),
}

impl ArrivalFilter {
    pub fn apply(&self, batch: RecordBatch) -> Result<RecordBatch> {
        let (ranges, keeps_matches) = match self {
            Self::All => return Ok(batch),
            Self::Only(ranges) => (ranges, true),
            Self::Except(ranges) => (ranges, false),
        };
        let orders = batch.column_by_name(ARRIVAL_ORDER).and_then(|orders| orders.as_primitive_opt::<Decimal128Type>());
        let Some(orders) = orders else {
            return Ok(if keeps_matches { batch.slice(0, 0) } else { batch });
        };
        let is_kept = |order: Option<i128>| order.is_some_and(|order| contains_order(ranges, order)) == keeps_matches;
        Ok(filter_record_batch(&batch, &BooleanArray::from(Vec::from_iter(orders.iter().map(is_kept))))?)
    }
}
