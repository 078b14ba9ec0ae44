//! Alerts about the input as a whole: its age, its volume, and columns that turn null.

use std::collections::BTreeMap;

use chrono::{DateTime, NaiveDate, Utc};
use cupel_common::config::AlertsConfig;
use cupel_common::summary::{DataAlert, DataAlertKind, compute_ratio};
use cupel_common::text::{format_count, pluralize};
use cupel_engine::stages::scan::ScanOutput;

use crate::state::PipelineCheckpoint;

/// The volume of a date is compared with the median of this many earlier dates.
const VOLUME_DATE_COUNT: usize = 7;
/// The fraction of nulls among fewer valid records is noise.
const MIN_NULL_RATE_RECORDS: u64 = 100;
/// Each run reduces the weight of the earlier ones in a column's baseline by one part in this many.
const NULL_DECAY_DIVISOR: u64 = 4;

/// Returns an alert if the last input was committed more than `max_staleness` before `now`.
pub fn check_staleness(alerts: &AlertsConfig, previous: &PipelineCheckpoint, now: DateTime<Utc>) -> Option<DataAlert> {
    let max_staleness = alerts.max_staleness?;
    let last_input_time =
        DateTime::from_timestamp_micros(previous.last_batch_time).filter(|_| previous.last_batch_time > 0)?;
    ((now - last_input_time).to_std().ok()? > max_staleness.0).then(|| DataAlert {
        kind: DataAlertKind::Staleness,
        column: None,
        message: format!(
            "no new input since {}, which is longer than alerts.max_staleness ({})",
            last_input_time.format("%Y-%m-%d %H:%M:%S UTC"),
            String::from(max_staleness)
        ),
    })
}

/// Returns an alert if `date`, with `new_count` more records, has less than `volume_ratio` of the usual count.
pub fn check_volume(
    alerts: &AlertsConfig,
    previous: &PipelineCheckpoint,
    date: NaiveDate,
    new_count: u64,
) -> Option<DataAlert> {
    let volume_ratio = alerts.volume_ratio?;
    let earlier_counts = previous.row_counts_by_date.range(..date).rev().map(|(_, (read_count, _))| *read_count);
    let mut earlier_counts = Vec::from_iter(earlier_counts.filter(|&count| count > 0).take(VOLUME_DATE_COUNT));
    earlier_counts.sort_unstable();
    let median_count = *earlier_counts.get(earlier_counts.len().saturating_sub(1) / 2)?;
    let record_count = new_count + previous.row_counts_by_date.get(&date).map_or(0, |(read_count, _)| *read_count);
    (compute_ratio(record_count, median_count) < volume_ratio).then(|| DataAlert {
        kind: DataAlertKind::Volume,
        column: None,
        message: format!(
            "{date} has {}, which is below alerts.volume_ratio ({volume_ratio}) of the usual {}",
            pluralize(record_count, "record"),
            format_count(median_count)
        ),
    })
}

/// Returns an alert for each column whose fraction of nulls in `scan` is `null_rate_jump` above its baseline.
pub fn check_null_rates(alerts: &AlertsConfig, previous: &PipelineCheckpoint, scan: &ScanOutput) -> Vec<DataAlert> {
    let valid_count = scan.count_valid_records();
    let Some(min_jump) = alerts.null_rate_jump.filter(|_| valid_count >= MIN_NULL_RATE_RECORDS) else {
        return Vec::new();
    };
    let check_column = |(name, &null_count): (&String, &u64)| {
        let &(baseline_null_count, baseline_count) = previous.null_counts.get(name)?;
        let baseline_rate = compute_ratio(baseline_null_count, baseline_count);
        let rate = compute_ratio(null_count, valid_count);
        (rate > baseline_rate && rate - baseline_rate + f64::EPSILON >= min_jump).then(|| DataAlert {
            kind: DataAlertKind::NullRate,
            column: Some(name.clone()),
            message: format!(
                "{name} is NULL in {:.1}% of the records, against {:.1}% in recent runs",
                rate * 100.0,
                baseline_rate * 100.0
            ),
        })
    };
    scan.null_counts.iter().filter_map(check_column).collect()
}

/// Adds the nulls of `scan` to the baselines in `checkpoint`, and drops those of columns that no longer exist.
pub fn update_null_baselines(checkpoint: &mut PipelineCheckpoint, scan: &ScanOutput) {
    let valid_count = scan.count_valid_records();
    if valid_count == 0 {
        return;
    }
    let decay = |count: u64| count - count / NULL_DECAY_DIVISOR;
    let update_column = |(name, null_count): (&String, &u64)| {
        let (old_null_count, old_count) = checkpoint.null_counts.get(name).copied().unwrap_or_default();
        (name.clone(), (decay(old_null_count) + null_count, decay(old_count) + valid_count))
    };
    checkpoint.null_counts = BTreeMap::from_iter(scan.null_counts.iter().map(update_column));
}
