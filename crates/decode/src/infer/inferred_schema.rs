//! The schema that a set of records has in common.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use arrow::datatypes::Schema;
use cupel_common::evolution::can_widen;
use cupel_common::schema::{Field, MAX_TYPE_DEPTH, Type};
use cupel_common::text::normalize_name;
use jiter::{Jiter, JiterError, Peek};
use serde::{Deserialize, Serialize};

use super::limits::{MAX_INFERRED_FIELDS, MAX_NAME_BYTES};
use super::number::infer_number_type;
use crate::cast::NON_FINITE_LITERALS;

/// The observed fields may include all of the table's own, so this allows as many new ones again.
const MAX_OBSERVED_FIELDS: usize = 2 * MAX_INFERRED_FIELDS;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct InferredSchema {
    root: InferredType,
    /// The number of named fields at every depth, which is at most [`MAX_OBSERVED_FIELDS`].
    field_count: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
enum InferredType {
    /// Only nulls were observed.
    #[default]
    Unknown,
    Leaf(Type),
    Array(Box<InferredType>),
    /// The keys are normalized names.
    Object(BTreeMap<String, Member>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Member {
    /// Sorts the members in the order in which they were first observed.
    ordinal: usize,
    /// The first exact name that was observed.
    name: String,
    ty: InferredType,
}

impl InferredSchema {
    /// Merges the fields of a JSON object. If `cells_are_text`, a string may represent a number or a boolean.
    pub fn observe(&mut self, record: &str, cells_are_text: bool) {
        // The decoder wrote `record`. If it were malformed, its fields would only remain rescued.
        if let Ok(ty) = InferredType::parse(&mut Jiter::new(record.as_bytes()), Peek::Object, cells_are_text, 0) {
            self.root.merge(ty, &mut self.field_count);
        }
    }

    /// Merges the columns of a typed source.
    pub fn observe_arrow_schema(&mut self, schema: &Schema) {
        let typed_fields = schema.fields().iter().filter(|field| !field.data_type().is_null());
        let fields = typed_fields.map(|field| Field::new(field.name(), Type::from_arrow(field.data_type()))).collect();
        self.root.merge(InferredType::from_type(&Type::Struct(fields)), &mut self.field_count);
    }

    pub fn merge(&mut self, other: Self) {
        self.root.merge(other.root, &mut self.field_count);
    }

    /// Returns this schema followed by the top-level fields that only `other` has.
    pub fn with_missing_fields(mut self, mut other: Self) -> Self {
        if let (InferredType::Object(members), InferredType::Object(other_members)) = (&self.root, &mut other.root) {
            other_members.retain(|name, _| !members.contains_key(name));
        }
        self.merge(other);
        self
    }

    /// Returns the inferred fields. A field that was always null or an empty object has no type yet, and is omitted.
    pub fn fields(&self) -> Vec<Field> {
        self.root.to_type().map(|ty| ty.children().to_vec()).unwrap_or_default()
    }
}

impl InferredType {
    /// Infers the type of the next JSON value. `peek` is the result of `parser.peek()`.
    fn parse(parser: &mut Jiter<'_>, peek: Peek, cells_are_text: bool, depth: usize) -> Result<Self, JiterError> {
        Ok(match peek {
            Peek::Array | Peek::Object if depth >= MAX_TYPE_DEPTH => {
                parser.known_skip(peek).map(|()| Self::Leaf(Type::String))?
            }
            Peek::Object => {
                let mut members = BTreeMap::new();
                let mut next_name = parser.known_object()?.map(str::to_owned);
                while let Some(name) = next_name {
                    let peek = parser.peek()?;
                    let ordinal = members.len();
                    let ty = Self::parse(parser, peek, cells_are_text, depth + 1)?;
                    members.entry(normalize_name(&name)).or_insert(Member { ordinal, name, ty });
                    next_name = parser.next_key()?.map(str::to_owned);
                }
                Self::Object(members)
            }
            Peek::Array => {
                let mut element_type = Self::Unknown;
                let mut next_element = parser.known_array()?;
                while let Some(peek) = next_element {
                    element_type.merge(Self::parse(parser, peek, false, depth + 1)?, &mut 0);
                    next_element = parser.array_step()?;
                }
                Self::Array(Box::new(element_type))
            }
            Peek::Null => parser.known_null().map(|()| Self::Unknown)?,
            Peek::True | Peek::False => parser.known_bool(peek).map(|_| Self::Leaf(Type::Boolean))?,
            Peek::String => Self::Leaf(match parser.known_str()? {
                "true" | "false" if cells_are_text => Type::Boolean,
                text if cells_are_text => infer_number_type(text, true),
                // This is how rescued data holds a bare `NaN`.
                text if NON_FINITE_LITERALS.contains(&text) => Type::Double,
                _ => Type::String,
            }),
            _ => Self::Leaf(infer_number_type(&String::from_utf8_lossy(parser.known_number_bytes(peek)?), false)),
        })
    }

    fn from_type(ty: &Type) -> Self {
        match ty {
            Type::Struct(fields) => {
                let mut members = BTreeMap::new();
                for (ordinal, field) in fields.iter().enumerate() {
                    let member = Member { ordinal, name: field.name.clone(), ty: Self::from_type(&field.ty) };
                    members.entry(normalize_name(&field.name)).or_insert(member);
                }
                Self::Object(members)
            }
            Type::Array(element) => Self::Array(Box::new(Self::from_type(&element.ty))),
            other => Self::Leaf(other.clone()),
        }
    }

    /// Widens this type to hold the values of `other`, and adds its new fields to `field_count`. Incompatible types
    /// merge to `string`, which holds any value as its JSON text.
    fn merge(&mut self, other: Self, field_count: &mut usize) {
        // Starting from an empty container makes the fields of `other` count toward the limit.
        match (&*self, &other) {
            (Self::Unknown, Self::Object(_)) => *self = Self::Object(BTreeMap::new()),
            (Self::Unknown, Self::Array(_)) => *self = Self::Array(Box::default()),
            _ => {}
        }
        match (self, other) {
            (_, Self::Unknown) => {}
            (unknown @ Self::Unknown, other) => *unknown = other,
            (Self::Array(element), Self::Array(other_element)) => element.merge(*other_element, field_count),
            (Self::Object(members), Self::Object(other_members)) => merge_members(members, other_members, field_count),
            (Self::Leaf(ty), Self::Leaf(other_type)) => match (&*ty, &other_type) {
                _ if *ty == other_type || can_widen(&other_type, ty) => {}
                _ if can_widen(ty, &other_type) => *ty = other_type,
                (Type::BigInt, Type::Double) | (Type::Double, Type::BigInt) => *ty = Type::Double,
                _ => *ty = Type::String,
            },
            (incompatible, _) => *incompatible = Self::Leaf(Type::String),
        }
    }

    fn to_type(&self) -> Option<Type> {
        match self {
            Self::Unknown => None,
            Self::Leaf(ty) => Some(ty.clone()),
            Self::Array(element) => Some(Type::array(element.to_type().unwrap_or(Type::String))),
            Self::Object(members) => {
                let mut members = Vec::from_iter(members.values());
                members.sort_by_key(|member| member.ordinal);
                let to_field = |member: &Member| Some(Field::new(&member.name, member.ty.to_type()?));
                let fields = Vec::from_iter(members.into_iter().filter_map(to_field));
                (!fields.is_empty()).then_some(Type::Struct(fields))
            }
        }
    }
}

fn merge_members(members: &mut BTreeMap<String, Member>, others: BTreeMap<String, Member>, field_count: &mut usize) {
    let mut others = Vec::from_iter(others);
    others.sort_by_key(|(_, member)| member.ordinal);
    for (normalized_name, Member { name, ty, .. }) in others {
        let is_valid_name = !normalized_name.is_empty() && name.len() <= MAX_NAME_BYTES;
        match members.entry(normalized_name) {
            Entry::Occupied(entry) => entry.into_mut().ty.merge(ty, field_count),
            Entry::Vacant(entry) if is_valid_name && *field_count < MAX_OBSERVED_FIELDS => {
                *field_count += 1;
                let member = entry.insert(Member { ordinal: *field_count, name, ty: InferredType::Unknown });
                member.ty.merge(ty, field_count);
            }
            Entry::Vacant(_) => {}
        }
    }
}
