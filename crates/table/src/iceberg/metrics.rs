//! Converts between a manifest's column metrics and a data file's statistics.

use cupel_common::schema::{Field, Type};

use super::manifest::ContentFile;
use super::schema::READ_ONLY_TYPE_KEY;
use crate::literal::Literal;
use crate::metadata::TableMetadata;
use crate::statistics::{ColumnStatistics, FileStatistics, StatValue, StoredStatistics};

impl StoredStatistics for ContentFile {
    fn parse_column(&self, field: &Field) -> ColumnStatistics {
        let Some(id) = field.id.filter(|_| !field.metadata.contains_key(READ_ONLY_TYPE_KEY)) else {
            return ColumnStatistics::default();
        };
        let parse_bounds = |(lower, upper)| parse_bound(lower, &field.ty).zip(parse_bound(upper, &field.ty));
        ColumnStatistics {
            range: self.get_bounds(id).and_then(parse_bounds),
            null_count: self.get_null_count(id).filter(|_| !field.ty.is_nested()),
        }
    }
}

fn is_integer(ty: &Type) -> bool {
    matches!(ty, Type::TinyInt | Type::SmallInt | Type::Int | Type::BigInt)
}

/// A bound keeps the width that its field had when the file was written.
fn parse_bound(bytes: &[u8], ty: &Type) -> Option<StatValue> {
    match bytes.len() {
        _ if *ty == Type::String => Some(StatValue::Text(str::from_utf8(bytes).ok()?.to_owned())),
        4 if is_integer(ty) || *ty == Type::Date => {
            Some(StatValue::Number(i32::from_le_bytes(bytes.try_into().ok()?).into()))
        }
        8 if is_integer(ty) || ty.is_timestamp() => Some(StatValue::Number(i64::from_le_bytes(bytes.try_into().ok()?))),
        _ => None,
    }
}

fn serialize_bound(value: &StatValue, ty: &Type) -> Option<Box<[u8]>> {
    match value {
        StatValue::Text(text) if *ty == Type::String => Some(text.as_bytes().into()),
        &StatValue::Number(number) if is_integer(ty) || ty.is_temporal() => {
            Some(Literal::Integer(number.into()).to_bytes(ty).into())
        }
        _ => None,
    }
}

/// Adds the `statistics` of a new data file to its entry `file`.
pub fn add_metrics(file: &mut ContentFile, statistics: &FileStatistics, metadata: &TableMetadata) {
    for field in &metadata.fields {
        let Some(id) = field.id.and_then(|id| i32::try_from(id).ok()) else { continue };
        let ColumnStatistics { range, null_count } = statistics.get_column(field);
        if let Some(null_count) = null_count {
            file.value_counts.push((id, file.record_count));
            file.null_counts.push((id, null_count as i64));
        }
        if let Some((min, max)) = range.filter(|_| metadata.allows_bounds(field))
            && let Some((lower, upper)) = serialize_bound(&min, &field.ty).zip(serialize_bound(&max, &field.ty))
        {
            file.lower_bounds.push((id, lower));
            file.upper_bounds.push((id, upper));
        }
    }
}
