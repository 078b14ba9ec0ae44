//! Alert delivery to mock HTTP servers on the loopback interface.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::{iter, thread};

use serde_json::{Value, json};

use crate::harness::{TestLake, format_events};

/// The path of each mock URL. A real webhook's path is a credential.
const SECRET_PATH: &str = "hush-hush";

struct MockServer {
    url: String,
    request_bodies: Arc<Mutex<Vec<Value>>>,
}

impl MockServer {
    /// Starts a server that responds with each of `statuses` in order, and then with 200.
    fn start(statuses: &'static [u16]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/{SECRET_PATH}", listener.local_addr().unwrap());
        let request_bodies = Arc::<Mutex<Vec<Value>>>::default();
        let server = Self { url, request_bodies: request_bodies.clone() };
        thread::spawn(move || {
            for (stream, status) in listener.incoming().zip(statuses.iter().chain(iter::repeat(&200))) {
                let mut stream = stream.unwrap();
                let body = read_request_body(&stream);
                request_bodies.lock().unwrap().push(body);
                write!(
                    stream,
                    "HTTP/1.1 {status} X\r\nretry-after: 0\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"
                )
                .unwrap();
            }
        });
        server
    }

    fn list_requests(&self) -> Vec<Value> {
        self.request_bodies.lock().unwrap().clone()
    }
}

fn read_request_body(stream: &TcpStream) -> Value {
    let mut reader = BufReader::new(stream);
    let headers: Vec<String> =
        reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let content_length = headers.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
    let mut body = vec![0; content_length.parse().unwrap()];
    reader.read_exact(&mut body).unwrap();
    serde_json::from_slice(&body).unwrap()
}

/// Returns a valid JSON line that also has the undeclared fields `field_names`.
fn format_record(id: u32, field_names: impl IntoIterator<Item = impl ToString>) -> String {
    let mut record: Value = field_names.into_iter().map(|name| (name.to_string(), json!("row data"))).collect();
    record["id"] = json!(id);
    record["ts"] = json!("2026-06-30");
    format!("{record}\n")
}

#[test]
fn each_channel_type_gets_an_escaped_payload_within_its_size_limits() {
    let webhook = MockServer::start(&[]);
    let slack = MockServer::start(&[429]);
    let pagerduty = MockServer::start(&[500, 503]);
    let channels = json!([
        {"type": "webhook", "url": webhook.url},
        {"type": "slack", "url": slack.url},
        {"type": "pagerduty", "url": pagerduty.url, "routing_key": "key"},
    ]);
    let lake = TestLake::local().with_config(json!({
        "name": "x".repeat(2000),
        "alerts": {"critical_rate": 0.05, "channels": channels},
        "dlq": {"owner": "ingest", "on_call": "@data"},
    }));
    let field_names = (0..500).map(|index| format!("<!channel>\u{1b}{index}{}", "&".repeat(999)));
    lake.put_source_file("a.jsonl", format_record(1, field_names) + "row data\n");
    lake.run_pipeline();

    let webhook_requests = webhook.list_requests();
    assert_eq!(webhook_requests.len(), 1);
    assert_eq!(webhook_requests[0]["owner"], json!("ingest"));
    assert_eq!(webhook_requests[0]["top_reasons"], json!([{"reason": "PARSE_ERROR_MALFORMED_JSON", "count": 1}]));

    let slack_requests = slack.list_requests();
    assert_eq!(slack_requests.len(), 2);
    for block in slack_requests[1]["blocks"].as_array().unwrap() {
        let text = block["text"]["text"].as_str().unwrap();
        assert!(text.chars().count() <= 3000, "{text}");
        assert!(!text.contains(['<', '\u{1b}']), "{text}");
    }

    let pagerduty_requests = pagerduty.list_requests();
    assert_eq!(pagerduty_requests.len(), 3);
    let last_request = &pagerduty_requests[2];
    assert_eq!(last_request["routing_key"], "key");
    assert_eq!(last_request["event_action"], "trigger");
    assert_eq!(last_request["payload"]["severity"], "critical");
    assert!(last_request["payload"]["summary"].as_str().unwrap().chars().count() <= 1024);
    assert_eq!(last_request["dedup_key"], pagerduty_requests[0]["dedup_key"]);

    assert!(!json!([webhook_requests, slack_requests, pagerduty_requests]).to_string().contains("row data"));
}

#[test]
fn new_field_raises_one_alert() {
    let server = MockServer::start(&[]);
    let lake = TestLake::local().with_config(json!({"alerts": {"channels": [{"type": "webhook", "url": server.url}]}}));
    for (id, field_names) in (0..).zip([&["a"][..], &["a"], &[], &["a", "b"]]) {
        lake.put_source_file(&format!("{id}.jsonl"), format_record(id, field_names));
        lake.run_pipeline();
    }
    let new_fields = Vec::from_iter(server.list_requests().iter().map(|body| body["new_fields"].clone()));
    assert_eq!(new_fields, [json!(["a"]), json!(["b"])]);
}

#[test]
fn failed_delivery_warns_without_losing_rows_or_leaking_the_url() {
    let rejecting_server = MockServer::start(&[404]);
    let failing_server = MockServer::start(&[500; 9]);
    let channels =
        json!([{"type": "slack", "url": rejecting_server.url}, {"type": "webhook", "url": failing_server.url}]);
    let lake = TestLake::local().with_config(json!({"alerts": {"channels": channels}}));
    lake.put_source_file("a.jsonl", format_events(["a"]) + "oops");
    assert_eq!(lake.run_pipeline().rows.written, 1);
    assert_eq!(rejecting_server.list_requests().len(), 1);
    assert_eq!(failing_server.list_requests().len(), 4);

    let warnings = lake.list_warnings().join("\n");
    assert!(warnings.contains("channels[0] (slack): it answered 404"), "{warnings}");
    assert!(warnings.contains("channels[1]"), "{warnings}");
    assert!(!warnings.contains("hush"), "{warnings}");
    for name in lake.list_files("") {
        let content = lake.storage.get(&lake.resolve_url(&name)).unwrap();
        assert!(!String::from_utf8_lossy(&content).contains("hush"), "{name}");
    }
}

#[test]
fn undelivered_alert_is_sent_by_a_later_run_with_the_same_id() {
    let server = MockServer::start(&[500; 4]);
    let lake = TestLake::local().with_config(json!({"alerts": {"channels": [{"type": "webhook", "url": server.url}]}}));
    lake.put_source_file("a.jsonl", format_record(1, ["coupon"]));
    for expected_request_count in [4, 5, 5] {
        lake.run_pipeline();
        assert_eq!(server.list_requests().len(), expected_request_count);
    }
    let requests = server.list_requests();
    assert!(requests[0]["id"].is_string());
    assert_eq!(requests[0], requests[4]);
}
