//! Stops the process on SIGINT, SIGTERM, SIGQUIT or SIGHUP, and removes its temporary files on every exit.
//!
//! A signal asks the main task to stop. That task writes the output, so a full pipe or a suspended terminal can block
//! it indefinitely. A separate thread therefore receives the signals, and exits if the main task stops responding.

use std::convert::Infallible;
use std::io;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cupel_storage::temporary;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(100);
const MAX_MISSED_HEARTBEATS: u32 = 20;

/// Cancelled by the first signal: stop the work, and wait for its cleanup.
pub static STOP: LazyLock<CancellationToken> = LazyLock::new(CancellationToken::new);
/// Cancelled by the second signal: stop waiting.
pub static ABORT: LazyLock<CancellationToken> = LazyLock::new(CancellationToken::new);

static MISSED_HEARTBEATS: AtomicU32 = AtomicU32::new(0);

pub fn exit_process(exit_code: u8) -> ! {
    temporary::remove_process_directories();
    std::process::exit(exit_code.into())
}

/// Installs the signal handlers, and starts the thread that serves them.
pub fn install_handlers() -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = {
        let _context = runtime.enter();
        SignalListener::new()?
    };
    let serve_signals = move || runtime.block_on(async { tokio::join!(listener.forward_signals(), exit_if_blocked()) });
    std::thread::Builder::new().name("signals".to_owned()).spawn(serve_signals)?;
    Ok(())
}

/// Shows the signal thread that the calling task isn't blocked. The main task polls this together with its work.
pub async fn send_heartbeats() -> Infallible {
    STOP.cancelled().await;
    loop {
        MISSED_HEARTBEATS.store(0, Relaxed);
        tokio::time::sleep(HEARTBEAT_INTERVAL).await;
    }
}

/// Counts intervals instead of elapsed time, so that the time for which the process was suspended doesn't count.
async fn exit_if_blocked() {
    STOP.cancelled().await;
    while MISSED_HEARTBEATS.fetch_add(1, Relaxed) < MAX_MISSED_HEARTBEATS {
        tokio::time::sleep(HEARTBEAT_INTERVAL).await;
    }
    exit_process(1);
}

struct SignalListener {
    interrupt: Signal,
    terminate: Signal,
    quit: Signal,
    /// `None` under `nohup`.
    hangup: Option<Signal>,
}

impl SignalListener {
    fn new() -> io::Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            quit: signal(SignalKind::quit())?,
            hangup: if is_ignored(libc::SIGHUP) { None } else { Some(signal(SignalKind::hangup())?) },
        })
    }

    async fn forward_signals(mut self) {
        self.wait_for_signal().await;
        STOP.cancel();
        // Closing a terminal can send SIGHUP twice: from the shell and from the kernel.
        self.hangup = None;
        self.wait_for_signal().await;
        ABORT.cancel();
    }

    async fn wait_for_signal(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
            _ = self.quit.recv() => {}
            Some(()) = async { self.hangup.as_mut()?.recv().await } => {}
        }
    }
}

fn is_ignored(signal_number: libc::c_int) -> bool {
    // SAFETY: `sigaction` is valid when zeroed. With a null new action, the call only writes the present one to `action`.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal_number, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
