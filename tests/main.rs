//! Integration tests, with one module per topic. They share one binary because linking is slow.

mod alerts;
mod architecture;
mod bounded_batches;
mod bronze;
mod change_events;
mod change_model;
mod cli;
mod cluster;
mod data_loss;
mod decoder_mutations;
mod delta_protocol;
mod dlq;
mod doc_examples;
mod encoding;
mod erasure;
mod expectations;
mod faults;
mod file_changes;
mod file_formats;
mod harness;
mod history;
mod iceberg;
mod index_segments;
mod init;
mod input;
mod kafka;
mod key_order;
mod long_history;
mod maintenance;
mod memory;
mod model;
mod recovery;
mod releases;
mod rollback;
mod schedules;
mod schema;
mod schema_model;
mod service;
mod spark_sql;
mod sql;
mod sql_differential;
mod sql_values;
mod storage;
mod transcoding;
mod variant;

/// The binary's allocator. With glibc's, allocation takes an eighth of the tests' CPU time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
