//! Counts of DLQ records. The table's metadata stores them for each DLQ file, so a summary opens no data file.

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Date32Type, TimestampMicrosecondType};
use hashbrown::HashMap;
use serde::{Deserialize, Serialize};

use super::schema::{get_string_column, list_reasons};

/// Terminates each string in a group key. This byte never occurs in UTF-8.
const KEY_SEPARATOR: u8 = 0xff;

/// The number of DLQ records with equal values in the columns by which commands filter and group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DlqGroupCount {
    pub pipeline: String,
    pub status: String,
    /// The processing date, in days since 1970.
    pub day: i32,
    pub category: String,
    pub reasons: Vec<String>,
    /// The quarantine time, in microseconds since 1970.
    pub quarantined_at: i64,
    pub count: u64,
}

#[derive(Default)]
pub struct DlqStatsCollector {
    groups: HashMap<Vec<u8>, DlqGroupCount>,
}

impl DlqStatsCollector {
    pub fn add(&mut self, dlq_records: &RecordBatch) {
        let pipelines = get_string_column(dlq_records, "pipeline_name");
        let statuses = get_string_column(dlq_records, "replay_status");
        let categories = get_string_column(dlq_records, "error_category");
        let days = dlq_records["processing_date"].as_primitive::<Date32Type>();
        let reasons = dlq_records["error_reasons"].as_list();
        let quarantine_times = dlq_records["quarantined_at"].as_primitive::<TimestampMicrosecondType>();
        let mut key = Vec::new();
        for row in 0..dlq_records.num_rows() {
            key.clear();
            key.extend_from_slice(&quarantine_times.value(row).to_le_bytes());
            key.extend_from_slice(&days.value(row).to_le_bytes());
            let labels = [pipelines, statuses, categories].map(|column| column.value(row));
            for label in labels.into_iter().chain(list_reasons(reasons, row)) {
                key.extend_from_slice(label.as_bytes());
                key.push(KEY_SEPARATOR);
            }
            let group = self.groups.entry_ref(key.as_slice()).or_insert_with(|| DlqGroupCount {
                pipeline: pipelines.value(row).to_owned(),
                status: statuses.value(row).to_owned(),
                day: days.value(row),
                category: categories.value(row).to_owned(),
                reasons: list_reasons(reasons, row).map(str::to_owned).collect(),
                quarantined_at: quarantine_times.value(row),
                count: 0,
            });
            group.count += 1;
        }
    }

    pub fn into_groups(self) -> Vec<DlqGroupCount> {
        self.groups.into_values().collect()
    }
}
