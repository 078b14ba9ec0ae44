//! The runs table, alerts about runs, and the masking of sensitive values.

mod alert_message;
mod alert_outbox;
mod alert_sender;
mod data_alerts;
mod masking;
mod runs_table;

pub use alert_outbox::AlertOutbox;
pub use data_alerts::{check_null_rates, check_staleness, check_volume, update_null_baselines};
pub use masking::{RecordMasker, find_masked_fields, mask_error, mask_partition_values};
pub use runs_table::{find_unbalanced_runs, list_source_files, load_run_summaries, plan_runs_metadata, write_run_row};
