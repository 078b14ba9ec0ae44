//! The lifetime of a job's staging area.

use std::sync::{Arc, Mutex, MutexGuard};

use cupel_common::{Error, Result};
use cupel_engine::staging::StagingArea;
use cupel_storage::{TempDirectory, is_local};
use url::Url;
use uuid::Uuid;

use crate::runner::StageRunner;

/// Creates an area on first use, and releases it on drop.
pub struct JobStaging {
    runner: Arc<dyn StageRunner>,
    /// With its directory, if that is a temporary one.
    current: Mutex<Option<(StagingArea, Option<TempDirectory>)>>,
}

impl JobStaging {
    pub fn new(runner: Arc<dyn StageRunner>) -> Self {
        Self { runner, current: Mutex::default() }
    }

    pub fn get_area(&self) -> Result<StagingArea> {
        let mut current = self.lock_current();
        let (area, _) = match &mut *current {
            Some(existing) => existing,
            empty => empty.insert(self.create_area()?),
        };
        Ok(area.clone())
    }

    /// Makes an embedded cluster stage in `directory`, which the caller deletes, if that is local. The disk that holds a
    /// table has capacity for its batches, while the temporary directory may be small or in memory.
    pub fn prefer_directory(&self, directory: Url) {
        if self.runner.is_embedded() && is_local(&directory) {
            *self.lock_current() = Some((StagingArea::Directory(directory), None));
        }
    }

    /// Frees the staged files. Later stages get a new area.
    pub fn release_area(&self) {
        if let Some((StagingArea::Executors(area_id), _)) = self.lock_current().take() {
            self.runner.release_staging_area(area_id);
        }
    }

    fn create_area(&self) -> Result<(StagingArea, Option<TempDirectory>)> {
        if !self.runner.is_embedded() {
            return Ok((StagingArea::Executors(Uuid::new_v4().simple().to_string()), None));
        }
        let directory = TempDirectory::create()?;
        let url = Url::from_directory_path(directory.path())
            .map_err(|()| Error::failed(format!("{} is not an absolute path", directory.path().display())))?;
        Ok((StagingArea::Directory(url), Some(directory)))
    }

    fn lock_current(&self) -> MutexGuard<'_, Option<(StagingArea, Option<TempDirectory>)>> {
        self.current.lock().expect("the lock is not poisoned")
    }
}

impl Drop for JobStaging {
    fn drop(&mut self) {
        self.release_area();
    }
}
