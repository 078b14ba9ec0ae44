//! Private temporary directories that don't outlive their process.
//!
//! All of a process's [`TempDirectory`]s are in one root, `$TMPDIR/cupel-tmp-<id>`, which has mode 0700. The process
//! holds a lock on a file in that root. The kernel releases the lock however the process ends, so
//! [`remove_abandoned_directories`] can tell a dead process's root from a running one's.

use std::ffi::OsStr;
use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fs, io};

use cupel_common::{Error, Result};
use uuid::Uuid;

const ROOT_PREFIX: &str = "cupel-tmp-";
const LOCK_FILE_NAME: &str = "lock";
/// The attempt limit of an operation that races with another thread or process.
const MAX_ATTEMPTS: usize = 20;

static STATE: Mutex<State> = Mutex::new(State { root: None, is_exiting: false });

struct State {
    root: Option<Arc<Root>>,
    is_exiting: bool,
}

fn lock_state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A directory that only this user can access. Dropping it removes it.
pub struct TempDirectory {
    path: PathBuf,
    /// This is `None` only during `drop`.
    root: Option<Arc<Root>>,
}

impl TempDirectory {
    pub fn create() -> Result<Self> {
        let parent = std::env::temp_dir();
        Self::create_in_root(&parent).map_err(|error| {
            Error::failed(format!("can't create a temporary directory in {}: {error}; set TMPDIR", parent.display()))
        })
    }

    fn create_in_root(parent: &Path) -> io::Result<Self> {
        let mut state = lock_state();
        if state.is_exiting {
            return Err(io::Error::other("the process is exiting"));
        }
        let root = match state.root.clone().filter(|root| root.path.exists()) {
            Some(root) => root,
            None => Arc::new(Root::create(&std::path::absolute(parent)?)?),
        };
        let path = root.path.join(Uuid::new_v4().simple().to_string());
        create_private_directory(&path)?;
        state.root = Some(root.clone());
        Ok(Self { path, root: Some(root) })
    }

    /// Returns the absolute path.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for TempDirectory {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
        // The last user removes the root while it holds the mutex, so that the process can't exit in between.
        let mut state = lock_state();
        self.root = None;
        if state.root.as_ref().is_some_and(|root| Arc::strong_count(root) == 1) {
            state.root = None;
        }
    }
}

/// Removes all of this process's temporary directories, and prevents new ones. Call it just before exiting.
pub fn remove_process_directories() {
    let mut state = lock_state();
    state.is_exiting = true;
    if let Some(root) = &state.root {
        root.remove();
    }
}

/// Removes the temporary directories of this user's processes that were killed.
pub fn remove_abandoned_directories() {
    remove_abandoned_roots(&std::env::temp_dir());
}

/// Returns whether `path` is in a root that no longer exists. Creating it would leave a root that isn't private.
pub(super) fn is_in_removed_root(path: &Path) -> bool {
    path.ancestors().any(|ancestor| ancestor.file_name().is_some_and(is_root_name) && !ancestor.exists())
}

struct Root {
    path: PathBuf,
    _lock_file: File,
    /// `systemd-tmpfiles` skips a locked directory when it deletes old files.
    _directory_lock: File,
}

impl Root {
    fn create(parent: &Path) -> io::Result<Self> {
        for _ in 0..MAX_ATTEMPTS {
            let path = parent.join(format!("{ROOT_PREFIX}{}", Uuid::new_v4().simple()));
            create_private_directory(&path)?;
            // Until the root is locked, another process may remove it as abandoned.
            let lock_file = match open_lock_file(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                result => result?,
            };
            // On a file system without locks, no other process gets the lock either.
            if matches!(lock_file.try_lock(), Err(TryLockError::WouldBlock)) || !is_current_lock(&lock_file, &path) {
                continue;
            }
            let directory = File::open(&path)?;
            let _ = directory.try_lock_shared();
            return Ok(Self { path, _lock_file: lock_file, _directory_lock: directory });
        }
        Err(io::Error::other(format!("another process removed it {MAX_ATTEMPTS} times")))
    }

    /// Retries, because running tasks may still add files.
    fn remove(&self) {
        for _ in 0..MAX_ATTEMPTS {
            if fs::remove_dir_all(&self.path).is_ok() || !self.path.exists() {
                return;
            }
        }
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        self.remove();
    }
}

fn create_private_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(path)
}

fn is_root_name(name: &OsStr) -> bool {
    let id = name.to_str().and_then(|name| name.strip_prefix(ROOT_PREFIX));
    id.is_some_and(|id| Uuid::try_parse(id).is_ok())
}

fn open_lock_file(root: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).mode(0o600).open(root.join(LOCK_FILE_NAME))
}

/// Returns whether `lock_file` is still linked in `root`.
fn is_current_lock(lock_file: &File, root: &Path) -> bool {
    match (lock_file.metadata(), fs::metadata(root.join(LOCK_FILE_NAME))) {
        (Ok(opened), Ok(linked)) => opened.ino() == linked.ino(),
        _ => false,
    }
}

fn remove_abandoned_roots(parent: &Path) {
    // SAFETY: `geteuid` has no arguments and can't fail.
    let user_id = unsafe { libc::geteuid() };
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| is_root_name(&entry.file_name())) {
        // `DirEntry::metadata` doesn't follow a symbolic link.
        if entry.metadata().is_ok_and(|metadata| metadata.is_dir() && metadata.uid() == user_id) {
            // The next process retries after a failure.
            let _ = remove_root_if_unlocked(&entry.path());
        }
    }
}

fn remove_root_if_unlocked(root: &Path) -> io::Result<()> {
    let lock_file = open_lock_file(root)?;
    if lock_file.try_lock().is_err() || !is_current_lock(&lock_file, root) {
        return Ok(());
    }
    for entry in fs::read_dir(root)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            fs::remove_dir_all(entry.path())?;
        } else if entry.file_name() != LOCK_FILE_NAME {
            fs::remove_file(entry.path())?;
        }
    }
    // If the root's creator makes a new lock file after this one is unlinked, `remove_dir` fails and leaves it intact.
    fs::remove_file(root.join(LOCK_FILE_NAME))?;
    fs::remove_dir(root)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn directory_is_private_and_is_removed_on_drop() {
        let directory = TempDirectory::create().unwrap();
        let path = directory.path().to_owned();
        for private_path in [&path, path.parent().unwrap()] {
            assert_eq!(fs::metadata(private_path).unwrap().mode() & 0o777, 0o700);
        }
        fs::write(path.join("rows"), "1").unwrap();
        drop(directory);
        assert!(!path.exists());
    }

    #[test]
    fn only_unlocked_roots_are_removed() {
        let parent = TempDirectory::create().unwrap();
        let locked_root = Root::create(parent.path()).unwrap();
        let abandoned_root = parent.path().join(format!("{ROOT_PREFIX}{}", Uuid::new_v4().simple()));
        let unrelated_directory = parent.path().join(format!("{ROOT_PREFIX}notes"));
        let link = parent.path().join(format!("{ROOT_PREFIX}{}", Uuid::new_v4().simple()));
        fs::create_dir_all(abandoned_root.join("spill")).unwrap();
        fs::create_dir_all(unrelated_directory.join("data")).unwrap();
        std::os::unix::fs::symlink(&unrelated_directory, &link).unwrap();

        remove_abandoned_roots(parent.path());

        assert!(locked_root.path.join(LOCK_FILE_NAME).exists());
        assert!(unrelated_directory.join("data").exists());
        assert!(!abandoned_root.exists());
        assert!(is_in_removed_root(&abandoned_root.join("spill")));
    }
}
