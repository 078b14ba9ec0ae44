//! The `cupel` binary.

mod cli;
mod commands;
mod environment;
mod output;
mod signals;
mod submit;

use std::io::{self, IsTerminal, Write};
use std::mem;

use clap::Parser;
use cupel_common::{Error, Result};
use cupel_storage::{redact_urls, temporary};
use tracing_subscriber::EnvFilter;

use self::cli::{Cli, Command, LogFormat};
use self::output::terminal::print_error;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    let cli = Cli::parse();
    initialize_logging(&cli);
    temporary::remove_abandoned_directories();
    let exit_code = run_command(cli).unwrap_or_else(|error| {
        print_error(&error);
        error.exit_code()
    });
    signals::exit_process(exit_code);
}

fn run_command(cli: Cli) -> Result<u8> {
    signals::install_handlers().map_err(|error| Error::failed(format!("can't install signal handlers: {error}")))?;
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .thread_stack_size(cupel_executor::STACK_BYTES)
        .enable_all()
        .build()
        .map_err(Error::failed)?;
    let result = runtime.block_on(async {
        tokio::select! {
            result = commands::execute_command(cli) => result,
            never = signals::send_heartbeats() => match never {},
        }
    });
    // Dropping the runtime would wait for threads that have nothing left to do.
    mem::forget(runtime);
    result
}

fn initialize_logging(cli: &Cli) {
    let is_server = matches!(cli.command, Command::Scheduler(_) | Command::Executor(_));
    let default_filter = if is_server { "cupel=info" } else { "off" };
    let filter = EnvFilter::try_from_env("CUPEL_LOG").unwrap_or_else(|_| EnvFilter::new(default_filter));
    let subscriber = tracing_subscriber::fmt().with_env_filter(filter).with_writer(|| LogWriter);
    match cli.options.log_format {
        LogFormat::Text => subscriber.with_ansi(io::stderr().is_terminal()).init(),
        LogFormat::Json => subscriber.json().flatten_event(true).with_span_list(false).init(),
    }
}

/// Writes log events to standard error, without the secrets in the URLs that libraries log.
struct LogWriter;

impl Write for LogWriter {
    /// `event` is one whole event. A write error is ignored: the subscriber would report it with `eprintln!`, which
    /// panics once the terminal is closed.
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let _ = io::stderr().write_all(redact_urls(&String::from_utf8_lossy(event)).as_bytes());
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
