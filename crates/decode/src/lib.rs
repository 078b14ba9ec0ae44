//! Turns JSON, CSV, Avro, Protobuf and Arrow records into typed columns, and infers schemas from them. It does no I/O.

pub mod cast;
pub mod checksum;
pub mod debezium;
pub mod decoder;
pub mod draft;
pub mod infer;
pub mod transcoder;
