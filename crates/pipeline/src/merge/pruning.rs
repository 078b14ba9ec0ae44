//! Prunes the data files that cannot hold a key of the batch, or that are outside `dedup.lookback`.
//!
//! Partition values outside the key prune nothing, since a duplicate may have a different date than its original.

use chrono::NaiveDate;
use cupel_common::Result;
use cupel_common::config::PipelineFile;
use cupel_common::schema::{MICROS_PER_DAY, Type};
use cupel_engine::stages::scan::BatchStatistics;
use cupel_table::{DataFile, StatValue, TableDescriptor};

use super::plan::PipelinePlan;

struct LookbackWindow {
    column_index: usize,
    /// In days since 1970.
    first_day: i64,
}

/// Returns a predicate that accepts the files which `batch` has to be deduplicated against.
pub fn build_pruning_predicate<'a>(
    config: &PipelineFile,
    plan: &'a PipelinePlan,
    batch: &'a BatchStatistics,
    processing_date: NaiveDate,
) -> Result<impl Fn(&DataFile) -> bool + use<'a>> {
    let descriptor = &plan.descriptor;
    let window = match config.dedup.get_effective_lookback() {
        Some(lookback) => Some(LookbackWindow {
            column_index: descriptor.find_column(&lookback.column)?,
            first_day: i64::from(processing_date.to_epoch_days()) - i64::from(lookback.days),
        }),
        None => None,
    };
    Ok(move |file: &DataFile| {
        window.as_ref().is_none_or(|window| window.includes_file(file, descriptor, batch))
            && may_contain_batch_key(file, plan, batch)
    })
}

fn may_contain_batch_key(file: &DataFile, plan: &PipelinePlan, batch: &BatchStatistics) -> bool {
    plan.key.indexes.iter().zip(&batch.keys).all(|(&column_index, batch_values)| {
        let file_range = file.get_column_statistics(&plan.descriptor, column_index).range;
        file_range.is_none_or(|range| batch_values.overlaps(&range))
    })
}

impl LookbackWindow {
    /// Whether `file` may have a row from `first_day` on, from a day that occurs in `batch`, or without a date.
    fn includes_file(&self, file: &DataFile, descriptor: &TableDescriptor, batch: &BatchStatistics) -> bool {
        let statistics = file.get_column_statistics(descriptor, self.column_index);
        if statistics.may_have_nulls() {
            return true;
        }
        let Some((StatValue::Number(min), StatValue::Number(max))) = statistics.range else { return true };
        let units_per_day = if descriptor.fields[self.column_index].ty == Type::Date { 1 } else { MICROS_PER_DAY };
        let min_day = min.div_euclid(units_per_day);
        let max_day = max.div_euclid(units_per_day);
        max_day >= self.first_day || batch.days.range(min_day..).next().is_some_and(|&day| day <= max_day)
    }
}
