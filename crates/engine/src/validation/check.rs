//! The compiled `check` of a rule, with its subqueries.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, Schema};
use cupel_common::config::Dialect;
use cupel_common::schema::{Field, FieldNaming, Type, build_arrow_schema};
use cupel_common::{Error, Result};

use super::distinct_values::{DistinctValueCache, DistinctValues};
use super::lookup::{KeySet, LookupTable, Probe, extract_subqueries};
use crate::sql::Expression;

pub struct Check {
    /// It reads the record's columns, followed by the result of each of `probes`.
    expression: Expression,
    pub probes: Vec<Probe>,
    /// The indexes of the record's columns that it reads.
    pub input_columns: Vec<usize>,
}

/// Returns whether the rule `sql` reads one of `tables`.
pub fn has_subquery(sql: &str, dialect: Dialect, tables: &[LookupTable], fields: &[Field]) -> bool {
    extract_subqueries(sql, dialect, tables, fields).is_ok_and(|(_, subqueries)| !subqueries.is_empty())
}

impl Check {
    pub fn compile(
        sql: &str,
        dialect: Dialect,
        fields: &[Field],
        tables: &[LookupTable],
        compile_expression: &dyn Fn(&str, &[Field]) -> Result<Expression>,
    ) -> Result<Self> {
        let (sql, subqueries) = extract_subqueries(sql, dialect, tables, fields)?;
        let compile_probe = |subquery| Probe::compile(subquery, tables, fields, compile_expression);
        let probes = subqueries.into_iter().map(compile_probe).collect::<Result<Vec<_>>>()?;
        let expression = match probes.is_empty() {
            true => compile_expression(&sql, fields)?,
            false => compile_expression(&sql, &[fields, &list_result_fields(&probes)].concat())?,
        };
        if expression.data_type != DataType::Boolean {
            let message = format!("a check must be true or false, but this one has the type {}", expression.data_type);
            return Err(Error::invalid(message));
        }
        let direct_inputs = expression.input_columns.iter().copied().filter(|&column| column < fields.len());
        let input_columns = direct_inputs.chain(probes.iter().flat_map(Probe::iter_input_columns)).collect();
        Ok(Self { expression, probes, input_columns })
    }

    /// Returns the rows of `batch` for which the check is false, if the distinct values of one column decide that.
    pub fn find_false_rows_by_value(
        &self,
        batch: &RecordBatch,
        cache: &mut DistinctValueCache,
    ) -> Result<Option<BooleanBuffer>> {
        let Some(column) = self.expression.find_only_input().filter(|_| self.probes.is_empty()) else {
            return Ok(None);
        };
        let Some(DistinctValues { values, indexes }) = cache.get_values(batch, column)? else { return Ok(None) };
        let Some(results) = self.expression.evaluate_values(&batch.schema_ref().fields()[column], values) else {
            return Ok(None);
        };
        let is_false = find_false_values(&results);
        Ok(Some(match is_false.count_set_bits() {
            0 => BooleanBuffer::new_unset(indexes.len()),
            _ => BooleanBuffer::collect_bool(indexes.len(), |row| is_false.value(indexes[row] as usize)),
        }))
    }

    /// Like [`Expression::evaluate`]. `key_sets` has the set of each of `self.probes`.
    pub fn evaluate(
        &self,
        batch: &RecordBatch,
        key_sets: &[Arc<KeySet>],
        on_error: &mut dyn FnMut(usize, String),
    ) -> Result<ArrayRef> {
        if self.probes.is_empty() {
            return self.expression.evaluate(batch, on_error);
        }
        let mut columns = batch.columns().to_vec();
        for (probe, key_set) in self.probes.iter().zip(key_sets) {
            columns.push(Arc::new(probe.evaluate(batch, key_set, on_error)?));
        }
        let result_schema = build_arrow_schema(&list_result_fields(&self.probes), FieldNaming::Logical);
        let fields = Vec::from_iter(batch.schema_ref().fields().iter().chain(result_schema.fields()).cloned());
        self.expression.evaluate(&RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)?, on_error)
    }
}

/// A null among the boolean `results` is not false.
pub fn find_false_values(results: &ArrayRef) -> BooleanBuffer {
    let is_false = !results.as_boolean().values();
    results.nulls().map_or_else(|| is_false.clone(), |nulls| &is_false & nulls.inner())
}

fn list_result_fields(probes: &[Probe]) -> Vec<Field> {
    probes.iter().map(|probe| Field::new(&probe.result_name, Type::Boolean)).collect()
}
