//! Z-order clustering: rows that are close in each of several columns get close positions on one curve.

mod curve;
mod sorter;

pub(crate) use curve::select_columns;
pub use curve::{MAX_COLUMNS, SAMPLE_ROWS, ZOrderCurve};
pub(crate) use sorter::ZOrderSorter;
