//! Confluent's framing, which names a message's schema before its value or in a header.

use uuid::Uuid;

use super::message_metadata::MessageMetadata;

const SCHEMA_ID_HEADER: &str = "__value_schema_id";
const NUMBER_MAGIC_BYTE: u8 = 0;
const GUID_MAGIC_BYTE: u8 = 1;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum SchemaId {
    Number(u32),
    Guid(Uuid),
}

impl SchemaId {
    /// Removes a magic byte and the id that it announces from the start of `input`.
    fn read(input: &mut &[u8]) -> Option<Self> {
        match *input.split_off_first()? {
            NUMBER_MAGIC_BYTE => Some(Self::Number(u32::from_be_bytes(input.split_off(..4)?.try_into().ok()?))),
            GUID_MAGIC_BYTE => Some(Self::Guid(Uuid::from_slice(input.split_off(..16)?).ok()?)),
            _ => None,
        }
    }
}

impl std::fmt::Display for SchemaId {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Number(number) => number.fmt(formatter),
            Self::Guid(guid) => guid.fmt(formatter),
        }
    }
}

pub struct Frame<'a> {
    pub schema_id: SchemaId,
    /// What follows the id in the header, if the id is there: the message indexes of Protobuf.
    pub header_suffix: Option<&'a [u8]>,
    pub body: &'a [u8],
}

impl<'a> Frame<'a> {
    pub fn parse(message: &'a impl MessageMetadata, mut value: &'a [u8]) -> Option<Self> {
        match message.find_header(SCHEMA_ID_HEADER) {
            Some(mut header) => {
                Some(Self { schema_id: SchemaId::read(&mut header)?, header_suffix: Some(header), body: value })
            }
            None if has_schema_prefix(value) => {
                Some(Self { schema_id: SchemaId::read(&mut value)?, header_suffix: None, body: value })
            }
            None => None,
        }
    }
}

pub fn has_schema_prefix(value: &[u8]) -> bool {
    value.first() == Some(&NUMBER_MAGIC_BYTE)
}

/// Returns the index of the JSON text in `value`, which a JSON Schema serializer precedes with a schema id.
#[inline]
pub fn find_json_start(value: &[u8]) -> usize {
    match value {
        [NUMBER_MAGIC_BYTE, _, _, _, _, body @ ..] | [0xef, 0xbb, 0xbf, body @ ..]
            if body.trim_ascii_start().starts_with(b"{") =>
        {
            value.len() - body.len()
        }
        _ => 0,
    }
}
