//! The parts of a validation spec that concern deletes and the values that change events leave out.

use std::collections::BTreeSet;

use arrow::datatypes::DataType;
use cupel_common::schema::{Field, Type};
use cupel_common::{Error, Result};
use cupel_dedup::DeleteTies;
use cupel_dedup::changes::MAX_UNAVAILABLE_COLUMNS;

use super::compiler::CompiledSpec;
use super::spec::ValidationSpec;
use crate::sql::Expression;

impl ValidationSpec {
    pub(super) fn compile_delete_condition(&self, fields: &[Field]) -> Result<Option<Expression>> {
        let Some(sql) = &self.delete_when else { return Ok(None) };
        let condition = Expression::compile(sql, self.dialect, fields, self.now)?;
        if condition.data_type != DataType::Boolean {
            return Err(Error::invalid(format!("expected a condition, but this has the type {}", condition.data_type)));
        }
        Ok(Some(condition))
    }

    /// Returns `None` unless records can be deletes.
    pub fn get_delete_ties(&self) -> Option<DeleteTies> {
        if self.source.apply_deletes {
            return Some(if self.source.is_table() { DeleteTies::CancelEqualRows } else { DeleteTies::LaterWins });
        }
        (self.delete_when.is_some() || self.source.envelope.is_some()).then_some(DeleteTies::DeleteWins)
    }

    /// Returns the columns of the key and the version, and all that they are computed from.
    pub fn list_identifying_columns(&self, compiled: &CompiledSpec) -> BTreeSet<usize> {
        let columns = self.key.iter().chain(&self.latest_by).chain(&self.tie_breakers);
        columns
            .flat_map(|&column| compiled.list_dependencies(column))
            .filter(|&column| column < self.columns.len())
            .collect()
    }

    /// Returns the columns that can take the previous version's value, in order. A database leaves out only values of
    /// variable length.
    pub fn list_fillable_columns(&self, compiled: &CompiledSpec) -> Vec<usize> {
        if self.source.envelope.is_none() {
            return Vec::new();
        }
        let identifying_columns = self.list_identifying_columns(compiled);
        let is_fillable = |index: &usize| {
            let column = &self.columns[*index];
            let has_variable_length = column.ty.is_nested() || matches!(column.ty, Type::String | Type::Binary);
            has_variable_length && column.expr.is_none() && !identifying_columns.contains(index)
        };
        (0..self.source_column_count).filter(is_fillable).take(MAX_UNAVAILABLE_COLUMNS).collect()
    }
}
