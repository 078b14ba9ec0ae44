//! Runs the tasks of background jobs.

use std::{panic, thread};

use cupel_common::{Error, Result};
use cupel_engine::STACK_BYTES;
use tokio::runtime::Handle;
use tracing::Span;

/// A thread with this value gets about a tenth of a core that another thread also needs.
const BACKGROUND_NICE_VALUE: i32 = 10;

/// Runs `task` on a new thread, because an unprivileged process can't raise the priority of a thread again.
pub fn run_at_low_priority<T: Send>(task: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let runtime = Handle::current();
    let span = Span::current();
    let run_task = || {
        // Other systems have one nice value for the whole process.
        if cfg!(target_os = "linux") {
            let _ = rustix::process::nice(BACKGROUND_NICE_VALUE);
        }
        let _runtime_guard = runtime.enter();
        span.in_scope(task)
    };
    thread::scope(|scope| {
        let builder = thread::Builder::new().stack_size(STACK_BYTES);
        let join_handle = builder.spawn_scoped(scope, run_task).map_err(Error::failed)?;
        join_handle.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}
