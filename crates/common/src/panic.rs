//! Catches the panics of libraries that panic on some malformed input.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

thread_local! {
    static IS_CATCHING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `operation`, and returns `None` if it panics. The panic is not printed, so the caller must report the input.
pub fn catch_panic<T>(operation: impl FnOnce() -> T) -> Option<T> {
    static INSTALL_HOOK: Once = Once::new();
    INSTALL_HOOK.call_once(|| {
        let previous_hook = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_CATCHING.get() {
                previous_hook(info);
            }
        }));
    });
    let was_catching = IS_CATCHING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(operation));
    IS_CATCHING.set(was_catching);
    result.ok()
}
