//! Resolves the paths of a pipeline file or a command line to URLs.

use url::Url;

use crate::error::{Error, Result};

/// Returns the URL of `path`, which is relative to `base_url`, is absolute, or has a scheme. Every character of `path`
/// is literal, so names may contain `#`, `?` and `%`.
pub fn resolve_url(base_url: &Url, path: &str) -> Result<Url> {
    match path.split_once("://") {
        Some((scheme, remainder)) => {
            let (authority, relative_path) = remainder.split_once('/').unwrap_or((remainder, ""));
            // A URL has one host, so a Kafka topic is identified by its first broker.
            let authority =
                authority.split_once(',').filter(|_| scheme == "kafka").map_or(authority, |(first, _)| first);
            // These messages omit `path`, which may contain a secret.
            let root_url = Url::parse(&format!("{scheme}://{authority}/"))
                .map_err(|error| Error::invalid(format!("not a URL: {error}")))?;
            let has_signature = relative_path.contains("sig=") || relative_path.contains("Signature=");
            if root_url.password().is_some() || root_url.query().is_some() || has_signature {
                return Err(Error::invalid("a URL may not hold credentials; set them in environment variables"));
            }
            append_segments(root_url, relative_path)
        }
        None if path.starts_with('/') => append_segments(Url::parse("file:///").expect("the URL is valid"), path),
        None => append_segments(base_url.clone(), path),
    }
}

fn append_segments(mut url: Url, relative_path: &str) -> Result<Url> {
    let mut segments =
        url.path_segments_mut().map_err(|()| Error::invalid("not a path: the URL has no path segments"))?;
    segments.pop_if_empty();
    for segment in relative_path.split('/') {
        match segment {
            "" | "." => continue,
            ".." => segments.pop(),
            name => segments.push(name),
        };
    }
    drop(segments);
    Ok(url)
}
