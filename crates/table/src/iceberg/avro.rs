//! Reads and writes the Avro files that manifests and manifest lists are.

use std::collections::HashMap;

use apache_avro::types::Value;
use apache_avro::writer::datum::GenericDatumWriter;
use apache_avro::{Codec, DeflateSettings, Reader, Schema, Writer};
use cupel_common::{Error, Result};
use serde_json::{Value as Json, json};
use uuid::Uuid;

const MAGIC: &[u8] = b"Obj\x01";

/// The values of a file's header, by key.
pub type Header = HashMap<String, Vec<u8>>;

/// Returns the file's header, and what `parse_record` makes of each record.
pub fn read_avro_file<T>(bytes: &[u8], mut parse_record: impl FnMut(Record) -> Result<T>) -> Result<(Header, Vec<T>)> {
    let reader = Reader::new(bytes).map_err(Error::corrupt)?;
    let header = reader.user_metadata().clone();
    let items =
        reader.map(|value| parse_record(Record::new(value.map_err(Error::corrupt)?)?)).collect::<Result<_>>()?;
    Ok((header, items))
}

/// Fields of `records` that `schema` lacks are omitted.
pub fn write_avro_file(
    schema: &Json,
    header: Vec<(&str, String)>,
    records: impl Iterator<Item = Result<Value>>,
) -> Result<Vec<u8>> {
    // The library would write the schema as it has parsed it, without some attributes that Iceberg's readers need.
    let entries = header.into_iter().chain([("avro.schema", schema.to_string()), ("avro.codec", "deflate".to_owned())]);
    let header = Value::Map(entries.map(|(key, text)| (key.to_owned(), Value::Bytes(text.into_bytes()))).collect());
    let marker = Uuid::new_v4().into_bytes();
    let parse_schema = |json: &Json| Schema::parse(json.clone()).map_err(Error::failed);
    let header_schema = parse_schema(&json!({"type": "map", "values": "bytes"}))?;
    let header_writer = GenericDatumWriter::builder(&header_schema).build().map_err(Error::failed)?;
    let mut bytes = MAGIC.to_vec();
    header_writer.write_value_ref(&mut bytes, &header).map_err(Error::failed)?;
    bytes.extend(marker);

    let schema = parse_schema(schema)?;
    let codec = Codec::Deflate(DeflateSettings::default());
    let mut writer = Writer::append_to_with_codec(&schema, bytes, codec, marker).map_err(Error::failed)?;
    for record in records {
        writer.unvalidated_append_value_ref(&record?).map_err(Error::failed)?;
    }
    writer.into_inner().map_err(Error::failed)
}

/// The fields of a record that was read. An absent field counts as null, since format versions differ in their fields.
pub struct Record(Vec<(String, Value)>);

impl Record {
    pub fn new(value: Value) -> Result<Self> {
        match value {
            Value::Record(fields) => Ok(Self(fields)),
            _ => Err(Error::corrupt("expected an Avro record")),
        }
    }

    pub fn into_values(self) -> impl Iterator<Item = Option<Value>> {
        self.0.into_iter().map(|(_, value)| unwrap_union(value))
    }

    fn take(&mut self, name: &str) -> Option<Value> {
        let index = self.0.iter().position(|(other_name, _)| other_name == name)?;
        unwrap_union(self.0.swap_remove(index).1)
    }

    pub fn take_optional<T: FromAvro>(&mut self, name: &str) -> Result<Option<T>> {
        let convert = |value| T::from_avro(value).ok_or_else(|| Error::corrupt(format!("`{name}` has the wrong type")));
        self.take(name).map(convert).transpose()
    }

    pub fn take_or_default<T: FromAvro + Default>(&mut self, name: &str) -> Result<T> {
        Ok(self.take_optional(name)?.unwrap_or_default())
    }

    pub fn take_required<T: FromAvro>(&mut self, name: &str) -> Result<T> {
        self.take_optional(name)?.ok_or_else(|| Error::corrupt(format!("`{name}` is missing")))
    }
}

fn unwrap_union(value: Value) -> Option<Value> {
    match value {
        Value::Null => None,
        Value::Union(_, inner) => unwrap_union(*inner),
        other => Some(other),
    }
}

pub trait FromAvro: Sized {
    fn from_avro(value: Value) -> Option<Self>;
}

impl FromAvro for i64 {
    fn from_avro(value: Value) -> Option<Self> {
        match value {
            Value::Int(number) => Some(number.into()),
            Value::Long(number) => Some(number),
            _ => None,
        }
    }
}

impl FromAvro for i32 {
    fn from_avro(value: Value) -> Option<Self> {
        i64::from_avro(value)?.try_into().ok()
    }
}

impl FromAvro for bool {
    fn from_avro(value: Value) -> Option<Self> {
        if let Value::Boolean(flag) = value { Some(flag) } else { None }
    }
}

impl FromAvro for String {
    fn from_avro(value: Value) -> Option<Self> {
        if let Value::String(text) = value { Some(text) } else { None }
    }
}

impl FromAvro for Box<[u8]> {
    fn from_avro(value: Value) -> Option<Self> {
        if let Value::Bytes(bytes) = value { Some(bytes.into()) } else { None }
    }
}

impl FromAvro for Record {
    fn from_avro(value: Value) -> Option<Self> {
        Self::new(value).ok()
    }
}

impl<T: FromAvro> FromAvro for Vec<T> {
    fn from_avro(value: Value) -> Option<Self> {
        if let Value::Array(items) = value { items.into_iter().map(T::from_avro).collect() } else { None }
    }
}

/// An entry of a map whose keys are field ids.
impl<T: FromAvro> FromAvro for (i32, T) {
    fn from_avro(value: Value) -> Option<Self> {
        let mut entry = Record::from_avro(value)?;
        i32::from_avro(entry.take("key")?).zip(T::from_avro(entry.take("value")?))
    }
}

pub fn encode_record<'a>(fields: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
    Value::Record(fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
}

/// Returns the value for a field of [`declare_optional`].
pub fn encode_optional(value: Option<Value>) -> Value {
    value.map_or_else(|| Value::Union(0, Box::new(Value::Null)), |value| Value::Union(1, Box::new(value)))
}

/// Returns the value for an optional array, which is null if `items` is empty.
pub fn encode_array<T>(items: &[T], encode_item: impl Fn(&T) -> Value) -> Value {
    encode_optional((!items.is_empty()).then(|| Value::Array(items.iter().map(encode_item).collect())))
}

pub fn declare_required(id: i64, name: &str, ty: impl Into<Json>) -> Json {
    json!({"name": name, "type": ty.into(), "field-id": id})
}

pub fn declare_optional(id: i64, name: &str, ty: impl Into<Json>) -> Json {
    json!({"name": name, "type": ["null", ty.into()], "default": null, "field-id": id})
}

pub fn declare_record(name: &str, fields: Vec<Json>) -> Json {
    json!({"type": "record", "name": name, "fields": fields})
}

pub fn declare_list(element_id: i64, element_type: impl Into<Json>) -> Json {
    json!({"type": "array", "items": element_type.into(), "element-id": element_id})
}

/// Declares a map from field ids to `value_type`. The id of its values follows `key_id`.
pub fn declare_id_map(key_id: i64, value_type: &str) -> Json {
    let value_id = key_id + 1;
    let fields = vec![declare_required(key_id, "key", "int"), declare_required(value_id, "value", value_type)];
    json!({"type": "array", "logicalType": "map", "items": declare_record(&format!("k{key_id}_v{value_id}"), fields)})
}
