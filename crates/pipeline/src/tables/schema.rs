//! Extends a table's schema with the columns that Cupel writes.

use cupel_common::config::Column;
use cupel_common::evolution::evolve_schema;
use cupel_common::schema::{Field, Type, index_field_names};
use cupel_common::{Error, Result};
use cupel_storage::display_url;
use cupel_table::{Table, TableMetadata};

/// Returns `metadata` with those of `required_fields` appended that it lacks, nested ones included.
pub fn add_missing_columns(
    table: &Table,
    metadata: &TableMetadata,
    required_fields: &[Field],
) -> Result<TableMetadata> {
    let columns = Vec::from_iter(required_fields.iter().map(|field| Column::new(&field.name, field.ty.clone())));
    let mut fields = metadata.fields.clone();
    evolve_schema(&mut fields, &columns, &[]);
    let stored_names = index_field_names(&metadata.fields);
    for required in required_fields {
        let Some(index) = stored_names.find(&required.name) else { continue };
        let stored = &metadata.fields[index];
        let evolved_type = &fields[index].ty;
        if stored.name != required.name || !evolved_type.can_store(&stored.ty) || !evolved_type.can_store(&required.ty)
        {
            return Err(build_type_mismatch_error(table, stored, required));
        }
    }
    let mut metadata = metadata.clone();
    table.plan_schema_update(&mut metadata, fields)?;
    Ok(metadata)
}

pub fn build_type_mismatch_error(table: &Table, stored: &Field, required: &Field) -> Error {
    Error::invalid(format!(
        "{} has `{}` as {}, but Cupel writes `{}` as {}; see `cupel schema apply`",
        display_url(table.url()),
        stored.name,
        stored.ty,
        required.name,
        required.ty
    ))
}

/// Returns `fields` without their column mapping, comments or constraints.
pub fn strip_field_metadata(fields: &[Field]) -> Vec<Field> {
    fields.iter().map(|field| Field::new(&field.name, strip_type_metadata(&field.ty))).collect()
}

fn strip_type_metadata(ty: &Type) -> Type {
    match ty {
        Type::Array(element) => Type::array(strip_type_metadata(&element.ty)),
        Type::Map(entry) => Type::map(strip_type_metadata(&entry[0].ty), strip_type_metadata(&entry[1].ty)),
        Type::Struct(fields) => Type::Struct(strip_field_metadata(fields)),
        primitive => primitive.clone(),
    }
}
