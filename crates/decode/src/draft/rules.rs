//! Suggests validation rules that nearly all sampled records satisfy.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use cupel_common::schema::Type;

use super::profile::{ColumnProfile, split_words};

const MAX_RULES: usize = 5;
const AMOUNT_WORDS: [&str; 7] = ["amount", "price", "quantity", "qty", "total", "cost", "duration"];
const MAX_NEGATIVE_PERCENT: usize = 1;
const ENUM_WORDS: [&str; 6] = ["type", "status", "kind", "method", "state", "level"];
const ENUM_CARDINALITY: RangeInclusive<usize> = 2..=8;
/// With fewer rows per distinct value, the sample is likely to lack some valid values.
const MIN_ROWS_PER_ENUM_VALUE: usize = 10;
const MAX_ENUM_VALUE_BYTES: usize = 24;

/// Returns the SQL check for each rule name.
pub fn suggest_rules(profiles: &[ColumnProfile<'_>]) -> BTreeMap<String, String> {
    profiles.iter().filter_map(suggest_rule).take(MAX_RULES).collect()
}

fn suggest_rule(profile: &ColumnProfile<'_>) -> Option<(String, String)> {
    let (name_prefix, check) = match profile.column.ty {
        Type::Int | Type::BigInt | Type::Float | Type::Double | Type::Decimal { .. } => {
            ("NEGATIVE", suggest_non_negative_check(profile)?)
        }
        Type::String => ("UNKNOWN", suggest_enum_check(profile)?),
        _ => return None,
    };
    let name_suffix = split_words(&profile.column.name).join("_").to_uppercase();
    Some((format!("{name_prefix}_{name_suffix}"), check))
}

fn suggest_non_negative_check(profile: &ColumnProfile<'_>) -> Option<String> {
    let negative_count = profile.iter_non_empty().filter(|value| value.starts_with('-')).count();
    let is_rarely_negative = negative_count * 100 <= MAX_NEGATIVE_PERCENT * profile.iter_non_empty().count();
    (profile.name_contains_any(&AMOUNT_WORDS) && is_rarely_negative)
        .then(|| format!("{} >= 0", profile.to_sql_identifier()))
}

fn suggest_enum_check(profile: &ColumnProfile<'_>) -> Option<String> {
    if !profile.name_contains_any(&ENUM_WORDS) {
        return None;
    }
    let values: BTreeSet<&str> = profile.iter_non_empty().collect();
    let is_enum_value = |value: &&str| {
        value.len() <= MAX_ENUM_VALUE_BYTES
            && value.chars().all(|character| character.is_alphanumeric() || "_- ".contains(character))
    };
    let has_enough_rows = profile.iter_non_empty().count() >= MIN_ROWS_PER_ENUM_VALUE * values.len();
    if !ENUM_CARDINALITY.contains(&values.len()) || !has_enough_rows || !values.iter().all(is_enum_value) {
        return None;
    }
    let literals = Vec::from_iter(values.iter().map(|value| format!("'{value}'")));
    Some(format!("{} IN ({})", profile.to_sql_identifier(), literals.join(", ")))
}
