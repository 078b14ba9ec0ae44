//! Validates records, and converts the invalid ones to DLQ records.

mod changes;
mod check;
mod compiler;
mod distinct_values;
mod dlq_condition;
mod dlq_records;
mod lookup;
mod reasons;
mod rules;
mod spec;
mod validator;

pub use check::has_subquery;
pub use compiler::{CompiledSpec, ExpressionOrigin, RAW_PAYLOAD_COLUMN};
pub use dlq_condition::DlqCondition;
pub(crate) use dlq_records::{build_dlq_records, set_replay_status, undo_dlq_changes, update_after_replay};
pub use lookup::LookupTable;
pub(crate) use reasons::{Reasons, Violation};
pub use spec::ValidationSpec;
pub(crate) use validator::{ValidatedBatch, Validator};
