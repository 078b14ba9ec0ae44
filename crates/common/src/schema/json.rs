//! Converts types to and from Spark's schema JSON.

use serde_json::{Value, json};

use super::syntax::PRIMITIVE_TYPES;
use super::types::Type;

const CHILD_IDS_KEY: &str = "childIds";

impl From<Type> for Value {
    fn from(ty: Type) -> Self {
        let mut json = match &ty {
            Type::Array(element) => {
                json!({"type": "array", "elementType": element.ty, "containsNull": element.nullable})
            }
            Type::Map(entry) => {
                let [key, value] = &**entry;
                json!({"type": "map", "keyType": key.ty, "valueType": value.ty, "valueContainsNull": value.nullable})
            }
            Type::Struct(fields) => json!({"type": "struct", "fields": fields}),
            _ => match PRIMITIVE_TYPES.iter().find(|(primitive_type, ..)| *primitive_type == ty) {
                Some(&(_, _, json_name)) => json_name.into(),
                None => ty.to_string().into(),
            },
        };
        // Only Iceberg gives ids to elements, keys and values, so a Delta schema never has this key.
        if !matches!(ty, Type::Struct(_)) && ty.children().iter().any(|child| child.id.is_some()) {
            json[CHILD_IDS_KEY] = ty.children().iter().map(|child| json!(child.id)).collect();
        }
        json
    }
}

impl TryFrom<Value> for Type {
    type Error = String;

    fn try_from(mut value: Value) -> Result<Self, String> {
        if let Value::String(text) = &value {
            return text.parse();
        }
        let mut take_value = |key: &str| value.get_mut(key).map(Value::take).unwrap_or_default();
        let child_ids = take_value(CHILD_IDS_KEY);
        let ty = match take_value("type").as_str() {
            Some("array") => {
                let element_type = take_value("elementType").try_into()?;
                Ok(with_nullability(Self::array(element_type), &take_value("containsNull")))
            }
            Some("map") => {
                let key_type = take_value("keyType").try_into()?;
                let value_type = take_value("valueType").try_into()?;
                Ok(with_nullability(Self::map(key_type, value_type), &take_value("valueContainsNull")))
            }
            Some("struct") => {
                serde_json::from_value(take_value("fields")).map(Self::Struct).map_err(|error| error.to_string())
            }
            _ => Err("expected a type such as `string` or `bigint`".into()),
        };
        ty.map(|ty| with_child_ids(ty, &child_ids))
    }
}

/// Makes an array's element or a map's value nullable, unless `contains_null` is `false`.
fn with_nullability(mut ty: Type, contains_null: &Value) -> Type {
    if let Some(child) = ty.children_mut().last_mut() {
        child.nullable = *contains_null != false;
    }
    ty
}

fn with_child_ids(mut ty: Type, child_ids: &Value) -> Type {
    for (child, id) in ty.children_mut().iter_mut().zip(child_ids.as_array().into_iter().flatten()) {
        child.id = id.as_i64();
    }
    ty
}
