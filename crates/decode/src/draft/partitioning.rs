//! Selects or derives the date column that partitions silver.

use cupel_common::config::Column;
use cupel_common::schema::Type;
use cupel_common::text::normalize_name;

use super::profile::ColumnProfile;

/// A column whose values span more days would create too many partitions.
const MAX_PARTITION_DAYS: i64 = 1000;
const DERIVED_COLUMN_NAMES: [&str; 2] = ["event_date", "partition_date"];

/// Derives an existing table's partition column at `index` from the first timestamp column, if it is a date that no
/// sampled record has.
pub fn derive_partition_date(profiles: &mut [ColumnProfile<'_>], index: usize) {
    if profiles[index].column.ty == Type::Date && profiles[index].iter_non_empty().next().is_none() {
        let timestamp = profiles.iter().find(|profile| profile.column.ty == Type::Timestamp);
        profiles[index].column.expr = timestamp.map(build_date_expression);
    }
}

/// Returns the name of a column with the date of the column at `time_index`. For a timestamp, appends a derived column.
pub fn select_partition_column(profiles: &mut Vec<ColumnProfile<'_>>, time_index: usize) -> Option<String> {
    let time = &profiles[time_index];
    if time.compute_day_span()? > MAX_PARTITION_DAYS || profiles.len() == 1 {
        return None;
    }
    if time.column.ty == Type::Date {
        return Some(time.column.name.clone());
    }
    let is_unused = |name: &&str| profiles.iter().all(|profile| normalize_name(&profile.column.name) != *name);
    let name = DERIVED_COLUMN_NAMES.into_iter().find(is_unused)?;
    let column = Column { expr: Some(build_date_expression(time)), ..Column::new(name, Type::Date) };
    profiles.push(ColumnProfile { column, values: Vec::new(), json_number_count: 0, ambiguity_note: None });
    Some(name.to_owned())
}

fn build_date_expression(timestamp: &ColumnProfile<'_>) -> String {
    format!("CAST({} AS DATE)", timestamp.to_sql_identifier())
}
