//! Converts events to Arrow record batches.

use std::fmt::Write;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, Date32Array, Float64Array, Int64Array, RecordBatch, StringBuilder, TimestampMicrosecondArray,
};
use cupel_common::Result;
use cupel_common::schema::{MICROS_PER_DAY, UTC};

use crate::columns::{DRIFT_FIELD, DRIFT_VALUE, PARTITION_COLUMN};
use crate::event::{Event, UUID_LENGTH};

const ESTIMATED_STRING_BYTES: usize = 40;

/// Returns a batch with a nullable column for each of `column_names`.
pub fn build_record_batch<'a>(
    events: &[Event],
    column_names: impl Iterator<Item = &'a str>,
    is_lean: bool,
) -> Result<RecordBatch> {
    let columns = column_names.map(|name| (name, build_column(events, name, is_lean), true));
    Ok(RecordBatch::try_from_iter_with_nullable(columns)?)
}

fn build_column(events: &[Event], name: &str, is_lean: bool) -> ArrayRef {
    let timestamps = events.iter().map(|event| event.timestamp_micros);
    match name {
        "event_id" => build_strings(events, |event, builder| {
            builder.append_option(event.format_id(is_lean, &mut [0; UUID_LENGTH]));
        }),
        "user_id" => Arc::new(Int64Array::from_iter_values(events.iter().map(Event::user_id))),
        "event_type" => build_strings(events, |event, builder| builder.append_value(event.event_type())),
        "event_ts" => Arc::new(TimestampMicrosecondArray::from_iter_values(timestamps).with_timezone(UTC)),
        "amount" => Arc::new(Float64Array::from_iter(events.iter().map(Event::amount))),
        "session_id" => build_strings(events, |event, builder| {
            builder.append_value(event.format_session_id(&mut [0; UUID_LENGTH]));
        }),
        "page_url" => build_strings(events, |event, builder| {
            write!(builder, "{}", event.page_url()).expect("writing to a StringBuilder can't fail");
            builder.append_value("");
        }),
        "device_type" => build_strings(events, |event, builder| builder.append_value(event.device_type())),
        "country_code" => build_strings(events, |event, builder| builder.append_value(event.country_code())),
        DRIFT_FIELD => build_strings(events, |event, builder| {
            builder.append_option(event.has_drift_field.then_some(DRIFT_VALUE));
        }),
        PARTITION_COLUMN => {
            Arc::new(Date32Array::from_iter_values(timestamps.map(|micros| micros.div_euclid(MICROS_PER_DAY) as i32)))
        }
        _ => unreachable!("events have no column `{name}`"),
    }
}

fn build_strings(events: &[Event], append_value: impl Fn(&Event, &mut StringBuilder)) -> ArrayRef {
    let mut builder = StringBuilder::with_capacity(events.len(), events.len() * ESTIMATED_STRING_BYTES);
    for event in events {
        append_value(event, &mut builder);
    }
    Arc::new(builder.finish())
}
