//! A Kafka topic as a source. The checkpoint holds its offsets, and no consumer joins a group.
//!
//! | Step | Modules |
//! |---|---|
//! | Connect | `settings`, `native`, `client`, `oauth`, `http` |
//! | Plan ranges of offsets | `topic_state`, `position`, `planner`, `batch` |
//! | Read a range | `fetcher`, `reader` |
//! | Decode a message | `message_decoder`, `message_metadata`, `schema_registry`, `wire_format` |

mod batch;
mod client;
mod fetcher;
mod http;
mod message_decoder;
mod message_metadata;
mod native;
mod oauth;
mod planner;
mod position;
mod reader;
mod schema_registry;
mod settings;
mod topic_state;
mod wire_format;

pub use message_decoder::{MessageDecoder, MessageOptions};
pub use message_metadata::StoredMessage;
pub use planner::{KafkaSource, guess_message_formats};
pub use reader::KafkaReader;
