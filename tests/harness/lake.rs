//! The storage of one test, and functions that read its tables.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};

use arrow::json::ArrayWriter;
use cupel_common::options::ExecutionOptions;
use cupel_executor::STACK_BYTES;
use cupel_storage::{Storage, join_url};
use cupel_table::parquet::DataFileReader;
use cupel_table::{Catalog, PathCatalog, Table, TableFormat};
use object_store::ObjectStore;
use object_store::memory::InMemory;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};
use url::Url;

use super::config::merge_config;

pub static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().thread_stack_size(STACK_BYTES).enable_all().build().unwrap());

pub fn resolve_repository_path(relative_path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(relative_path)
}

/// A storage root and a pipeline file. Clones share the files and the warnings.
#[derive(Clone)]
pub struct TestLake {
    pub root: Url,
    pub storage: Storage,
    /// The sections that are merged into the default pipeline file.
    pub config_overrides: Value,
    /// The format of the tables that jobs create.
    pub table_format: TableFormat,
    pub execution_options: ExecutionOptions,
    /// Lowers the executor's memory limit for each job.
    pub memory_limit_bytes: Option<u64>,
    pub(super) warnings: Arc<Mutex<Vec<String>>>,
    _temp_directory: Option<Arc<TempDir>>,
}

impl TestLake {
    /// Creates a lake in a temporary directory whose name needs escaping in a URL.
    pub fn local() -> Self {
        let directory = tempfile::Builder::new().prefix("lake 100%é#").tempdir().unwrap();
        Self {
            root: Url::from_directory_path(directory.path().canonicalize().unwrap()).unwrap(),
            _temp_directory: Some(Arc::new(directory)),
            ..Self::in_memory()
        }
    }

    pub fn in_memory() -> Self {
        Self::from_store(Arc::new(InMemory::new()))
    }

    pub fn from_store(store: Arc<dyn ObjectStore>) -> Self {
        let storage = Storage::new(RUNTIME.handle().clone());
        storage.register_object_store("s3://lake", store);
        Self {
            root: "s3://lake/".parse().unwrap(),
            storage,
            config_overrides: json!({}),
            table_format: TableFormat::Delta,
            execution_options: ExecutionOptions::default(),
            memory_limit_bytes: None,
            warnings: Arc::default(),
            _temp_directory: None,
        }
    }

    /// Returns a clone in which `overrides` replaces `config_overrides`.
    pub fn with_config(&self, overrides: Value) -> Self {
        Self { config_overrides: overrides, ..self.clone() }
    }

    pub fn with_format(&self, table_format: TableFormat) -> Self {
        Self { table_format, ..self.clone() }
    }

    pub fn resolve_url(&self, relative_path: &str) -> Url {
        join_url(&self.root, relative_path)
    }

    /// Panics unless the lake is on the local file system.
    pub fn resolve_path(&self, relative_path: &str) -> PathBuf {
        self.resolve_url(relative_path).to_file_path().unwrap()
    }

    /// Writes the file `name` in `bronze`, the default source directory.
    pub fn put_source_file(&self, name: &str, content: impl Into<Vec<u8>>) {
        self.storage.put(&self.resolve_url(&format!("bronze/{name}")), content.into().into()).unwrap();
    }

    pub fn load_table(&self, table_path: &str) -> Table {
        PathCatalog.load_table(&self.storage, &self.resolve_url(table_path)).unwrap()
    }

    /// Returns each row as a JSON object. A table that does not exist has no rows.
    pub fn read_rows(&self, table_path: &str) -> Vec<Value> {
        let table = self.load_table(table_path);
        let Some(descriptor) = table.get_descriptor().unwrap() else { return Vec::new() };
        let reader = DataFileReader::new(&self.storage, &descriptor, descriptor.list_column_indexes());
        let mut writer = ArrayWriter::new(Vec::new());
        for file in table.list_files().unwrap() {
            reader.read_live_rows(&file, &[], |batch| Ok(writer.write(&batch)?)).unwrap();
        }
        writer.finish().unwrap();
        serde_json::from_slice(&writer.into_inner()).unwrap()
    }

    /// Returns one line per row, in sorted order, with the values of `column_names` separated by spaces.
    pub fn read_lines(&self, table_path: &str, column_names: &[&str]) -> Vec<String> {
        let format_value = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let format_row =
            |row: &Value| Vec::from_iter(column_names.iter().map(|name| format_value(&row[name]))).join(" ");
        let mut lines: Vec<String> = self.read_rows(table_path).iter().map(format_row).collect();
        lines.sort();
        lines
    }

    /// Returns silver's `n` by `id`, and asserts that `id` is unique.
    pub fn read_silver_values(&self) -> BTreeMap<String, i64> {
        let rows = self.read_rows("silver");
        let values_by_id: BTreeMap<_, _> =
            rows.iter().map(|row| (row["id"].as_str().unwrap().to_owned(), row["n"].as_i64().unwrap())).collect();
        assert_eq!(values_by_id.len(), rows.len(), "silver has a duplicate id");
        values_by_id
    }

    /// Returns the paths of all files below `directory`, relative to it.
    pub fn list_files(&self, directory: &str) -> BTreeSet<String> {
        let listing = self.storage.list(&self.resolve_url(directory), &|_, _| true).unwrap();
        listing.into_iter().flatten().map(|file| file.name).collect()
    }

    /// Copies `source_directory` of the repository to `target_directory` of the lake. It skips directories named
    /// `lake`, which hold the output of examples that were run in the checkout.
    pub fn import_directory(&self, source_directory: &str, target_directory: &str) {
        let source_url = Url::from_directory_path(resolve_repository_path(source_directory)).unwrap();
        for file in self.storage.list(&source_url, &|name, _| name != "lake").unwrap().unwrap() {
            let bytes = self.storage.get(&join_url(&source_url, &file.name)).unwrap();
            self.storage.put(&self.resolve_url(&format!("{target_directory}/{}", file.name)), bytes).unwrap();
        }
    }

    /// Returns silver's staged files, outboxes, and data files that no commit ever added.
    pub fn list_orphan_files(&self) -> Vec<String> {
        if self.table_format == TableFormat::Iceberg {
            return self.list_iceberg_orphan_files();
        }
        let files = self.list_files("silver");
        let read_text = |name: &String| {
            String::from_utf8(self.storage.get(&self.resolve_url(&format!("silver/{name}"))).unwrap().into()).unwrap()
        };
        let commit_files = files.iter().filter(|name| name.starts_with("_delta_log/") && name.ends_with(".json"));
        let log_text: String = commit_files.map(read_text).collect();
        let is_uncommitted =
            |name: &str| !name.starts_with('_') && !log_text.contains(name.rsplit('/').next().unwrap());
        files
            .into_iter()
            .filter(|name| name.starts_with("_cupel/staging") || name.contains(".outbox") || is_uncommitted(name))
            .collect()
    }

    fn list_iceberg_orphan_files(&self) -> Vec<String> {
        let table = self.load_table("silver");
        let list_version = |version| table.load_version(version).unwrap().list_files().unwrap();
        let committed_paths =
            BTreeSet::from_iter((1..table.next_version()).flat_map(list_version).map(|file| file.path));
        let is_uncommitted = |name: &String| name.starts_with("data/") && !committed_paths.contains(name);
        let is_temporary = |name: &String| name.starts_with("staging/") || name.contains(".outbox");
        let temporary_files = self.list_files("_cupel/silver").into_iter().filter(is_temporary);
        self.list_files("silver").into_iter().filter(is_uncommitted).chain(temporary_files).collect()
    }

    /// Returns the warnings of all jobs so far.
    pub fn list_warnings(&self) -> Vec<String> {
        self.warnings.lock().unwrap().clone()
    }

    pub fn has_warning(&self, fragment: &str) -> bool {
        self.list_warnings().iter().any(|warning| warning.contains(fragment))
    }
}

/// Returns a clone of `lake` whose pipeline has only `columns`, with the first as the key, and no rules or partitions.
/// `overrides` is merged last.
pub fn declare_columns(lake: &TestLake, columns: Value, overrides: Value) -> TestLake {
    let mut config = json!({
        "silver": {"partition_by": null},
        "dedup": {"key": [columns[0]["name"]], "latest_by": null},
        "columns": columns,
        "rules": [],
    });
    merge_config(&mut config, &overrides);
    lake.with_config(config)
}
