//! Matches the columns of a data file to the table's fields, and casts them to the table's types.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, ListArray, MapArray, StringArray, StructArray, UInt32Array, new_null_array,
};
use arrow::compute::{CastOptions, cast_with_options, take};
use arrow::datatypes::{DataType, Fields};
use cupel_common::dictionary::decode_dictionary;
use cupel_common::schema::{Field, FieldNaming, Type};
use cupel_common::variant::normalize_variant_array;
use cupel_common::{Context, Error, Result};
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;
use uuid::Uuid;

use crate::descriptor::TableDescriptor;
use crate::literal::parse_initial_default;
use crate::metadata::TableFormat;

const UUID_BYTES: i32 = 16;

#[derive(Clone, Copy)]
pub struct SchemaAdapter<'a> {
    pub descriptor: &'a TableDescriptor,
}

impl SchemaAdapter<'_> {
    /// Returns the index in `file_fields` of each of the table's `fields`.
    pub fn find_file_columns<'f>(
        self,
        file_fields: &Fields,
        fields: impl IntoIterator<Item = &'f Field>,
    ) -> Vec<Option<usize>> {
        let mut indexes_by_id = HashMap::new();
        let mut indexes_by_name = HashMap::new();
        let mut indexes_by_lowercase_name = HashMap::new();
        // In reverse order, the first of equal keys is inserted last.
        for (index, stored) in file_fields.iter().enumerate().rev() {
            indexes_by_id.extend(stored.metadata().get(PARQUET_FIELD_ID_META_KEY).map(|id| (id.as_str(), index)));
            indexes_by_name.insert(stored.name().as_str(), index);
            indexes_by_lowercase_name.insert(stored.name().to_ascii_lowercase(), index);
        }
        let find_column = |field: &Field| {
            if let Some(id) = self.descriptor.get_matching_id(field) {
                if indexes_by_id.is_empty() {
                    let mapped_names = self.descriptor.name_mapping.get(&id)?;
                    return mapped_names.iter().find_map(|name| indexes_by_name.get(name.as_str())).copied();
                }
                return indexes_by_id.get(id.to_string().as_str()).copied();
            }
            let name = field.physical_name();
            indexes_by_name.get(name).or_else(|| indexes_by_lowercase_name.get(&name.to_ascii_lowercase())).copied()
        };
        fields.into_iter().map(find_column).collect()
    }

    /// Fails if no column of a file with `file_fields` could be matched, so that its rows would be all nulls.
    pub fn check_matchable(self, file_fields: &Fields) -> Result<()> {
        let has_ids = file_fields.iter().any(|field| field.metadata().contains_key(PARQUET_FIELD_ID_META_KEY));
        if self.descriptor.format == TableFormat::Iceberg && !has_ids && self.descriptor.name_mapping.is_empty() {
            return Err(Error::invalid("the file has no field ids, and the table has no schema.name-mapping.default"));
        }
        Ok(())
    }

    /// Returns the `stored` values of `field` with its type. A missing column has its initial default, or nulls.
    pub fn adapt_column(self, stored: Option<&ArrayRef>, field: &Field, row_count: usize) -> Result<ArrayRef> {
        match stored {
            Some(array) => self.cast_array(array, &field.ty).context(format_args!("column `{}`", field.name)),
            None => match parse_initial_default(field)? {
                Some(default) => Ok(take(&default, &UInt32Array::from_value(0, row_count), None)?),
                None => Ok(new_null_array(&field.ty.to_arrow(FieldNaming::Logical), row_count)),
            },
        }
    }

    fn cast_array(self, array: &ArrayRef, ty: &Type) -> Result<ArrayRef> {
        let children = ty.children();
        let nulls = array.nulls().cloned();
        match (array.data_type(), ty.to_arrow(FieldNaming::Logical)) {
            (DataType::Struct(_), _) if *ty == Type::Variant => normalize_variant_array(array.as_struct()),
            (DataType::Struct(file_fields), DataType::Struct(fields)) => {
                let arrays = array.as_struct().columns();
                let columns = children
                    .iter()
                    .zip(self.find_file_columns(file_fields, children))
                    .map(|(field, index)| self.adapt_column(index.map(|index| &arrays[index]), field, array.len()));
                Ok(Arc::new(StructArray::try_new(fields, columns.collect::<Result<_>>()?, nulls)?))
            }
            (DataType::List(_), DataType::List(element_field)) => {
                let list = array.as_list::<i32>();
                let elements = self.cast_array(list.values(), &children[0].ty)?;
                Ok(Arc::new(ListArray::try_new(element_field, list.offsets().clone(), elements, nulls)?))
            }
            (DataType::Map(..), DataType::Map(entry_field, _)) => {
                let DataType::Struct(fields) = entry_field.data_type().clone() else {
                    unreachable!("a map's entry is a struct")
                };
                let map = array.as_map();
                let keys = self.cast_array(map.keys(), &children[0].ty)?;
                let values = self.cast_array(map.values(), &children[1].ty)?;
                let entries = StructArray::try_new(fields, vec![keys, values], None)?;
                Ok(Arc::new(MapArray::try_new(entry_field, map.offsets().clone(), entries, nulls, false)?))
            }
            (DataType::Dictionary(..), DataType::Utf8) if !array.as_any_dictionary().values().is_empty() => {
                Ok(array.clone())
            }
            (DataType::Dictionary(..), _) => self.cast_array(&decode_dictionary(array)?, ty),
            (DataType::FixedSizeBinary(UUID_BYTES), DataType::Utf8) => {
                let format_uuid = |bytes: Option<&[u8]>| Some(Uuid::from_slice(bytes?).ok()?.to_string());
                Ok(Arc::new(StringArray::from_iter(array.as_fixed_size_binary().iter().map(format_uuid))))
            }
            (_, target_type) => {
                Ok(cast_with_options(array, &target_type, &CastOptions { safe: false, ..CastOptions::default() })?)
            }
        }
    }
}
