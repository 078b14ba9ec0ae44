//! Gives new fields their ids, and rejects the schema changes that Iceberg does not allow.

use std::collections::{HashMap, HashSet};
use std::mem::discriminant;

use cupel_common::evolution::can_widen;
use cupel_common::schema::{Field, Type};
use cupel_common::{Error, Result};

use super::schema::{find_max_field_id, format_mapped_name, list_nested_fields};
use super::state::TableState;
use crate::metadata::TableMetadata;
use crate::transform::PartitionField;

/// Returns `fields` with ids from 1 on.
pub fn assign_fresh_ids(fields: &[Field]) -> Vec<Field> {
    let mut fields = fields.to_vec();
    clear_ids(&mut fields);
    assign_ids(&mut fields, true, &mut 0);
    fields
}

fn clear_ids(fields: &mut [Field]) {
    for field in fields {
        field.id = None;
        clear_ids(field.ty.children_mut());
    }
}

/// Gives each field without an id the next one after `last_id`. Siblings come before their children, as in Java.
fn assign_ids(fields: &mut [Field], is_struct: bool, last_id: &mut i64) {
    for field in fields.iter_mut() {
        let id = *field.id.get_or_insert_with(|| {
            *last_id += 1;
            *last_id
        });
        field.mapped_name = is_struct.then(|| format_mapped_name(id));
    }
    for field in fields {
        let is_struct = matches!(field.ty, Type::Struct(_));
        assign_ids(field.ty.children_mut(), is_struct, last_id);
    }
}

/// Whether a field can change from `old` to `new` and keep its id. Nested fields have ids of their own.
fn can_promote(old: &Type, new: &Type) -> bool {
    match (old, new) {
        _ if old.is_nested() => discriminant(old) == discriminant(new),
        (Type::Decimal { scale, .. }, Type::Decimal { scale: new_scale, .. }) if scale != new_scale => false,
        _ => old == new || can_widen(old, new),
    }
}

/// Gives each field without an id that of the old field with its name, unless a sibling has taken that id along.
fn inherit_ids(fields: &mut [Field], old_fields: &[Field]) {
    let taken_ids: HashSet<_> = fields.iter().filter_map(|field| field.id).collect();
    let old_by_name: HashMap<_, _> = old_fields.iter().map(|old| (&old.name, old)).collect();
    let old_by_id: HashMap<_, _> = old_fields.iter().filter_map(|old| Some((old.id?, old))).collect();
    for field in fields {
        if field.id.is_none() {
            let old = old_by_name.get(&field.name).filter(|old| can_promote(&old.ty, &field.ty));
            field.id = old.and_then(|old| old.id).filter(|id| !taken_ids.contains(id));
        }
        if let Some(old) = field.id.and_then(|id| old_by_id.get(&id)) {
            inherit_ids(field.ty.children_mut(), old.ty.children());
        }
    }
}

/// Replaces the fields of `metadata`, which is planned for a table at `stored`, or for a new one.
pub fn replace_fields(metadata: &mut TableMetadata, mut fields: Vec<Field>, stored: Option<&TableState>) -> Result<()> {
    if fields == metadata.fields {
        return Ok(());
    }
    inherit_ids(&mut fields, &metadata.fields);
    // The id of a dropped field is never used again, so a new field shows none of its values.
    let last_stored_id = stored.map_or(0, |state| state.last_column_id);
    let mut last_id = last_stored_id.max(find_max_field_id(&metadata.fields)).max(find_max_field_id(&fields));
    assign_ids(&mut fields, true, &mut last_id);
    if let Some(state) = stored {
        check_changes(state, &fields)?;
        metadata.partition_columns = state.get_default_spec()?.list_expressions(&fields);
    } else {
        metadata.partition_columns.iter().try_for_each(|text| PartitionField::bind(text, &fields).map(drop))?;
    }
    metadata.rename_column_properties(&fields);
    metadata.fields = fields;
    Ok(())
}

fn check_changes(state: &TableState, new_fields: &[Field]) -> Result<()> {
    let new_by_id: HashMap<_, _> =
        list_nested_fields(new_fields).into_iter().map(|(_, field)| (field.id, field)).collect();
    let required_ids = state.list_required_field_ids()?;
    for (path, old) in list_nested_fields(&state.metadata.fields) {
        match (new_by_id.get(&old.id), old.id.and_then(|id| required_ids.get(&id))) {
            (Some(new), _) if !can_promote(&old.ty, &new.ty) => {
                return Err(Error::invalid(format!(
                    "Iceberg can't change `{path}` from {} to {}; add a column of the new type, and backfill it",
                    old.ty, new.ty
                )));
            }
            (None, Some(usage)) => {
                return Err(Error::invalid(format!("`{path}` is part of the table's {usage}, so it can't be dropped")));
            }
            _ => {}
        }
    }
    Ok(())
}
