//! The dead-letter queue's schema, and the selection and counting of its rows.

mod predicate;
mod schema;
mod stats;

pub use predicate::{DlqEdit, DlqMutation, DlqPredicate, StatusFilter};
pub use schema::{
    DISCARDED, DLQ_ARRIVAL_ORDER, DLQ_KEY_COLUMNS, DLQ_PARTITION_COLUMNS, FILE_ERROR, FILE_UNREADABLE,
    PARSE_ERROR_ENCODING, PARSE_ERROR_TOO_LARGE, PENDING, REPLAYED, build_dlq_fields, get_dlq_schema,
    get_string_column, list_reasons,
};
pub use stats::{DlqGroupCount, DlqStatsCollector};
