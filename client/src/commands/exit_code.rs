//! The exit codes of commands that finish without an error. Errors and runs have an `exit_code` method.

pub const SUCCESS: u8 = 0;
/// The command finished, but an input file was unreadable or a check failed.
pub const CRITICAL_ALERT: u8 = 3;
