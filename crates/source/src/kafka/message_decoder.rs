//! Turns a message into one row of a [`Decoder`], when it is read and when its dead letter is replayed.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use cupel_common::config::{MessageField, PipelineFile, SourceFormat};
use cupel_common::text::push_json_string;
use cupel_common::{Error, Result};
use cupel_decode::decoder::{DecodeErrorKind, Decoder};
use cupel_decode::transcoder::ProtobufType;
use cupel_storage::Storage;
use serde::{Deserialize, Serialize};
use url::Url;

use super::message_metadata::{MessageMetadata, MessageOrigin, StoredMessage, write_field};
use super::schema_registry::{Rejection, WriterSchema, load_schema};
use super::wire_format::{Frame, SchemaId, find_json_start, has_schema_prefix};

/// Messages with garbage for an id could otherwise fill the memory.
const MAX_KNOWN_SCHEMAS: usize = 10_000;

/// What a pipeline file says about decoding messages.
#[derive(Clone, Serialize, Deserialize)]
pub struct MessageOptions {
    format: SourceFormat,
    registry_url: Option<Url>,
    /// Each `from` path that names metadata, with its meaning.
    metadata_fields: Vec<(String, MessageField)>,
    /// Whether a tombstone deletes its key.
    pub(super) applies_tombstones: bool,
}

impl MessageOptions {
    pub fn new(config: &PipelineFile) -> Result<Self> {
        let mut paths = Vec::from_iter(config.columns.iter().filter_map(|column| column.from.clone()));
        paths.sort_unstable();
        paths.dedup();
        let parse_path = |path: String| MessageField::parse(&path).ok().flatten().map(|field| (path, field));
        let registry_url =
            config.source.kafka.clone().unwrap_or_default().parse_registry_url().map_err(Error::invalid)?;
        let metadata_fields = paths.into_iter().filter_map(parse_path).collect();
        Ok(Self {
            format: config.source.format,
            registry_url,
            metadata_fields,
            applies_tombstones: config.source.apply_deletes,
        })
    }

    /// Returns the registry and the error kind of a format whose messages need a schema.
    fn get_binary_format(&self) -> Option<(&Url, DecodeErrorKind)> {
        match self.format {
            SourceFormat::Avro => Some((self.registry_url.as_ref()?, DecodeErrorKind::MalformedAvro)),
            SourceFormat::Protobuf => Some((self.registry_url.as_ref()?, DecodeErrorKind::MalformedProtobuf)),
            _ => None,
        }
    }
}

/// Where the payload of a message's dead letter is.
pub enum Payload {
    /// In the message's value, from this index on.
    Json { start: usize },
    /// In this range of the JSON buffer.
    Transcoded(Range<usize>),
    /// It is the message's value, which is kept as bytes.
    Undecodable,
}

pub struct MessageDecoder<'a> {
    options: &'a MessageOptions,
    storage: &'a Storage,
    schemas: HashMap<SchemaId, Result<Arc<WriterSchema>, Rejection>>,
    /// The Protobuf types that the decoder has observed.
    observed_types: HashMap<SchemaId, Vec<ProtobufType>>,
    /// A record with its metadata fields.
    extended_record: Vec<u8>,
}

impl<'a> MessageDecoder<'a> {
    pub fn new(options: &'a MessageOptions, storage: &'a Storage) -> Self {
        Self { options, storage, schemas: HashMap::new(), observed_types: HashMap::new(), extended_record: Vec::new() }
    }

    /// Pushes exactly one row, unless it fails. A transcoded `value` is appended to `json`.
    #[inline]
    pub(super) fn push_message(
        &mut self,
        decoder: &mut Decoder,
        origin: MessageOrigin<'_>,
        message: &impl MessageMetadata,
        value: &[u8],
        json: &mut Vec<u8>,
    ) -> Result<Payload> {
        let Some((registry_url, error_kind)) = self.options.get_binary_format() else {
            return Ok(self.push_json_value(decoder, origin, message, value));
        };
        let start = json.len();
        match self.transcode_value(decoder, registry_url, message, value, json)? {
            Ok(()) => {
                self.push_record(decoder, origin, message, &json[start..]);
                Ok(Payload::Transcoded(start..json.len()))
            }
            Err(detail) => {
                json.truncate(start);
                decoder.push_unreadable(error_kind, detail);
                Ok(Payload::Undecodable)
            }
        }
    }

    /// Pushes the row of a message without a value. It has the fields of the message's key, if that is a JSON object.
    pub(super) fn push_tombstone(
        &mut self,
        decoder: &mut Decoder,
        origin: MessageOrigin<'_>,
        message: &impl MessageMetadata,
    ) -> Payload {
        let record = message.get_key().filter(|key| key.trim_ascii_start().starts_with(b"{")).unwrap_or(b"{}");
        self.push_record(decoder, origin, message, record);
        Payload::Json { start: 0 }
    }

    /// Pushes the row of a dead letter. `is_binary` is whether `payload` comes from `raw_bytes`, and is not JSON.
    pub fn push_dead_letter(
        &mut self,
        decoder: &mut Decoder,
        message: &StoredMessage,
        payload: &[u8],
        is_binary: bool,
    ) -> Result<()> {
        let origin = MessageOrigin { topic: &message.topic.name, partition: message.partition };
        if message.is_tombstone() && self.options.applies_tombstones {
            self.push_tombstone(decoder, origin, message);
        } else if is_binary {
            self.push_message(decoder, origin, message, payload, &mut Vec::new())?;
        } else {
            self.push_json_value(decoder, origin, message, payload);
        }
        Ok(())
    }

    #[inline]
    fn push_json_value(
        &mut self,
        decoder: &mut Decoder,
        origin: MessageOrigin<'_>,
        message: &impl MessageMetadata,
        value: &[u8],
    ) -> Payload {
        let start = find_json_start(value);
        if has_schema_prefix(&value[start..]) {
            let detail =
                "the value starts with a zero byte; for Avro or Protobuf, set the format and the schema registry";
            decoder.push_unreadable(DecodeErrorKind::MalformedJson, detail.to_owned());
            return Payload::Undecodable;
        }
        self.push_record(decoder, origin, message, &value[start..]);
        Payload::Json { start }
    }

    /// Appends the metadata fields to the object `record`, so that they are cast like its own fields.
    #[inline]
    fn push_record(
        &mut self,
        decoder: &mut Decoder,
        origin: MessageOrigin<'_>,
        message: &impl MessageMetadata,
        record: &[u8],
    ) {
        let fields = &self.options.metadata_fields;
        let Some(members) = record.trim_ascii_end().strip_suffix(b"}").filter(|_| !fields.is_empty()) else {
            return decoder.push_json_record(record);
        };
        let extended = &mut self.extended_record;
        extended.clear();
        extended.extend_from_slice(members);
        for (index, (path, field)) in fields.iter().enumerate() {
            if index > 0 || members.trim_ascii() != b"{" {
                extended.push(b',');
            }
            push_json_string(extended, path);
            extended.push(b':');
            write_field(field, origin, message, extended);
        }
        extended.push(b'}');
        decoder.push_json_record(extended);
    }

    /// The inner error is the detail of a dead letter.
    fn transcode_value(
        &mut self,
        decoder: &mut Decoder,
        registry_url: &Url,
        message: &impl MessageMetadata,
        value: &[u8],
        json: &mut Vec<u8>,
    ) -> Result<Result<(), String>> {
        let Some(mut frame) = Frame::parse(message, value) else {
            return Ok(Err("the message has no schema id, in its first five bytes or in a header".to_owned()));
        };
        let schema_id = frame.schema_id;
        if !self.schemas.contains_key(&schema_id) {
            self.load_schema(decoder, registry_url, schema_id)?;
        }
        let result = match (self.schemas[&schema_id].as_deref(), self.options.format) {
            (Ok(WriterSchema::Avro(schema)), SourceFormat::Avro) => schema.transcode_message(frame.body, json),
            (Ok(WriterSchema::Protobuf(schema)), SourceFormat::Protobuf) => {
                let indexes = frame.header_suffix.as_mut().unwrap_or(&mut frame.body);
                schema.read_message_type(indexes).and_then(|message_type| {
                    let observed_types = self.observed_types.entry(schema_id).or_default();
                    if !observed_types.contains(&message_type) {
                        decoder.observe_schema(&message_type.build_arrow_schema());
                        observed_types.push(message_type.clone());
                    }
                    message_type.transcode_message(frame.body, json)
                })
            }
            (Ok(_), _) => Err("it is of another format; check source.format".into()),
            (Err(rejection), _) => Err(Cow::from(rejection.clone())),
        };
        Ok(result.map_err(|cause| format!("schema {schema_id}: {cause}")))
    }

    #[cold]
    fn load_schema(&mut self, decoder: &mut Decoder, registry_url: &Url, schema_id: SchemaId) -> Result<()> {
        let schema = load_schema(self.storage, registry_url, schema_id)?;
        if let (Ok(WriterSchema::Avro(schema)), SourceFormat::Avro) = (schema.as_deref(), self.options.format) {
            decoder.observe_schema(&schema.arrow_schema);
        }
        if self.schemas.len() == MAX_KNOWN_SCHEMAS {
            self.schemas.clear();
        }
        self.schemas.insert(schema_id, schema);
        Ok(())
    }
}
