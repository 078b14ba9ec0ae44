//! The properties of an Iceberg table that tell every engine how to write its data files.

use std::collections::BTreeMap;

use cupel_common::schema::{Field, find_field_index};
use serde::{Deserialize, Serialize};

use crate::metadata::{TableFormat, TableMetadata};

const TARGET_FILE_SIZE_KEY: &str = "write.target-file-size-bytes";
/// Each of these is followed by a column's name.
const BLOOM_ENABLED_PREFIX: &str = "write.parquet.bloom-filter-enabled.column.";
const BLOOM_FPP_PREFIX: &str = "write.parquet.bloom-filter-fpp.column.";
const METRICS_MODE_PREFIX: &str = "write.metadata.metrics.column.";
const DEFAULT_METRICS_MODE_KEY: &str = "write.metadata.metrics.default";
/// A lower rate would make a filter larger than its column.
const MIN_BLOOM_FPP: f64 = 1e-9;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WriteProperties {
    pub target_file_size: Option<u64>,
    /// By column index, the false positive rate of its Bloom filter, if the table sets one.
    pub bloom_columns: BTreeMap<usize, Option<f64>>,
}

impl WriteProperties {
    /// A property with an invalid value counts as absent, since none of them affects a row.
    pub fn parse(metadata: &TableMetadata) -> Self {
        let get_property = |key: &str| metadata.properties.get(key).map(|value| value.trim());
        let parse_bloom_column = |(index, field): (usize, &Field)| {
            let is_enabled =
                get_property(&format!("{BLOOM_ENABLED_PREFIX}{}", field.name))?.eq_ignore_ascii_case("true");
            let fpp = get_property(&format!("{BLOOM_FPP_PREFIX}{}", field.name)).and_then(|text| text.parse().ok());
            is_enabled.then_some((index, fpp.filter(|fpp| (MIN_BLOOM_FPP..1.0).contains(fpp))))
        };
        let target_file_size = get_property(TARGET_FILE_SIZE_KEY).and_then(|text| text.parse().ok());
        Self {
            target_file_size: target_file_size.filter(|&size| size > 0),
            bloom_columns: metadata.fields.iter().enumerate().filter_map(parse_bloom_column).collect(),
        }
    }
}

impl TableMetadata {
    /// Records these settings for other engines, if the format has properties for them. A column that the table lacks
    /// is skipped, and so is one whose Bloom filter the table has turned off.
    pub fn set_write_properties<'a>(
        &mut self,
        bloom_columns: impl IntoIterator<Item = &'a String>,
        target_file_size: Option<u64>,
    ) {
        if self.format != TableFormat::Iceberg {
            return;
        }
        for index in bloom_columns.into_iter().filter_map(|name| find_field_index(&self.fields, name)) {
            let key = format!("{BLOOM_ENABLED_PREFIX}{}", self.fields[index].name);
            self.properties.entry(key).or_insert_with(|| "true".to_owned());
        }
        self.properties.extend(target_file_size.map(|size| (TARGET_FILE_SIZE_KEY.to_owned(), size.to_string())));
    }

    /// Moves the properties of each top-level column to its name in `new_fields`, or removes them with the column.
    pub(crate) fn rename_column_properties(&mut self, new_fields: &[Field]) {
        let new_names: BTreeMap<_, _> = new_fields.iter().map(|field| (field.id, &field.name)).collect();
        let mut moved_properties = Vec::new();
        for field in self.fields.iter().filter(|field| new_names.get(&field.id) != Some(&&field.name)) {
            for prefix in [BLOOM_ENABLED_PREFIX, BLOOM_FPP_PREFIX, METRICS_MODE_PREFIX] {
                let value = self.properties.remove(&format!("{prefix}{}", field.name));
                moved_properties.extend(new_names.get(&field.id).map(|name| format!("{prefix}{name}")).zip(value));
            }
        }
        self.properties.extend(moved_properties);
    }

    /// Whether the table permits the minimum and maximum of `field` in its manifests.
    pub(crate) fn allows_bounds(&self, field: &Field) -> bool {
        let column_mode = self.properties.get(&format!("{METRICS_MODE_PREFIX}{}", field.name));
        let mode = column_mode.or_else(|| self.properties.get(DEFAULT_METRICS_MODE_KEY));
        mode.is_none_or(|mode| !matches!(mode.trim().to_lowercase().as_str(), "none" | "counts"))
    }
}
