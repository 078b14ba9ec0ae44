//! Runs blocking storage operations concurrently.

use std::panic::resume_unwind;
use std::thread::{self, ScopedJoinHandle};

use cupel_common::Result;

const MAX_THREAD_COUNT: usize = 16;

/// Applies `operation` to `items` on several threads, so that their I/O overlaps. The results are in input order.
pub fn try_par_map<T: Sync, R: Send>(items: &[T], operation: impl Fn(&T) -> Result<R> + Sync) -> Result<Vec<R>> {
    if items.len() <= 1 {
        return items.iter().map(operation).collect();
    }
    let map_chunk = |chunk: &[T]| chunk.iter().map(&operation).collect::<Result<Vec<R>>>();
    thread::scope(|scope| {
        let chunks = items.chunks(items.len().div_ceil(MAX_THREAD_COUNT));
        let threads = Vec::from_iter(chunks.map(|chunk| scope.spawn(|| map_chunk(chunk))));
        let mut results = Vec::with_capacity(items.len());
        for thread in threads {
            results.extend(join_thread(thread)?);
        }
        Ok(results)
    })
}

/// Runs `first` and `second` concurrently, and returns both results.
pub fn join<A: Send, B>(first: impl FnOnce() -> A + Send, second: impl FnOnce() -> B) -> (A, B) {
    thread::scope(|scope| {
        let first_thread = scope.spawn(first);
        let second_result = second();
        (join_thread(first_thread), second_result)
    })
}

fn join_thread<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}
