//! Operations on whole files and directories.

use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bytes::Bytes;
use cupel_common::{Error, Result};
use url::Url;
use uuid::Uuid;

use super::metadata::convert_metadata;
use crate::error::{map_io_error, not_found_as_none};
use crate::object_meta::ObjectMeta;
use crate::parallel::try_par_map;
use crate::temporary::is_in_removed_root;

/// The number of times that a parent directory is created. A concurrent cleanup may remove it while it is empty.
const MAX_DIRECTORY_RETRIES: usize = 5;

pub struct LocalPath(pub PathBuf);

#[derive(Clone, Copy)]
pub enum PublishMode {
    /// Fails if the file exists.
    Create,
    Overwrite,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Durability {
    Synced,
    Unsynced,
}

impl LocalPath {
    pub fn new(url: &Url) -> Result<Self> {
        url.to_file_path().map(Self).map_err(|()| Error::invalid(format!("{url} is not a path on this machine")))
    }

    /// Converts the error of `result`, and adds this path to its message.
    pub(super) fn map_error<T>(&self, result: io::Result<T>) -> Result<T> {
        result.map_err(|error| map_io_error(&self.0, &error))
    }

    /// Returns the metadata, or a `NotFound` error if `has_expected_type` rejects it.
    pub(super) fn read_metadata(&self, has_expected_type: fn(&Metadata) -> bool) -> Result<Metadata> {
        let metadata = self.map_error(fs::metadata(&self.0))?;
        if has_expected_type(&metadata) { Ok(metadata) } else { self.map_error(Err(io::ErrorKind::NotFound.into())) }
    }

    /// Runs `create_entry`, which adds an entry to this path's parent directory. If that directory is missing, creates
    /// it and retries.
    pub(super) fn create_in_parent<T>(
        &self,
        durability: Durability,
        create_entry: impl Fn() -> io::Result<T>,
    ) -> io::Result<T> {
        let mut result = create_entry();
        for _ in 0..MAX_DIRECTORY_RETRIES {
            if !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
                break;
            }
            result = create_directories(self.0.parent().unwrap_or(&self.0), durability).and_then(|()| create_entry());
        }
        result
    }

    pub fn get(&self) -> Result<Bytes> {
        self.map_error(fs::read(&self.0)).map(Bytes::from)
    }

    pub fn head(&self) -> Result<ObjectMeta> {
        Ok(convert_metadata(String::new(), &self.read_metadata(Metadata::is_file)?))
    }

    pub fn put(&self, bytes: Bytes) -> Result<()> {
        self.publish(PublishMode::Overwrite, |file| file.write_all(&bytes))
    }

    pub fn put_if_absent(&self, bytes: Bytes) -> Result<bool> {
        let Err(error) = self.publish(PublishMode::Create, |file| file.write_all(&bytes)) else { return Ok(true) };
        match not_found_as_none(self.get())? {
            Some(stored) if stored != bytes => Ok(false),
            // If the file contains `bytes` despite the error, it couldn't be synced.
            _ => Err(error),
        }
    }

    /// Writes and syncs a hidden temporary file, and then atomically gives it this path.
    pub fn publish(&self, mode: PublishMode, write_content: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
        let temp_path = self.0.with_file_name(format!(".{}.tmp", Uuid::new_v4().simple()));
        let result = self.create_in_parent(Durability::Synced, || File::create_new(&temp_path)).and_then(|mut file| {
            write_content(&mut file)?;
            file.sync_data()?;
            match mode {
                PublishMode::Create => fs::hard_link(&temp_path, &self.0),
                PublishMode::Overwrite => fs::rename(&temp_path, &self.0),
            }
        });
        let _ = fs::remove_file(&temp_path);
        self.map_error(result.and_then(|()| sync_parent(&self.0)))
    }

    pub fn delete_files(&self, urls: &[Url]) -> Result<()> {
        let delete_file = |url: &Url| {
            let path = Self::new(url)?;
            not_found_as_none(path.map_error(fs::remove_file(&path.0)))
        };
        // Deletes run in parallel, because freeing the cached pages of a large file is slow.
        try_par_map(urls, delete_file).map(drop)
    }

    pub fn delete_directory(&self) -> Result<()> {
        self.map_error(fs::remove_dir_all(&self.0))
    }

    /// Creates a hard link at `target`, or copies the bytes if that fails.
    pub fn copy_to(&self, target: &Self) -> Result<()> {
        let mut source_file = self.map_error(File::open(&self.0))?;
        match target.create_in_parent(Durability::Synced, || fs::hard_link(&self.0, &target.0)) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                target.publish(PublishMode::Overwrite, |file| io::copy(&mut source_file, file).map(drop))
            }
            // A vacuum keeps an uncommitted file only if it is recent, so the link needs a new modification time.
            _ => target.map_error(source_file.set_modified(SystemTime::now()).and_then(|()| sync_parent(&target.0))),
        }
    }
}

/// Creates `directory` and its missing ancestors. A new directory is an entry in its parent, so it is durable only
/// after that parent is synced.
fn create_directories(directory: &Path, durability: Durability) -> io::Result<()> {
    if is_in_removed_root(directory) {
        return Err(io::ErrorKind::NotFound.into());
    }
    if durability == Durability::Unsynced {
        return fs::create_dir_all(directory);
    }
    let missing_directories = Vec::from_iter(directory.ancestors().take_while(|ancestor| !ancestor.exists()));
    fs::create_dir_all(directory)?;
    for new_directory in missing_directories {
        sync_parent(new_directory)?;
    }
    Ok(())
}

fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| File::open(parent)?.sync_all())
}

/// Syncs a file or a directory. A directory that rejects the sync is ignored: it is an ancestor of the table that this
/// process didn't change.
pub fn sync_path(path: &Path) -> Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, ReadOnlyFilesystem};
    match File::open(path).and_then(|file| file.sync_all()) {
        Err(error) if matches!(error.kind(), PermissionDenied | InvalidInput | ReadOnlyFilesystem) && path.is_dir() => {
            Ok(())
        }
        result => result.map_err(|error| map_io_error(path, &error)),
    }
}
