//! Transcodes one Protobuf message to JSON.
//!
//! Protobuf's own JSON mapping does not fit: it renames fields, quotes 64-bit integers, omits default values, and drops
//! the fields that the schema lacks.

use cupel_common::text::push_json_string;
use prost_reflect::{DynamicMessage, Kind, MapKey, MessageDescriptor, ReflectMessage, Value};

use super::json_writer::{
    NANOS_PER_SECOND, TranscodeResult, check_record_size, close_container, write_boolean, write_bytes, write_decimal,
    write_float, write_integer, write_quoted, write_scaled_integer, write_timestamp,
};
use crate::decoder::write_hex_object;

/// The member that holds the encoded fields which the schema does not declare.
const UNKNOWN_FIELDS_KEY: &str = "_unknown_fields";
const NANOSECOND_DIGITS: i64 = 9;

/// A message type that stands for one value.
#[derive(Clone, Copy)]
pub enum SpecialType {
    Timestamp,
    Duration,
    Date,
    TimeOfDay,
    Decimal,
    /// Its first field is a scalar.
    Wrapper,
    /// Its first field is a JSON object or array.
    JsonContainer,
    JsonValue,
}

impl SpecialType {
    pub fn find(message: &MessageDescriptor) -> Option<Self> {
        Some(match (message.package_name(), message.name()) {
            ("google.protobuf", "Timestamp") => Self::Timestamp,
            ("google.protobuf", "Duration") => Self::Duration,
            ("google.protobuf", "Struct" | "ListValue") => Self::JsonContainer,
            ("google.protobuf", "Value") => Self::JsonValue,
            (
                "google.protobuf",
                "BoolValue" | "BytesValue" | "DoubleValue" | "FloatValue" | "Int32Value" | "Int64Value" | "StringValue"
                | "UInt32Value" | "UInt64Value",
            ) => Self::Wrapper,
            ("google.type", "Date") => Self::Date,
            ("google.type", "TimeOfDay") => Self::TimeOfDay,
            ("confluent.type", "Decimal") => Self::Decimal,
            _ => return None,
        })
    }
}

pub fn transcode_message(descriptor: &MessageDescriptor, input: &[u8], output: &mut Vec<u8>) -> TranscodeResult {
    // The parser limits the depth of a message, and therefore the recursion here.
    let message = DynamicMessage::decode(descriptor.clone(), input).map_err(|error| error.to_string())?;
    MessageWriter { output_start: output.len(), output }.write_message(&message)
}

struct MessageWriter<'a> {
    output: &'a mut Vec<u8>,
    output_start: usize,
}

impl MessageWriter<'_> {
    fn write_message(&mut self, message: &DynamicMessage) -> TranscodeResult {
        let descriptor = message.descriptor();
        if let Some(special_type) = SpecialType::find(&descriptor) {
            return self.write_special_message(message, special_type);
        }
        self.output.push(b'{');
        // A field without presence has its default value when it is not on the wire.
        for field in descriptor.fields().filter(|field| !field.supports_presence() || message.has_field(field)) {
            self.write_member(field.name(), &message.get_field(&field), &field.kind())?;
        }
        for (extension, value) in message.extensions() {
            self.write_member(extension.full_name(), value, &extension.kind())?;
        }
        let mut unknown_bytes = Vec::new();
        for field in message.unknown_fields() {
            field.encode(&mut unknown_bytes);
        }
        if !unknown_bytes.is_empty() {
            write_quoted(UNKNOWN_FIELDS_KEY, self.output);
            self.output.push(b':');
            write_hex_object(&unknown_bytes, self.output);
        }
        close_container(b'}', self.output);
        Ok(())
    }

    fn write_member(&mut self, name: &str, value: &Value, kind: &Kind) -> TranscodeResult {
        push_json_string(self.output, name);
        self.output.push(b':');
        self.write_value(value, kind)?;
        self.output.push(b',');
        Ok(())
    }

    fn write_value(&mut self, value: &Value, kind: &Kind) -> TranscodeResult {
        match value {
            Value::Bool(value) => write_boolean(*value, self.output),
            Value::I32(value) => write_integer(*value, self.output),
            Value::I64(value) => write_integer(*value, self.output),
            Value::U32(value) => write_integer(*value, self.output),
            Value::U64(value) => write_integer(*value, self.output),
            Value::F32(value) => write_float(*value, self.output),
            Value::F64(value) => write_float(*value, self.output),
            Value::String(text) => push_json_string(self.output, text),
            Value::Bytes(bytes) => write_bytes(bytes, self.output),
            Value::EnumNumber(number) => match kind.as_enum().and_then(|ty| ty.get_value(*number)) {
                Some(symbol) if symbol.full_name() == "google.protobuf.NULL_VALUE" => self.output.extend(b"null"),
                Some(symbol) => push_json_string(self.output, symbol.name()),
                None => write_quoted(number, self.output),
            },
            Value::Message(message) => self.write_message(message)?,
            Value::List(items) => {
                self.output.push(b'[');
                for item in items {
                    self.write_value(item, kind)?;
                    self.output.push(b',');
                }
                close_container(b']', self.output);
            }
            Value::Map(entries) => {
                let value_kind = kind.as_message().ok_or("a map has no entry type")?.map_entry_value_field().kind();
                // A message has to give the same JSON each time that it is read.
                let mut entries = Vec::from_iter(entries);
                entries.sort_unstable_by_key(|(key, _)| *key);
                self.output.push(b'{');
                for (key, value) in entries {
                    self.write_member(&format_map_key(key), value, &value_kind)?;
                }
                close_container(b'}', self.output);
            }
        }
        check_record_size(self.output, self.output_start)
    }

    fn write_special_message(&mut self, message: &DynamicMessage, special_type: SpecialType) -> TranscodeResult {
        let descriptor = message.descriptor();
        let describe_invalid = || format!("the type {} does not have its standard fields", descriptor.full_name());
        let get_integer = |number| match message.get_field_by_number(number).as_deref() {
            Some(Value::I32(value)) => Ok(i64::from(*value)),
            Some(Value::I64(value)) => Ok(*value),
            _ => Err(describe_invalid()),
        };
        let count_nanos = || -> Result<i128, String> {
            Ok(i128::from(get_integer(1)?) * i128::from(NANOS_PER_SECOND) + i128::from(get_integer(2)?))
        };
        match special_type {
            SpecialType::Timestamp => write_timestamp(count_nanos()?, NANOS_PER_SECOND, true, self.output),
            SpecialType::Duration => write_scaled_integer(count_nanos()?, NANOSECOND_DIGITS, self.output),
            SpecialType::Date => {
                let text = format!("{:04}-{:02}-{:02}", get_integer(1)?, get_integer(2)?, get_integer(3)?);
                write_quoted(text, self.output);
            }
            SpecialType::TimeOfDay => {
                let time = format!("{:02}:{:02}:{:02}", get_integer(1)?, get_integer(2)?, get_integer(3)?);
                match get_integer(4)? {
                    0 => write_quoted(time, self.output),
                    nanos => write_quoted(format_args!("{time}.{nanos:09}"), self.output),
                }
            }
            SpecialType::Decimal => match message.get_field_by_number(1).as_deref() {
                Some(Value::Bytes(unscaled)) => write_decimal(unscaled, get_integer(3)?, self.output)?,
                _ => return Err(describe_invalid().into()),
            },
            SpecialType::Wrapper | SpecialType::JsonContainer => {
                let field = descriptor.get_field(1).ok_or_else(describe_invalid)?;
                // The default of a message field could be a value of this type again, without end.
                if field.kind().as_message().is_some() && !field.is_list() && !field.is_map() {
                    return Err(describe_invalid().into());
                }
                self.write_value(&message.get_field(&field), &field.kind())?;
            }
            SpecialType::JsonValue => match message.fields().next() {
                Some((field, value)) => self.write_value(value, &field.kind())?,
                None => self.output.extend_from_slice(b"null"),
            },
        }
        Ok(())
    }
}

fn format_map_key(key: &MapKey) -> String {
    match key {
        MapKey::Bool(value) => value.to_string(),
        MapKey::I32(value) => value.to_string(),
        MapKey::I64(value) => value.to_string(),
        MapKey::U32(value) => value.to_string(),
        MapKey::U64(value) => value.to_string(),
        MapKey::String(text) => text.clone(),
    }
}
