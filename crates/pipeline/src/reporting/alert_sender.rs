//! Posts an alert to a channel.

use std::error::Error;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use cupel_common::config::AlertChannel;
use reqwest::header::RETRY_AFTER;
use reqwest::{Client, StatusCode, redirect};
use serde_json::Value;

const PAGERDUTY_EVENTS_URL: &str = "https://events.pagerduty.com/v2/enqueue";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RETRIES: usize = 3;
const MIN_RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);

pub struct DeliveryError {
    pub cause: String,
    pub is_retryable: bool,
    retry_after: Option<Duration>,
}

impl From<reqwest::Error> for DeliveryError {
    /// Keeps only the root cause. The URL of a Slack or webhook channel is its secret, so no message may include it.
    fn from(error: reqwest::Error) -> Self {
        let error = error.without_url();
        let mut root_cause: &dyn Error = &error;
        while let Some(source) = root_cause.source() {
            root_cause = source;
        }
        Self { cause: root_cause.to_string(), is_retryable: !error.is_builder(), retry_after: None }
    }
}

pub async fn send_alert(channel: &AlertChannel, body: Value) -> Result<(), DeliveryError> {
    let client = Client::builder().timeout(REQUEST_TIMEOUT).redirect(redirect::Policy::none()).build()?;
    let url = channel.url.as_ref().map_or(PAGERDUTY_EVENTS_URL, |url| &url.0);
    let backoff = ExponentialBuilder::new().with_min_delay(MIN_RETRY_DELAY).with_max_times(MAX_RETRIES).with_jitter();
    // `backoff_delay` is `None` after the last retry.
    let select_delay = |error: &DeliveryError, backoff_delay: Option<Duration>| {
        backoff_delay.map(|delay| error.retry_after.unwrap_or(delay).min(MAX_RETRY_DELAY))
    };
    let send_request = || post_json(&client, url, &body);
    send_request.retry(backoff).when(|error| error.is_retryable).adjust(select_delay).await
}

async fn post_json(client: &Client, url: &str, body: &Value) -> Result<(), DeliveryError> {
    let response = client.post(url).json(body).send().await?;
    let status = response.status();
    if status.is_success() {
        return Ok(());
    }
    let retry_after_seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    Err(DeliveryError {
        cause: format!("it answered {status}"),
        is_retryable: status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error(),
        retry_after: retry_after_seconds.map(Duration::from_secs),
    })
}
