//! Fetches and compiles the schemas of a Confluent-compatible registry.
//!
//! An outage is an error, which fails the run. A definite answer that gives no usable schema is a [`Rejection`], which
//! makes a dead letter: otherwise one message with a wrong id would block its partition.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use cupel_common::{Context, Error, Result};
use cupel_decode::transcoder::{AvroSchema, ProtobufSchema};
use cupel_storage::Storage;
use reqwest::{Client, StatusCode};
use serde::Deserialize;
use url::Url;

use super::http::{create_http_client, send_request};
use super::settings::KafkaSettings;
use super::wire_format::SchemaId;

const MAX_CACHED_SCHEMAS: usize = 1000;
/// An id never changes its schema, unless the whole registry is replaced.
const CACHE_LIFETIME: Duration = Duration::from_mins(10);
const MAX_REFERENCES: usize = 256;
/// The `error_code` of an unknown subject, version or schema. Any other 404 comes from a wrong URL.
const NOT_FOUND_CODES: [u32; 3] = [40401, 40402, 40403];

type SchemaCache = HashMap<(Url, SchemaId), (Instant, Arc<WriterSchema>)>;

static SCHEMA_CACHE: LazyLock<Mutex<SchemaCache>> = LazyLock::new(Mutex::default);

/// Why the messages with a schema id can't be decoded.
pub type Rejection = String;

pub enum WriterSchema {
    Avro(AvroSchema),
    Protobuf(ProtobufSchema),
}

#[derive(Deserialize)]
struct SchemaResponse {
    schema: String,
    /// It is absent for Avro.
    #[serde(rename = "schemaType")]
    schema_type: Option<String>,
    references: Option<Vec<SchemaReference>>,
}

#[derive(Clone, PartialEq, Deserialize)]
struct SchemaReference {
    name: String,
    subject: String,
    version: i64,
}

#[derive(Deserialize)]
struct ErrorResponse {
    error_code: u32,
}

/// Returns the schema with `id` from the process's cache, or else from the registry at `url`.
pub fn load_schema(storage: &Storage, url: &Url, id: SchemaId) -> Result<Result<Arc<WriterSchema>, Rejection>> {
    storage.allowed_roots().check_allowed(url)?;
    let lock_cache = || SCHEMA_CACHE.lock().expect("the lock is not poisoned");
    let key = (url.clone(), id);
    if let Some((_, schema)) = lock_cache().get(&key).filter(|(time, _)| time.elapsed() < CACHE_LIFETIME) {
        return Ok(Ok(schema.clone()));
    }
    let settings = KafkaSettings::load()?;
    let client = create_http_client(&settings, "schema.registry.ssl.ca.location")?;
    let registry = RegistryClient { storage, url, client, settings };
    let schema = registry.fetch_schema(id).context(format_args!("the schema registry at {url}"))?.map(Arc::new);
    if let Ok(schema) = &schema {
        let mut cache = lock_cache();
        if cache.len() >= MAX_CACHED_SCHEMAS {
            cache.clear();
        }
        cache.insert(key, (Instant::now(), schema.clone()));
    }
    Ok(schema)
}

struct RegistryClient<'a> {
    storage: &'a Storage,
    url: &'a Url,
    client: Client,
    settings: KafkaSettings,
}

/// The schemas that one schema refers to, directly or not.
#[derive(Default)]
struct ReferencedSchemas {
    visited: Vec<SchemaReference>,
    /// The name and the text of each. A schema comes after those that it refers to.
    texts: Vec<(String, String)>,
}

impl RegistryClient<'_> {
    fn fetch_schema(&self, id: SchemaId) -> Result<Result<WriterSchema, Rejection>> {
        let collection = if matches!(id, SchemaId::Guid(_)) { "guids" } else { "ids" };
        let Some(response) = self.fetch_resource(&["schemas", collection, &id.to_string()])? else {
            return Ok(Err("the registry has no such schema".to_owned()));
        };
        let mut referenced = ReferencedSchemas::default();
        if let Some(rejection) = self.fetch_references(&response, &mut referenced)? {
            return Ok(Err(rejection));
        }
        let references = referenced.texts.iter().map(|(name, text)| (name.as_str(), text.as_str()));
        let schema = match response.schema_type.as_deref().unwrap_or("AVRO") {
            "AVRO" => AvroSchema::parse(&response.schema, references.map(|(_, text)| text)).map(WriterSchema::Avro),
            "PROTOBUF" => ProtobufSchema::parse(&response.schema, references).map(WriterSchema::Protobuf),
            schema_type => Err(format!("its type is {schema_type}; check source.format").into()),
        };
        Ok(schema.map_err(|cause| cause.into_owned()))
    }

    fn fetch_references(
        &self,
        schema: &SchemaResponse,
        referenced: &mut ReferencedSchemas,
    ) -> Result<Option<Rejection>> {
        for reference in schema.references.iter().flatten() {
            if referenced.visited.contains(reference) {
                continue;
            }
            if referenced.visited.len() == MAX_REFERENCES {
                return Ok(Some(format!("it has more than {MAX_REFERENCES} references")));
            }
            referenced.visited.push(reference.clone());
            let SchemaReference { name, subject, version } = reference;
            let Some(response) = self.fetch_resource(&["subjects", subject, "versions", &version.to_string()])? else {
                return Ok(Some(format!("it refers to version {version} of `{subject}`, which the registry lacks")));
            };
            if let Some(rejection) = self.fetch_references(&response, referenced)? {
                return Ok(Some(rejection));
            }
            referenced.texts.push((name.clone(), response.schema));
        }
        Ok(None)
    }

    /// Returns `None` if the registry says that there is no schema at the path `segments`.
    fn fetch_resource(&self, segments: &[&str]) -> Result<Option<SchemaResponse>> {
        let mut url = self.url.clone();
        url.path_segments_mut().map_err(|()| Error::invalid("the URL has no path"))?.pop_if_empty().extend(segments);
        let mut request = self.client.get(url.clone());
        if let Some(user_info) = self.settings.get("schema.registry.basic.auth.user.info") {
            let (user, password) = user_info.split_once(':').unwrap_or((user_info, ""));
            request = request.basic_auth(user, Some(password));
        } else if let Some(token) = self.settings.get("schema.registry.bearer.auth.token") {
            request = request.bearer_auth(token);
        }
        let (status, body) = send_request(self.storage, request)?;
        let has_not_found_code = || {
            serde_json::from_slice(&body).is_ok_and(|error: ErrorResponse| NOT_FOUND_CODES.contains(&error.error_code))
        };
        let describe_response = || format!("GET {} answered {status}", url.path());
        match status {
            StatusCode::OK => serde_json::from_slice(&body)
                .map(Some)
                .map_err(|_| Error::failed(format!("{}, but without a schema", describe_response()))),
            StatusCode::NOT_FOUND if has_not_found_code() => Ok(None),
            _ if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
                Err(Error::transient(describe_response()))
            }
            _ => Err(Error::failed(describe_response())),
        }
    }
}
