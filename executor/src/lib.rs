//! Runs the engine in a Ballista executor. The executor polls the scheduler for tasks, and holds no state that another
//! executor can't recompute.

mod broadcast;
mod client_pool;
mod priority;
mod registration;
mod server;
mod staging;
mod task_manager;

pub use cupel_engine::STACK_BYTES;
pub use server::{ExecutorOptions, ShuffleService, run_executor};
