//! Tokens for SASL OAUTHBEARER, from OAuth's client credentials grant. It takes the property names of librdkafka,
//! whose own implementation needs libcurl.

use std::time::Duration;

use cupel_common::{Context, Error, Result};
use cupel_storage::Storage;
use reqwest::header::CONTENT_TYPE;
use serde::Deserialize;
use url::form_urlencoded;

use super::http::{create_http_client, send_request};
use super::settings::{CONFIG_VARIABLE, KafkaSettings};

/// The lifetime of a token whose response states none.
const DEFAULT_TOKEN_SECONDS: u32 = 300;

pub struct BearerToken {
    pub value: String,
    pub principal: String,
    pub lifetime: Duration,
    /// The names and the values of the SASL extensions, alternating.
    pub extensions: Vec<String>,
}

#[derive(Deserialize)]
struct TokenResponse {
    access_token: String,
    expires_in: Option<u32>,
}

pub fn uses_bearer_tokens(settings: &KafkaSettings) -> bool {
    ["sasl.mechanism", "sasl.mechanisms"].iter().any(|key| settings.get(key) == Some("OAUTHBEARER"))
}

pub fn fetch_bearer_token(storage: &Storage, settings: &KafkaSettings) -> Result<BearerToken> {
    let get_optional = |name: &str| settings.get(&format!("sasl.oauthbearer.{name}"));
    let get_required = |name: &str| {
        get_optional(name)
            .ok_or_else(|| Error::invalid(format!("{CONFIG_VARIABLE}: OAUTHBEARER needs sasl.oauthbearer.{name}")))
    };
    let client_id = get_required("client.id")?;
    let form = form_urlencoded::Serializer::new(String::new())
        .append_pair("grant_type", "client_credentials")
        .extend_pairs(get_optional("scope").map(|scope| ("scope", scope)))
        .finish();
    let request = create_http_client(settings, "https.ca.location")?
        .post(get_required("token.endpoint.url")?)
        .basic_auth(client_id, Some(get_required("client.secret")?))
        .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
        .body(form);
    let (status, body) = send_request(storage, request).context("the OAuth token endpoint")?;
    // The message omits the body, which may contain a token.
    let response: TokenResponse = serde_json::from_slice(&body)
        .ok()
        .filter(|_| status.is_success())
        .ok_or_else(|| Error::failed(format!("the OAuth token endpoint answered {status}, without an access token")))?;
    let extensions = get_optional("extensions").into_iter().flat_map(|pairs| pairs.split(','));
    Ok(BearerToken {
        value: response.access_token,
        principal: client_id.to_owned(),
        lifetime: Duration::from_secs(response.expires_in.unwrap_or(DEFAULT_TOKEN_SECONDS).into()),
        extensions: extensions.flat_map(|pair| pair.splitn(2, '=')).map(|part| part.trim().to_owned()).collect(),
    })
}
