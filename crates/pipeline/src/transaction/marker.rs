//! The first write of a transaction.

use cupel_common::{Error, ErrorKind, Result};
use cupel_storage::{is_local, join_url, try_par_map};
use cupel_table::Table;
use url::Url;

use super::scope::TransactionScope;

/// Writes the marker by which an abandoned transaction is found. It also proves that each object store rejects a
/// conditional put of an existing object, without which two commits could both succeed.
pub fn write_marker(scope: TransactionScope<'_>) -> Result<()> {
    let marker_url = scope.state.get_marker_url(scope.id);
    let is_in_other_bucket = |table: &&Table| {
        !table.has_catalog() && !is_local(table.url()) && get_bucket(table.url()) != get_bucket(&marker_url)
    };
    let get_probe_url = |table: &Table| join_url(table.url(), &format!("_cupel/claim-{}", scope.id));
    let mut urls = Vec::from_iter(scope.tables.iter().filter(is_in_other_bucket).map(get_probe_url));
    urls.push(marker_url.clone());
    try_par_map(&urls, |url| {
        create_exclusively(scope, url)?;
        if *url == marker_url { Ok(()) } else { scope.context.storage.delete_file(url) }
    })?;
    scope.context.register_storage_probe(marker_url);
    Ok(())
}

fn get_bucket(url: &Url) -> &str {
    &url[..url::Position::BeforePath]
}

fn create_exclusively(scope: TransactionScope<'_>, url: &Url) -> Result<()> {
    let try_create = || scope.context.storage.put_if_absent(url, uuid::Uuid::new_v4().to_string().into());
    if try_create()? && (is_local(url) || !try_create()?) {
        return Ok(());
    }
    // A transaction that committed first may have deleted the marker between the two puts.
    if scope.tables.iter().any(|table| table.is_outdated()) {
        return Err(Error::commit_conflict("another run of the pipeline committed first"));
    }
    let message = format!("{} ignores conditional puts, so commits to it would not be safe", get_bucket(url));
    Err(Error::new(ErrorKind::Unsupported, message))
}
