//! Keeps the outputs of a transaction's scan tasks, so that the loss of an executor repeats only its own.

use std::collections::{HashMap, HashSet};
use std::sync::{Mutex, MutexGuard, OnceLock};

use cupel_common::Result;
use cupel_common::resources::ResourceLimits;
use cupel_engine::staging::StagedFile;
use serde::de::DeserializeOwned;

use crate::context::JobContext;

#[derive(Default)]
pub struct ScanCache {
    /// A repeated scan has to be divided into the same tasks, although the cluster has changed.
    resource_limits: OnceLock<ResourceLimits>,
    /// By the hash of the task and of its stage's settings.
    entries: Mutex<HashMap<u128, CachedOutput>>,
}

pub struct CachedOutput {
    pub json: Vec<u8>,
    /// One of the output's files. An executor has either all of them or none.
    pub file: Option<StagedFile>,
}

impl ScanCache {
    pub fn get_resource_limits(&self, context: &JobContext) -> Result<ResourceLimits> {
        let current_limits = context.get_resource_limits()?;
        Ok(*self.resource_limits.get_or_init(|| current_limits))
    }

    pub fn has_output(&self, key: u128) -> bool {
        self.lock_entries().contains_key(&key)
    }

    /// Requires that the cache has `key`.
    pub fn parse_output<T: DeserializeOwned>(&self, key: u128) -> Result<T> {
        Ok(serde_json::from_slice(&self.lock_entries()[&key].json)?)
    }

    pub fn insert_output(&self, key: u128, output: CachedOutput) {
        self.lock_entries().insert(key, output);
    }

    /// Removes the outputs whose files can't be fetched.
    pub fn evict_lost_outputs(&self, context: &JobContext) -> Result<()> {
        let staging = context.open_staging()?;
        // Each request to a stalled executor would wait for its timeout.
        let mut failed_addresses = HashSet::new();
        self.lock_entries().retain(|_, output| {
            let Some(file) = &output.file else { return true };
            let is_readable = !failed_addresses.contains(&file.address) && staging.is_readable(file);
            if !is_readable {
                failed_addresses.insert(file.address.clone());
            }
            is_readable
        });
        Ok(())
    }

    fn lock_entries(&self) -> MutexGuard<'_, HashMap<u128, CachedOutput>> {
        self.entries.lock().expect("the lock is not poisoned")
    }
}
