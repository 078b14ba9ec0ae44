//! Limits on inferred fields, so that records with ids as field names cannot grow a schema without bound.

/// Inference extends a table to at most this many fields, including nested ones. Further fields are rescued.
pub const MAX_INFERRED_FIELDS: usize = 1000;

/// A longer field name is assumed to be data, and does not become a column.
pub const MAX_NAME_BYTES: usize = 255;

/// The name under which new fields are counted once the limit on distinct names is reached.
pub const OTHER_FIELDS: &str = "(other fields)";
