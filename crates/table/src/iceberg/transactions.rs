//! Stores the transaction version of each application, in two places.
//!
//! A snapshot's summary follows a rollback, but disappears when the snapshot expires. A table property outlives expiry,
//! but ignores a rollback. So the summaries of the current snapshot's ancestors decide, and the property counts only if
//! its snapshot is older than all of them.

use std::collections::BTreeMap;

use cupel_common::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::document::{CommitOrder, Snapshot};
use super::state::{TRANSACTION_KEY_PREFIX, TableState};

/// The version after a rollback to a snapshot whose transaction version has expired. It names no checkpoint, so the
/// pipeline reports lost state instead of skipping or repeating input.
const UNKNOWN_VERSION: i64 = 0;

/// The value of a property. It is a stored format.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct TransactionRecord {
    version: i64,
    snapshot_id: i64,
    /// Of the snapshot `snapshot_id`.
    order: CommitOrder,
    /// Of the application's first snapshot.
    first_order: CommitOrder,
}

fn format_key(application_id: &str) -> String {
    format!("{TRANSACTION_KEY_PREFIX}{application_id}")
}

fn parse_record(state: &TableState, application_id: &str) -> Result<Option<TransactionRecord>> {
    let key = format_key(application_id);
    state.properties.get(&key).map(|json| serde_json::from_str(json).context(&key)).transpose()
}

/// Returns the record of the application's last transaction among the ancestors of `current`.
fn resolve_record(
    state: &TableState,
    current: Option<&Snapshot>,
    application_id: &str,
) -> Result<Option<TransactionRecord>> {
    let stored = parse_record(state, application_id)?;
    let mut oldest_ancestor = None;
    for snapshot in state.iter_ancestors(current) {
        if snapshot.summary.application_id.as_deref() == Some(application_id) {
            let version = snapshot.summary.transaction_version.as_ref().and_then(|text| text.parse().ok());
            return Ok(Some(TransactionRecord {
                version: version.unwrap_or(UNKNOWN_VERSION),
                snapshot_id: snapshot.snapshot_id,
                order: snapshot.get_order(),
                first_order: stored.map_or(CommitOrder::default(), |record| record.first_order),
            }));
        }
        oldest_ancestor = Some(snapshot);
    }
    let Some((stored, oldest)) = stored.zip(oldest_ancestor) else { return Ok(None) };
    if stored.first_order > oldest.get_order() {
        return Ok(None);
    }
    // `CREATE OR REPLACE` keeps the properties and the old snapshots, and starts a history without a parent.
    let is_replaced = oldest.parent_snapshot_id.is_none() && state.snapshots.contains_key(&stored.snapshot_id);
    let is_ancestor = stored.order < oldest.get_order() && !is_replaced;
    Ok(Some(if is_ancestor { stored } else { TransactionRecord { version: UNKNOWN_VERSION, ..stored } }))
}

pub fn find_transaction_version(
    state: &TableState,
    current: Option<&Snapshot>,
    application_id: &str,
) -> Result<Option<i64>> {
    Ok(resolve_record(state, current, application_id)?.map(|record| record.version))
}

/// Returns the transaction properties as the current snapshot implies them. Each commit stores these, so that a
/// rollback stays known after the snapshots that show it have expired.
pub fn resolve_transaction_properties(state: &TableState) -> Result<BTreeMap<String, String>> {
    let mut properties = BTreeMap::new();
    for application_id in state.properties.keys().filter_map(|key| key.strip_prefix(TRANSACTION_KEY_PREFIX)) {
        let record = resolve_record(state, state.get_current_snapshot(), application_id)?;
        properties.extend(record.map(|record| (format_key(application_id), json!(record).to_string())));
    }
    Ok(properties)
}

/// Adds to `properties`, which are from [`resolve_transaction_properties`], the transaction of a new snapshot.
pub fn record_transaction(
    properties: &mut BTreeMap<String, String>,
    (application_id, version): &(String, i64),
    snapshot_id: i64,
    order: CommitOrder,
) -> Result<()> {
    let key = format_key(application_id);
    let previous: Option<TransactionRecord> =
        properties.get(&key).map(|json| serde_json::from_str(json)).transpose()?;
    let first_order = previous.map_or(order, |record| record.first_order);
    properties.insert(key, json!(TransactionRecord { version: *version, snapshot_id, order, first_order }).to_string());
    Ok(())
}
