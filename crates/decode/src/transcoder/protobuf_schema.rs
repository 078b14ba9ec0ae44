//! Compiles `.proto` text, and finds the message type that a message's framing selects.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef, TimeUnit};
use prost_reflect::{FieldDescriptor, FileDescriptor, Kind, MessageDescriptor};
use protox::Compiler;
use protox::file::{File, FileResolver, GoogleFileResolver};

use super::avro_schema::create_map_type;
use super::json_writer::TranscodeResult;
use super::protobuf_message::{SpecialType, transcode_message};
use super::type_budget::TypeBudget;
use super::varint::read_long;

const ROOT_FILE_NAME: &str = "registered-schema.proto";
/// The package and the declarations of each file that a schema may import without a reference in the registry.
const BUILT_IN_FILES: [(&str, &str, &str); 6] = [
    (
        "confluent/meta.proto",
        "confluent",
        "import 'google/protobuf/descriptor.proto';
         message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; }
         extend google.protobuf.FileOptions { Meta file_meta = 1088; }
         extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
         extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
         extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
         extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }",
    ),
    (
        "confluent/type/decimal.proto",
        "confluent.type",
        "message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }",
    ),
    ("google/type/date.proto", "google.type", "message Date { int32 year = 1; int32 month = 2; int32 day = 3; }"),
    (
        "google/type/timeofday.proto",
        "google.type",
        "message TimeOfDay { int32 hours = 1; int32 minutes = 2; int32 seconds = 3; int32 nanos = 4; }",
    ),
    (
        "google/type/money.proto",
        "google.type",
        "message Money { string currency_code = 1; int64 units = 2; int32 nanos = 3; }",
    ),
    ("google/type/latlng.proto", "google.type", "message LatLng { double latitude = 1; double longitude = 2; }"),
];

pub struct ProtobufSchema {
    file: FileDescriptor,
}

/// One message type of a [`ProtobufSchema`].
#[derive(Clone, PartialEq)]
pub struct ProtobufType {
    descriptor: MessageDescriptor,
}

impl ProtobufSchema {
    /// `references` has the import path and the text of each file that `text` imports, directly or not.
    pub fn parse<'a>(text: &'a str, references: impl IntoIterator<Item = (&'a str, &'a str)>) -> TranscodeResult<Self> {
        let files = references.into_iter().chain([(ROOT_FILE_NAME, text)]);
        let resolver = TextResolver(files.map(|(name, text)| (name.to_owned(), text.to_owned())).collect());
        let mut compiler = Compiler::with_file_resolver(resolver);
        compiler.open_file(ROOT_FILE_NAME).map_err(|error| format!("the schema does not compile: {error}"))?;
        let file = compiler.descriptor_pool().get_file_by_name(ROOT_FILE_NAME);
        Ok(Self { file: file.ok_or("the compiled schema lacks its own file")? })
    }

    /// Removes the message indexes of Confluent's framing from the start of `input`, and returns the type that they
    /// select: a top-level message by its position, and then each nested one.
    pub fn read_message_type(&self, input: &mut &[u8]) -> TranscodeResult<ProtobufType> {
        let index_count = u64::try_from(read_long(input)?).or(Err("the count of message indexes is negative"))?;
        // No indexes stand for the single index 0.
        let first_index = if index_count == 0 { 0 } else { read_long(input)? };
        let mut descriptor = select_message(self.file.messages(), first_index)?;
        for _ in 1..index_count {
            let nested_descriptor = select_message(descriptor.child_messages(), read_long(input)?)?;
            descriptor = nested_descriptor;
        }
        Ok(ProtobufType { descriptor })
    }
}

/// The entry types of maps are not in the schema's text, so they have no index.
fn select_message(messages: impl Iterator<Item = MessageDescriptor>, index: i64) -> TranscodeResult<MessageDescriptor> {
    let mut declared_messages = messages.filter(|message| !message.is_map_entry());
    let message = usize::try_from(index).ok().and_then(|index| declared_messages.nth(index));
    Ok(message.ok_or_else(|| format!("the schema has no message at index {index}"))?)
}

impl ProtobufType {
    /// Appends the JSON of the message `input` to `output`. After an error, `output` may end with a part of it.
    pub fn transcode_message(&self, input: &[u8], output: &mut Vec<u8>) -> TranscodeResult {
        transcode_message(&self.descriptor, input, output)
    }

    pub fn build_arrow_schema(&self) -> SchemaRef {
        Arc::new(Schema::new(match convert_message(&self.descriptor, &mut TypeBudget::default()) {
            DataType::Struct(fields) => fields,
            _ => Fields::empty(),
        }))
    }
}

/// A type without an equivalent is a string, which holds any value as its JSON text.
fn convert_message(message: &MessageDescriptor, budget: &mut TypeBudget) -> DataType {
    let convert_fields = |budget: &mut TypeBudget| match SpecialType::find(message) {
        None => DataType::Struct(message.fields().map(|field| convert_field(&field, budget)).collect()),
        Some(SpecialType::Timestamp) => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
        Some(SpecialType::Duration) => DataType::Decimal128(28, 9),
        Some(SpecialType::Date) => DataType::Date32,
        Some(SpecialType::Wrapper) => {
            message.get_field(1).map_or(DataType::Utf8, |field| convert_kind(field.kind(), budget))
        }
        Some(_) => DataType::Utf8,
    };
    budget.enter_type(message.full_name().to_owned(), convert_fields).unwrap_or(DataType::Utf8)
}

fn convert_field(field: &FieldDescriptor, budget: &mut TypeBudget) -> Field {
    let data_type = match field.kind() {
        Kind::Message(entry) if field.is_map() => {
            create_map_type(convert_field(&entry.map_entry_value_field(), budget))
        }
        kind if field.is_list() => DataType::new_list(convert_kind(kind, budget), true),
        kind => convert_kind(kind, budget),
    };
    Field::new(field.name(), data_type, true)
}

fn convert_kind(kind: Kind, budget: &mut TypeBudget) -> DataType {
    match kind {
        Kind::Bool => DataType::Boolean,
        Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => DataType::Int32,
        Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 => DataType::Int64,
        Kind::Uint32 | Kind::Fixed32 => DataType::UInt32,
        Kind::Uint64 | Kind::Fixed64 => DataType::UInt64,
        Kind::Float => DataType::Float32,
        Kind::Double => DataType::Float64,
        Kind::String | Kind::Enum(_) => DataType::Utf8,
        Kind::Bytes => DataType::Binary,
        Kind::Message(message) => convert_message(&message, budget),
    }
}

/// Resolves imports from texts by path, and never from the file system.
struct TextResolver(HashMap<String, String>);

impl FileResolver for TextResolver {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        match (self.0.get(name), BUILT_IN_FILES.iter().find(|(path, ..)| *path == name)) {
            (Some(text), _) => File::from_source(name, text),
            (None, Some((_, package, declarations))) => {
                File::from_source(name, &format!("syntax = 'proto3'; package {package}; {declarations}"))
            }
            (None, None) => GoogleFileResolver::new().open_file(name),
        }
    }
}
