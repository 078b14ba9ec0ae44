//! Blocking HTTP requests to a schema registry or a token endpoint.

use std::error::Error as StdError;
use std::fs;

use cupel_common::{Error, Result};
use cupel_storage::Storage;
use reqwest::{Certificate, Client, RequestBuilder, StatusCode, redirect};

use super::settings::KafkaSettings;

const MAX_RESPONSE_BYTES: usize = 16 << 20;

/// The property `ca_key` can name a PEM file with additional root certificates.
pub fn create_http_client(settings: &KafkaSettings, ca_key: &str) -> Result<Client> {
    // A redirect could lead outside the cluster's allowed roots.
    let mut builder = Client::builder().timeout(settings.get_timeout()).redirect(redirect::Policy::none());
    if let Some(path) = settings.get(ca_key) {
        let create_error = |cause: String| Error::invalid(format!("{ca_key}: {path}: {cause}"));
        let pem = fs::read(path).map_err(|error| create_error(error.to_string()))?;
        let certificates = Certificate::from_pem_bundle(&pem).map_err(|error| create_error(error.to_string()))?;
        builder = builder.tls_certs_merge(certificates);
    }
    builder.build().map_err(map_http_error)
}

/// Returns the status and the body of the response.
pub fn send_request(storage: &Storage, request: RequestBuilder) -> Result<(StatusCode, Vec<u8>)> {
    let exchange = async {
        let mut response = request.send().await.map_err(map_http_error)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(map_http_error)? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_RESPONSE_BYTES {
                return Err(Error::failed(format!("the response has more than {MAX_RESPONSE_BYTES} bytes")));
            }
        }
        Ok((response.status(), body))
    };
    storage.runtime().block_on(storage.run_until_cancelled(exchange))?
}

fn map_http_error(error: reqwest::Error) -> Error {
    let error = error.without_url();
    let mut root_cause: &dyn StdError = &error;
    while let Some(source) = root_cause.source() {
        root_cause = source;
    }
    Error::transient(root_cause)
}
