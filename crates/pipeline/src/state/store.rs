//! The locations and the envelope of a pipeline's state files.

use std::collections::BTreeSet;

use cupel_common::config::PipelineFile;
use cupel_common::summary::get_serde_name;
use cupel_common::{Context, Error, Result};
use cupel_storage::{Storage, display_url, join, join_url};
use cupel_table::{STATE_DIRECTORY_NAME, Table, TableFormat};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use url::Url;
use xxhash_rust::xxh3::xxh3_64;

use super::checkpoint::PipelineCheckpoint;
use super::outbox::Outbox;
use super::transaction_id::TransactionId;
use crate::tables::{SecondaryTable, resolve_state_directory};

/// Version 2 only adds keys, which a release that knows version 1 would drop.
const FORMAT_VERSION: u32 = 2;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    content: T,
}

pub fn save_versioned(storage: &Storage, url: &Url, content: &impl Serialize) -> Result<()> {
    storage.put(url, serde_json::to_vec(&Versioned { version: FORMAT_VERSION, content })?.into())
}

pub fn load_versioned<T: DeserializeOwned>(storage: &Storage, url: &Url) -> Result<T> {
    let bytes = storage.get(url)?;
    let stored: Versioned<&RawValue> = serde_json::from_slice(&bytes).context(display_url(url))?;
    if stored.version > FORMAT_VERSION {
        let path = display_url(url);
        return Err(Error::failed(format!("{path} was written by a newer release of Cupel; upgrade this one")));
    }
    serde_json::from_str(stored.content.get()).context(display_url(url))
}

pub struct StateStore {
    /// The pipeline's name, as a directory name.
    directory_name: String,
    /// The target table's state directory, which its pipelines share.
    root: Url,
    pub directory: Url,
    pub staging_root: Url,
}

impl StateStore {
    pub fn new(config: &PipelineFile, target: &Table) -> Result<Self> {
        let root = resolve_state_directory(config, target)?;
        let readable_name: String = config.name.chars().filter(char::is_ascii_alphanumeric).take(40).collect();
        let directory_name = format!("{readable_name}-{:016x}", xxh3_64(config.name.as_bytes()));
        Ok(Self {
            directory: join_url(&root, &format!("state/{directory_name}")),
            staging_root: join_url(&root, &format!("staging/{directory_name}")),
            directory_name,
            root,
        })
    }

    pub fn get_file_url(&self, id: TransactionId, extension: &str) -> Url {
        join_url(&self.directory, &format!("{id}.{extension}"))
    }

    pub fn get_staging_url(&self, id: TransactionId) -> Url {
        join_url(&self.staging_root, &id.to_string())
    }

    /// The file by which an abandoned transaction is found. It is written first and deleted last.
    pub fn get_marker_url(&self, id: TransactionId) -> Url {
        join_url(&self.get_staging_url(id), "claim")
    }

    /// The directory of `table` for records that are too large for a cell. It has one below it for each transaction.
    pub fn get_oversized_record_root(&self, table: &Table) -> Url {
        let root = match table.format() {
            TableFormat::Delta => &join_url(table.url(), STATE_DIRECTORY_NAME),
            TableFormat::Iceberg => &self.root,
        };
        join_url(root, &format!("records/{}", self.directory_name))
    }

    pub fn get_oversized_record_directory(&self, table: &Table, id: TransactionId) -> Url {
        join_url(&self.get_oversized_record_root(table), &id.to_string())
    }

    pub fn get_outbox_root(&self, id: TransactionId) -> Url {
        self.get_file_url(id, "outbox")
    }

    /// Where the data files of a pending commit to `table` are kept.
    pub fn get_outbox_directory(&self, id: TransactionId, table: SecondaryTable) -> Url {
        join_url(&self.get_outbox_root(id), &get_serde_name(table))
    }

    fn get_outbox_url(&self, id: TransactionId) -> Url {
        join_url(&self.get_outbox_root(id), "outbox.json")
    }

    pub fn load_checkpoint(&self, storage: &Storage, id: TransactionId) -> Result<PipelineCheckpoint> {
        load_versioned(storage, &self.get_file_url(id, "json"))
    }

    pub fn load_outbox(&self, storage: &Storage, id: TransactionId) -> Result<Outbox> {
        load_versioned(storage, &self.get_outbox_url(id))
    }

    pub fn save(&self, storage: &Storage, checkpoint: &PipelineCheckpoint, outbox: &Outbox) -> Result<()> {
        let id = checkpoint.transaction_id;
        let (checkpoint_result, outbox_result) = join(
            || save_versioned(storage, &self.get_file_url(id, "json"), checkpoint),
            || save_versioned(storage, &self.get_outbox_url(id), outbox),
        );
        checkpoint_result.and(outbox_result)
    }

    /// Returns the last transaction of `application_id` that has a checkpoint and no marker, and so has committed.
    pub fn find_committed_transaction(&self, storage: &Storage, application_id: &str) -> Result<Option<TransactionId>> {
        let files = storage.list(&self.directory, &|_, depth| depth == 0)?.unwrap_or_default();
        let ids: BTreeSet<TransactionId> =
            files.iter().filter_map(|file| TransactionId::parse(file.name.strip_suffix(".json")?)).collect();
        for id in ids.into_iter().rev() {
            let has_marker = storage.head(&self.get_marker_url(id))?.is_some();
            if !has_marker && self.load_checkpoint(storage, id)?.application_id == application_id {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }
}
