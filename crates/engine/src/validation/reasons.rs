//! The reasons for which one pipeline can quarantine a record.

use std::borrow::Cow;
use std::ops::{Deref, Range};

use cupel_common::config::{Column, Rule};
use cupel_common::dlq::{FILE_ERROR, FILE_UNREADABLE, PARSE_ERROR_ENCODING, PARSE_ERROR_TOO_LARGE};
use cupel_decode::decoder::DecodeErrorKind;

const PARSE_ERRORS: [&str; 6] = [
    "PARSE_ERROR_MALFORMED_JSON",
    "PARSE_ERROR_MALFORMED_CSV",
    PARSE_ERROR_ENCODING,
    PARSE_ERROR_TOO_LARGE,
    "PARSE_ERROR_MALFORMED_AVRO",
    "PARSE_ERROR_MALFORMED_PROTOBUF",
];

/// The name prefix and category of each group of reasons that has one reason for each column.
const COLUMN_GROUPS: [(&str, &str); 3] =
    [("NULL", "null_primary_key"), ("NULL", "missing_required"), ("CAST", "type_error")];
const NULL_KEY_GROUP: usize = 0;
const NULL_REQUIRED_GROUP: usize = 1;
const CAST_GROUP: usize = 2;

pub struct Reason {
    pub name: String,
    pub category: String,
}

impl Reason {
    fn new(name: &str, category: &str) -> Self {
        Self { name: name.to_owned(), category: category.to_owned() }
    }
}

/// One validation failure of one row.
#[derive(Debug)]
pub struct Violation {
    pub row: usize,
    /// An index into [`Reasons`].
    pub reason_index: usize,
    pub detail: Cow<'static, str>,
}

/// All reasons in order of precedence: parse errors, null keys, null required values, failed casts, schema drift,
/// rules, and unreadable input. A record has the category of its first reason.
pub struct Reasons {
    reasons: Vec<Reason>,
    column_count: usize,
}

impl Reasons {
    pub fn new(columns: &[Column], rules: &[Rule]) -> Self {
        let mut reasons = Vec::from(PARSE_ERRORS.map(|name| Reason::new(name, "parse_error")));
        for (prefix, category) in COLUMN_GROUPS {
            for column in columns {
                let suffix = column.name.to_uppercase().replace(' ', "_");
                reasons.push(Reason::new(&format!("{prefix}_{suffix}"), category));
            }
        }
        reasons.push(Reason::new("SCHEMA_DRIFT", "schema_drift"));
        for rule in rules {
            reasons.push(Reason::new(&rule.name, rule.category.as_deref().unwrap_or("business_violation")));
        }
        reasons.push(Reason::new(FILE_UNREADABLE, FILE_ERROR));
        Self { reasons, column_count: columns.len() }
    }

    fn get_group_start(&self, group: usize) -> usize {
        PARSE_ERRORS.len() + group * self.column_count
    }

    pub fn get_decode_error_index(&self, kind: DecodeErrorKind) -> usize {
        match kind {
            DecodeErrorKind::MalformedJson => 0,
            DecodeErrorKind::MalformedCsv => 1,
            DecodeErrorKind::Encoding => 2,
            DecodeErrorKind::TooLarge => 3,
            DecodeErrorKind::MalformedAvro => 4,
            DecodeErrorKind::MalformedProtobuf => 5,
            DecodeErrorKind::Cast(column) => self.get_group_start(CAST_GROUP) + column,
        }
    }

    pub fn list_parse_error_indexes(&self) -> Range<usize> {
        0..PARSE_ERRORS.len()
    }

    pub fn get_null_index(&self, column: usize, is_key: bool) -> usize {
        self.get_group_start(if is_key { NULL_KEY_GROUP } else { NULL_REQUIRED_GROUP }) + column
    }

    pub fn get_schema_drift_index(&self) -> usize {
        self.get_group_start(COLUMN_GROUPS.len())
    }

    pub fn get_rule_index(&self, rule: usize) -> usize {
        self.get_schema_drift_index() + 1 + rule
    }

    pub fn get_unreadable_split_index(&self) -> usize {
        self.reasons.len() - 1
    }
}

impl Deref for Reasons {
    type Target = [Reason];

    fn deref(&self) -> &[Reason] {
        &self.reasons
    }
}
