//! Computes the changes that migrate a table's schema to the declared columns, and rejects unsafe ones.

use std::mem;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config::Column;
use crate::schema::{Field, NameIndex, Type, find_field_index, index_field_names, is_lineage_column};

const COMMENT_KEY: &str = "comment";
const INTEGER_TYPES_BY_WIDTH: [Type; 4] = [Type::TinyInt, Type::SmallInt, Type::Int, Type::BigInt];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SchemaChangeKind {
    Add,
    Comment,
    Rename,
    Drop,
    Widen,
    /// A change of type that could lose values.
    Retype,
    Backfill,
    Recompute,
    /// Sets the table property whose key is in place of the column.
    Property,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SchemaChange {
    pub kind: SchemaChangeKind,
    /// The dotted path, after any rename.
    pub column: String,
    /// The old name or type.
    pub from: Option<String>,
    /// The new type, comment or expression.
    pub to: Option<String>,
    /// The rules, derived columns and consumers that reference the column.
    #[serde(rename = "touches", default, skip_serializing_if = "Vec::is_empty")]
    pub dependents: Vec<String>,
    /// Why the change is rejected, and what to do instead.
    #[serde(rename = "refusal", default, skip_serializing_if = "Option::is_none")]
    pub rejection_reason: Option<String>,
}

/// The result of `schema diff` and `schema apply`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Migration {
    pub changes: Vec<SchemaChange>,
    /// The errors that reject the whole migration, such as a rule that no longer compiles.
    #[serde(rename = "refusals")]
    pub rejection_reasons: Vec<String>,
    /// The table's columns that the pipeline doesn't declare. They are kept.
    pub undeclared: Vec<String>,
    pub creates_table: bool,
    #[serde(rename = "turns_on_column_mapping")]
    pub enables_column_mapping: bool,
    /// Before the change is applied, this is an upper bound.
    pub files_rewritten: u64,
    pub bytes_rewritten: u64,
    pub rows_filled: u64,
    /// The version of silver that this command committed.
    #[serde(rename = "applied_as")]
    pub committed_version: Option<u64>,
}

/// One entry of `schema history`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SchemaRevision {
    pub silver_version: u64,
    #[serde(rename = "at")]
    pub applied_at: DateTime<Utc>,
    pub pipeline: String,
    pub message: Option<String>,
    pub changes: Vec<SchemaChange>,
}

impl SchemaChange {
    pub fn new(kind: SchemaChangeKind, column: &str, from: Option<String>, to: Option<String>) -> Self {
        Self { kind, column: column.to_owned(), from, to, dependents: Vec::new(), rejection_reason: None }
    }

    pub fn needs_column_mapping(&self) -> bool {
        matches!(self.kind, SchemaChangeKind::Rename | SchemaChangeKind::Drop)
    }

    pub fn rewrites_data(&self) -> bool {
        matches!(self.kind, SchemaChangeKind::Widen | SchemaChangeKind::Backfill | SchemaChangeKind::Recompute)
    }
}

impl Migration {
    pub fn list_rejection_reasons(&self) -> impl Iterator<Item = &String> {
        self.changes.iter().filter_map(|change| change.rejection_reason.as_ref()).chain(&self.rejection_reasons)
    }
}

/// Migrates `fields` to `declared_columns`, removes the fields at the dotted `drop_paths`, and returns the changes.
/// A field keeps its metadata and its physical name, so existing data files stay valid. An unknown path is ignored.
pub fn evolve_schema(fields: &mut Vec<Field>, declared_columns: &[Column], drop_paths: &[String]) -> Vec<SchemaChange> {
    let mut changes = Vec::new();
    for path in drop_paths {
        changes.extend(drop_field(fields, path, declared_columns));
    }
    // Renames precede additions, so that a new column can use the old name of a renamed one.
    let mut names = index_field_names(fields);
    for column in declared_columns {
        if let Some(change) = rename_field(fields, &names, column) {
            changes.push(change);
            names = index_field_names(fields);
        }
    }
    for column in declared_columns {
        let field = merge_field(fields, &mut names, &column.to_field(), &column.name, &mut changes);
        changes.extend(update_comment(field, column));
    }
    changes
}

fn drop_field(fields: &mut Vec<Field>, path: &str, declared_columns: &[Column]) -> Option<SchemaChange> {
    let (siblings, index) = find_field_mut(fields, path)?;
    let mut change = SchemaChange::new(SchemaChangeKind::Drop, path, Some(siblings[index].ty.to_string()), None);
    if is_lineage_column(path) {
        change.rejection_reason = Some(format!("Cupel needs `{path}`"));
    } else if is_declared(declared_columns, path) {
        change.rejection_reason = Some(format!("`{path}` is still declared; remove it from the pipeline file first"));
    } else if siblings.len() == 1 {
        change.rejection_reason = Some(format!("`{path}` is the last field of its struct; drop the struct instead"));
    } else {
        siblings.remove(index);
    }
    Some(change)
}

fn rename_field(fields: &mut [Field], names: &NameIndex, column: &Column) -> Option<SchemaChange> {
    let index = names.find(column.renamed_from.as_deref()?)?;
    if names.find(&column.name).is_some() {
        return None;
    }
    let old_name = mem::replace(&mut fields[index].name, column.name.clone());
    Some(SchemaChange::new(SchemaChangeKind::Rename, &column.name, Some(old_name), None))
}

fn update_comment(field: &mut Field, column: &Column) -> Option<SchemaChange> {
    let comment = column.comment.as_ref()?;
    let old_comment = field.metadata.get(COMMENT_KEY).and_then(Value::as_str).map(str::to_owned);
    if old_comment.as_ref() == Some(comment) {
        return None;
    }
    field.metadata.insert(COMMENT_KEY.to_owned(), comment.clone().into());
    Some(SchemaChange::new(SchemaChangeKind::Comment, &column.name, old_comment, Some(comment.clone())))
}

/// Adds `target` to `fields`, or merges its type into the field with its name. Returns that field. `names` indexes
/// `fields`.
fn merge_field<'a>(
    fields: &'a mut Vec<Field>,
    names: &mut NameIndex,
    target: &Field,
    path: &str,
    changes: &mut Vec<SchemaChange>,
) -> &'a mut Field {
    let Some(index) = names.find(&target.name) else {
        names.push(&target.name);
        changes.push(SchemaChange::new(SchemaChangeKind::Add, path, None, Some(target.ty.to_string())));
        return fields.push_mut(target.clone());
    };
    merge_type(&mut fields[index].ty, &target.ty, path, changes);
    &mut fields[index]
}

fn merge_type(stored: &mut Type, target: &Type, path: &str, changes: &mut Vec<SchemaChange>) {
    match (&mut *stored, target) {
        (Type::Struct(fields), Type::Struct(target_fields)) => {
            let mut names = index_field_names(fields);
            for target_field in target_fields {
                merge_field(fields, &mut names, target_field, &format!("{path}.{}", target_field.name), changes);
            }
        }
        (Type::Array(_), Type::Array(_)) | (Type::Map(_), Type::Map(_)) => {
            for (child, target_child) in stored.children_mut().iter_mut().zip(target.children()) {
                merge_type(&mut child.ty, &target_child.ty, path, changes);
            }
        }
        (stored, _) if stored == target => {}
        _ => changes.push(change_type(stored, target, path)),
    }
}

/// Widens `stored` to `target`, or returns a rejected change if that could lose values.
fn change_type(stored: &mut Type, target: &Type, path: &str) -> SchemaChange {
    let mut change =
        SchemaChange::new(SchemaChangeKind::Widen, path, Some(stored.to_string()), Some(target.to_string()));
    if can_widen(stored, target) {
        *stored = target.clone();
    } else {
        change.kind = SchemaChangeKind::Retype;
        change.rejection_reason = Some(format!(
            "`{path}` is {stored}, and {target} can't hold every such value. Instead, add a column of the new type, \
             fill it with --backfill \"new = TRY_CAST(old AS …)\", switch the readers to it, and --drop the old one"
        ));
    }
    change
}

/// Returns whether `to` is a different type of the same family that represents every value of `from`.
pub fn can_widen(from: &Type, to: &Type) -> bool {
    let find_rank = |ty: &Type| INTEGER_TYPES_BY_WIDTH.iter().position(|integer_type| integer_type == ty);
    match (from, to) {
        (Type::Float, Type::Double) => true,
        (&Type::Decimal { precision, scale }, &Type::Decimal { precision: to_precision, scale: to_scale }) => {
            from != to && to_scale >= scale && to_precision - to_scale >= precision - scale
        }
        _ => find_rank(from).zip(find_rank(to)).is_some_and(|(from_rank, to_rank)| from_rank < to_rank),
    }
}

fn is_declared(declared_columns: &[Column], path: &str) -> bool {
    find_field_mut(&mut declared_columns.iter().map(Column::to_field).collect(), path).is_some()
}

/// Returns the fields of `ty` if it is a struct, or of the struct that is nested in it as array element or map value.
pub fn find_struct_fields_mut(ty: &mut Type) -> Option<&mut Vec<Field>> {
    match ty {
        Type::Struct(fields) => Some(fields),
        other => find_struct_fields_mut(&mut other.children_mut().last_mut()?.ty),
    }
}

/// Returns the list that contains the field at the dotted `path`, and the field's index in it. A field's name may
/// itself contain dots.
pub fn find_field_mut<'a>(fields: &'a mut Vec<Field>, path: &str) -> Option<(&'a mut Vec<Field>, usize)> {
    if let Some(index) = find_field_index(fields, path) {
        return Some((fields, index));
    }
    let (parent_name, child_path) = path.split_once('.')?;
    let parent_index = find_field_index(fields, parent_name)?;
    find_field_mut(find_struct_fields_mut(&mut fields[parent_index].ty)?, child_path)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_columns(text: &str) -> Vec<Column> {
        let struct_type: Type = format!("struct<{text}>").parse().unwrap();
        struct_type.children().iter().map(|field| Column::new(&field.name, field.ty.clone())).collect()
    }

    #[test]
    fn evolution_covers_nested_fields_and_is_idempotent() {
        let mut fields: Vec<Field> =
            parse_columns("a: int, b: array<struct<x: float, y: int>>, c: date").iter().map(Column::to_field).collect();
        let mut declared = parse_columns("a: string, b: array<struct<x: double, z: date>>, d: int");
        declared[2].renamed_from = Some("a".to_owned());
        let drop_paths = ["b.y".to_owned()];
        let changes = evolve_schema(&mut fields, &declared, &drop_paths);
        assert_eq!(
            Vec::from_iter(changes.iter().map(|change| (change.kind, change.column.as_str()))),
            [
                (SchemaChangeKind::Drop, "b.y"),
                (SchemaChangeKind::Rename, "d"),
                (SchemaChangeKind::Add, "a"),
                (SchemaChangeKind::Widen, "b.x"),
                (SchemaChangeKind::Add, "b.z")
            ]
        );
        assert_eq!(
            Type::Struct(fields.clone()).to_string(),
            "struct<d: int, b: array<struct<x: double, z: date>>, c: date, a: string>"
        );
        assert_eq!(evolve_schema(&mut fields, &declared, &drop_paths), []);
    }

    #[test]
    fn only_lossless_conversions_are_widenings() {
        for (from, to, expected) in [
            ("int", "bigint", true),
            ("bigint", "int", false),
            ("bigint", "double", false),
            ("decimal(10,2)", "decimal(12,4)", true),
            ("decimal(10,2)", "decimal(10,3)", false),
            ("decimal(10,2)", "decimal(20,1)", false),
        ] {
            assert_eq!(can_widen(&from.parse().unwrap(), &to.parse().unwrap()), expected, "{from} to {to}");
        }
    }
}
