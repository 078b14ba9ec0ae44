//! Unwraps the values of MongoDB's Extended JSON, such as `{"_id": {"$oid": "..."}}`, so that they can be keys.

use cupel_common::config::Column;
use cupel_common::schema::{Field, Type};

/// Separates a field's name from the wrapper members in its path.
pub const WRAPPER_SEPARATOR: &str = ".$";

/// Replaces each field that only wraps a value with that value, under a dotted name such as `_id.$oid`.
pub fn unwrap_fields(fields: &mut [Field]) {
    for field in fields {
        while let Type::Struct(members) = &field.ty
            && let [member] = &members[..]
            && member.name.starts_with('$')
            && !field.name.split(WRAPPER_SEPARATOR).any(|segment| segment.contains('.'))
        {
            *field = Field::new(format!("{}.{}", field.name, member.name), member.ty.clone());
        }
    }
}

/// Names a column such as `_id.$oid` after its top-level field, unless another of `fields` would get that name too.
pub fn rename_unwrapped_column(column: &mut Column, fields: &[Field]) {
    let Some((name, _)) = column.name.split_once(WRAPPER_SEPARATOR) else { return };
    let has_same_name = |field: &&Field| field.name.split(WRAPPER_SEPARATOR).next() == Some(name);
    if !name.is_empty() && fields.iter().filter(has_same_name).count() == 1 {
        *column = Column { name: name.to_owned(), from: Some(column.name.clone()), ..column.clone() };
    }
}
