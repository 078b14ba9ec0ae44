//! How far a pipeline has read its sources.

use std::collections::BTreeMap;

use cupel_common::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Ends an error message about a source's lost or corrupt state.
pub const RESTART_ADVICE: &str = "start over: with `cupel run --reprocess`, or for `cupel land` in another table";

/// Each source stores its position under keys of its own. The keys and their values are a stored format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SourceCheckpoint(BTreeMap<String, Value>);

impl SourceCheckpoint {
    /// Returns the default of `T` if `key` is absent.
    pub fn get<T: DeserializeOwned + Default>(&self, key: &str) -> Result<T> {
        self.0.get(key).map_or_else(|| Ok(T::default()), |value| T::deserialize(value).context(key))
    }

    pub fn set(&mut self, key: &str, value: impl Serialize) {
        self.0.insert(key.to_owned(), json!(value));
    }
}
