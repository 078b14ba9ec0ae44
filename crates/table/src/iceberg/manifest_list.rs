//! The manifest list of a snapshot. Field names and ids are those of the specification.

use apache_avro::types::Value;
use cupel_common::Result;
use serde_json::Value as Json;

use super::avro::{
    FromAvro, Record, declare_list, declare_optional, declare_record, declare_required, encode_optional, encode_record,
    read_avro_file, write_avro_file,
};
use super::state::ROW_LINEAGE_FORMAT_VERSION;

/// The prefix of the count fields for each status of an entry, in the order of their ids.
const STATUS_NAMES: [&str; 3] = ["added", "existing", "deleted"];
const FIRST_FILE_COUNT_ID: i64 = 504;
const FIRST_ROW_COUNT_ID: i64 = 512;

#[derive(Clone)]
pub struct ManifestFile {
    pub location: String,
    pub size: i64,
    pub spec_id: i32,
    pub holds_deletes: bool,
    pub sequence_number: i64,
    pub min_sequence_number: i64,
    pub added_snapshot_id: i64,
    /// Of the added, the existing and the deleted entries. Format version 1 may omit them.
    pub file_counts: [Option<i32>; 3],
    pub row_counts: [Option<i64>; 3],
    pub partitions: Option<Vec<FieldSummary>>,
    pub first_row_id: Option<i64>,
}

/// The values that one partition field has in a manifest.
#[derive(Clone)]
pub struct FieldSummary {
    pub contains_null: bool,
    pub contains_nan: Option<bool>,
    pub lower_bound: Option<Box<[u8]>>,
    pub upper_bound: Option<Box<[u8]>>,
}

impl FromAvro for FieldSummary {
    fn from_avro(value: Value) -> Option<Self> {
        let mut record = Record::from_avro(value)?;
        Some(Self {
            contains_null: record.take_required("contains_null").ok()?,
            contains_nan: record.take_optional("contains_nan").ok()?,
            lower_bound: record.take_optional("lower_bound").ok()?,
            upper_bound: record.take_optional("upper_bound").ok()?,
        })
    }
}

impl FieldSummary {
    fn encode(&self) -> Value {
        let encode_bound =
            |bound: &Option<Box<[u8]>>| encode_optional(bound.as_ref().map(|bytes| Value::Bytes(bytes.to_vec())));
        encode_record([
            ("contains_null", Value::Boolean(self.contains_null)),
            ("contains_nan", encode_optional(self.contains_nan.map(Value::Boolean))),
            ("lower_bound", encode_bound(&self.lower_bound)),
            ("upper_bound", encode_bound(&self.upper_bound)),
        ])
    }
}

impl ManifestFile {
    pub fn may_have_live_files(&self) -> bool {
        self.file_counts[..2] != [Some(0); 2]
    }

    pub fn has_counts(&self) -> bool {
        self.file_counts.iter().all(Option::is_some) && self.row_counts.iter().all(Option::is_some)
    }

    pub fn count_live_rows(&self) -> i64 {
        self.row_counts[..2].iter().flatten().sum()
    }

    fn parse(mut record: Record) -> Result<Self> {
        let mut file_counts = [None; 3];
        let mut row_counts = [None; 3];
        for (index, status) in STATUS_NAMES.into_iter().enumerate() {
            // Older releases of the Java library write this name instead of the specification's.
            let former_count = record.take_optional(&format!("{status}_data_files_count"))?;
            file_counts[index] = record.take_optional(&format!("{status}_files_count"))?.or(former_count);
            row_counts[index] = record.take_optional(&format!("{status}_rows_count"))?;
        }
        Ok(Self {
            location: record.take_required("manifest_path")?,
            size: record.take_required("manifest_length")?,
            spec_id: record.take_required("partition_spec_id")?,
            holds_deletes: record.take_or_default::<i32>("content")? != 0,
            sequence_number: record.take_or_default("sequence_number")?,
            min_sequence_number: record.take_or_default("min_sequence_number")?,
            added_snapshot_id: record.take_or_default("added_snapshot_id")?,
            file_counts,
            row_counts,
            partitions: record.take_optional("partitions")?,
            first_row_id: record.take_optional("first_row_id")?,
        })
    }

    fn encode(&self) -> Value {
        let partitions =
            self.partitions.as_ref().map(|fields| Value::Array(fields.iter().map(FieldSummary::encode).collect()));
        let [added_files, existing_files, deleted_files] = self.file_counts.map(|count| Value::Int(count.unwrap_or(0)));
        let [added_rows, existing_rows, deleted_rows] = self.row_counts.map(|count| Value::Long(count.unwrap_or(0)));
        encode_record([
            ("manifest_path", Value::String(self.location.clone())),
            ("manifest_length", Value::Long(self.size)),
            ("partition_spec_id", Value::Int(self.spec_id)),
            ("content", Value::Int(self.holds_deletes.into())),
            ("sequence_number", Value::Long(self.sequence_number)),
            ("min_sequence_number", Value::Long(self.min_sequence_number)),
            ("added_snapshot_id", Value::Long(self.added_snapshot_id)),
            ("added_files_count", added_files),
            ("existing_files_count", existing_files),
            ("deleted_files_count", deleted_files),
            ("added_rows_count", added_rows),
            ("existing_rows_count", existing_rows),
            ("deleted_rows_count", deleted_rows),
            ("partitions", encode_optional(partitions)),
            ("first_row_id", encode_optional(self.first_row_id.map(Value::Long))),
        ])
    }
}

pub fn parse_manifest_list(bytes: &[u8]) -> Result<Vec<ManifestFile>> {
    read_avro_file(bytes, ManifestFile::parse).map(|(_, manifests)| manifests)
}

/// Each of `manifests` must have its counts.
pub fn serialize_manifest_list(
    manifests: &[ManifestFile],
    format_version: u8,
    header: Vec<(&str, String)>,
) -> Result<Vec<u8>> {
    write_avro_file(&declare_schema(format_version), header, manifests.iter().map(|manifest| Ok(manifest.encode())))
}

fn declare_schema(format_version: u8) -> Json {
    let mut fields = vec![
        declare_required(500, "manifest_path", "string"),
        declare_required(501, "manifest_length", "long"),
        declare_required(502, "partition_spec_id", "int"),
    ];
    if format_version > 1 {
        fields.push(declare_required(517, "content", "int"));
        fields.push(declare_required(515, "sequence_number", "long"));
        fields.push(declare_required(516, "min_sequence_number", "long"));
    }
    fields.push(declare_required(503, "added_snapshot_id", "long"));
    for (id, status) in (FIRST_FILE_COUNT_ID..).zip(STATUS_NAMES) {
        fields.push(declare_required(id, &format!("{status}_files_count"), "int"));
    }
    for (id, status) in (FIRST_ROW_COUNT_ID..).zip(STATUS_NAMES) {
        fields.push(declare_required(id, &format!("{status}_rows_count"), "long"));
    }
    let summary_fields = vec![
        declare_required(509, "contains_null", "boolean"),
        declare_optional(518, "contains_nan", "boolean"),
        declare_optional(510, "lower_bound", "bytes"),
        declare_optional(511, "upper_bound", "bytes"),
    ];
    fields.push(declare_optional(507, "partitions", declare_list(508, declare_record("r508", summary_fields))));
    if format_version >= ROW_LINEAGE_FORMAT_VERSION {
        fields.push(declare_optional(520, "first_row_id", "long"));
    }
    declare_record("manifest_file", fields)
}
