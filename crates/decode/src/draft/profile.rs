//! Infers one column's type and format from its sampled values. An ambiguous column stays a string, which is lossless.

use std::collections::HashMap;
use std::ops::Range;

use arrow::datatypes::DECIMAL128_MAX_PRECISION;
use cupel_common::config::Column;
use cupel_common::schema::{MICROS_PER_DAY, Type};
use cupel_common::text::truncate;
use cupel_common::value_format::ValueFormat;

use crate::cast::{EXACT_DOUBLE_DIGITS, NumberStyle, to_date, to_decimal, to_float, to_timestamp};
use crate::infer::{is_plain_integer, round_trips_as_double};

/// The fraction of a column's values that its type must accept. The other records go to the DLQ.
const MIN_MATCH_RATIO: f64 = 0.99;
/// A string column with a larger fraction of numbers gets a note.
const MOSTLY_NUMERIC_RATIO: f64 = 0.5;
/// Most candidate types match no value, so a type is rejected if it matches none of this many leading values.
const PRECHECK_VALUE_COUNT: usize = 200;
const MAX_EXAMPLE_LENGTH: usize = 30;
const BOOLEAN_LITERALS: [&str; 4] = ["true", "false", "yes", "no"];

/// Each entry has the day-first and the month-first pattern for one notation.
const DATE_PATTERNS: [[&str; 2]; 8] = [
    ["%d-%m-%y", "%m-%d-%y"],
    ["%d-%b-%y", "%d-%b-%y"],
    ["%d %b %y", "%d %b %y"],
    ["%d/%m/%y", "%m/%d/%y"],
    ["%d/%m/%Y", "%m/%d/%Y"],
    ["%d-%m-%Y", "%m-%d-%Y"],
    ["%d.%m.%y", "%d.%m.%y"],
    ["%d.%m.%Y", "%d.%m.%Y"],
];
/// ISO 8601's order with a two-digit year, which competes with the patterns that have hyphens.
const YEAR_FIRST_PATTERN: &str = "%y-%m-%d";
const TIME_PATTERNS: [&str; 5] = ["", " %H:%M", " %H:%M:%S%.f", " %I:%M %p", " %I:%M:%S %p"];
/// Each epoch format, with its units per second.
const EPOCH_FORMATS: [(&str, i64); 4] =
    [("epoch_s", 1), ("epoch_ms", 1000), ("epoch_us", 1_000_000), ("epoch_ns", 1_000_000_000)];
/// From 2001 to 2100.
const PLAUSIBLE_EPOCH_SECONDS: Range<i64> = 978_307_200..4_102_444_800;
/// In a column with one of these words, `1.10` is not the number 1.1.
const VERSION_WORDS: [&str; 3] = ["version", "release", "ver"];
/// An integer column can be a timestamp only if its name ends in one of these.
const TIME_WORDS: [&str; 8] = ["at", "ts", "time", "timestamp", "date", "epoch", "created", "updated"];

pub struct ColumnProfile<'a> {
    pub column: Column,
    /// One value for each sampled record.
    pub values: Vec<Option<&'a str>>,
    /// The number of `values` that are JSON numbers rather than strings.
    pub json_number_count: usize,
    /// A comment for the pipeline file, if the user must choose the type.
    pub ambiguity_note: Option<String>,
}

impl<'a> ColumnProfile<'a> {
    pub fn name_contains_any(&self, words: &[&str]) -> bool {
        split_words(&self.column.name).iter().any(|word| words.contains(&word.as_str()))
    }

    /// Returns the column's name for use in SQL. It is quoted unless it is made of letters and has an underscore.
    pub fn to_sql_identifier(&self) -> String {
        let name = &self.column.name;
        let is_plain =
            name.contains('_') && name.chars().all(|character| character.is_ascii_alphabetic() || character == '_');
        if is_plain { name.clone() } else { cupel_common::config::Dialect::Spark.quote_identifier(name) }
    }

    /// Returns the trimmed values that are neither null nor blank.
    pub fn iter_non_empty(&self) -> impl Iterator<Item = &'a str> {
        self.values.iter().flatten().map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    fn compute_match_ratio(&self, is_match: impl Fn(&str) -> bool) -> f64 {
        if !self.iter_non_empty().take(PRECHECK_VALUE_COUNT).any(&is_match) {
            return 0.0;
        }
        self.iter_non_empty().filter(|value| is_match(value)).count() as f64 / self.iter_non_empty().count() as f64
    }

    fn nearly_all_match(&self, is_match: impl Fn(&str) -> bool) -> bool {
        self.compute_match_ratio(is_match) >= MIN_MATCH_RATIO
    }

    /// Returns whether the column is a string only because of a few values that are not JSON numbers.
    pub fn is_mostly_json_numbers(&self) -> bool {
        self.column.ty == Type::String
            && self.json_number_count as f64 >= MIN_MATCH_RATIO * self.iter_non_empty().count().max(1) as f64
    }

    /// Returns the decimal separator, if the values are numbers with exactly one of `.` and `,`.
    pub fn detect_decimal_separator(&self) -> Option<char> {
        let parses_with = |separator| {
            self.nearly_all_match(|value| to_float::<f64>(value, NumberStyle::Configured(separator)).is_ok())
        };
        match (parses_with('.'), parses_with(',')) {
            (true, false) => Some('.'),
            (false, true) => Some(','),
            _ => None,
        }
    }

    /// Sets a boolean or numeric type if the values have one. `decimal_separator` is the source's, if it is known.
    pub fn infer_scalar_type(&mut self, decimal_separator: Option<char>) {
        let is_boolean = |value: &str| BOOLEAN_LITERALS.iter().any(|literal| literal.eq_ignore_ascii_case(value));
        if self.compute_match_ratio(is_boolean) == 1.0 {
            self.column.ty = Type::Boolean;
            return;
        }
        if self.iter_non_empty().any(is_numeric_code) {
            self.column.ty = Type::String;
            return;
        }
        let style = NumberStyle::Configured(decimal_separator.unwrap_or('.'));
        let is_number = |value: &str| to_float::<f64>(value, style).is_ok();
        let number_ratio = self.compute_match_ratio(is_number);
        if number_ratio >= MIN_MATCH_RATIO {
            let numbers = Vec::from_iter(self.iter_non_empty().filter(|value| is_number(value)));
            self.infer_numeric_type(&numbers, decimal_separator);
        } else if number_ratio > MOSTLY_NUMERIC_RATIO {
            let example = self.iter_non_empty().find(|value| !is_number(value));
            self.ambiguity_note =
                example.map(|example| format!("mostly numbers, but not {}", truncate(example, MAX_EXAMPLE_LENGTH)));
        }
    }

    fn infer_numeric_type(&mut self, numbers: &[&str], decimal_separator: Option<char>) {
        if numbers.iter().all(|number| is_plain_integer(number)) {
            self.column.ty = Type::BigInt;
            return;
        }
        let Some(separator) = decimal_separator else {
            self.ambiguity_note = Some("if these are numbers, set the type and source.decimal_separator".to_owned());
            return;
        };
        if let Some(note) = self.describe_lossy_numbers(numbers, separator) {
            self.ambiguity_note = Some(note);
            return;
        }
        if !numbers.iter().any(|number| exceeds_double_precision(number)) {
            self.column.ty = Type::Double;
            return;
        }
        let precision = DECIMAL128_MAX_PRECISION;
        let fractions = numbers.iter().filter_map(|number| number.rsplit_once(separator));
        let scale = fractions.map(|(_, fraction)| fraction.len()).max().unwrap_or(0).min(precision.into()) as u8;
        let style = NumberStyle::Configured(separator);
        if numbers.iter().all(|number| to_decimal(number, style, precision, scale).is_ok()) {
            self.column.ty = Type::Decimal { precision, scale };
        }
    }

    /// Returns a note if a numeric type with the decimal `separator` might alter or merge some of `numbers`.
    fn describe_lossy_numbers(&self, numbers: &[&str], separator: char) -> Option<String> {
        let has_only_point = |number: &str| number.matches('.').count() == 1 && !number.contains(',');
        if separator == ','
            && let Some(example) = numbers.iter().find(|number| has_only_point(number))
            && numbers.iter().all(|number| has_only_point(number) || !number.contains('.'))
        {
            return Some(format!("{example} is among decimal commas; if its point groups thousands, set type: double"));
        }
        let mut spellings = HashMap::new();
        for &number in numbers.iter().filter(|number| number.contains(separator)) {
            let first_spelling = *spellings.entry(number.trim_end_matches('0')).or_insert(number);
            if first_spelling != number || (number.ends_with('0') && self.name_contains_any(&VERSION_WORDS)) {
                let example = if first_spelling.len() > number.len() { first_spelling } else { number };
                return Some(format!("a number would lose the last zero of {example}; if it may, set type: double"));
            }
        }
        None
    }

    /// Returns the date or timestamp type of the values, with the `format` that they require.
    pub fn infer_temporal_type(&mut self) -> Option<(Type, Option<String>)> {
        if self.nearly_all_match(is_plain_integer) {
            return Some((Type::Timestamp, Some(self.detect_epoch_format()?.to_owned())));
        }
        let has_time = self.iter_non_empty().any(|value| value.contains(':'));
        let ty = if has_time { Type::Timestamp } else { Type::Date };
        let standard_ratio = self.compute_format_ratio(&ty, None);
        if standard_ratio == 1.0 {
            return Some((ty, None));
        }
        let find_year_first_format = |time_pattern: &&str| {
            let format = format!("{YEAR_FIRST_PATTERN}{time_pattern}");
            (standard_ratio == 0.0 && self.compute_format_ratio(&ty, Some(&format)) >= MIN_MATCH_RATIO)
                .then_some(format)
        };
        if let Some(format) = TIME_PATTERNS.iter().find_map(find_year_first_format) {
            self.ambiguity_note =
                Some(format!("year, day or month first? Set type: {ty} and a format such as \"{format}\""));
            return None;
        }
        for date_patterns in DATE_PATTERNS {
            for time_pattern in TIME_PATTERNS {
                let [day_first, month_first] =
                    date_patterns.map(|date_pattern| format!("{date_pattern}{time_pattern}"));
                let day_first_ratio = self.compute_format_ratio(&ty, Some(&day_first));
                let month_first_ratio = self.compute_format_ratio(&ty, Some(&month_first));
                if day_first_ratio.max(month_first_ratio) < MIN_MATCH_RATIO.max(standard_ratio) {
                    continue;
                }
                if day_first_ratio == month_first_ratio && day_first != month_first {
                    self.ambiguity_note = Some(format!(
                        "day or month first? Set type: {ty} and format: \"{day_first}\" or \"{month_first}\""
                    ));
                    return None;
                }
                if day_first.contains("%y") {
                    self.ambiguity_note = Some("two-digit years are read as 1970 to 2069".to_owned());
                }
                return Some((ty, Some(if day_first_ratio >= month_first_ratio { day_first } else { month_first })));
            }
        }
        (standard_ratio >= MIN_MATCH_RATIO).then_some((ty, None))
    }

    fn detect_epoch_format(&self) -> Option<&'static str> {
        if !TIME_WORDS.contains(&split_words(&self.column.name).last()?.as_str()) {
            return None;
        }
        let (format, _) = EPOCH_FORMATS.into_iter().find(|(_, units_per_second)| {
            let is_plausible = |units: i64| PLAUSIBLE_EPOCH_SECONDS.contains(&(units / units_per_second));
            self.nearly_all_match(|value| value.parse().is_ok_and(is_plausible))
        })?;
        Some(format)
    }

    /// Returns the fraction of the values that cast to the date or timestamp type `ty` with `format`.
    fn compute_format_ratio(&self, ty: &Type, format: Option<&str>) -> f64 {
        let format = parse_format_or_default(format, ty);
        self.compute_match_ratio(|value| match ty {
            Type::Date => to_date(value, &format).is_ok(),
            _ => to_timestamp(value, &format, None).is_ok(),
        })
    }

    /// Returns the days from the 1st to the 99th percentile of a date or timestamp column, which excludes outliers.
    pub fn compute_day_span(&self) -> Option<i64> {
        let format = parse_format_or_default(self.column.format.as_deref(), &self.column.ty);
        let parse_day = |value| Some(to_timestamp(value, &format, None).ok()?.div_euclid(MICROS_PER_DAY));
        let mut days: Vec<i64> = self.iter_non_empty().filter_map(parse_day).collect();
        days.sort_unstable();
        Some(days.get(days.len() * 99 / 100)? - days[days.len() / 100])
    }
}

/// Returns the words of `name` in lower case. Both `orderID` and `Order Id` give `order` and `id`.
pub fn split_words(name: &str) -> Vec<String> {
    let mut separated = String::new();
    let mut previous = ' ';
    for character in name.chars() {
        if character.is_uppercase() && previous.is_lowercase() {
            separated.push(' ');
        }
        separated.extend(character.to_lowercase());
        previous = character;
    }
    let words = separated.split(|character: char| !character.is_alphanumeric());
    words.filter(|word| !word.is_empty()).map(str::to_owned).collect()
}

/// Returns whether a numeric type would alter `text`, as it would a postal code, a phone number or a very long id.
fn is_numeric_code(text: &str) -> bool {
    let has_zero_or_plus_prefix = matches!(text.as_bytes(), [b'0' | b'+', b'0'..=b'9', ..]);
    has_zero_or_plus_prefix || (text.bytes().all(|byte| byte.is_ascii_digit()) && !is_plain_integer(text))
}

fn exceeds_double_precision(number: &str) -> bool {
    let digit_count = number.bytes().filter(u8::is_ascii_digit).count();
    digit_count > EXACT_DOUBLE_DIGITS && !round_trips_as_double(&number.replace(',', "."), false)
}

fn parse_format_or_default(format: Option<&str>, ty: &Type) -> ValueFormat {
    format.and_then(|format| ValueFormat::parse(format, ty).ok()).unwrap_or_default()
}
