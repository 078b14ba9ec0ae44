//! Displays a job's warnings on standard error, and on a terminal also a progress bar for each stage.

use std::collections::HashSet;

use console::style;
use cupel_common::summary::Progress;
use cupel_common::text::{escape_for_display, format_count};
use indicatif::{ProgressBar, ProgressStyle};

use super::terminal::print_stderr;

/// Bounds the memory of `cupel run --watch`, which can run for months.
const MAX_SHOWN_WARNINGS: usize = 10_000;
const BAR_TEMPLATE: &str = "  {prefix:8} {bar:24.cyan/dim} {msg}";

#[derive(Default)]
pub struct ProgressDisplay {
    /// The bar of the running stage. Its prefix is the stage's name.
    current_bar: Option<ProgressBar>,
    /// A retried job repeats its warnings, and each is shown only once.
    shown_warnings: HashSet<String>,
}

impl ProgressDisplay {
    pub fn show_warning(&mut self, message: &str) {
        if self.shown_warnings.len() >= MAX_SHOWN_WARNINGS {
            self.shown_warnings.clear();
        }
        if !self.shown_warnings.insert(message.to_owned()) {
            return;
        }
        let line = format!("{} {}", style("warning:").for_stderr().yellow().bold(), escape_for_display(message));
        match &self.current_bar {
            Some(bar) => bar.suspend(|| print_stderr(&line)),
            None => print_stderr(&line),
        }
    }

    pub fn show_progress(&mut self, progress: Progress) {
        if self.current_bar.as_ref().is_some_and(|bar| bar.prefix() != progress.stage) {
            self.finish_bar();
        }
        let bar = self.current_bar.get_or_insert_with(|| {
            let bar_style = ProgressStyle::with_template(BAR_TEMPLATE).expect("the template is valid");
            ProgressBar::new(progress.total).with_style(bar_style.progress_chars("━╸─")).with_prefix(progress.stage)
        });
        let seconds = bar.elapsed().as_secs_f64();
        let throughput = match progress.rows {
            0 => String::new(),
            row_count => {
                format!("{:>13} rows {:>7.1}M rows/s", format_count(row_count), row_count as f64 / seconds / 1e6)
            }
        };
        bar.set_message(format!("{seconds:5.2} s {throughput}"));
        bar.set_length(progress.total);
        bar.set_position(progress.done);
    }

    /// Stops updating the current bar, and leaves it on the terminal.
    pub fn finish_bar(&mut self) {
        if let Some(bar) = self.current_bar.take() {
            bar.abandon();
        }
    }
}

impl Drop for ProgressDisplay {
    fn drop(&mut self) {
        self.finish_bar();
    }
}
