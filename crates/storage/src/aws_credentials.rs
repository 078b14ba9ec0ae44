//! AWS credentials from `aws-config`, for a process that has no static keys in its environment.
//!
//! `aws-config`'s default chain continues after a profile that is missing or incomplete, and ends with the machine's
//! role. Here, a source that is configured either provides the credentials or fails the request.

use std::error::Error as _;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use aws_config::Region;
use aws_config::ecs::EcsCredentialsProvider;
use aws_config::imds::credentials::ImdsCredentialsProvider;
use aws_config::meta::region::ProvideRegion;
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider};
use aws_config::provider_config::ProviderConfig;
use aws_config::web_identity_token::WebIdentityTokenCredentialsProvider;
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use cupel_common::{Error, ErrorKind, Result};
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use tokio::sync::Mutex;

/// Leaves time for a `credential_process` that waits for its user.
const LOAD_TIMEOUT: Duration = Duration::from_secs(120);
/// Credentials are refreshed this long before they expire, or after half of their lifetime if that is later.
const REFRESH_MARGIN: Duration = Duration::from_secs(300);
/// The refresh interval of credentials without an expiry, so that a long-running process follows a key rotation.
const STATIC_REFRESH_INTERVAL: Duration = Duration::from_secs(900);
/// Concurrent requests share one failure for this long.
const FAILURE_RETRY_DELAY: Duration = Duration::from_secs(2);

fn get_variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Returns the region of the selected profile. It reads only local files.
pub fn load_profile_region() -> Option<String> {
    let profile_name = get_variable("AWS_PROFILE").unwrap_or_else(|| "default".to_owned());
    let provider = ProfileFileRegionProvider::builder().profile_name(profile_name).build();
    futures::executor::block_on(ProvideRegion::region(&provider)).map(|region| region.to_string())
}

#[derive(Clone, Debug)]
enum Source {
    Profile(String),
    WebIdentity,
    Container,
    InstanceMetadata,
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Profile(name) => write!(formatter, "the profile `{name}`"),
            Self::WebIdentity => formatter.write_str("AWS_WEB_IDENTITY_TOKEN_FILE"),
            Self::Container => formatter.write_str("the container credentials endpoint"),
            Self::InstanceMetadata => formatter.write_str("the instance metadata service"),
        }
    }
}

impl Source {
    /// Returns the source that takes precedence over the default profile, if the environment selects one.
    fn find_explicit() -> Option<Self> {
        let web_identity = get_variable("AWS_WEB_IDENTITY_TOKEN_FILE").map(|_| Self::WebIdentity);
        get_variable("AWS_PROFILE").map(Self::Profile).or(web_identity)
    }

    fn find_machine_role() -> Result<Self> {
        let container_variables = ["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"];
        if container_variables.into_iter().any(|name| get_variable(name).is_some()) {
            return Ok(Self::Container);
        }
        if get_variable("AWS_EC2_METADATA_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            return Err(Error::failed(
                "there are no AWS credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
            ));
        }
        Ok(Self::InstanceMetadata)
    }

    /// Builds a new provider for each call, because a provider never reads the profile files again.
    async fn load_credentials(&self, region: &str) -> Result<Credentials, CredentialsError> {
        if matches!(self, Self::Profile(_)) {
            check_profile_syntax().await?;
        }
        let config = ProviderConfig::without_region().with_region(Some(Region::new(region.to_owned())));
        let provider: Box<dyn ProvideCredentials> = match self {
            Self::Profile(name) => Box::new(
                ProfileFileCredentialsProvider::builder()
                    .configure(&config)
                    .profile_name(name)
                    .with_custom_provider("Ec2InstanceMetadata", build_instance_provider(&config)?)
                    .build(),
            ),
            Self::WebIdentity => Box::new(WebIdentityTokenCredentialsProvider::builder().configure(&config).build()),
            Self::Container => Box::new(EcsCredentialsProvider::builder().configure(&config).build()),
            Self::InstanceMetadata => Box::new(build_instance_provider(&config)?),
        };
        let result = tokio::time::timeout(LOAD_TIMEOUT, provider.provide_credentials()).await;
        result.unwrap_or_else(|_| Err(CredentialsError::provider_timed_out(LOAD_TIMEOUT)))
    }

    fn convert_error(&self, error: &CredentialsError) -> Error {
        let kind = match error {
            CredentialsError::ProviderError(_) | CredentialsError::ProviderTimedOut(_) => ErrorKind::Transient,
            _ => ErrorKind::Failed,
        };
        // Each `CredentialsError` in the chain has a generic message.
        let mut causes: Vec<String> = std::iter::successors(error.source(), |&cause| cause.source())
            .filter(|cause| !cause.is::<CredentialsError>())
            .map(ToString::to_string)
            .collect();
        if is_unconfigured(error) {
            causes.push("it is missing, or defines no credentials".to_owned());
        } else if causes.is_empty() {
            causes.push(error.to_string());
        }
        Error::new(kind, format!("can't load AWS credentials from {self}: {}", causes.join(": ").trim_end()))
    }
}

/// The profile provider's own error omits the file and the line.
async fn check_profile_syntax() -> Result<(), CredentialsError> {
    let result = aws_config::profile::load(&Default::default(), &Default::default(), &Default::default(), None).await;
    result.map(drop).map_err(CredentialsError::invalid_configuration)
}

/// A profile that is incomplete also gives `CredentialsNotLoaded`, but with a cause.
fn is_unconfigured(error: &CredentialsError) -> bool {
    matches!(error, CredentialsError::CredentialsNotLoaded(_)) && error.source().is_none()
}

/// `AWS_METADATA_ENDPOINT` is `object_store`'s name for `AWS_EC2_METADATA_SERVICE_ENDPOINT`, and takes precedence.
fn build_instance_provider(config: &ProviderConfig) -> Result<ImdsCredentialsProvider, CredentialsError> {
    let mut client = aws_config::imds::Client::builder().configure(config);
    if let Some(endpoint) = get_variable("AWS_METADATA_ENDPOINT") {
        client = client.endpoint(endpoint).map_err(|error| {
            CredentialsError::invalid_configuration(format!("AWS_METADATA_ENDPOINT is not a URL: {error}"))
        })?;
    }
    Ok(ImdsCredentialsProvider::builder().configure(config).imds_client(client.build()).build())
}

struct CacheEntry {
    credential: Result<Arc<AwsCredential>>,
    expiry: Option<SystemTime>,
    refresh_time: SystemTime,
}

impl CacheEntry {
    fn from_credentials(credentials: &Credentials, now: SystemTime) -> Self {
        let refresh_delay = credentials.expiry().map_or(STATIC_REFRESH_INTERVAL, |expiry| {
            let lifetime = expiry.duration_since(now).unwrap_or_default();
            lifetime.saturating_sub(REFRESH_MARGIN).max(lifetime / 2)
        });
        let credential = AwsCredential {
            key_id: credentials.access_key_id().to_owned(),
            secret_key: credentials.secret_access_key().to_owned(),
            token: credentials.session_token().map(str::to_owned),
        };
        Self { credential: Ok(Arc::new(credential)), expiry: credentials.expiry(), refresh_time: now + refresh_delay }
    }

    /// Keeps the credential of `previous` for as long as it is valid.
    fn from_failure(error: Error, previous: Option<Self>, now: SystemTime) -> Self {
        let refresh_time = now + FAILURE_RETRY_DELAY;
        let is_valid = |entry: &Self| entry.credential.is_ok() && entry.expiry.is_none_or(|time| time > refresh_time);
        match previous.filter(is_valid) {
            Some(previous) => Self { refresh_time, ..previous },
            None => Self { credential: Err(error), expiry: None, refresh_time },
        }
    }
}

#[derive(Default)]
struct Cache {
    /// Fixed once it has provided credentials, so that a refresh can't change to another source's identity.
    source: Option<Source>,
    entry: Option<CacheEntry>,
}

/// Loads credentials at the first request, and again before they expire.
pub struct CachingProvider {
    /// The region of the STS endpoint.
    region: String,
    cache: Mutex<Cache>,
}

impl CachingProvider {
    pub fn new(region: String) -> Self {
        Self { region, cache: Mutex::default() }
    }

    async fn load_credentials(&self, source: Option<Source>) -> Result<(Source, Credentials)> {
        let is_optional = source.is_none();
        let mut source = source.unwrap_or_else(|| Source::Profile("default".to_owned()));
        let mut result = source.load_credentials(&self.region).await;
        if is_optional && result.as_ref().is_err_and(is_unconfigured) {
            source = Source::find_machine_role()?;
            result = source.load_credentials(&self.region).await;
        }
        let credentials = result.map_err(|error| source.convert_error(&error))?;
        Ok((source, credentials))
    }

    async fn get_or_refresh(&self) -> Result<Arc<AwsCredential>> {
        let mut cache = self.cache.lock().await;
        if let Some(entry) = cache.entry.as_ref().filter(|entry| SystemTime::now() < entry.refresh_time) {
            return entry.credential.clone();
        }
        let entry = match self.load_credentials(cache.source.clone().or_else(Source::find_explicit)).await {
            Ok((source, credentials)) => {
                cache.source = Some(source);
                CacheEntry::from_credentials(&credentials, SystemTime::now())
            }
            Err(error) => CacheEntry::from_failure(error, cache.entry.take(), SystemTime::now()),
        };
        cache.entry.insert(entry).credential.clone()
    }
}

impl fmt::Debug for CachingProvider {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("CachingProvider").field("region", &self.region).finish_non_exhaustive()
    }
}

#[async_trait]
impl CredentialProvider for CachingProvider {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let result = self.get_or_refresh().await;
        result.map_err(|error| object_store::Error::Generic { store: "S3", source: Box::new(error) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: SystemTime = SystemTime::UNIX_EPOCH;

    fn create_entry(lifetime_seconds: u64) -> CacheEntry {
        let expiry = START + Duration::from_secs(lifetime_seconds);
        CacheEntry::from_credentials(&Credentials::new("key", "secret", None, Some(expiry), "test"), START)
    }

    #[test]
    fn credentials_are_refreshed_before_expiry() {
        assert_eq!(create_entry(3600).refresh_time, START + Duration::from_secs(3300));
        assert_eq!(create_entry(60).refresh_time, START + Duration::from_secs(30));
    }

    #[test]
    fn failed_refresh_keeps_only_valid_credentials() {
        let fail_refresh = |elapsed_seconds| {
            let now = START + Duration::from_secs(elapsed_seconds);
            CacheEntry::from_failure(Error::failed("unavailable"), Some(create_entry(3600)), now).credential
        };
        assert!(fail_refresh(3400).is_ok());
        assert!(fail_refresh(3600).is_err());
    }
}
