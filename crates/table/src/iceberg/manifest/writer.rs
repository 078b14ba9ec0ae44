//! Serializes a manifest. Field names and ids are those of the specification.

use std::collections::BTreeMap;

use apache_avro::types::Value;
use cupel_common::schema::Type;
use cupel_common::{Error, Result};
use serde_json::{Value as Json, json};

use super::entry::{Content, ContentFile, Entry, Status, TAGS_KEY};
use super::partition::{declare_partition_type, encode_partition_value, escape_avro_name};
use crate::iceberg::avro::{
    declare_id_map, declare_list, declare_optional, declare_record, declare_required, encode_array, encode_optional,
    encode_record, write_avro_file,
};
use crate::iceberg::manifest_list::FieldSummary;
use crate::iceberg::spec::{FIRST_PARTITION_FIELD_ID, PartitionSpec};
use crate::iceberg::state::{ROW_LINEAGE_FORMAT_VERSION, get_schema_id};
use crate::literal::Literal;

/// Format version 1 requires this field, and no reader uses it.
const BLOCK_SIZE_BYTES: i64 = 64 << 20;

/// What all entries of one manifest share.
pub struct ManifestLayout<'a> {
    pub format_version: u8,
    pub schema: &'a Json,
    pub spec: &'a PartitionSpec,
    /// Of each field of `spec`.
    pub partition_types: Vec<Type>,
}

/// Returns the file counts and the row counts of the added, the existing and the deleted `entries`.
pub fn count_entries(entries: &[Entry]) -> ([Option<i32>; 3], [Option<i64>; 3]) {
    let statuses = [Status::Added, Status::Existing, Status::Deleted];
    let select_entries = |status: Status| entries.iter().filter(move |entry| entry.status == status);
    (
        statuses.map(|status| Some(select_entries(status).count() as i32)),
        statuses.map(|status| Some(select_entries(status).map(|entry| entry.file.record_count).sum())),
    )
}

impl ManifestLayout<'_> {
    /// `entries` are either all of data files or all of delete files.
    pub fn serialize(&self, entries: &[Entry]) -> Result<Vec<u8>> {
        let holds_data = entries.iter().all(|entry| entry.file.content == Content::Data);
        let mut header = vec![
            ("schema", self.schema.to_string()),
            ("schema-id", get_schema_id(self.schema).to_string()),
            ("partition-spec", json!(self.spec.fields).to_string()),
            ("partition-spec-id", self.spec.spec_id.to_string()),
            ("format-version", self.format_version.to_string()),
            ("content", if holds_data { "data" } else { "deletes" }.to_owned()),
        ];
        let tagged_entries = entries.iter().filter(|entry| entry.is_live() && !entry.file.tags.is_empty());
        let tags: BTreeMap<_, _> = tagged_entries.map(|entry| (&entry.file.location, &entry.file.tags)).collect();
        if !tags.is_empty() {
            header.push((TAGS_KEY, json!(tags).to_string()));
        }
        let names = Vec::from_iter(self.spec.fields.iter().map(|field| escape_avro_name(&field.name)));
        write_avro_file(
            &self.declare_entry(&names),
            header,
            entries.iter().map(|entry| self.encode_entry(entry, &names)),
        )
    }

    fn parse_partition_value(&self, file: &ContentFile, index: usize) -> Result<Option<Literal>> {
        let Some(value) = file.partition.get(index) else {
            return Err(Error::corrupt(format!("{} has fewer partition values than its spec", file.location)));
        };
        value.as_ref().map(|text| Literal::parse(text, &self.partition_types[index])).transpose()
    }

    pub fn summarize_partitions(&self, entries: &[Entry]) -> Result<Vec<FieldSummary>> {
        let summarize_field = |(index, ty): (usize, &Type)| {
            let values = entries.iter().map(|entry| self.parse_partition_value(&entry.file, index));
            let values: Vec<Option<Literal>> = values.collect::<Result<_>>()?;
            let ordered_values = || values.iter().flatten().filter(|value| !value.is_nan());
            let to_bound = |value: &Literal| value.to_bytes(ty).into();
            Ok(FieldSummary {
                contains_null: values.contains(&None),
                contains_nan: Some(values.iter().flatten().any(Literal::is_nan)),
                lower_bound: ordered_values().min_by(|left, right| left.total_cmp(right)).map(to_bound),
                upper_bound: ordered_values().max_by(|left, right| left.total_cmp(right)).map(to_bound),
            })
        };
        self.partition_types.iter().enumerate().map(summarize_field).collect()
    }

    fn encode_entry(&self, entry: &Entry, partition_names: &[String]) -> Result<Value> {
        // An added entry inherits its sequence numbers from the manifest list.
        let encode_number =
            |number: Option<i64>| encode_optional(number.filter(|_| entry.status != Status::Added).map(Value::Long));
        let snapshot_id = Value::Long(entry.snapshot_id);
        Ok(encode_record([
            ("status", Value::Int(entry.status as i32)),
            ("snapshot_id", if self.format_version == 1 { snapshot_id } else { encode_optional(Some(snapshot_id)) }),
            ("sequence_number", encode_number(Some(entry.sequence_number))),
            ("file_sequence_number", encode_number(entry.file_sequence_number)),
            ("data_file", self.encode_file(&entry.file, partition_names)?),
        ]))
    }

    fn encode_file(&self, file: &ContentFile, partition_names: &[String]) -> Result<Value> {
        let mut partition = Vec::new();
        for (index, (name, ty)) in partition_names.iter().zip(&self.partition_types).enumerate() {
            let value = self.parse_partition_value(file, index)?.map(|literal| encode_partition_value(literal, ty));
            partition.push((name.as_str(), encode_optional(value.transpose()?)));
        }
        let encode_pair = |id: i32, value: Value| encode_record([("key", Value::Int(id)), ("value", value)]);
        let encode_count = |&(id, count): &(i32, i64)| encode_pair(id, Value::Long(count));
        let encode_bound = |(id, bytes): &(i32, Box<[u8]>)| encode_pair(*id, Value::Bytes(bytes.to_vec()));
        Ok(encode_record([
            ("content", Value::Int(file.content as i32)),
            ("file_path", Value::String(file.location.clone())),
            ("file_format", Value::String(file.format.clone())),
            ("partition", encode_record(partition)),
            ("record_count", Value::Long(file.record_count)),
            ("file_size_in_bytes", Value::Long(file.size)),
            ("block_size_in_bytes", Value::Long(BLOCK_SIZE_BYTES)),
            ("column_sizes", encode_array(&file.column_sizes, encode_count)),
            ("value_counts", encode_array(&file.value_counts, encode_count)),
            ("null_value_counts", encode_array(&file.null_counts, encode_count)),
            ("nan_value_counts", encode_array(&file.nan_counts, encode_count)),
            ("lower_bounds", encode_array(&file.lower_bounds, encode_bound)),
            ("upper_bounds", encode_array(&file.upper_bounds, encode_bound)),
            ("key_metadata", encode_optional(file.key_metadata.as_ref().map(|bytes| Value::Bytes(bytes.to_vec())))),
            ("split_offsets", encode_array(&file.split_offsets, |&offset| Value::Long(offset))),
            ("equality_ids", encode_array(&file.equality_ids, |&id| Value::Int(id))),
            ("sort_order_id", encode_optional(file.sort_order_id.map(Value::Int))),
            ("first_row_id", encode_optional(file.first_row_id.map(Value::Long))),
            ("referenced_data_file", encode_optional(file.referenced_data_file.clone().map(Value::String))),
            ("content_offset", encode_optional(file.content_offset.map(Value::Long))),
            ("content_size_in_bytes", encode_optional(file.content_size.map(Value::Long))),
        ]))
    }

    fn declare_entry(&self, partition_names: &[String]) -> Json {
        let mut fields = vec![declare_required(0, "status", "int")];
        if self.format_version == 1 {
            fields.push(declare_required(1, "snapshot_id", "long"));
        } else {
            fields.push(declare_optional(1, "snapshot_id", "long"));
            fields.push(declare_optional(3, "sequence_number", "long"));
            fields.push(declare_optional(4, "file_sequence_number", "long"));
        }
        fields.push(declare_required(2, "data_file", self.declare_file(partition_names)));
        declare_record("manifest_entry", fields)
    }

    fn declare_file(&self, partition_names: &[String]) -> Json {
        let declare_partition_field = |(index, name): (usize, &String)| {
            let id = self.spec.fields[index].field_id.unwrap_or(FIRST_PARTITION_FIELD_ID + index as i64);
            declare_optional(id, name, declare_partition_type(&self.partition_types[index], id))
        };
        let partition =
            declare_record("r102", partition_names.iter().enumerate().map(declare_partition_field).collect());
        let has_deletes = self.format_version > 1;
        let has_row_lineage = self.format_version >= ROW_LINEAGE_FORMAT_VERSION;
        let fields = [
            (has_deletes, declare_required(134, "content", "int")),
            (true, declare_required(100, "file_path", "string")),
            (true, declare_required(101, "file_format", "string")),
            (true, declare_required(102, "partition", partition)),
            (true, declare_required(103, "record_count", "long")),
            (true, declare_required(104, "file_size_in_bytes", "long")),
            (!has_deletes, declare_required(105, "block_size_in_bytes", "long")),
            (true, declare_optional(108, "column_sizes", declare_id_map(117, "long"))),
            (true, declare_optional(109, "value_counts", declare_id_map(119, "long"))),
            (true, declare_optional(110, "null_value_counts", declare_id_map(121, "long"))),
            (true, declare_optional(137, "nan_value_counts", declare_id_map(138, "long"))),
            (true, declare_optional(125, "lower_bounds", declare_id_map(126, "bytes"))),
            (true, declare_optional(128, "upper_bounds", declare_id_map(129, "bytes"))),
            (true, declare_optional(131, "key_metadata", "bytes")),
            (true, declare_optional(132, "split_offsets", declare_list(133, "long"))),
            (has_deletes, declare_optional(135, "equality_ids", declare_list(136, "int"))),
            (true, declare_optional(140, "sort_order_id", "int")),
            (has_row_lineage, declare_optional(142, "first_row_id", "long")),
            (has_deletes, declare_optional(143, "referenced_data_file", "string")),
            (has_row_lineage, declare_optional(144, "content_offset", "long")),
            (has_row_lineage, declare_optional(145, "content_size_in_bytes", "long")),
        ];
        declare_record("r2", fields.into_iter().filter(|(is_present, _)| *is_present).map(|(_, field)| field).collect())
    }
}
