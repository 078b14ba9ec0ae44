//! The options that every command accepts.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::{Args, ValueEnum, value_parser};

use super::values::parse_memory_bytes;

#[derive(Args, Clone)]
#[command(next_help_heading = "Common options")]
pub struct GlobalOptions {
    /// Print the result as one JSON value on standard output
    #[arg(long, global = true)]
    pub json: bool,
    /// Address of the scheduler to submit jobs to [default: run an embedded cluster]
    #[arg(long, global = true, env = "CUPEL_CLUSTER", value_name = "HOST:PORT")]
    cluster: Option<String>,
    /// Memory limit of each executor, such as 2GiB [default: half of the host's or the container's memory]
    #[arg(long = "memory", global = true, value_name = "SIZE", value_parser = parse_memory_bytes)]
    pub memory_limit_bytes: Option<u64>,
    /// Number of cores for this process's executor, embedded or not [default: all]
    #[arg(long = "cores", global = true, value_name = "N", value_parser = value_parser!(u32).range(1..=1024))]
    pub core_count: Option<u32>,
    /// Directory of the cluster's TLS certificates, generated if it is missing or empty [default: cupel/tls in your
    /// configuration directory]
    #[arg(long = "tls-dir", global = true, env = "CUPEL_TLS_DIR", value_name = "DIR")]
    pub tls_directory: Option<PathBuf>,
    /// Directory in which executors cache the key indexes of tables in object stores [default: cupel in your cache
    /// directory]
    #[arg(long = "cache-dir", global = true, env = "CUPEL_CACHE_DIR", value_name = "DIR")]
    pub cache_directory: Option<PathBuf>,
    /// Size limit of that cache. 0 turns it off
    #[arg(long = "cache-size", global = true, env = "CUPEL_CACHE_SIZE", value_name = "SIZE", default_value = "16GiB")]
    pub max_cache_size: ByteSize,
    /// Format of the log on standard error. CUPEL_LOG sets the log level, such as cupel=debug
    #[arg(long, global = true, env = "CUPEL_LOG_FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}

impl GlobalOptions {
    /// Returns `None` if the cluster is embedded. An empty `--cluster` counts as unset.
    pub fn get_cluster_address(&self) -> Option<&str> {
        self.cluster.as_deref().filter(|address| !address.is_empty())
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}
