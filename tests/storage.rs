//! `Storage` on an object store: directory markers, conditional puts and copies.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use cupel_common::ErrorKind;
use cupel_storage::join_url;
use futures::executor::block_on;
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use url::Url;

use crate::harness::TestLake;
use crate::harness::store::{Fault, FaultyStore};

fn list_names(lake: &TestLake, directory: &str) -> Option<Vec<String>> {
    let files = lake.storage.list(&lake.resolve_url(directory), &|name, _| !name.starts_with('_')).unwrap()?;
    Some(files.into_iter().map(|file| file.name).collect())
}

#[test]
fn listing_omits_only_directory_markers_and_deletion_removes_every_key() {
    let lake = TestLake::in_memory();
    for name in ["claim", "day=1", "day=1/a.csv", "day=2_$folder$", "empty=1", "v1.0", "v1.0/_SUCCESS", "x/empty"] {
        lake.storage.put(&lake.resolve_url(&format!("data/{name}")), "".into()).unwrap();
    }
    lake.storage.put(&lake.resolve_url("data/x"), "has content".into()).unwrap();

    assert_eq!(list_names(&lake, "data").unwrap(), ["claim", "day=1/a.csv", "empty=1", "x", "x/empty"]);
    lake.storage.delete_directory(&lake.resolve_url("data")).unwrap();
    assert_eq!(list_names(&lake, "data"), None);
}

/// Returns a lake whose first `failure_count` operations have `fault`, and its count of puts.
fn create_failing_lake(fault: Fault, failure_count: usize) -> (TestLake, Arc<AtomicUsize>) {
    let operation_count = AtomicUsize::new(0);
    let put_count = Arc::new(AtomicUsize::new(0));
    let counter = put_count.clone();
    let store = FaultyStore::from_fn(&Arc::default(), move |operation, _| {
        if operation == "put" {
            counter.fetch_add(1, SeqCst);
        }
        if operation_count.fetch_add(1, SeqCst) < failure_count { fault } else { Fault::None }
    });
    (TestLake::from_store(store), put_count)
}

#[test]
fn conditional_put_is_retried_after_transient_errors() {
    // The first put, its read-back and the second put fail.
    let (lake, put_count) = create_failing_lake(Fault::TransientError, 3);
    assert!(lake.storage.put_if_absent(&lake.resolve_url("commit"), "first".into()).unwrap());
    assert_eq!(put_count.load(SeqCst), 3);
    assert!(!lake.storage.put_if_absent(&lake.resolve_url("commit"), "second".into()).unwrap());
}

#[test]
fn conditional_put_is_not_retried_after_a_permanent_error() {
    let (lake, put_count) = create_failing_lake(Fault::PermanentError, 1);
    let error = lake.storage.put_if_absent(&lake.resolve_url("commit"), "first".into()).unwrap_err();
    assert_eq!(error.kind, ErrorKind::Failed);
    assert_eq!(put_count.load(SeqCst), 1);
}

#[test]
fn conditional_put_reports_the_write_that_precedes_its_retry() {
    for (late_content, expected) in [("own", true), ("another writer's", false)] {
        let files = Arc::new(InMemory::new());
        let put_count = AtomicUsize::new(0);
        let store = FaultyStore::from_fn(&files.clone(), move |operation, path| {
            if operation != "put" {
                return Fault::None;
            }
            if put_count.fetch_add(1, SeqCst) == 0 {
                return Fault::TransientError;
            }
            block_on(files.put(&path.into(), late_content.into())).unwrap();
            Fault::None
        });
        let lake = TestLake::from_store(store);
        assert_eq!(lake.storage.put_if_absent(&lake.resolve_url("commit"), "own".into()).unwrap(), expected);
        assert_eq!(lake.storage.get(&lake.resolve_url("commit")).unwrap(), late_content);
    }
}

#[test]
fn copy_on_azure_does_not_use_copy_blob() {
    let storage = TestLake::in_memory().storage;
    let reject_copy = |operation: &str, _: &str| if operation == "copy" { Fault::PermanentError } else { Fault::None };
    storage.register_object_store("az://lake", FaultyStore::from_fn(&Arc::default(), reject_copy));
    let container = Url::parse("az://lake/").unwrap();
    let source = join_url(&container, "source");
    let target = join_url(&container, "target");
    for size in [0, 1, 20 << 20] {
        let content: Vec<u8> = (0..size).map(|index| (index % 251) as u8).collect();
        storage.put(&source, content.clone().into()).unwrap();
        storage.copy(&source, &target).unwrap();
        storage.delete_file(&source).unwrap();
        assert!(storage.get(&target).unwrap() == content, "size {size}");
    }
    assert_eq!(storage.copy(&source, &target).unwrap_err().kind, ErrorKind::NotFound);
}
