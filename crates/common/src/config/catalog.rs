//! The `catalogs` and `state` sections, and the names of table formats.

use std::fmt;

use serde::{Deserialize, Serialize};
use url::Url;

/// The scheme of `iceberg://CATALOG/NAMESPACE.TABLE`.
const CATALOG_SCHEME: &str = "iceberg";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub enum TableFormat {
    Delta,
    Iceberg,
}

impl fmt::Display for TableFormat {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Delta => "Delta",
            Self::Iceberg => "Iceberg",
        })
    }
}

/// An Iceberg REST catalog. Its credentials come from CUPEL_CATALOG_<NAME>_TOKEN or CUPEL_CATALOG_<NAME>_CREDENTIAL.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct CatalogConfig {
    /// The catalog's base URL, without /v1.
    pub uri: String,
    pub warehouse: Option<String>,
    /// The endpoint that exchanges the credential for a token. The default is the catalog's /v1/oauth/tokens.
    pub oauth2_server_uri: Option<String>,
    /// The OAuth2 scope. The default is `catalog`.
    pub scope: Option<String>,
}

impl CatalogConfig {
    /// Returns the first key whose value is not an HTTP URL without credentials. Its value may be a secret, so no
    /// message may include it.
    pub fn find_invalid_uri(&self) -> Option<&'static str> {
        let is_valid = |uri: &String| {
            Url::parse(uri).is_ok_and(|url| {
                let has_credentials = !url.username().is_empty() || url.password().is_some() || url.query().is_some();
                matches!(url.scheme(), "http" | "https") && !has_credentials
            })
        };
        let uris = [("uri", Some(&self.uri)), ("oauth2_server_uri", self.oauth2_server_uri.as_ref())];
        uris.into_iter().find(|(_, uri)| !uri.is_none_or(is_valid)).map(|(key, _)| key)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct StateConfig {
    /// The directory for checkpoints and key indexes. It gets a subdirectory with the name of the table.
    pub path: Option<String>,
}

/// Whether `url` names a table in a catalog, instead of a directory.
pub fn is_catalog_url(url: &Url) -> bool {
    url.scheme() == CATALOG_SCHEME
}
