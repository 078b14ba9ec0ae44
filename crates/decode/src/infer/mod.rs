//! Infers a schema from records, for `cupel land`, `cupel init` and `on_new_columns: add`.

mod inferred_schema;
mod limits;
mod merge;
mod number;

pub use inferred_schema::InferredSchema;
pub use limits::{MAX_INFERRED_FIELDS, OTHER_FIELDS};
pub use merge::{ADDED_COLUMN_KEY, add_new_fields, merge_schema, widen_integers};
pub use number::{is_plain_integer, round_trips_as_double};
