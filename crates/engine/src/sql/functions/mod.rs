//! Cupel's SQL functions. Some replace DataFusion's of the same name, and some exist only for the analyzer to call.

mod datetime;
pub mod distinct_count;
pub mod intervals;
mod json;
pub mod kernel;
mod moments;
pub mod numbers;
pub mod shifts;
pub mod sliding;
pub mod sums;
pub mod timestamps;

use std::sync::Arc;

use datafusion::logical_expr::{AggregateUDF, ScalarUDF};

use super::literals::LONG_LITERAL;

pub fn list_scalar_functions() -> Vec<Arc<ScalarUDF>> {
    let shared = [
        &LONG_LITERAL,
        &intervals::DAYS_TO_INTERVAL,
        &intervals::DECODE_INTERVAL,
        &intervals::ENCODE_INTERVAL,
        &intervals::INTERVAL_LENGTH,
        &intervals::INTERVAL_TO_DURATION,
        &numbers::CHECK_PRECISION,
        &numbers::CHECKED_CAST,
        &numbers::DECIMAL_TO_DOUBLE,
        &numbers::NORMALIZE_NAN,
        &shifts::SHIFT_LEFT,
        &shifts::SHIFT_RIGHT,
        &timestamps::DAYS_TO_DATE,
        &timestamps::TO_TIMESTAMP,
        &timestamps::TO_TIMESTAMP_MICROS,
        &timestamps::TO_TIMESTAMP_MILLIS,
        &timestamps::TO_TIMESTAMP_SECONDS,
        &timestamps::TRY_DAYS_TO_DATE,
        &timestamps::TRY_TO_TIMESTAMP,
    ];
    let mut functions = Vec::from_iter(shared.map(|function| Arc::clone(function)));
    functions.extend(datetime::create_functions());
    functions.push(json::create_function());
    functions
}

pub fn list_aggregate_functions() -> Vec<Arc<AggregateUDF>> {
    sliding::create_functions()
        .chain([sums::CHECKED_SUM.clone(), distinct_count::GROUPED_DISTINCT_COUNT.clone()])
        .collect()
}
