//! The `alerts` section.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct AlertsConfig {
    /// The quarantine rate at which a run has the alert level `warning`.
    pub warn_rate: Option<f64>,
    /// The quarantine rate at which a run has the alert level `critical`.
    pub critical_rate: Option<f64>,
    /// A run with a higher fraction of bad records aborts before it commits. Null disables a threshold.
    pub abort_rate: Option<f64>,
    pub abort_min_records: Option<u64>,
    pub spike_ratio: Option<f64>,
    /// The time without new input after which a run has the alert level `warning`, such as 6h.
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    pub max_staleness: Option<TimeSpan>,
    /// A date with less than this fraction of the records of recent dates has the alert level `warning`.
    pub volume_ratio: Option<f64>,
    /// The rise in a column's fraction of nulls, over recent runs, at which a run has the alert level `warning`.
    pub null_rate_jump: Option<f64>,
    pub channels: Vec<AlertChannel>,
}

impl Default for AlertsConfig {
    fn default() -> Self {
        Self {
            warn_rate: Some(0.01),
            critical_rate: Some(0.05),
            abort_rate: Some(0.20),
            abort_min_records: Some(100),
            spike_ratio: Some(1.5),
            max_staleness: None,
            volume_ratio: None,
            null_rate_jump: Some(0.9),
            channels: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct AlertChannel {
    #[serde(rename = "type")]
    pub service: AlertService,
    pub url: Option<Secret>,
    pub routing_key: Option<Secret>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub enum AlertService {
    Webhook,
    Slack,
    PagerDuty,
}

/// A duration such as `6h` or `1day 30min`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct TimeSpan(pub Duration);

impl TryFrom<String> for TimeSpan {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        humantime::parse_duration(&text).map(Self).map_err(|_| format!("`{text}` is not a duration such as 6h"))
    }
}

impl From<TimeSpan> for String {
    fn from(span: TimeSpan) -> Self {
        humantime::format_duration(span.0).to_string()
    }
}

/// A secret value. It is redacted in logs.
#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("…")
    }
}
