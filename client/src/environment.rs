//! Reads the client's environment: the host's resources, the certificates, the date, paths and pipeline files.

use std::path::Path;
use std::{env, fs, thread};

use chrono::{NaiveDate, Utc};
use cupel_common::config::{PipelineFile, resolve_url};
use cupel_common::{Error, Result};
use cupel_proto::Tls;
use cupel_storage::{DiskCache, Storage};
use etcetera::{BaseStrategy, choose_base_strategy};
use sysinfo::{MemoryRefreshKind, RefreshKind, System};
use tokio::runtime::Handle;
use url::Url;

use crate::cli::GlobalOptions;

/// With less memory, a task can't hold its buffers.
const MIN_CORE_MEMORY_BYTES: u64 = 128 << 20;
/// The memory limit if the host's memory can't be read.
const FALLBACK_MEMORY_BYTES: u64 = 1 << 30;

/// Returns an executor's `(core_count, memory_limit_bytes)`. The core count is lowered until each core has
/// [`MIN_CORE_MEMORY_BYTES`].
pub fn compute_executor_resources(options: &GlobalOptions) -> (u32, u64) {
    let memory_limit_bytes = options.memory_limit_bytes.unwrap_or_else(compute_default_memory_limit);
    let count_host_cores = || thread::available_parallelism().map_or(1, |count| count.get() as u32);
    let requested_core_count = options.core_count.unwrap_or_else(count_host_cores);
    let core_count = u64::from(requested_core_count).min(memory_limit_bytes / MIN_CORE_MEMORY_BYTES);
    (core_count as u32, memory_limit_bytes)
}

/// Returns half of the host's memory, or half of the container's limit if that is lower.
fn compute_default_memory_limit() -> u64 {
    let refresh_kind = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    System::new_with_specifics(refresh_kind).map_or(FALLBACK_MEMORY_BYTES, |system| {
        let container_bytes = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
        (system.total_memory().min(container_bytes) / 2).max(MIN_CORE_MEMORY_BYTES)
    })
}

/// Returns the storage of a process that runs tasks, with its cache of key indexes.
pub fn create_cached_storage(options: &GlobalOptions) -> Storage {
    let find_default_directory = || Some(choose_base_strategy().ok()?.cache_dir().join("cupel"));
    let directory =
        options.cache_directory.clone().or_else(find_default_directory).filter(|_| options.max_cache_size.0 > 0);
    let cache = directory.map(|directory| DiskCache::new(directory.join("key-index"), options.max_cache_size.0));
    Storage::new(Handle::current()).with_cache(cache)
}

pub fn load_tls(options: &GlobalOptions) -> Result<Tls> {
    let directory = match &options.tls_directory {
        Some(directory) => directory.clone(),
        None => choose_base_strategy()
            .map_err(|_| Error::invalid("there is no home directory for the default certificates; set --tls-dir"))?
            .config_dir()
            .join("cupel/tls"),
    };
    Tls::load_or_create(&directory).map_err(|error| {
        Error::invalid(format!("can't load the certificates in {}: {error}; check --tls-dir", directory.display()))
    })
}

/// Returns `date`, or the current date in UTC if it is `None`.
pub fn resolve_date(date: Option<NaiveDate>) -> NaiveDate {
    date.unwrap_or_else(|| Utc::now().date_naive())
}

pub fn load_pipeline_file(path: &Path) -> Result<PipelineFile> {
    let file_name = path.display().to_string();
    if path.is_dir() {
        return Err(Error::invalid(format!(
            "{file_name} is a directory; give a pipeline file, which `cupel init` can draft"
        )));
    }
    let text = fs::read_to_string(path)
        .map_err(|error| Error::invalid(format!("can't read the pipeline file {file_name}: {error}")))?;
    let base_url = resolve_directory_url(path.parent().unwrap_or(path))?;
    PipelineFile::parse(&text, &file_name, base_url, &|variable| env::var(variable).ok())
}

/// Resolves a path or URL from the command line against the current directory.
pub fn resolve_path_argument(path: &str) -> Result<Url> {
    resolve_url(&get_current_directory_url()?, path)
}

/// Resolves the path of each `(name, path)` of `tables` against the current directory.
pub fn resolve_named_paths(tables: Vec<(String, String)>) -> Result<Vec<(String, Url)>> {
    tables.into_iter().map(|(name, path)| Ok((name, resolve_path_argument(&path)?))).collect()
}

/// Returns `base_path` if it does not exist. Otherwise appends `separator` and the lowest unused number from 2.
pub fn find_unused_path(base_path: &str, separator: char) -> String {
    let mut path = base_path.to_owned();
    let mut number = 1;
    while Path::new(&path).exists() {
        number += 1;
        path = format!("{base_path}{separator}{number}");
    }
    path
}

pub fn get_current_directory_url() -> Result<Url> {
    resolve_directory_url(Path::new("."))
}

/// Returns the canonical URL of a local `directory`, so that a file has one URL however its path is written.
fn resolve_directory_url(directory: &Path) -> Result<Url> {
    let directory = if directory.as_os_str().is_empty() { Path::new(".") } else { directory };
    let canonical_path = directory
        .canonicalize()
        .map_err(|error| Error::invalid(format!("can't resolve the directory {}: {error}", directory.display())))?;
    Url::from_directory_path(&canonical_path)
        .map_err(|()| Error::invalid(format!("can't convert the path {} to a URL", canonical_path.display())))
}
