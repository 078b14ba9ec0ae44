//! Row tracking: each file has a range of row ids, and the version that added it.
//!
//! A rewritten row gets a new id, which the protocol allows if the commit says so.

use std::collections::HashMap;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use cupel_common::{Error, Result};
use delta_kernel::actions::LOG_DOMAIN_METADATA_SCHEMA;
use delta_kernel::engine::arrow_data::ArrowEngineData;
use serde::Serialize;
use serde_json::{Value, json};

use super::kernel::{create_engine, map_kernel_error};
use super::log::{DeltaLog, LogState};
use super::metadata::is_property_enabled;
use super::protocol::ROW_TRACKING;
use crate::commit::TableCommit;
use crate::data_file::DataFile;

const DOMAIN: &str = "delta.rowTracking";
const SUSPENDED_KEY: &str = "delta.rowTrackingSuspended";
const HIGH_WATER_MARK_KEY: &str = "rowIdHighWaterMark";

/// The fields that row tracking adds to a file action.
#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RowIds {
    #[serde(skip_serializing_if = "Option::is_none")]
    base_row_id: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    default_row_commit_version: Option<i64>,
}

/// The row ids of one commit.
pub struct RowTracker {
    ids_by_path: HashMap<String, RowIds>,
    /// The greatest row id so far.
    high_water_mark: i64,
}

impl RowTracker {
    /// Assigns ids to the new files of `commit`, which follows `base`. Returns `None` if the table tracks no rows.
    pub fn assign_ids(log: &DeltaLog, base: &LogState, commit: &TableCommit) -> Result<Option<Self>> {
        if !base.protocol.supports(ROW_TRACKING) || is_property_enabled(&base.metadata, SUSPENDED_KEY) {
            return Ok(None);
        }
        let mut tracker = Self { ids_by_path: HashMap::new(), high_water_mark: read_high_water_mark(log, base)? };
        if !commit.remove.is_empty() {
            log.visit_scan_rows(base, |rows| tracker.record_stored_ids(rows))?;
        }
        let version = base.snapshot.version() as i64 + 1;
        for file in &commit.add {
            if tracker.get_ids(file).base_row_id.is_some() {
                continue;
            }
            let row_count = file.row_count().ok_or_else(|| {
                Error::failed(format!("can't assign row ids to `{}`, whose row count is unknown", file.path))
            })?;
            let ids =
                RowIds { base_row_id: Some(tracker.high_water_mark + 1), default_row_commit_version: Some(version) };
            tracker.ids_by_path.insert(file.path.clone(), ids);
            tracker.high_water_mark += row_count as i64;
        }
        Ok(Some(tracker))
    }

    /// `rows` are the kernel's scan metadata.
    fn record_stored_ids(&mut self, rows: &RecordBatch) {
        let constants = rows["fileConstantValues"].as_struct();
        let [row_ids, versions] =
            ["baseRowId", "defaultRowCommitVersion"].map(|name| constants[name].as_primitive::<Int64Type>());
        for (path, (base_row_id, default_row_commit_version)) in
            rows["path"].as_string::<i32>().iter().zip(row_ids.iter().zip(versions))
        {
            self.ids_by_path
                .insert(path.unwrap_or_default().to_owned(), RowIds { base_row_id, default_row_commit_version });
        }
    }

    pub fn get_ids(&self, file: &DataFile) -> RowIds {
        self.ids_by_path.get(&file.path).copied().unwrap_or_default()
    }

    /// Returns the `domainMetadata` action that stores the high-water mark.
    pub fn build_domain_action(&self) -> Value {
        let configuration = json!({HIGH_WATER_MARK_KEY: self.high_water_mark}).to_string();
        json!({"domain": DOMAIN, "configuration": configuration, "removed": false})
    }
}

/// The kernel keeps the `delta.` domains to itself, so the log is replayed here, from its newest action.
fn read_high_water_mark(log: &DeltaLog, state: &LogState) -> Result<i64> {
    let engine = create_engine(&log.storage, &log.table_url)?;
    let find_configuration = || -> delta_kernel::Result<Option<String>> {
        for batch in state.snapshot.log_segment().read_actions(&engine, LOG_DOMAIN_METADATA_SCHEMA.clone())? {
            let data = ArrowEngineData::try_from_engine_data(batch?.actions)?;
            let actions = data.record_batch()["domainMetadata"].as_struct();
            let domains = actions["domain"].as_string::<i32>();
            if let Some(row) = (0..actions.len()).find(|&row| actions.is_valid(row) && domains.value(row) == DOMAIN) {
                return Ok(Some(actions["configuration"].as_string::<i32>().value(row).to_owned()));
            }
        }
        Ok(None)
    };
    let configuration = find_configuration().map_err(|error| map_kernel_error(&log.table_url, error))?;
    let Some(configuration) = configuration else { return Ok(-1) };
    serde_json::from_str::<Value>(&configuration)?[HIGH_WATER_MARK_KEY]
        .as_i64()
        .ok_or_else(|| Error::failed(format!("the domain {DOMAIN} lacks {HIGH_WATER_MARK_KEY}: {configuration}")))
}
