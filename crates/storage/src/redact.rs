//! Removes the secrets that a URL can contain from error messages and log lines.

use std::sync::LazyLock;

/// The `:password@` of each endpoint and proxy in the environment. A password with an unencoded `/`, `?` or space
/// makes its URL malformed, so only its literal text identifies it.
static CONFIGURED_PASSWORDS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let is_url_variable =
        |name: &str| ["ENDPOINT", "PROXY", "URL", "URI", "HOST"].iter().any(|part| name.contains(part));
    std::env::vars_os()
        .filter(|(name, _)| is_url_variable(&name.to_string_lossy().to_uppercase()))
        .filter_map(|(_, value)| find_password(value.to_str()?).map(|password| format!(":{password}@")))
        .collect()
});

fn find_password(url: &str) -> Option<&str> {
    let without_scheme = url.split_once("://").map_or(url, |(_, rest)| rest);
    let (user_info, _) = without_scheme.rsplit_once('@')?;
    let (_, password) = user_info.split_once(':')?;
    Some(password)
}

/// Returns `text` without the user information and the query of each HTTP or proxy URL. A query can be a signature.
pub fn redact_urls(text: &str) -> String {
    let text = CONFIGURED_PASSWORDS.iter().fold(text.to_owned(), |text, password| text.replace(password, ":***@"));
    let mut output = String::with_capacity(text.len());
    let mut remaining = text.as_str();
    while let Some((preceding, following)) = remaining.split_once("://") {
        output.extend([preceding, "://"]);
        remaining = following;
        // In a storage URL, `@` follows Azure's container name and `?` is a glob.
        if ["http", "https", "socks4", "socks5", "socks5h"].iter().any(|scheme| preceding.ends_with(scheme)) {
            let is_delimiter = |character: char| character.is_whitespace() || matches!(character, '"' | '\\' | '<');
            let (url, after_url) = following.split_at(following.find(is_delimiter).unwrap_or(following.len()));
            output.push_str(strip_user_info_and_query(url));
            remaining = after_url;
        }
    }
    output + remaining
}

/// `url` starts after its scheme's `://`.
fn strip_user_info_and_query(url: &str) -> &str {
    let authority = url.split('/').next().unwrap_or_default();
    let from_host = authority.rfind('@').map_or(url, |index| &url[index + 1..]);
    from_host.split('?').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn user_info_and_query_are_removed() {
        for (text, expected) in [
            ("GET http://user:p@ss@host:1/a?sig=x in 2s", "GET http://host:1/a in 2s"),
            (r#"{"a":"\"https://token@host?sig=x\"","b":1}"#, r#"{"a":"\"https://host\"","b":1}"#),
            ("http://a:b@c/d and socks5://e:f@g", "http://c/d and socks5://g"),
            ("abfss://lake@account.dfs/a?.csv", "abfss://lake@account.dfs/a?.csv"),
        ] {
            assert_eq!(redact_urls(text), expected);
        }
    }

    #[test]
    fn password_is_found_in_a_malformed_url() {
        assert_eq!(find_password("http://user:a/b ?@c@host:1"), Some("a/b ?@c"));
        assert_eq!(find_password("user:secret@proxy:3128"), Some("secret"));
        assert_eq!(find_password("http://host:1/path"), None);
    }
}
