//! Writes to standard output and standard error.

use std::io::{self, Write};
use std::path::Path;

use console::style;
use cupel_common::Error;
use cupel_common::text::{escape_for_display, to_terminal_json, truncate};
use serde::Serialize;

use crate::cli::GlobalOptions;

/// Ignores a write error, such as a closed pipe after `| head`.
pub fn print_stdout(text: &str) {
    let _ = writeln!(io::stdout(), "{text}");
}

pub fn print_stderr(text: &str) {
    let _ = writeln!(io::stderr(), "{text}");
}

pub fn print_error(error: &Error) {
    print_stderr(&format!("{} {}", style("error:").for_stderr().red().bold(), escape_for_display(&error.message)));
}

/// Prints `result` as JSON with `--json`, and otherwise the text that `format_text` returns.
pub fn print_result(options: &GlobalOptions, result: &impl Serialize, format_text: impl FnOnce() -> String) {
    let text = if options.json { to_terminal_json(result) } else { format_text() };
    print_stdout(&text);
}

/// Returns `argument` in a form that can be pasted into a shell.
pub fn quote_for_shell(argument: &Path) -> String {
    let text = escape_for_display(&argument.to_string_lossy());
    let is_plain = text.chars().all(|character| character.is_alphanumeric() || "/._-=".contains(character));
    if is_plain { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

pub fn truncate_and_escape(text: &str, max_length: usize) -> String {
    escape_for_display(&truncate(text, max_length))
}
