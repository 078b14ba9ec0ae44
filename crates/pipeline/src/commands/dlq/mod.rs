//! `cupel dlq`.

mod browse;
mod discard;
mod replay;
mod selection;

pub use browse::{load_dlq, read_newest_records, show_dlq_records, summarize_dlq, summarize_snapshot};
pub use discard::{clean_up_dlq, delete_unreferenced_records, discard_dlq_records};
pub use replay::replay_dlq_records;
