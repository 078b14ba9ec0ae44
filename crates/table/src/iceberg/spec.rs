//! Partition specs.

use std::collections::{BTreeMap, HashSet};

use cupel_common::partitioning::Transform;
use cupel_common::schema::{Field, Type};
use cupel_common::{Error, Result};
use serde::{Deserialize, Serialize};

use super::schema::{READ_ONLY_TYPE_KEY, list_nested_fields};
use crate::metadata::TableMetadata;
use crate::transform::{PartitionField, format_partition_key, get_result_type};

pub const FIRST_PARTITION_FIELD_ID: i64 = 1000;
/// The transform of a field that was dropped from a spec of format version 1. Its value is always null.
const VOID_TRANSFORM: &str = "void";

/// One value for each field of a spec, as the text of a `Literal`.
pub type PartitionTuple = Vec<Option<String>>;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct PartitionSpec {
    pub spec_id: i32,
    pub fields: Vec<SpecField>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct SpecField {
    pub name: String,
    pub transform: String,
    /// `None` for a transform of several fields.
    pub source_id: Option<i64>,
    /// Format version 1 may omit it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field_id: Option<i64>,
}

impl SpecField {
    /// Returns `None` for a void or unknown transform.
    fn parse(&self) -> Option<(Transform, i64)> {
        Transform::parse(&self.transform).zip(self.source_id)
    }

    fn format_key(&self) -> Option<String> {
        self.parse().map(|(transform, source_id)| format_partition_key(transform, source_id))
    }
}

impl PartitionSpec {
    /// Returns the spec of a new table.
    pub fn create(metadata: &TableMetadata) -> Result<Self> {
        let mut used_names: HashSet<String> = metadata.fields.iter().map(|field| field.name.clone()).collect();
        let mut fields = Vec::new();
        for (field_id, expression) in (FIRST_PARTITION_FIELD_ID..).zip(&metadata.partition_columns) {
            let field = PartitionField::bind(expression, &metadata.fields)?;
            let mut name = field.format_name();
            // Only an identity field may have the name of a column.
            while field.transform != Transform::Identity && !used_names.insert(name.clone()) {
                name.push('_');
            }
            let transform = field.transform.to_string();
            fields.push(SpecField { name, transform, source_id: Some(field.source_id), field_id: Some(field_id) });
        }
        Ok(Self { spec_id: 0, fields })
    }

    pub fn is_unpartitioned(&self) -> bool {
        self.fields.iter().all(|field| field.transform == VOID_TRANSFORM)
    }

    /// Returns the `TableMetadata::partition_columns` of a table with `fields`.
    pub fn list_expressions(&self, fields: &[Field]) -> Vec<String> {
        let sources = list_nested_fields(fields);
        let format_expression = |(transform, source_id): (Transform, i64)| {
            let (path, source) = sources.iter().find(|(_, field)| field.id == Some(source_id))?;
            transform.accepts_type(&source.ty).then(|| transform.format_expression(path))
        };
        self.fields.iter().filter_map(SpecField::parse).filter_map(format_expression).collect()
    }

    /// Returns the type of each partition value. `find_source` returns the field with an id.
    pub fn resolve_types(&self, find_source: impl Fn(i64) -> Option<Field>) -> Result<Vec<Type>> {
        let resolve_type = |field: &SpecField| {
            let source = field.source_id.and_then(&find_source);
            let source = source.filter(|source| !source.metadata.contains_key(READ_ONLY_TYPE_KEY));
            match (field.parse(), source) {
                (_, source) if field.transform == VOID_TRANSFORM => Ok(source.map_or(Type::Int, |source| source.ty)),
                (Some((transform, _)), Some(source)) if transform.accepts_type(&source.ty) => {
                    Ok(get_result_type(transform, &source.ty))
                }
                _ => Err(Error::invalid(format!("the partition transform {} of `{}`", field.transform, field.name))),
            }
        };
        self.fields.iter().map(resolve_type).collect()
    }

    /// Returns the `DataFile::partition_values` for `tuple`.
    pub fn to_partition_values(&self, tuple: &PartitionTuple) -> BTreeMap<String, Option<String>> {
        self.fields.iter().zip(tuple).filter_map(|(field, value)| Some((field.format_key()?, value.clone()))).collect()
    }

    /// The inverse of [`Self::to_partition_values`]. Returns `None` if `values` were computed for another spec.
    pub fn to_tuple(&self, values: &BTreeMap<String, Option<String>>) -> Option<PartitionTuple> {
        let get_value = |field: &SpecField| field.format_key().map_or(Some(None), |key| values.get(&key).cloned());
        self.fields.iter().map(get_value).collect()
    }
}
