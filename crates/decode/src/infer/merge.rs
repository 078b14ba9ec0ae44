//! Automatic schema evolution: adds inferred fields to a table's schema. It never changes or removes a stored field.

use std::collections::BTreeMap;

use cupel_common::evolution::{SchemaChange, SchemaChangeKind, find_field_mut, find_struct_fields_mut};
use cupel_common::schema::{Field, MAX_TYPE_DEPTH, Type, find_field_index};
use cupel_common::summary::top_by_count;
use cupel_common::text::is_similar;

use super::limits::{MAX_INFERRED_FIELDS, MAX_NAME_BYTES, OTHER_FIELDS};

/// The metadata key of a column that `on_new_columns: add` created. Runs fill it although it is not declared.
pub const ADDED_COLUMN_KEY: &str = "cupel.added";

/// Returns the number of named fields at every depth.
fn count_fields(fields: &[Field]) -> usize {
    fields.iter().map(|field| 1 + count_nested_fields(&field.ty)).sum()
}

fn count_nested_fields(ty: &Type) -> usize {
    match ty {
        Type::Struct(members) => count_fields(members),
        // The last child is an array's element or a map's value.
        _ => ty.children().last().map_or(0, |child| count_nested_fields(&child.ty)),
    }
}

/// Appends the fields of `inferred` that `fields` lacks, at every depth, up to [`MAX_INFERRED_FIELDS`] in total.
pub fn merge_schema(fields: &mut Vec<Field>, inferred: &[Field]) {
    let mut capacity = (MAX_INFERRED_FIELDS + MAX_TYPE_DEPTH).saturating_sub(count_fields(fields));
    merge_fields(fields, inferred, &mut capacity);
}

fn merge_fields(fields: &mut Vec<Field>, inferred: &[Field], capacity: &mut usize) {
    for inferred_field in inferred {
        match find_field_index(fields, &inferred_field.name) {
            Some(index) => merge_nested_fields(&mut fields[index].ty, &inferred_field.ty, capacity),
            // A struct needs capacity for at least one member at each level.
            None if *capacity > MAX_TYPE_DEPTH => {
                *capacity -= 1;
                let mut field = inferred_field.clone();
                if let Some(members) = find_struct_fields_mut(&mut field.ty) {
                    members.clear();
                }
                merge_nested_fields(&mut field.ty, &inferred_field.ty, capacity);
                if find_struct_fields_mut(&mut field.ty).is_none_or(|members| !members.is_empty()) {
                    fields.push(field);
                }
            }
            None => {}
        }
    }
}

fn merge_nested_fields(ty: &mut Type, inferred: &Type, capacity: &mut usize) {
    match (ty, inferred) {
        (Type::Struct(fields), Type::Struct(inferred)) => merge_fields(fields, inferred, capacity),
        (Type::Array(element), Type::Array(inferred)) => merge_nested_fields(&mut element.ty, &inferred.ty, capacity),
        (Type::Map(entry), Type::Map(inferred)) => merge_nested_fields(&mut entry[1].ty, &inferred[1].ty, capacity),
        _ => {}
    }
}

/// Changes each `bigint` in `fields` to `double` where `inferred` has a `double`. `fields` must not be stored yet.
pub fn widen_integers(fields: &mut [Field], inferred: &[Field]) {
    for inferred_field in inferred {
        let Some(index) = find_field_index(fields, &inferred_field.name) else { continue };
        match (&mut fields[index].ty, &inferred_field.ty) {
            (ty @ Type::BigInt, Type::Double) => *ty = Type::Double,
            (ty, inferred_type) => widen_integers(ty.children_mut(), inferred_type.children()),
        }
    }
}

/// Adds a run's new fields to `fields`, the most frequent first, and returns the changes.
///
/// `record_counts` has the record count for each new dotted path. A field takes its type from `source_fields`, which
/// are a typed source's own columns, and is otherwise a string.
pub fn add_new_fields(
    fields: &mut Vec<Field>,
    record_counts: &BTreeMap<String, u64>,
    source_fields: &[Field],
) -> Vec<SchemaChange> {
    let mut original_fields = fields.clone();
    let mut source_fields = source_fields.to_vec();
    let mut changes = Vec::new();
    let mut capacity = MAX_INFERRED_FIELDS.saturating_sub(count_fields(fields));
    for (path, _) in top_by_count(record_counts, usize::MAX) {
        let ty = find_field_mut(&mut source_fields, path)
            .map_or(Type::String, |(siblings, index)| siblings[index].ty.clone());
        let (original_siblings, name) = find_parent_struct(&mut original_fields, path);
        let mut field = Field::new(name, ty);
        let field_count = 1 + count_nested_fields(&field.ty);
        let is_likely_typo = original_siblings.iter().any(|sibling| is_similar(&sibling.name, name));
        let is_valid_name = path != OTHER_FIELDS && !name.trim().is_empty() && path.len() <= MAX_NAME_BYTES;
        if is_likely_typo || !is_valid_name || field_count > capacity {
            continue;
        }
        let siblings = match path.strip_suffix(name).and_then(|prefix| prefix.strip_suffix('.')) {
            Some(parent_path) => find_field_mut(fields, parent_path)
                .and_then(|(parents, index)| find_struct_fields_mut(&mut parents[index].ty)),
            None => {
                field.metadata.insert(ADDED_COLUMN_KEY.to_owned(), true.into());
                Some(&mut *fields)
            }
        };
        if let Some(siblings) = siblings
            && find_field_index(siblings, name).is_none()
        {
            capacity -= field_count;
            changes.push(SchemaChange::new(SchemaChangeKind::Add, path, None, Some(field.ty.to_string())));
            siblings.push(field);
        }
    }
    changes
}

/// Returns the members of the deepest struct that `path` leads into, and the rest of `path` as the field's name there.
/// If it leads into no struct, these are `fields` and the whole `path`.
fn find_parent_struct<'a, 'p>(fields: &'a mut Vec<Field>, path: &'p str) -> (&'a Vec<Field>, &'p str) {
    if let Some((parent_name, member_path)) = path.split_once('.')
        && let Some(index) = find_field_index(fields, parent_name)
        && find_struct_fields_mut(&mut fields[index].ty).is_some()
    {
        let members = find_struct_fields_mut(&mut fields[index].ty).expect("the condition found members");
        return find_parent_struct(members, member_path);
    }
    (fields, path)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::infer::InferredSchema;

    /// Merges the schema of `records` into `fields`, and returns the result as a struct type.
    fn merge_records(fields: &mut Vec<Field>, records: impl IntoIterator<Item = impl AsRef<str>>) -> String {
        let mut schema = InferredSchema::default();
        for record in records {
            schema.observe(record.as_ref(), false);
        }
        merge_schema(fields, &schema.fields());
        Type::Struct(fields.clone()).to_string()
    }

    #[test]
    fn fields_merge_at_every_depth_without_changing_stored_types() {
        let mut fields = Vec::new();
        let records = [r#"{"n":1,"x":1,"s":{"a":[{"b":true}]},"e":{},"z":null}"#, r#"{"N":2,"x":0.5,"big":1e999}"#];
        assert_eq!(
            merge_records(&mut fields, records),
            "struct<n: bigint, x: double, s: struct<a: array<struct<b: boolean>>>, big: string>"
        );
        assert_eq!(
            merge_records(&mut fields, [r#"{"n":"one","s":{"a":[{"c":1},{"c":"x"}]}}"#]),
            "struct<n: bigint, x: double, s: struct<a: array<struct<b: boolean, c: string>>>, big: string>"
        );
    }

    #[test]
    fn field_count_is_limited_when_names_are_ids() {
        let mut fields = Vec::new();
        let records = (0..5000).map(|id| format!(r#"{{"top{id}":1,"nested":{{"k{id}":{{"v{id}":1}}}}}}"#));
        merge_records(&mut fields, records);
        let field_count = count_fields(&fields);
        assert!((MAX_INFERRED_FIELDS - 5..=MAX_INFERRED_FIELDS).contains(&field_count), "{field_count}");

        let record_counts = (0..5000).map(|id| (format!("generated_{id}"), 1)).collect();
        add_new_fields(&mut fields, &record_counts, &[]);
        assert!(count_fields(&fields) <= MAX_INFERRED_FIELDS);
    }
}
