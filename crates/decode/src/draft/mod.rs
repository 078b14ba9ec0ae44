//! Drafts a pipeline file from a sample of its source, for `cupel init`.

mod column_inference;
mod extended_json;
mod key_selection;
mod partitioning;
mod pipeline_draft;
mod profile;
mod records_path;
mod rules;
mod sample;
mod yaml;

pub use pipeline_draft::Draft;
pub use records_path::{RecordsPath, detect_records_path};
pub use sample::Sample;
