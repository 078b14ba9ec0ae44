//! Limits on one record. A record that exceeds one gets a `DecodeError`.

pub const MAX_RECORD_BYTES: usize = 16 << 20;
/// The maximum nesting depth of JSON arrays and objects.
pub const MAX_DEPTH: usize = 128;
/// The length of `_rescued_data` above which no field of an element is rescued. Each such field repeats the map keys
/// in its path, so their total can be quadratic in the record's length.
pub const MAX_RESCUED_BYTES: usize = 2 * MAX_RECORD_BYTES;
/// The memory of a record's array elements and map entries. An empty object takes that of its struct's every field.
pub const MAX_ELEMENT_BYTES: usize = 256 << 20;
