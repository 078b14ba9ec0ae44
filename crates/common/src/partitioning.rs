//! The entries of `partition_by`: a column, or one of Iceberg's transforms of a column.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::schema::Type;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Transform {
    Identity,
    Year,
    Month,
    Day,
    Hour,
    /// Holds the number of buckets, which is positive.
    Bucket(i32),
    /// Holds the width, which is positive.
    Truncate(i32),
}

impl Transform {
    /// Parses the name that the transform has in Iceberg's metadata, such as `bucket[16]`.
    pub fn parse(text: &str) -> Option<Self> {
        match text.strip_suffix(']').and_then(|text| text.split_once('[')) {
            Some((name, parameter)) => Self::with_parameter(name, parameter),
            None if text == "identity" => Some(Self::Identity),
            None => Self::from_time_unit(text),
        }
    }

    fn with_parameter(name: &str, parameter: &str) -> Option<Self> {
        let parameter = parameter.trim().parse().ok().filter(|&parameter: &i32| parameter > 0)?;
        match name {
            "bucket" => Some(Self::Bucket(parameter)),
            "truncate" => Some(Self::Truncate(parameter)),
            _ => None,
        }
    }

    fn from_time_unit(name: &str) -> Option<Self> {
        match name.strip_suffix('s').unwrap_or(name) {
            "year" => Some(Self::Year),
            "month" => Some(Self::Month),
            "day" => Some(Self::Day),
            "hour" => Some(Self::Hour),
            _ => None,
        }
    }

    pub fn is_temporal(self) -> bool {
        matches!(self, Self::Year | Self::Month | Self::Day | Self::Hour)
    }

    /// Whether the transform is defined for values of type `ty`.
    pub fn accepts_type(self, ty: &Type) -> bool {
        let is_truncatable = matches!(
            ty,
            Type::TinyInt
                | Type::SmallInt
                | Type::Int
                | Type::BigInt
                | Type::Decimal { .. }
                | Type::String
                | Type::Binary
        );
        match self {
            Self::Identity => !ty.is_nested(),
            Self::Year | Self::Month | Self::Day => ty.is_temporal(),
            Self::Hour => ty.is_timestamp(),
            Self::Bucket(_) => is_truncatable || ty.is_temporal(),
            Self::Truncate(_) => is_truncatable,
        }
    }

    /// Returns the canonical entry of `partition_by` that applies the transform to `column`.
    pub fn format_expression(self, column: &str) -> String {
        match self {
            Self::Identity => column.to_owned(),
            Self::Bucket(count) => format!("bucket({count}, {column})"),
            Self::Truncate(width) => format!("truncate({width}, {column})"),
            time_unit => format!("{time_unit}s({column})"),
        }
    }
}

/// Writes the name that the transform has in Iceberg's metadata.
impl fmt::Display for Transform {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Identity => formatter.write_str("identity"),
            Self::Year => formatter.write_str("year"),
            Self::Month => formatter.write_str("month"),
            Self::Day => formatter.write_str("day"),
            Self::Hour => formatter.write_str("hour"),
            Self::Bucket(count) => write!(formatter, "bucket[{count}]"),
            Self::Truncate(width) => write!(formatter, "truncate[{width}]"),
        }
    }
}

/// Returns the transform and the column name of `expression`. Parentheses are part of a name that `is_column` accepts.
pub fn parse_partition_expression(
    expression: &str,
    is_column: impl Fn(&str) -> bool,
) -> Result<(Transform, &str), String> {
    let call = expression.trim().strip_suffix(')').and_then(|text| text.split_once('('));
    let Some((name, arguments)) = call.filter(|_| !is_column(expression)) else {
        return Ok((Transform::Identity, expression));
    };
    let name = name.trim().to_lowercase();
    let with_parameter = || {
        let (parameter, column) = arguments.split_once(',')?;
        Some((Transform::with_parameter(&name, parameter)?, column.trim()))
    };
    Transform::from_time_unit(&name).map(|transform| (transform, arguments.trim())).or_else(with_parameter).ok_or_else(
        || {
            format!(
                "`{expression}` is not a partition transform; expected years(c), months(c), days(c), hours(c), \
             bucket(N, c) or truncate(N, c), where N is positive"
            )
        },
    )
}

/// Returns the canonical form of each of `expressions`, with the column's own spelling. `find_column` returns that
/// spelling and the column's type, or an error message. An error has the index of the invalid expression.
pub fn resolve_partition_expressions<'a>(
    expressions: &[String],
    find_column: impl Fn(&str) -> Result<(&'a str, &'a Type), String>,
) -> Result<Vec<String>, (usize, String)> {
    let mut resolved: Vec<(Transform, &str)> = Vec::new();
    let mut resolve_expression = |expression: &str| {
        let (transform, name) = parse_partition_expression(expression, |name| find_column(name).is_ok())?;
        let (name, ty) = find_column(name)?;
        if ty.is_nested() {
            return Err(format!("`{name}` is {ty}, and a nested type can't be used here"));
        }
        if transform == Transform::Identity && *ty == Type::Binary {
            return Err(format!("`{name}` is binary, so it can't be a partition column"));
        }
        if !transform.accepts_type(ty) {
            return Err(format!("`{expression}` is not defined for `{name}`, which is {ty}"));
        }
        match resolved.iter().find(|(other, other_name)| *other_name == name && are_redundant(*other, transform)) {
            Some((other, _)) if *other == transform => Err(format!("`{expression}` is listed twice")),
            Some((other, _)) => Err(format!("`{expression}` is redundant with `{}`", other.format_expression(name))),
            None => {
                resolved.push((transform, name));
                Ok(transform.format_expression(name))
            }
        }
    };
    let indexed_expressions = expressions.iter().enumerate();
    indexed_expressions.map(|(index, text)| resolve_expression(text).map_err(|message| (index, message))).collect()
}

/// Iceberg's Java library rejects a partition spec with two time units of one column.
fn are_redundant(left: Transform, right: Transform) -> bool {
    left == right || (left.is_temporal() && right.is_temporal())
}
