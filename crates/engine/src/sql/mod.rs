//! Cupel's SQL dialects: DataFusion's, with the rules and functions that make each value exact or an error,
//! and Spark's.
//!
//! Queries are planned from [`SESSION_STATE`]. Rules, derived columns and fixes are each compiled to an [`Expression`].

mod aggregates;
mod analyzer;
mod binding;
mod checks;
mod coercion;
mod decimals;
mod dialects;
mod errors;
mod expression;
mod floats;
mod functions;
mod idioms;
mod literals;
mod operands;
mod ordering;
mod overflow;
mod session;
mod spark;
mod syntax;
mod temporal;
mod using_columns;

pub use self::dialects::{create_parser, prepare_syntax, tokenize, tokenize_verbatim};
pub use self::errors::format_root_cause;
pub use self::expression::{Expression, split_assignment};
pub use self::functions::distinct_count::replace_distinct_counts;
pub use self::functions::numbers::normalize_float_array;
pub use self::overflow::{check_constants, enable_chain_overflow_checks};
pub use self::session::{SESSION_STATE, create_session_config};
pub use self::spark::{check_set_operations, describe_columns};
pub use self::syntax::STACK_BYTES;
pub(crate) use analyzer::rewrite_expressions;
