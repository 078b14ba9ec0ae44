//! `cupel dlq summary` and `cupel dlq show`.

use std::collections::BTreeMap;

use arrow::json::WriterBuilder;
use arrow::json::writer::JsonArray;
use chrono::{DateTime, NaiveDate, TimeDelta, Utc};
use cupel_common::Result;
use cupel_common::config::PipelineFile;
use cupel_common::dlq::{DlqPredicate, PENDING};
use cupel_common::summary::{DlqGroup, DlqSummary};
use cupel_table::parquet::DataFileReader;
use serde_json::Value;

use super::selection::{DlqSelector, narrow_snapshot};
use crate::context::JobContext;
use crate::dlq::DlqSnapshot;
use crate::reporting::RecordMasker;

/// Keeps the subtraction of `dlq.replay_sla_hours` from the current time within the range of a timestamp.
const MAX_SLA_HOURS: u32 = 1 << 24;

pub fn load_dlq(context: &JobContext, config: &PipelineFile) -> Result<DlqSnapshot> {
    DlqSnapshot::load(context, &context.open_table(config, &config.dlq_url()?)?)
}

pub fn summarize_dlq(context: &JobContext, config: &PipelineFile, predicate: &DlqPredicate) -> Result<DlqSummary> {
    let dlq = narrow_snapshot(context, load_dlq(context, config)?, predicate)?;
    Ok(summarize_snapshot(&dlq, config, predicate))
}

pub fn show_dlq_records(
    context: &JobContext,
    config: &PipelineFile,
    predicate: &DlqPredicate,
    limit: usize,
    reveals: bool,
) -> Result<Vec<Value>> {
    let masker = if reveals { None } else { RecordMasker::new(config)? };
    read_newest_records(context, &load_dlq(context, config)?, predicate, limit, masker)
}

pub fn summarize_snapshot(dlq: &DlqSnapshot, config: &PipelineFile, predicate: &DlqPredicate) -> DlqSummary {
    let replay_sla_hours = config.dlq.replay_sla_hours;
    let groups = merge_groups(dlq, predicate, replay_sla_hours);
    let mut summary = DlqSummary { replay_sla_hours, ..DlqSummary::default() };
    for group in &groups {
        summary.total += group.count;
        summary.past_sla += group.past_sla;
        if group.replay_status == PENDING {
            summary.pending += group.count;
        }
        *summary.by_status.entry(group.replay_status.clone()).or_default() += group.count;
        *summary.by_date.entry(group.processing_date).or_default() += group.count;
        *summary.by_category.entry(group.error_category.clone()).or_default() += group.count;
        for reason in &group.error_reasons {
            *summary.by_reason.entry(reason.clone()).or_default() += group.count;
        }
    }
    let pending_groups = dlq.list_groups(predicate).filter(|group| group.status == PENDING);
    let oldest_pending = pending_groups.filter_map(|group| DateTime::from_timestamp_micros(group.quarantined_at)).min();
    DlqSummary { oldest_pending, groups, ..summary }
}

/// Returns the counts of the dead letters that match `predicate`, sorted by date, category, reasons and status.
fn merge_groups(dlq: &DlqSnapshot, predicate: &DlqPredicate, sla_hours: u32) -> Vec<DlqGroup> {
    let sla_cutoff_micros = (Utc::now() - TimeDelta::hours(sla_hours.min(MAX_SLA_HOURS).into())).timestamp_micros();
    let mut merged_groups = BTreeMap::new();
    for group in dlq.list_groups(predicate) {
        let processing_date = NaiveDate::from_epoch_days(group.day).unwrap_or_default();
        let sort_key = (processing_date, &group.category, &group.reasons, &group.status);
        let merged = merged_groups.entry(sort_key).or_insert_with(|| DlqGroup {
            processing_date,
            error_category: group.category.clone(),
            error_reasons: group.reasons.clone(),
            replay_status: group.status.clone(),
            count: 0,
            past_sla: 0,
        });
        merged.count += group.count;
        if group.status == PENDING && group.quarantined_at <= sla_cutoff_micros {
            merged.past_sla += group.count;
        }
    }
    merged_groups.into_values().collect()
}

/// Returns up to `limit` dead letters that match `predicate`, from the newest files, as JSON objects.
pub fn read_newest_records(
    context: &JobContext,
    dlq: &DlqSnapshot,
    predicate: &DlqPredicate,
    limit: usize,
    masker: Option<RecordMasker<'_>>,
) -> Result<Vec<Value>> {
    let selector = DlqSelector::new(predicate)?;
    let reader = DataFileReader::new(&context.storage, &dlq.descriptor, dlq.descriptor.list_column_indexes());
    let mut writer = WriterBuilder::new().with_explicit_nulls(true).build::<_, JsonArray>(Vec::new());
    let mut remaining_count = limit;
    for file in dlq.list_files_with(|group| predicate.matches_group(group)).iter().rev() {
        if remaining_count == 0 {
            break;
        }
        // The reader stops at the first batch for which the closure returns true.
        reader.has_matching_batch(file, |batch| {
            let matching_rows = selector.filter_records(&batch)?;
            let row_count = matching_rows.num_rows().min(remaining_count);
            writer.write(&matching_rows.slice(0, row_count))?;
            remaining_count -= row_count;
            Ok(remaining_count == 0)
        })?;
    }
    writer.finish()?;
    let mut dlq_records: Vec<Value> = serde_json::from_slice(&writer.into_inner())?;
    if let Some(mut masker) = masker {
        for dlq_record in &mut dlq_records {
            masker.mask_dlq_record(dlq_record);
        }
    }
    Ok(dlq_records)
}
