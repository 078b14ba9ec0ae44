//! Converts between Delta's `metaData` action and [`TableMetadata`], and implements column mapping.

use std::collections::BTreeMap;

use chrono::Utc;
use cupel_common::schema::{Field, NameIndex, Type};
use cupel_common::{Context, Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::special_types::{restore_types, substitute_types};
use crate::length_limits::update_type_string;
use crate::metadata::{ColumnMapping, TableFormat, TableMetadata};

const MAPPING_KEY_PREFIX: &str = "delta.columnMapping.";
const MAPPING_MODE_KEY: &str = "delta.columnMapping.mode";
const MAX_FIELD_ID_KEY: &str = "delta.columnMapping.maxColumnId";
const FIELD_ID_KEY: &str = "delta.columnMapping.id";
const PHYSICAL_NAME_KEY: &str = "delta.columnMapping.physicalName";
pub const APPEND_ONLY_KEY: &str = "delta.appendOnly";
pub const CHANGE_DATA_FEED_KEY: &str = "delta.enableChangeDataFeed";
pub const DELETION_VECTORS_KEY: &str = "delta.enableDeletionVectors";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MetadataAction {
    id: String,
    name: Option<String>,
    description: Option<String>,
    format: Value,
    schema_string: String,
    partition_columns: Vec<String>,
    created_time: Option<i64>,
    configuration: BTreeMap<String, String>,
}

impl MetadataAction {
    /// `previous` supplies the values that [`TableMetadata`] does not have.
    pub fn new(metadata: &TableMetadata, previous: Option<&Self>) -> Self {
        let mut fields = metadata.fields.clone();
        visit_fields(&mut fields, &mut |field| {
            field.metadata.extend(field.id.take().map(|id| (FIELD_ID_KEY.to_owned(), id.into())));
            field.metadata.extend(field.mapped_name.take().map(|name| (PHYSICAL_NAME_KEY.to_owned(), name.into())));
        });
        let mut schema = Value::from(Type::Struct(fields));
        restore_types(&mut schema);
        Self {
            id: metadata.id.clone(),
            name: previous.and_then(|action| action.name.clone()),
            description: previous.and_then(|action| action.description.clone()),
            format: previous.map_or(json!({"provider": "parquet", "options": {}}), |action| action.format.clone()),
            schema_string: schema.to_string(),
            partition_columns: metadata.partition_columns.clone(),
            created_time: previous.map_or(Some(Utc::now().timestamp_millis()), |action| action.created_time),
            configuration: metadata.properties.clone(),
        }
    }

    pub fn to_table_metadata(&self) -> Result<TableMetadata> {
        let parse_schema = |mut json| {
            substitute_types(&mut json);
            serde_json::from_value::<Type>(json)
        };
        let schema = serde_json::from_str(&self.schema_string).and_then(parse_schema);
        let schema = schema.map_err(Error::invalid).context("the table's schema")?;
        let mut fields = schema.children().to_vec();
        let column_mapping = match self.configuration.get(MAPPING_MODE_KEY).map(String::as_str) {
            None | Some("none") => ColumnMapping::None,
            Some("id") => ColumnMapping::FieldId,
            Some(_) => ColumnMapping::PhysicalName,
        };
        // Without column mapping, these keys have no effect and stay in the field's metadata.
        if column_mapping != ColumnMapping::None {
            visit_fields(&mut fields, &mut |field| {
                field.id = field.metadata.remove(FIELD_ID_KEY).and_then(|id| id.as_i64());
                let physical_name = field.metadata.remove(PHYSICAL_NAME_KEY);
                field.mapped_name = physical_name.and_then(|name| name.as_str().map(str::to_owned));
            });
        }
        Ok(TableMetadata {
            format: TableFormat::Delta,
            id: self.id.clone(),
            fields,
            partition_columns: self.partition_columns.clone(),
            column_mapping,
            properties: self.configuration.clone(),
        })
    }
}

pub fn is_property_enabled(metadata: &TableMetadata, key: &str) -> bool {
    metadata.properties.get(key).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

/// Visits each of `fields` and each struct field nested in one, in pre-order.
fn visit_fields(fields: &mut [Field], visit: &mut dyn FnMut(&mut Field)) {
    fn visit_type(ty: &mut Type, visit: &mut dyn FnMut(&mut Field)) {
        match ty {
            Type::Struct(fields) => visit_fields(fields, visit),
            other => other.children_mut().iter_mut().for_each(|child| visit_type(&mut child.ty, visit)),
        }
    }
    for field in fields {
        visit(field);
        visit_type(&mut field.ty, visit);
    }
}

/// Gives each field without an id the next one after `max_id`, and a physical name.
fn assign_field_ids(metadata: &mut TableMetadata, mut max_id: i64, create_physical_name: fn(&Field) -> String) {
    visit_fields(&mut metadata.fields, &mut |field| {
        if field.id.is_none() {
            max_id += 1;
            field.id = Some(max_id);
            field.mapped_name = Some(create_physical_name(field));
        }
    });
    metadata.properties.insert(MAX_FIELD_ID_KEY.to_owned(), max_id.to_string());
}

pub fn replace_fields(metadata: &mut TableMetadata, mut fields: Vec<Field>) -> Result<()> {
    if fields == metadata.fields {
        return Ok(());
    }
    let old_names = NameIndex::new(metadata.fields.iter().map(Field::physical_name));
    for field in &mut fields {
        if let Some(index) = old_names.find_exact(field.physical_name()) {
            update_type_string(&metadata.fields[index], field)?;
        }
    }
    metadata.fields = fields;
    if metadata.column_mapping != ColumnMapping::None {
        let Some(max_id) = metadata.properties.get(MAX_FIELD_ID_KEY).and_then(|text| text.parse().ok()) else {
            return Err(Error::invalid(format!("the table has column mapping, but no valid {MAX_FIELD_ID_KEY}")));
        };
        assign_field_ids(metadata, max_id, |_| format!("col-{}", uuid::Uuid::new_v4()));
    }
    Ok(())
}

/// Each field's physical name becomes the name that the existing data files have.
pub fn enable_column_mapping(metadata: &mut TableMetadata) {
    if metadata.column_mapping != ColumnMapping::None {
        return;
    }
    visit_fields(&mut metadata.fields, &mut |field| {
        field.metadata.retain(|key, _| !key.starts_with(MAPPING_KEY_PREFIX));
    });
    assign_field_ids(metadata, 0, |field| field.name.clone());
    metadata.column_mapping = ColumnMapping::PhysicalName;
    metadata.properties.insert(MAPPING_MODE_KEY.to_owned(), "name".to_owned());
}
