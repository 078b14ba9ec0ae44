//! Applies `--id`, `--run-id` and `--where`. The DLQ's counts do not cover these, so its files have to be read.

use std::collections::BTreeSet;

use arrow::array::RecordBatch;
use arrow::compute::filter_record_batch;
use cupel_common::dlq::{DlqPredicate, DlqStatsCollector, get_string_column};
use cupel_common::text::format_count;
use cupel_common::{Error, Result};
use cupel_engine::validation::DlqCondition;
use cupel_storage::try_par_map;
use cupel_table::parquet::DataFileReader;

use crate::context::JobContext;
use crate::dlq::DlqSnapshot;

/// The ids that `--where` selects for a change are stored with its transaction, and sent to each task.
const MAX_SELECTED_IDS: usize = 100_000;

/// A predicate with its compiled condition.
pub struct DlqSelector<'a> {
    predicate: &'a DlqPredicate,
    condition: Option<DlqCondition>,
}

impl<'a> DlqSelector<'a> {
    pub fn new(predicate: &'a DlqPredicate) -> Result<Self> {
        Ok(Self {
            predicate,
            condition: predicate
                .condition
                .as_deref()
                .map(|sql| DlqCondition::compile(sql, predicate.dialect))
                .transpose()?,
        })
    }

    /// Returns the selected rows of `dlq_records`, which has all the DLQ's columns if there is a condition.
    pub fn filter_records(&self, dlq_records: &RecordBatch) -> Result<RecordBatch> {
        let matching = filter_record_batch(dlq_records, &self.predicate.evaluate(dlq_records))?;
        match &self.condition {
            Some(condition) => Ok(filter_record_batch(&matching, &condition.evaluate(&matching)?)?),
            None => Ok(matching),
        }
    }

    fn create_reader<'b>(&self, context: &'b JobContext, dlq: &'b DlqSnapshot) -> Result<DataFileReader<'b>> {
        let columns = match self.condition {
            Some(_) => dlq.descriptor.list_column_indexes(),
            None => dlq.descriptor.find_columns(DlqPredicate::COLUMNS)?,
        };
        Ok(DataFileReader::new(&context.storage, &dlq.descriptor, columns))
    }
}

/// Returns `dlq` with counts that are exact for `predicate`.
pub fn narrow_snapshot(context: &JobContext, dlq: DlqSnapshot, predicate: &DlqPredicate) -> Result<DlqSnapshot> {
    if !predicate.selects_within_groups() {
        return Ok(dlq);
    }
    let selector = DlqSelector::new(predicate)?;
    let reader = selector.create_reader(context, &dlq)?;
    let files = try_par_map(&dlq.list_files_with(|group| predicate.matches_group(group)), |file| {
        let mut collector = DlqStatsCollector::default();
        reader.read_live_rows(file, &[], |dlq_records| {
            collector.add(&selector.filter_records(&dlq_records)?);
            Ok(())
        })?;
        Ok((file.clone(), collector.into_groups()))
    })?;
    Ok(DlqSnapshot { descriptor: dlq.descriptor.clone(), files })
}

/// Returns `predicate` with the ids that its condition selects now in place of that condition. An edit has to select
/// the same records whenever and wherever it is applied.
pub fn resolve_condition(context: &JobContext, dlq: &DlqSnapshot, predicate: &DlqPredicate) -> Result<DlqPredicate> {
    if predicate.condition.is_none() {
        return Ok(predicate.clone());
    }
    let selector = DlqSelector::new(predicate)?;
    let reader = selector.create_reader(context, dlq)?;
    let mut ids = BTreeSet::new();
    for file in dlq.list_files_with(|group| predicate.matches_group(group)) {
        reader.read_live_rows(&file, &[], |dlq_records| {
            let selected = selector.filter_records(&dlq_records)?;
            ids.extend(get_string_column(&selected, "dlq_id").iter().flatten().map(str::to_owned));
            if ids.len() > MAX_SELECTED_IDS {
                return Err(Error::invalid(format!(
                    "--where can select at most {} dead letters to change; narrow it, or use the other filters",
                    format_count(MAX_SELECTED_IDS as u64)
                )));
            }
            Ok(())
        })?;
    }
    Ok(DlqPredicate { ids: Some(ids), condition: None, ..predicate.clone() })
}
