//! Gives the group of each variant its logical type. The `parquet` crate does so only with an experimental feature.

use std::sync::Arc;

use arrow::datatypes::Schema;
use cupel_common::schema::Type as ColumnType;
use cupel_common::variant::create_variant_fields;
use parquet::arrow::ArrowSchemaConverter;
use parquet::basic::{LogicalType, Repetition};
use parquet::errors::Result;
use parquet::schema::types::{SchemaDescriptor, Type, TypePtr};

const SPECIFICATION_VERSION: i8 = 1;

pub fn build_parquet_schema(schema: &Schema) -> Result<SchemaDescriptor> {
    let converted = ArrowSchemaConverter::new().convert(schema)?;
    if !schema.fields().iter().any(|field| ColumnType::from_arrow(field.data_type()).contains_variant()) {
        return Ok(converted);
    }
    Ok(SchemaDescriptor::new(annotate_variants(&converted.root_schema_ptr())?))
}

fn annotate_variants(node: &TypePtr) -> Result<TypePtr> {
    let Type::GroupType { basic_info: info, fields } = &**node else { return Ok(node.clone()) };
    let required_fields = fields.iter().filter(|field| field.get_basic_info().repetition() == Repetition::REQUIRED);
    let variant_fields = create_variant_fields();
    let is_variant = required_fields.map(|field| field.name()).eq(variant_fields.iter().map(|field| field.name()));
    let logical_type = match is_variant {
        true => Some(LogicalType::variant(Some(SPECIFICATION_VERSION))),
        false => info.logical_type_ref().cloned(),
    };
    let mut group = Type::group_type_builder(info.name())
        .with_logical_type(logical_type)
        .with_id(info.has_id().then(|| info.id()))
        .with_fields(fields.iter().map(annotate_variants).collect::<Result<_>>()?);
    if info.has_repetition() {
        group = group.with_repetition(info.repetition());
    }
    group.build().map(Arc::new)
}
