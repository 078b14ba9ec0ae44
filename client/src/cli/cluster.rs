//! The options of `cupel scheduler`, `executor` and `jobs`.

use clap::{Args, Subcommand};

const DEFAULT_SCHEDULER_ADDRESS: &str = "127.0.0.1:50050";

#[derive(Args)]
pub struct SchedulerArgs {
    /// Address on which to accept clients and executors
    #[arg(long = "listen", value_name = "HOST:PORT", default_value = DEFAULT_SCHEDULER_ADDRESS)]
    pub listen_address: String,
    /// Address on which to serve /healthz, /readyz, /status and /metrics, without TLS
    #[arg(long = "http", value_name = "HOST:PORT")]
    pub http_address: Option<String>,
    /// Directory or URL that jobs may access; repeatable. Any other path is rejected [default: no restriction]
    #[arg(long = "root", value_name = "PATH")]
    pub allowed_roots: Vec<String>,
}

#[derive(Args)]
pub struct ExecutorArgs {
    /// Address of the scheduler to register with
    #[arg(long = "scheduler", value_name = "HOST:PORT", default_value = DEFAULT_SCHEDULER_ADDRESS)]
    pub scheduler_address: String,
    /// Address of this executor's shuffle service, which the scheduler and the other executors must reach [default:
    /// a free port on the interface that leads to the scheduler]
    #[arg(long = "listen", value_name = "HOST:PORT")]
    pub listen_address: Option<String>,
    /// Address on which to serve /healthz and /readyz, without TLS
    #[arg(long = "http", value_name = "HOST:PORT")]
    pub http_address: Option<String>,
}

#[derive(Subcommand)]
pub enum JobsCommand {
    /// List the unfinished and the recently ended jobs
    List,
    /// Show the status of one job
    Status {
        /// Id of the job, from `cupel jobs list` or `cupel run --detach`
        id: String,
        /// Show the job's progress until it ends, and exit with its exit code
        #[arg(long)]
        wait: bool,
    },
    /// Cancel a job, and wait for its cleanup
    Cancel {
        /// Id of the job, from `cupel jobs list` or `cupel run --detach`
        id: String,
    },
}
