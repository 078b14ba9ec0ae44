//! Partition values in Avro.

use apache_avro::types::Value;
use cupel_common::schema::Type;
use cupel_common::{Error, Result};
use serde_json::{Value as Json, json};

use crate::literal::{Literal, count_sign_extension_bytes};

const DECIMAL_BYTES: usize = size_of::<i128>();

/// Returns the text of a partition value that is not null.
pub fn parse_partition_value(value: Value) -> Result<String> {
    let literal = match value {
        Value::Boolean(flag) => Literal::Integer(flag.into()),
        Value::Int(number) | Value::Date(number) => Literal::Integer(number.into()),
        Value::Long(number)
        | Value::TimeMicros(number)
        | Value::TimestampMicros(number)
        | Value::TimestampNanos(number)
        | Value::LocalTimestampMicros(number) => Literal::Integer(number.into()),
        Value::Float(number) => Literal::Float(number.into()),
        Value::Double(number) => Literal::Float(number),
        Value::String(text) => Literal::Text(text),
        Value::Uuid(uuid) => Literal::Text(uuid.to_string()),
        Value::Bytes(bytes) | Value::Fixed(_, bytes) => Literal::Bytes(bytes),
        Value::Decimal(decimal) => {
            let bytes = Vec::<u8>::try_from(decimal).map_err(Error::corrupt)?;
            let sign_extension = bytes.first().map_or(0, |&byte| i128::from(byte as i8 >> 7));
            Literal::Integer(bytes.iter().fold(sign_extension, |number, &byte| number << 8 | i128::from(byte)))
        }
        _ => return Err(Error::corrupt("a partition value has an Avro type that Iceberg does not use")),
    };
    Ok(literal.to_string())
}

/// Returns the size of the Avro `fixed` that holds a decimal with `precision` digits.
fn compute_decimal_size(precision: u8) -> usize {
    DECIMAL_BYTES - count_sign_extension_bytes(10_i128.pow(precision.into()) - 1)
}

pub fn encode_partition_value(literal: Literal, ty: &Type) -> Result<Value> {
    Ok(match (literal, ty) {
        (Literal::Integer(number), Type::Boolean) => Value::Boolean(number != 0),
        (Literal::Integer(unscaled), &Type::Decimal { precision, .. }) => {
            let size = compute_decimal_size(precision);
            if count_sign_extension_bytes(unscaled) < DECIMAL_BYTES - size {
                return Err(Error::invalid(format!("the unscaled partition value {unscaled} does not fit {ty}")));
            }
            Value::Fixed(size, unscaled.to_be_bytes()[DECIMAL_BYTES - size..].to_vec())
        }
        (Literal::Integer(number), Type::BigInt | Type::Timestamp | Type::TimestampNtz) => Value::Long(number as i64),
        (Literal::Integer(number), _) => Value::Int(number as i32),
        (Literal::Float(number), Type::Float) => Value::Float(number as f32),
        (Literal::Float(number), _) => Value::Double(number),
        (Literal::Text(text), _) => Value::String(text),
        (Literal::Bytes(bytes), _) => Value::Bytes(bytes),
    })
}

/// Returns the Avro type of the partition field `field_id`, whose values have the primitive type `ty`.
pub fn declare_partition_type(ty: &Type, field_id: i64) -> Json {
    match ty {
        Type::Boolean => "boolean".into(),
        Type::BigInt => "long".into(),
        Type::Float => "float".into(),
        Type::Double => "double".into(),
        Type::String => "string".into(),
        Type::Binary => "bytes".into(),
        Type::Date => json!({"type": "int", "logicalType": "date"}),
        Type::Timestamp | Type::TimestampNtz => {
            json!({"type": "long", "logicalType": "timestamp-micros", "adjust-to-utc": *ty == Type::Timestamp})
        }
        &Type::Decimal { precision, scale } => json!({
            "type": "fixed",
            "name": format!("decimal_{field_id}"),
            "size": compute_decimal_size(precision),
            "logicalType": "decimal",
            "precision": precision,
            "scale": scale,
        }),
        _ => "int".into(),
    }
}

/// Returns `name` with the characters escaped that an Avro name cannot have, as Iceberg's libraries escape them.
pub fn escape_avro_name(name: &str) -> String {
    let escape_character = |(index, character): (usize, char)| match character {
        '0'..='9' if index == 0 => format!("_{character}"),
        '0'..='9' | 'a'..='z' | 'A'..='Z' | '_' => character.to_string(),
        _ => format!("_x{:X}", u32::from(character)),
    };
    name.char_indices().map(escape_character).collect()
}
