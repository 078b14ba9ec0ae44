//! Parses a manifest of any format version.

use std::collections::HashMap;
use std::sync::Arc;

use cupel_common::{Error, Result};

use super::entry::{Content, ContentFile, Entry, Status, TAGS_KEY, Tags};
use super::partition::parse_partition_value;
use crate::iceberg::avro::{Record, read_avro_file};
use crate::iceberg::manifest_list::ManifestFile;

/// `manifest` is the manifest list's entry for `bytes`, from which entries inherit what they leave null.
pub fn parse_manifest(bytes: &[u8], manifest: &ManifestFile) -> Result<Vec<Entry>> {
    let mut next_row_id = manifest.first_row_id;
    let (header, mut entries) = read_avro_file(bytes, |record| parse_entry(record, manifest, &mut next_row_id))?;
    // A file that ends after one of its blocks is valid Avro.
    if let [Some(added), Some(existing), _] = manifest.file_counts {
        let expected_count = i64::from(added) + i64::from(existing);
        let live_count = entries.iter().filter(|entry| entry.is_live()).count() as i64;
        if live_count < expected_count {
            return Err(Error::corrupt(format!("it has {live_count} live entries instead of {expected_count}")));
        }
    }
    if let Some(mut tags) =
        header.get(TAGS_KEY).and_then(|json| serde_json::from_slice::<HashMap<String, Tags>>(json).ok())
    {
        for entry in &mut entries {
            Arc::make_mut(&mut entry.file).tags = tags.remove(&entry.file.location).unwrap_or_default();
        }
    }
    Ok(entries)
}

fn parse_entry(mut record: Record, manifest: &ManifestFile, next_row_id: &mut Option<i64>) -> Result<Entry> {
    let status = match record.take_required::<i32>("status")? {
        0 => Status::Existing,
        1 => Status::Added,
        2 => Status::Deleted,
        other => return Err(Error::corrupt(format!("an entry has the unknown status {other}"))),
    };
    let mut file = parse_file(record.take_required("data_file")?, manifest.spec_id)?;
    if status != Status::Deleted && file.first_row_id.is_none() {
        file.first_row_id = *next_row_id;
        *next_row_id = next_row_id.map(|row_id| row_id.saturating_add(file.record_count));
    }
    let inherits = status == Status::Added || manifest.sequence_number == 0;
    let inherited_number = inherits.then_some(manifest.sequence_number);
    let sequence_number = match record.take_optional("sequence_number")?.or(inherited_number) {
        Some(number) => number,
        None if status == Status::Deleted => 0,
        None => return Err(Error::corrupt(format!("the entry for {} has no sequence number", file.location))),
    };
    Ok(Entry {
        status,
        snapshot_id: record.take_optional("snapshot_id")?.unwrap_or(manifest.added_snapshot_id),
        sequence_number,
        file_sequence_number: record.take_optional("file_sequence_number")?.or(inherited_number),
        file: Arc::new(file),
    })
}

fn parse_file(mut record: Record, spec_id: i32) -> Result<ContentFile> {
    let content = match record.take_or_default::<i32>("content")? {
        0 => Content::Data,
        1 => Content::PositionDeletes,
        2 => Content::EqualityDeletes,
        other => return Err(Error::invalid(format!("a file has the unknown content type {other}"))),
    };
    let partition_values = record.take_required::<Record>("partition")?.into_values();
    Ok(ContentFile {
        content,
        location: record.take_required("file_path")?,
        format: record.take_required("file_format")?,
        spec_id,
        partition: partition_values.map(|value| value.map(parse_partition_value).transpose()).collect::<Result<_>>()?,
        record_count: record.take_required("record_count")?,
        size: record.take_required("file_size_in_bytes")?,
        column_sizes: record.take_or_default("column_sizes")?,
        value_counts: record.take_or_default("value_counts")?,
        null_counts: record.take_or_default("null_value_counts")?,
        nan_counts: record.take_or_default("nan_value_counts")?,
        lower_bounds: record.take_or_default("lower_bounds")?,
        upper_bounds: record.take_or_default("upper_bounds")?,
        key_metadata: record.take_optional("key_metadata")?,
        split_offsets: record.take_or_default("split_offsets")?,
        equality_ids: record.take_or_default("equality_ids")?,
        sort_order_id: record.take_optional("sort_order_id")?,
        first_row_id: record.take_optional("first_row_id")?,
        referenced_data_file: record.take_optional("referenced_data_file")?,
        content_offset: record.take_optional("content_offset")?,
        content_size: record.take_optional("content_size_in_bytes")?,
        tags: Tags::new(),
    })
}
