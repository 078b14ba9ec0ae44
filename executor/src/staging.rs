//! The staging areas on this executor's disk.

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use cupel_common::{Error, Result};
use cupel_engine::staging::{ShuffleEnvironment, Staging};
use cupel_proto::shuffle::{AreaFetcher, ShuffleClient, resolve_staging_directory};
use cupel_proto::{Tls, configure_endpoint};
use cupel_storage::Storage;
use url::Url;

use crate::client_pool::ClientPool;

const MAX_RELEASED_IDS: usize = 256;

pub struct StagingAreas {
    /// Has no `job_id`.
    environment: ShuffleEnvironment,
    client: Arc<ShuffleClient>,
    state: Mutex<AreasState>,
}

#[derive(Default)]
struct AreasState {
    /// By area id.
    directories: HashMap<String, Arc<AreaDirectory>>,
    /// Also has those of released areas that a task still uses. Two owners of one path would delete each other's files.
    used_directories: HashMap<String, Weak<AreaDirectory>>,
    /// Most recent first. A task can start just after its area was released, and must not register it again.
    released_ids: VecDeque<String>,
}

impl AreasState {
    fn acquire_directory(&mut self, area_id: &str, work_directory: &Path) -> Arc<AreaDirectory> {
        self.used_directories.retain(|_, directory| directory.strong_count() > 0);
        let used_directory = self.used_directories.get(area_id).and_then(Weak::upgrade);
        let directory = used_directory.unwrap_or_else(|| Arc::new(AreaDirectory(work_directory.join(area_id))));
        self.used_directories.insert(area_id.to_owned(), Arc::downgrade(&directory));
        if !self.released_ids.iter().any(|id| id == area_id) {
            self.directories.insert(area_id.to_owned(), directory.clone());
        }
        directory
    }
}

/// Is deleted once its area is released and no task uses it.
pub struct AreaDirectory(PathBuf);

impl Drop for AreaDirectory {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

impl StagingAreas {
    pub fn new(work_directory: PathBuf, address: SocketAddr, tls: Tls) -> Self {
        let client = Arc::new(ShuffleClient::new(tls.clone()));
        let environment = ShuffleEnvironment {
            work_directory,
            job_id: String::new(),
            address: Some(address),
            client_pool: Some(Arc::new(ClientPool::default())),
            configure_endpoint: Some(Arc::new(move |endpoint| Ok(configure_endpoint(endpoint, &tls)?))),
        };
        Self { environment, client, state: Mutex::default() }
    }

    /// A task has to hold the returned directory until it ends.
    pub fn open_area(&self, area_id: &str, storage: Storage) -> Result<(Staging, Arc<AreaDirectory>)> {
        let path = resolve_staging_directory(&self.environment.work_directory, area_id)?;
        let url = Url::from_directory_path(&path)
            .map_err(|()| Error::failed(format!("the work directory {} is not absolute", path.display())))?;
        let directory = self.lock_state().acquire_directory(area_id, &self.environment.work_directory);
        let fetcher = AreaFetcher { client: self.client.clone(), area_id: area_id.to_owned() };
        let environment = ShuffleEnvironment { job_id: area_id.to_owned(), ..self.environment.clone() };
        Ok((Staging::for_executor(storage, url, environment, Box::new(fetcher)), directory))
    }

    /// Blocks while it deletes the area's files.
    pub fn release_area(&self, area_id: String) {
        let mut state = self.lock_state();
        let directory = state.directories.remove(&area_id);
        state.released_ids.push_front(area_id);
        state.released_ids.truncate(MAX_RELEASED_IDS);
        drop(state);
        drop(directory);
    }

    pub fn release_all_areas(&self) {
        self.lock_state().directories.clear();
    }

    /// Whether a running job may still need a file of this executor.
    pub fn has_files(&self) -> bool {
        self.lock_state().directories.values().any(|directory| directory.0.exists())
    }

    fn lock_state(&self) -> MutexGuard<'_, AreasState> {
        self.state.lock().expect("the lock is not poisoned")
    }
}

#[cfg(test)]
mod tests {
    use cupel_storage::TempDirectory;

    use super::*;

    #[test]
    fn task_from_before_a_reconnection_does_not_delete_later_files() {
        let work_directory = TempDirectory::create().unwrap();
        let path = work_directory.path().join("area");
        let mut state = AreasState::default();
        let cancelled_task = state.acquire_directory("area", work_directory.path());
        state.directories.clear();
        drop(state.acquire_directory("area", work_directory.path()));
        fs::create_dir(&path).unwrap();
        drop(cancelled_task);
        assert!(path.exists());
        state.directories.clear();
        assert!(!path.exists());
    }
}
