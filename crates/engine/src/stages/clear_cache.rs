//! Clears each executor's caches of key indexes, which have hashes of the keys that a purge has erased.

use std::sync::Arc;

use cupel_common::Result;
use serde::{Deserialize, Serialize};

use crate::shard_filters::SHARD_FILTERS;
use crate::stage::{Stage, TaskContext};

#[derive(Serialize, Deserialize)]
pub struct ClearCacheStage;

impl Stage for ClearCacheStage {
    const NAME: &str = "clear_cache";
    /// The executor's address. An embedded one has none.
    type Task = Option<Arc<str>>;
    type Output = ();

    fn get_preferred_address(address: &Self::Task) -> Option<Arc<str>> {
        address.clone()
    }

    fn run(&self, _: Self::Task, context: &TaskContext<'_>) -> Result<()> {
        SHARD_FILTERS.clear();
        context.storage.clear_cache()
    }
}
