//! Normalizes the NaNs that a table scan reads. Arrow orders a NaN whose sign bit is set below every number, and
//! another writer may have stored one.

use arrow::array::{Array, ArrayRef, RecordBatch, make_array};
use arrow::datatypes::DataType;
use cupel_common::Result;

use crate::sql::normalize_float_array;

/// Replaces each NaN in `batch`, at any depth, with the positive quiet NaN.
pub fn normalize_stored_nans(batch: &RecordBatch) -> Result<RecordBatch> {
    if !batch.schema_ref().fields().iter().any(|field| contains_float(field.data_type())) {
        return Ok(batch.clone());
    }
    Ok(RecordBatch::try_new(batch.schema(), batch.columns().iter().map(normalize_array).collect::<Result<_>>()?)?)
}

pub fn contains_float(data_type: &DataType) -> bool {
    match data_type {
        DataType::List(child) | DataType::Map(child, _) => contains_float(child.data_type()),
        DataType::Struct(fields) => fields.iter().any(|field| contains_float(field.data_type())),
        _ => data_type.is_floating(),
    }
}

fn normalize_array(array: &ArrayRef) -> Result<ArrayRef> {
    if !array.data_type().is_nested() || !contains_float(array.data_type()) {
        return Ok(normalize_float_array(array));
    }
    let data = array.to_data();
    let mut children = Vec::new();
    let mut is_changed = false;
    for child in data.child_data() {
        let normalized = normalize_array(&make_array(child.clone()))?.to_data();
        is_changed |= !normalized.ptr_eq(child);
        children.push(normalized);
    }
    Ok(if is_changed { make_array(data.into_builder().child_data(children).build()?) } else { array.clone() })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Float32Array, ListArray};
    use arrow::datatypes::Float64Type;

    use super::*;

    fn create_batch(sign: f64) -> RecordBatch {
        let floats = Float32Array::from(vec![Some(-1.0), None, Some(f32::NAN.copysign(sign as f32))]);
        let lists = [Some(vec![Some(2.0)]), Some(vec![Some(-0.0), Some(f64::NAN.copysign(sign))]), None];
        let lists = ListArray::from_iter_primitive::<Float64Type, _, _>(lists);
        RecordBatch::try_from_iter([("x", Arc::new(floats) as ArrayRef), ("y", Arc::new(lists))]).unwrap().slice(1, 2)
    }

    #[test]
    fn negative_nans_become_positive_at_any_depth() {
        assert_ne!(create_batch(-1.0), create_batch(1.0));
        assert_eq!(normalize_stored_nans(&create_batch(-1.0)).unwrap(), create_batch(1.0));
    }
}
