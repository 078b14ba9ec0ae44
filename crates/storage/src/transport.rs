//! The HTTP layer below `object_store`, which applies [`crate::key_escape`].
//!
//! `object_store` fails a whole listing on one key that is not a valid `Path`. This layer escapes such keys in list
//! responses. In a request for an escaped path it restores the key, and signs the request again.

use std::borrow::Cow;
use std::fmt::Display;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use cupel_common::{Error, Result};
use http::header::{AUTHORIZATION, CONTENT_LENGTH, IF_MATCH};
use http::{Method, StatusCode, Uri};
use object_store::ClientOptions;
use object_store::aws::{AwsAuthorizer, AwsCredentialProvider};
use object_store::azure::{AzureAuthorizer, AzureCredentialProvider};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::key_escape::{escape_key, is_escaped, unescape_key};

/// The characters that Signature Version 4 percent-encodes in a path segment.
const RESERVED_CHARACTERS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// A request extension that makes a `HEAD` request delete its object, and then report it as not found.
///
/// `object_store` puts the keys of a bulk delete in a signed request body, where this layer can't unescape them.
#[derive(Clone)]
pub struct DeleteObject;

/// The credentials of a store whose signatures cover the request path.
#[derive(Debug)]
pub enum Signer {
    Aws { credentials: AwsCredentialProvider, region: String },
    Azure { credentials: AzureCredentialProvider },
}

impl Signer {
    async fn replace_signature(&self, request: &mut HttpRequest) -> object_store::Result<()> {
        let Some(authorization) = request.headers().get(AUTHORIZATION).cloned() else { return Ok(()) };
        match self {
            Self::Aws { credentials, region } => {
                let credential = credentials.get_credential().await?;
                request.headers_mut().remove(AUTHORIZATION);
                AwsAuthorizer::new(&credential, "s3", region).try_authorize(request, None)
            }
            Self::Azure { credentials } => {
                // A bearer token doesn't depend on the path.
                let shared_key = authorization.to_str().unwrap_or_default().strip_prefix("SharedKey ");
                let Some((account, _)) = shared_key.and_then(|text| text.split_once(':')) else { return Ok(()) };
                let credential = credentials.get_credential().await?;
                request.headers_mut().remove(AUTHORIZATION);
                AzureAuthorizer::new(&credential, account).try_authorize(request)
            }
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct EscapingConnector {
    signer: Arc<OnceLock<Signer>>,
}

impl EscapingConnector {
    /// A store's credentials are available only after it was built with this connector.
    pub fn set_signer(&self, signer: Signer) {
        self.signer.get_or_init(|| signer);
    }
}

impl HttpConnector for EscapingConnector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let client = ReqwestConnector::default().connect(options)?;
        Ok(HttpClient::new(EscapingService { client, signer: self.signer.clone() }))
    }
}

#[derive(Debug)]
struct EscapingService {
    client: HttpClient,
    signer: Arc<OnceLock<Signer>>,
}

#[async_trait]
impl HttpService for EscapingService {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        if is_list_request(&request) {
            return self.list_objects(request).await;
        }
        let path = percent_decode_str(request.uri().path()).decode_utf8_lossy();
        if is_escaped(&path) {
            return self.request_escaped_key(request).await;
        }
        // Some stores list a character that XML 1.0 lacks as U+FFFD. `If-Match` shows that the key came from a listing.
        let may_have_lossy_key = path.contains(char::REPLACEMENT_CHARACTER) && request.headers().contains_key(IF_MATCH);
        let response = self.client.execute(request).await?;
        if may_have_lossy_key && response.status() == StatusCode::NOT_FOUND {
            return Err(create_key_error("the store lists its key with U+FFFD in place of another character"));
        }
        Ok(response)
    }
}

impl EscapingService {
    async fn list_objects(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let response = self.client.execute(request).await?;
        if !response.status().is_success() {
            return Ok(response);
        }
        let (mut parts, body) = response.into_parts();
        // `object_store` retries an error from this layer, but not an error in reading a list response's body.
        let body = body.bytes().await?;
        parts.headers.remove(CONTENT_LENGTH);
        let key_element = if matches!(self.signer.get(), Some(Signer::Azure { .. })) { "Name" } else { "Key" };
        let escaped_body = escape_listed_keys(&String::from_utf8_lossy(&body), key_element);
        Ok(HttpResponse::from_parts(parts, escaped_body.into()))
    }

    async fn request_escaped_key(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        if request.headers().contains_key("x-amz-s3session-token") {
            return Err(create_key_error("its key is not supported in an S3 Express bucket"));
        }
        *request.uri_mut() = unescape_uri(request.uri())?;
        let is_read = request.method() == Method::GET;
        let is_delete = request.extensions().get::<DeleteObject>().is_some();
        if is_delete {
            *request.method_mut() = Method::DELETE;
        }
        if let Some(signer) = self.signer.get() {
            let result = signer.replace_signature(&mut request).await;
            result.map_err(|error| HttpError::new(HttpErrorKind::InvalidRequest, error))?;
        }

        let mut response = self.client.execute(request).await?;
        let status = response.status();
        // A server or proxy that normalizes paths rejects the request, or finds no object or a different one.
        if is_read
            && matches!(status, StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND | StatusCode::PRECONDITION_FAILED)
        {
            return Err(create_key_error(format!(
                "its key has an empty segment or a control character, and the store responded with {status}"
            )));
        }
        if is_delete && status.is_success() {
            *response.status_mut() = StatusCode::NOT_FOUND;
        }
        Ok(response)
    }
}

fn create_key_error(cause: impl Display) -> HttpError {
    let error = Error::corrupt(format!("can't access the object: {cause}; rename it"));
    HttpError::new(HttpErrorKind::InvalidRequest, error)
}

/// Returns whether `request` is a recursive listing on S3, GCS or Azure.
fn is_list_request(request: &HttpRequest) -> bool {
    let mut parameters = request.uri().query().unwrap_or_default().split('&');
    let has_delimiter = parameters.clone().any(|parameter| parameter.starts_with("delimiter="));
    !has_delimiter && parameters.any(|parameter| matches!(parameter, "list-type=2" | "comp=list"))
}

fn unescape_uri(uri: &Uri) -> Result<Uri, HttpError> {
    let mut segments = Vec::new();
    // On GCS, one segment contains the whole key.
    for segment in uri.path().split('/') {
        let decoded = percent_decode_str(segment).decode_utf8_lossy();
        let unescaped = unescape_key(&decoded);
        if matches!(unescaped.as_ref(), "." | "..") {
            return Err(create_key_error(format!("a URL can't express the segment `{unescaped}` of its key")));
        }
        segments.push(utf8_percent_encode(&unescaped, RESERVED_CHARACTERS).to_string());
    }
    let mut path_and_query = segments.join("/");
    if let Some(query) = uri.query() {
        path_and_query.extend(["?", query]);
    }
    http::uri::Builder::from(uri.clone()).path_and_query(path_and_query).build().map_err(create_key_error)
}

/// Escapes the key in each element of `xml` that is named `key_element`.
///
/// It searches the text, because a listing with control characters is not well-formed XML 1.0.
fn escape_listed_keys(xml: &str, key_element: &str) -> String {
    let start_tag = format!("<{key_element}>");
    let end_tag = format!("</{key_element}>");
    // Azure percent-encodes a name that XML can't contain.
    let encoded_start_tag = format!("<{key_element} Encoded=\"true\">");

    let mut output = String::with_capacity(xml.len());
    for chunk in xml.split_inclusive(&end_tag) {
        let element = chunk.strip_suffix(&end_tag).unwrap_or_default();
        let replacement = if let Some((preceding, text)) = element.rsplit_once(&start_tag) {
            escape_key(&decode_xml_text(text)).map(|key| (preceding, key))
        } else if let Some((preceding, text)) = element.rsplit_once(&encoded_start_tag) {
            let key = percent_decode_str(&decode_xml_text(text)).decode_utf8_lossy().into_owned();
            Some((preceding, escape_key(&key).unwrap_or(key)))
        } else {
            None
        };
        match replacement {
            Some((preceding, key)) => output.extend([preceding, &start_tag, &quick_xml::escape::escape(key), &end_tag]),
            None => output.push_str(chunk),
        }
    }
    output
}

fn decode_xml_text(text: &str) -> Cow<'_, str> {
    if let Some(literal) = text.strip_prefix("<![CDATA[").and_then(|rest| rest.strip_suffix("]]>")) {
        return literal.into();
    }
    quick_xml::escape::unescape(text).unwrap_or_else(|_| {
        // `quick_xml` rejects a reference to U+0000.
        let text = ["&#0;", "&#x0;", "&#x00;"].iter().fold(text.to_owned(), |text, nul| text.replace(nul, "\0"));
        quick_xml::escape::unescape(&text).map_or_else(|_| text.clone(), Cow::into_owned).into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn listing_escapes_only_invalid_keys() {
        let xml = "<R><KeyCount>3</KeyCount><Key>a&amp;b</Key><Key>a//&lt;</Key><Key>&#x1;&#0;</Key></R>";
        let expected = "<R><KeyCount>3</KeyCount><Key>a&amp;b</Key><Key>a/!cupel-escaped!/&lt;</Key>\
                        <Key>!cupel-escaped!%01%00</Key></R>";
        assert_eq!(escape_listed_keys(xml, "Key"), expected);
    }

    #[test]
    fn listing_decodes_encoded_azure_names() {
        let xml = r#"<Blob><Name Encoded="true">a%2Fb%01</Name></Blob>"#;
        assert_eq!(escape_listed_keys(xml, "Name"), "<Blob><Name>a/!cupel-escaped!b%01</Name></Blob>");
    }
}
