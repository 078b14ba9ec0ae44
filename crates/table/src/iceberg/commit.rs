//! Writes the manifests of a new snapshot, and plans the metadata updates that make it current.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use chrono::Utc;
use cupel_common::schema::Field;
use cupel_common::{Error, Result};
use cupel_storage::{Storage, try_par_map};
use serde_json::{Value, json};
use url::Url;
use uuid::Uuid;

use super::delete_entries::DeleteChanges;
use super::deletes::DeleteIndex;
use super::document::Snapshot;
use super::files::ManifestReader;
use super::location::TableLocation;
use super::manifest::{Content, ContentFile, Entry, ManifestLayout, Status, count_entries};
use super::manifest_list::{ManifestFile, serialize_manifest_list};
use super::manifest_merge::{MergePolicy, plan_merges};
use super::metrics::add_metrics;
use super::schema::{NARROW_TYPES_KEY, collect_narrow_types, find_max_field_id, format_fields, list_nested_fields};
use super::spec::PartitionSpec;
use super::state::{ROW_LINEAGE_FORMAT_VERSION, TableState, get_schema_id};
use super::summary::{FileCounts, build_summary};
use super::transactions::{record_transaction, resolve_transaction_properties};
use super::update::{LAST_ADDED_ID, Update, diff_properties, move_main_branch};
use crate::commit::TableCommit;
use crate::data_file::DataFile;
use crate::metadata::TableMetadata;

/// Every engine reads it, and it has all that a copy-on-write table needs.
const NEW_TABLE_FORMAT_VERSION: u8 = 2;
const MAX_ADDED_ENTRIES_PER_MANIFEST: usize = 20_000;

/// See [`ContentFile::identity`].
type FileIdentities<'a> = HashSet<(&'a str, Option<i64>)>;

/// One attempt to commit. It adds a snapshot even if no file changes, since nothing else orders two commits.
pub struct SnapshotWriter<'a> {
    storage: &'a Storage,
    /// `None` if the commit creates the table.
    base: Option<ManifestReader<'a>>,
    location: &'a TableLocation,
    commit: &'a TableCommit,
    /// The table's metadata after the commit.
    metadata: &'a TableMetadata,
    format_version: u8,
    snapshot_id: i64,
    sequence_number: i64,
    schema: Value,
    spec: PartitionSpec,
    updates: Vec<Update>,
    /// The manifests and the manifest list, which are written together at the end.
    pending_files: Vec<(Url, Vec<u8>)>,
    added_counts: FileCounts,
    removed_counts: FileCounts,
}

/// What is left to do once the manifests are stored.
pub struct PreparedCommit {
    pub updates: Vec<Update>,
    pub written_urls: Vec<Url>,
}

impl<'a> SnapshotWriter<'a> {
    pub fn new(
        storage: &'a Storage,
        base: Option<ManifestReader<'a>>,
        location: &'a TableLocation,
        commit: &'a TableCommit,
        metadata: &'a TableMetadata,
    ) -> Result<Self> {
        let state = base.map(|reader| reader.state);
        let format_version = state.map_or(NEW_TABLE_FORMAT_VERSION, |state| state.format_version);
        let spec = state.map_or_else(|| PartitionSpec::create(metadata), |state| state.get_default_spec().cloned())?;
        let (schema, schema_updates) = plan_schema(state, &metadata.fields)?;
        let updates = match state {
            Some(_) => schema_updates,
            None => plan_creation(&metadata.id, location, &spec, schema_updates),
        };
        let (high_bits, low_bits) = Uuid::new_v4().as_u64_pair();
        Ok(Self {
            storage,
            base,
            location,
            commit,
            metadata,
            format_version,
            snapshot_id: (high_bits ^ low_bits) as i64 & i64::MAX,
            sequence_number: if format_version == 1 {
                0
            } else {
                state.map_or(0, |state| state.last_sequence_number) + 1
            },
            schema,
            spec,
            updates,
            pending_files: Vec::new(),
            added_counts: FileCounts::default(),
            removed_counts: FileCounts::default(),
        })
    }

    fn get_state(&self) -> Option<&'a TableState> {
        self.base.map(|reader| reader.state)
    }

    fn get_parent(&self) -> Option<&'a Snapshot> {
        self.get_state()?.get_current_snapshot()
    }

    pub fn write_files(mut self, merge_policy: MergePolicy) -> Result<PreparedCommit> {
        let parent = self.base.zip(self.get_parent());
        let live_entries = match parent.filter(|_| !self.commit.remove.is_empty()) {
            Some((reader, parent)) => reader.list_live_entries(parent)?,
            None => Vec::new(),
        };
        let (mut added_files, removed_files) = self.plan_file_changes(&live_entries)?;
        let get_manifest_key = |file: &ContentFile| (file.content as u8, file.spec_id);
        added_files.sort_by_key(get_manifest_key);
        let added_entries = Vec::from_iter(added_files.into_iter().map(|file| self.create_entry(file)));
        let mut manifests = Vec::new();
        for entries in
            added_entries.chunk_by(|left, right| get_manifest_key(&left.file) == get_manifest_key(&right.file))
        {
            for entries in entries.chunks(MAX_ADDED_ENTRIES_PER_MANIFEST) {
                manifests.push(self.add_manifest(entries)?);
            }
        }
        if let Some((reader, parent)) = parent {
            manifests.extend(self.carry_manifests(reader, parent, &removed_files, merge_policy)?);
        }
        self.add_snapshot(manifests)?;
        let pending_files = self.pending_files;
        try_par_map(&pending_files, |(url, bytes)| self.storage.put(url, bytes.clone().into()))?;
        Ok(PreparedCommit {
            updates: self.updates,
            written_urls: pending_files.into_iter().map(|(url, _)| url).collect(),
        })
    }

    fn describe_data_file(&self, file: &DataFile) -> Result<ContentFile> {
        let (Some(partition), Some(row_count)) = (self.spec.to_tuple(&file.partition_values), file.row_count()) else {
            return Err(Error::failed(format!("{} was not written for the table's partition spec", file.path)));
        };
        let mut content_file = ContentFile {
            location: self.location.format_data_location(&file.path),
            format: "PARQUET".to_owned(),
            spec_id: self.spec.spec_id,
            partition,
            record_count: row_count as i64,
            size: file.size as i64,
            tags: file.tags.clone(),
            ..ContentFile::default()
        };
        add_metrics(&mut content_file, &file.statistics, self.metadata);
        Ok(content_file)
    }

    fn create_entry(&self, file: ContentFile) -> Entry {
        Entry {
            status: Status::Added,
            snapshot_id: self.snapshot_id,
            sequence_number: self.sequence_number,
            file_sequence_number: Some(self.sequence_number),
            file: Arc::new(file),
        }
    }

    /// Returns the manifests of `parent`, after rewriting those that are merged or that list a removed file.
    fn carry_manifests(
        &mut self,
        reader: ManifestReader<'_>,
        parent: &Snapshot,
        removed_files: &FileIdentities<'_>,
        merge_policy: MergePolicy,
    ) -> Result<Vec<ManifestFile>> {
        let is_removed = |entry: &Entry| entry.is_live() && removed_files.contains(&entry.file.identity());
        let mut manifests = reader.read_manifest_list(parent)?;
        manifests.retain(ManifestFile::may_have_live_files);

        let mut groups = plan_merges(reader.state, &manifests, merge_policy);
        let merged_indexes: HashSet<usize> = groups.iter().flatten().copied().collect();
        groups.extend((0..manifests.len()).filter(|index| !merged_indexes.contains(index)).map(|index| vec![index]));
        groups.sort_unstable();
        let mut carried = Vec::new();
        for group in groups {
            if let [index] = group[..] {
                let manifest = &manifests[index];
                // A deleted entry still has the bounds of its file's values.
                let has_deleted_entries = manifest.file_counts[2] != Some(0);
                if manifest.has_counts()
                    && !(has_deleted_entries && matches!(merge_policy, MergePolicy::Always))
                    && (removed_files.is_empty() || !reader.read_manifest(manifest)?.iter().any(is_removed))
                {
                    carried.push(manifest.clone());
                    continue;
                }
            }
            let contents = try_par_map(&group, |&index| reader.read_manifest(&manifests[index]))?;
            let carry_entry = |entry: &Entry| match is_removed(entry) {
                true => Entry { status: Status::Deleted, snapshot_id: self.snapshot_id, ..entry.clone() },
                false => Entry { status: Status::Existing, ..entry.clone() },
            };
            let live_entries = contents.iter().rev().flat_map(|entries| entries.iter()).filter(|entry| entry.is_live());
            let entries = Vec::from_iter(live_entries.map(carry_entry));
            if !entries.is_empty() {
                carried.push(self.add_manifest(&entries)?);
            }
        }
        Ok(carried)
    }

    /// Returns the data files and delete files to add, and those to remove. A delete file is removed once it applies to
    /// no data file.
    fn plan_file_changes<'e>(&self, live_entries: &'e [Entry]) -> Result<(Vec<ContentFile>, FileIdentities<'e>)> {
        let mut removed_paths: HashSet<&str> = self.commit.remove.iter().map(|file| file.path.as_str()).collect();
        let mut new_files: HashMap<&str, &DataFile> =
            self.commit.add.iter().map(|file| (file.path.as_str(), file)).collect();
        let deletes =
            self.get_state().map(|state| DeleteIndex::new(state, live_entries)).transpose()?.unwrap_or_default();
        let (data_entries, delete_entries): (Vec<_>, Vec<_>) =
            live_entries.iter().partition(|entry| entry.file.content == Content::Data);
        let mut removed_files: FileIdentities<'e> =
            delete_entries.into_iter().map(|entry| entry.file.identity()).collect();
        let mut delete_changes = DeleteChanges::default();
        for entry in data_entries {
            let path = self.location.to_file_path(&entry.file.location)?;
            let current_deletes = deletes.list_deletes(entry);
            if removed_paths.remove(&*path) {
                let Some(file) = new_files.remove(&*path) else {
                    removed_files.insert(entry.file.identity());
                    continue;
                };
                delete_changes.add_file(self.location, file, &entry.file, current_deletes.clone())?;
            }
            for delete_file in current_deletes {
                removed_files.remove(&delete_file.identity());
            }
        }
        if !removed_paths.is_empty() {
            let missing_count = removed_paths.len();
            return Err(Error::failed(format!(
                "{missing_count} of the files that the commit removes are not in the table"
            )));
        }
        let mut added_files = Vec::new();
        for file in self.commit.add.iter().filter(|file| new_files.contains_key(&*file.path)) {
            let data = self.describe_data_file(file)?;
            delete_changes.add_file(self.location, file, &data, Vec::new())?;
            added_files.push(data);
        }
        added_files.extend(delete_changes.added);
        removed_files.extend(delete_changes.removed.into_iter().map(ContentFile::identity));
        Ok((added_files, removed_files))
    }

    fn find_field(&self, id: i64) -> Option<Field> {
        let mut fields = list_nested_fields(&self.metadata.fields).into_iter().map(|(_, field)| field);
        fields.find(|field| field.id == Some(id)).cloned().or_else(|| self.get_state()?.find_field(id))
    }

    /// `entries` are not empty, and have one partition spec.
    fn add_manifest(&mut self, entries: &[Entry]) -> Result<ManifestFile> {
        let spec_id = entries[0].file.spec_id;
        let spec = self.get_state().map_or(Ok(&self.spec), |state| state.get_spec(spec_id))?;
        let partition_types = spec.resolve_types(|id| self.find_field(id))?;
        let layout =
            ManifestLayout { format_version: self.format_version, schema: &self.schema, spec, partition_types };
        let bytes = layout.serialize(entries)?;
        let partitions = Some(layout.summarize_partitions(entries)?);
        for entry in entries {
            match entry.status {
                Status::Added => self.added_counts.add_file(&entry.file),
                Status::Deleted => self.removed_counts.add_file(&entry.file),
                Status::Existing => {}
            }
        }
        let (file_counts, row_counts) = count_entries(entries);
        let live_numbers = entries.iter().filter(|entry| entry.is_live()).map(|entry| entry.sequence_number);
        Ok(ManifestFile {
            size: bytes.len() as i64,
            location: self
                .add_pending_file(&format!("{}-m{}.avro", Uuid::new_v4(), self.pending_files.len()), bytes)?,
            spec_id,
            holds_deletes: entries[0].file.content != Content::Data,
            sequence_number: self.sequence_number,
            min_sequence_number: live_numbers.min().unwrap_or(self.sequence_number),
            added_snapshot_id: self.snapshot_id,
            file_counts,
            row_counts,
            partitions,
            first_row_id: None,
        })
    }

    /// Returns the file's location.
    fn add_pending_file(&mut self, name: &str, bytes: Vec<u8>) -> Result<String> {
        let location = self.location.format_metadata_location(name);
        self.pending_files.push((self.location.resolve_url(&location)?, bytes));
        Ok(location)
    }

    fn add_snapshot(&mut self, mut manifests: Vec<ManifestFile>) -> Result<()> {
        let state = self.get_state();
        let parent = self.get_parent();
        // Iceberg's libraries reject a table whose snapshot log goes back in time.
        let timestamp = Utc::now().timestamp_millis().max(state.map_or(0, |state| state.last_updated_ms + 1));
        let table_version = state.filter(|state| state.format_version == 1).map(TableState::compute_next_version);
        let mut snapshot = json!({
            "snapshot-id": self.snapshot_id,
            "timestamp-ms": timestamp,
            "schema-id": get_schema_id(&self.schema),
            "summary": build_summary(self.commit, parent, [self.added_counts, self.removed_counts], table_version),
        });
        if let Some(parent) = parent {
            snapshot["parent-snapshot-id"] = parent.snapshot_id.into();
        }
        if self.format_version > 1 {
            snapshot["sequence-number"] = self.sequence_number.into();
        }
        if let Some(state) = state.filter(|state| state.format_version >= ROW_LINEAGE_FORMAT_VERSION) {
            let first_row_id: i64 = state.document.require("next-row-id")?;
            snapshot["first-row-id"] = first_row_id.into();
            snapshot["added-rows"] = (assign_row_ids(&mut manifests, first_row_id) - first_row_id).into();
        }
        let header_keys = ["snapshot-id", "parent-snapshot-id", "sequence-number", "first-row-id"].into_iter();
        let mut header = Vec::from_iter(header_keys.filter_map(|key| Some((key, snapshot.get(key)?.to_string()))));
        header.push(("format-version", self.format_version.to_string()));
        let bytes = serialize_manifest_list(&manifests, self.format_version, header)?;
        let name = format!("snap-{}-1-{}.avro", self.snapshot_id, Uuid::new_v4());
        snapshot["manifest-list"] = self.add_pending_file(&name, bytes)?.into();

        let property_updates = self.plan_properties(timestamp)?;
        self.updates.extend([Update::AddSnapshot { snapshot }, move_main_branch(state, self.snapshot_id)]);
        self.updates.extend(property_updates);
        Ok(())
    }

    fn plan_properties(&self, timestamp: i64) -> Result<Vec<Update>> {
        let state = self.get_state();
        let mut properties = state.map_or(Ok(BTreeMap::new()), resolve_transaction_properties)?;
        if let Some(transaction) = &self.commit.transaction {
            record_transaction(&mut properties, transaction, self.snapshot_id, (self.sequence_number, timestamp))?;
        }
        properties.extend(self.metadata.properties.clone());
        let narrow_types = collect_narrow_types(&self.metadata.fields);
        if !narrow_types.is_empty() {
            properties.insert(NARROW_TYPES_KEY.to_owned(), json!(narrow_types).to_string());
        }
        Ok(diff_properties(state.map_or(&BTreeMap::new(), |state| &state.properties), properties))
    }
}

/// Gives each data manifest without row ids a range from `next_row_id` on. Returns the end of the last range.
fn assign_row_ids(manifests: &mut [ManifestFile], mut next_row_id: i64) -> i64 {
    for manifest in manifests.iter_mut().filter(|manifest| !manifest.holds_deletes && manifest.first_row_id.is_none()) {
        manifest.first_row_id = Some(next_row_id);
        next_row_id += manifest.count_live_rows();
    }
    next_row_id
}

/// Returns the schema that has `fields`, and the updates that make it the current one of `base`.
fn plan_schema(base: Option<&TableState>, fields: &[Field]) -> Result<(Value, Vec<Update>)> {
    let mut schema = json!({"type": "struct", "schema-id": 0, "fields": format_fields(fields)});
    let mut last_column_id = find_max_field_id(fields);
    if let Some(state) = base {
        let current = state.get_current_schema()?;
        if schema["fields"] == format_fields(&state.metadata.fields) {
            return Ok((current.clone(), Vec::new()));
        }
        let get_identifier = |schema: &Value| schema["identifier-field-ids"].as_array().cloned().unwrap_or_default();
        schema["identifier-field-ids"] = get_identifier(current).into();
        // A catalog gives a schema that it already has the same id again, and the snapshot has to name that id.
        let is_equal =
            |other: &&Value| other["fields"] == schema["fields"] && get_identifier(other) == get_identifier(&schema);
        if let Some(former) = state.schemas.iter().find(is_equal) {
            return Ok((former.clone(), vec![Update::SetCurrentSchema { schema_id: get_schema_id(former) }]));
        }
        schema["schema-id"] = (state.schemas.iter().map(get_schema_id).max().unwrap_or(0) + 1).into();
        last_column_id = last_column_id.max(state.last_column_id);
    }
    let addition = Update::AddSchema { schema: schema.clone(), last_column_id };
    Ok((schema, vec![addition, Update::SetCurrentSchema { schema_id: LAST_ADDED_ID }]))
}

fn plan_creation(
    table_id: &str,
    location: &TableLocation,
    spec: &PartitionSpec,
    schema_updates: Vec<Update>,
) -> Vec<Update> {
    let mut updates = vec![
        Update::AssignUuid { uuid: table_id.to_owned() },
        Update::UpgradeFormatVersion { format_version: NEW_TABLE_FORMAT_VERSION },
    ];
    updates.extend(schema_updates);
    updates.extend([
        Update::AddSpec { spec: spec.clone() },
        Update::SetDefaultSpec { spec_id: LAST_ADDED_ID },
        Update::AddSortOrder { sort_order: json!({"order-id": 0, "fields": []}) },
        Update::SetDefaultSortOrder { sort_order_id: LAST_ADDED_ID },
        Update::SetLocation { location: location.recorded.clone() },
    ]);
    updates
}
