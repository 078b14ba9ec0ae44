//! An in-memory object store with fault injection.

use std::fmt;
use std::future::ready;
use std::sync::Arc;

use async_trait::async_trait;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The operation succeeds.
    None,
    /// The operation has no effect, and returns an error that is not retryable.
    PermanentError,
    /// The operation takes effect, but returns an error.
    LostResponse,
    /// The operation has no effect, and returns a retryable error.
    TransientError,
    /// A conditional put overwrites, as on some S3-compatible stores.
    IgnoredPrecondition,
}

/// Receives the name and the path of each operation before it runs, and returns the fault to inject.
pub type FaultInjector = Arc<dyn Fn(&'static str, String) -> BoxFuture<'static, Fault> + Send + Sync>;

#[derive(Clone)]
pub struct FaultyStore {
    pub inner: Arc<InMemory>,
    pub injector: FaultInjector,
}

impl FaultyStore {
    /// Wraps `inner` with a synchronous [`FaultInjector`].
    pub fn from_fn(
        inner: &Arc<InMemory>,
        select_fault: impl Fn(&str, &str) -> Fault + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            inner: inner.clone(),
            injector: Arc::new(move |operation, path| Box::pin(ready(select_fault(operation, &path)))),
        })
    }

    async fn run_operation<T, F: Future<Output = Result<T>>>(
        &self,
        operation: &'static str,
        path: &Path,
        execute: impl FnOnce(Fault) -> F,
    ) -> Result<T> {
        let fault = (self.injector)(operation, path.to_string()).await;
        let permanent_error = Error::PermissionDenied { path: path.to_string(), source: "an injected fault".into() };
        match fault {
            Fault::None | Fault::IgnoredPrecondition => execute(fault).await,
            Fault::PermanentError => Err(permanent_error),
            Fault::LostResponse => execute(fault).await.and(Err(permanent_error)),
            Fault::TransientError => {
                Err(Error::Generic { store: "test", source: "an injected transient error".into() })
            }
        }
    }
}

impl fmt::Debug for FaultyStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("FaultyStore")
    }
}

impl fmt::Display for FaultyStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[async_trait]
impl ObjectStore for FaultyStore {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let put = |fault| {
            let options = if fault == Fault::IgnoredPrecondition { PutOptions::default() } else { options };
            self.inner.put_opts(path, payload, options)
        };
        self.run_operation("put", path, put).await
    }

    async fn put_multipart_opts(&self, path: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.run_operation("put", path, |_| self.inner.put_multipart_opts(path, options)).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.run_operation("get", path, |_| self.inner.get_opts(path, options)).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let store = self.clone();
        let delete = move |path: Path| {
            let store = store.clone();
            async move { store.run_operation("delete", &path, |_| store.inner.delete(&path)).await.map(|()| path) }
        };
        paths.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let store = self.clone();
        let prefix = prefix.cloned().unwrap_or_default();
        let listing = async move {
            store.run_operation("list", &prefix, |_| async { Ok(store.inner.list(Some(&prefix))) }).await
        };
        stream::once(listing).try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.run_operation("list", &prefix.cloned().unwrap_or_default(), |_| self.inner.list_with_delimiter(prefix))
            .await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.run_operation("copy", to, |_| self.inner.copy_opts(from, to, options)).await
    }
}
