//! Kafka sources, against librdkafka's mock cluster on loopback. It can inject errors, but it has no correct
//! transactions and no admin API, so `interop/test_kafka_*.py` cover those with a broker.

mod broker;
mod commands;
mod faults;
