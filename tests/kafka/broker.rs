//! A mock cluster with one topic.

use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer};
use serde_json::{Value, json};

use crate::harness::TestLake;

pub const TOPIC: &str = "events";
pub const BROKER_COUNT: i32 = 2;
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

pub struct TestBroker {
    pub producer: BaseProducer,
    pub cluster: MockCluster<'static, DefaultProducerContext>,
}

impl TestBroker {
    pub fn start(partition_count: i32) -> Self {
        let cluster = MockCluster::new(BROKER_COUNT).unwrap();
        cluster.create_topic(TOPIC, partition_count, BROKER_COUNT).unwrap();
        // Idempotence keeps a retry after an injected error from repeating or reordering a message.
        let producer = ClientConfig::new()
            .set("bootstrap.servers", cluster.bootstrap_servers())
            .set("enable.idempotence", "true")
            .create()
            .unwrap();
        Self { producer, cluster }
    }

    pub fn get_url(&self) -> String {
        format!("kafka://{}/{TOPIC}", self.cluster.bootstrap_servers())
    }

    /// Returns the sections of a pipeline file that reads the topic, with `source_settings` in its `source`.
    pub fn create_config(&self, mut source_settings: Value) -> Value {
        source_settings["path"] = json!(self.get_url());
        source_settings["format"] = json!("json");
        json!({"source": source_settings})
    }

    pub fn create_lake(&self) -> TestLake {
        TestLake::local().with_config(self.create_config(json!({})))
    }

    /// `None` is a tombstone. The message is only sure to be sent after [`Self::flush_messages`].
    pub fn enqueue_value(&self, partition: i32, value: Option<&str>) {
        self.producer
            .send(BaseRecord { payload: value, ..BaseRecord::<str, str>::to(TOPIC).partition(partition) })
            .unwrap();
    }

    pub fn send_values(&self, partition: i32, values: impl IntoIterator<Item = Option<String>>) {
        for value in values {
            self.enqueue_value(partition, value.as_deref());
        }
        self.flush_messages();
    }

    pub fn send_lines(&self, partition: i32, text: &str) {
        self.send_values(partition, text.lines().map(|line| Some(line.to_owned())));
    }

    pub fn flush_messages(&self) {
        self.producer.flush(REQUEST_TIMEOUT).unwrap();
    }
}
