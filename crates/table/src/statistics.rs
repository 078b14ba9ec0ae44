//! The row counts and value ranges by which data files are pruned.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, StringArray};
use arrow::compute::{CastOptions, cast, cast_with_options, max, max_string, min, min_string};
use arrow::datatypes::{DataType, Int64Type};
use cupel_common::schema::{Field, FieldNaming, Type};
use serde::{Deserialize, Serialize};

/// A value of a type that pruning supports. Dates are days since 1970, and timestamps are microseconds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum StatValue {
    Number(i64),
    Text(String),
}

impl StatValue {
    pub fn parse(text: &str, ty: &Type) -> Option<Self> {
        let parse_as = |data_type: DataType| {
            let options = CastOptions { safe: false, ..CastOptions::default() };
            let value = cast_with_options(&StringArray::from(vec![text]), &data_type, &options).ok()?;
            Some(Self::Number(Self::cast_to_numbers(&value)?.value(0)))
        };
        match ty {
            Type::String => Some(Self::Text(text.to_owned())),
            Type::TinyInt | Type::SmallInt | Type::Int | Type::BigInt => text.parse().ok().map(Self::Number),
            Type::Date | Type::Timestamp | Type::TimestampNtz => parse_as(ty.to_arrow(FieldNaming::Logical)),
            _ => None,
        }
    }

    pub fn as_number(&self) -> Option<i64> {
        match self {
            Self::Number(number) => Some(*number),
            Self::Text(_) => None,
        }
    }

    pub fn as_text(&self) -> Option<&str> {
        match self {
            Self::Number(_) => None,
            Self::Text(text) => Some(text),
        }
    }

    /// Returns the minimum and maximum of `array`, unless it has only nulls or an unsupported type.
    pub fn compute_range(array: &ArrayRef) -> Option<(Self, Self)> {
        if let Some(strings) = array.as_string_opt::<i32>() {
            return Some((Self::Text(min_string(strings)?.to_owned()), Self::Text(max_string(strings)?.to_owned())));
        }
        let numbers = Self::cast_to_numbers(array)?;
        Some((Self::Number(min(&numbers)?), Self::Number(max(&numbers)?)))
    }

    /// Returns `None` unless `array` has an integer or temporal type.
    pub fn cast_to_numbers(array: &ArrayRef) -> Option<Int64Array> {
        if !array.data_type().is_integer() && !array.data_type().is_temporal() {
            return None;
        }
        Some(cast(array, &DataType::Int64).ok()?.as_primitive::<Int64Type>().clone())
    }
}

/// What is known about one column of one file. `None` means unknown.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ColumnStatistics {
    /// A lower and an upper bound, both inclusive.
    pub range: Option<(StatValue, StatValue)>,
    pub null_count: Option<u64>,
}

impl ColumnStatistics {
    pub fn may_have_nulls(&self) -> bool {
        self.null_count != Some(0)
    }
}

/// The statistics of a committed file. They are parsed on demand, since a job needs few columns of many files.
pub trait StoredStatistics: std::fmt::Debug + Send + Sync {
    fn parse_column(&self, field: &Field) -> ColumnStatistics;

    /// Returns the text of a Delta table's statistics.
    fn as_json(&self) -> Option<&str> {
        None
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FileStatistics {
    pub row_count: Option<u64>,
    /// By physical column name, for a file that is not committed yet.
    pub columns: BTreeMap<String, ColumnStatistics>,
    #[serde(skip)]
    pub stored: Option<Arc<dyn StoredStatistics>>,
}

impl FileStatistics {
    pub fn get_column(&self, field: &Field) -> ColumnStatistics {
        match &self.stored {
            Some(stored) => stored.parse_column(field),
            None => self.columns.get(field.physical_name()).cloned().unwrap_or_default(),
        }
    }
}
