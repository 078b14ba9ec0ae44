//! Converts between Iceberg's schema JSON and fields.

use std::collections::BTreeMap;

use cupel_common::schema::{Field, Type};
use cupel_common::{Error, Result};
use serde_json::{Map, Value, json};

use crate::literal::{INITIAL_DEFAULT_KEY, WRITE_DEFAULT_KEY, parse_initial_default};

/// A table property with the `tinyint` and `smallint` fields by id. Iceberg has neither, so they are stored as `int`.
pub const NARROW_TYPES_KEY: &str = "cupel.narrow-types";
/// The key in [`Field::metadata`] of an Iceberg type that Cupel reads as another type, and cannot write.
pub const READ_ONLY_TYPE_KEY: &str = "iceberg-type";
/// Each key of a field's JSON that [`Field::metadata`] holds, with its key there.
const METADATA_KEYS: [(&str, &str); 3] =
    [("doc", "comment"), ("initial-default", INITIAL_DEFAULT_KEY), ("write-default", WRITE_DEFAULT_KEY)];
const PRIMITIVE_TYPES: [(&str, Type); 10] = [
    ("boolean", Type::Boolean),
    ("int", Type::Int),
    ("long", Type::BigInt),
    ("float", Type::Float),
    ("double", Type::Double),
    ("date", Type::Date),
    ("timestamptz", Type::Timestamp),
    ("timestamp", Type::TimestampNtz),
    ("string", Type::String),
    ("binary", Type::Binary),
];

pub type NarrowTypes = BTreeMap<i64, Type>;

/// Returns the physical name of the struct field `id`. Data files don't have it, but it identifies the field in key
/// indexes and checkpoints across renames.
pub fn format_mapped_name(id: i64) -> String {
    format!("field-{id}")
}

/// Returns `fields` and all fields nested in them, each with its dotted path.
pub fn list_nested_fields(fields: &[Field]) -> Vec<(String, &Field)> {
    let mut listed = Vec::new();
    for field in fields {
        listed.push((field.name.clone(), field));
        let descendants = list_nested_fields(field.ty.children()).into_iter();
        listed.extend(descendants.map(|(path, descendant)| (format!("{}.{path}", field.name), descendant)));
    }
    listed
}

/// Parses the fields of a schema or of a struct type.
pub fn parse_fields(schema: &Value, narrow_types: &NarrowTypes) -> Result<Vec<Field>> {
    let fields = schema["fields"].as_array().ok_or_else(|| Error::corrupt("a struct type has no `fields`"))?;
    fields.iter().map(|json| parse_struct_field(json, narrow_types)).collect()
}

pub fn parse_struct_field(json: &Value, narrow_types: &NarrowTypes) -> Result<Field> {
    let name = json["name"].as_str().ok_or_else(|| Error::corrupt("a field has no `name`"))?;
    let mut field = parse_field(name, &json["id"], &json["type"], &json["required"], narrow_types)?;
    field.mapped_name = field.id.map(format_mapped_name);
    for (json_key, metadata_key) in METADATA_KEYS.into_iter().filter(|(key, _)| !json[key].is_null()) {
        field.metadata.insert(metadata_key.to_owned(), json[json_key].clone());
    }
    parse_initial_default(&field)?;
    Ok(field)
}

fn parse_field(name: &str, id: &Value, ty: &Value, required: &Value, narrow_types: &NarrowTypes) -> Result<Field> {
    let id = id.as_i64().ok_or_else(|| Error::corrupt(format!("the field `{name}` has no id")))?;
    let parse_child = |child: &str, required: &Value| {
        parse_field(child, &ty[format!("{child}-id")], &ty[child], required, narrow_types)
    };
    let mut metadata = BTreeMap::new();
    let mut read_as = |read_type: Type| {
        metadata.insert(READ_ONLY_TYPE_KEY.to_owned(), ty.clone());
        read_type
    };
    let field_type = match ty.as_str().or(ty["type"].as_str()).unwrap_or_default() {
        "struct" => Type::Struct(parse_fields(ty, narrow_types)?),
        "list" => Type::Array(Box::new(parse_child("element", &ty["element-required"])?)),
        "map" => Type::Map(Box::new([parse_child("key", &true.into())?, parse_child("value", &ty["value-required"])?])),
        "int" => narrow_types.get(&id).cloned().unwrap_or(Type::Int),
        "uuid" => read_as(Type::String),
        type_name if type_name.starts_with("fixed[") => read_as(Type::Binary),
        type_name => parse_primitive_type(type_name).ok_or_else(|| {
            Error::invalid(format!("the column `{name}` has the Iceberg type {type_name}, which Cupel can't read"))
        })?,
    };
    Ok(Field { nullable: *required != true, id: Some(id), metadata, ..Field::new(name, field_type) })
}

fn parse_primitive_type(name: &str) -> Option<Type> {
    if name.starts_with("decimal(") {
        return name.replace(' ', "").parse().ok();
    }
    PRIMITIVE_TYPES.into_iter().find(|(other_name, _)| *other_name == name).map(|(_, ty)| ty)
}

/// Returns the `fields` array of a schema or of a struct type.
pub fn format_fields(fields: &[Field]) -> Value {
    let format_field = |field: &Field| {
        let mut json = Map::from_iter([
            ("id".to_owned(), json!(field.id)),
            ("name".to_owned(), json!(field.name)),
            ("required".to_owned(), json!(!field.nullable)),
            ("type".to_owned(), format_type(&field.ty)),
        ]);
        for (json_key, metadata_key) in METADATA_KEYS {
            json.extend(field.metadata.get(metadata_key).map(|value| (json_key.to_owned(), value.clone())));
        }
        Value::Object(json)
    };
    fields.iter().map(format_field).collect()
}

fn format_type(ty: &Type) -> Value {
    match ty {
        Type::Struct(fields) => json!({"type": "struct", "fields": format_fields(fields)}),
        Type::Array(element) => json!({
            "type": "list",
            "element-id": element.id,
            "element": format_type(&element.ty),
            "element-required": !element.nullable,
        }),
        Type::Map(entry) => json!({
            "type": "map",
            "key-id": entry[0].id,
            "key": format_type(&entry[0].ty),
            "value-id": entry[1].id,
            "value": format_type(&entry[1].ty),
            "value-required": !entry[1].nullable,
        }),
        Type::Decimal { precision, scale } => format!("decimal({precision}, {scale})").into(),
        Type::TinyInt | Type::SmallInt => "int".into(),
        _ => json!(PRIMITIVE_TYPES.iter().find(|(_, other_type)| other_type == ty).map(|(name, _)| name)),
    }
}

pub fn collect_narrow_types(fields: &[Field]) -> NarrowTypes {
    let nested_fields = list_nested_fields(fields).into_iter().map(|(_, field)| field);
    let narrow_fields = nested_fields.filter(|field| matches!(field.ty, Type::TinyInt | Type::SmallInt));
    narrow_fields.filter_map(|field| Some((field.id?, field.ty.clone()))).collect()
}

pub fn find_max_field_id(fields: &[Field]) -> i64 {
    fields.iter().map(|field| field.id.unwrap_or(0).max(find_max_field_id(field.ty.children()))).max().unwrap_or(0)
}
