//! The `{date}` and `{date:PATTERN}` placeholders of `source.path`.

use std::fmt::Write;
use std::ops::Range;

use chrono::NaiveDate;

use crate::error::Result;

const DEFAULT_PATTERN: &str = "%Y-%m-%d";

struct Placeholder<'a> {
    /// The byte range in the path, including the braces.
    range: Range<usize>,
    name: &'a str,
    pattern: &'a str,
}

/// Braces around a list, such as `{a,b}`, are a glob and not a placeholder.
fn find_placeholders(path: &str) -> impl Iterator<Item = Placeholder<'_>> {
    path.match_indices('{').filter_map(|(start, _)| {
        let (content, _) = path[start + 1..].split_once('}')?;
        let (name, pattern) = content.split_once(':').unwrap_or((content, DEFAULT_PATTERN));
        let is_placeholder = !name.contains([',', '[', ']']) && !content.contains('{');
        is_placeholder.then_some(Placeholder { range: start..start + content.len() + 2, name, pattern })
    })
}

fn format_date(date: NaiveDate, pattern: &str) -> Option<String> {
    let mut text = String::new();
    write!(text, "{}", date.format(pattern)).ok()?;
    Some(text)
}

pub fn check_placeholders(path: &str) -> Result<(), String> {
    for Placeholder { range, name, pattern } in find_placeholders(path) {
        if name != "date" {
            return Err(format!(
                "unknown placeholder `{}`; use {{date}}, or a pattern such as {{date:%Y/%m/%d}}",
                &path[range]
            ));
        }
        if !pattern.contains('%') || format_date(NaiveDate::default(), pattern).is_none() {
            return Err(format!("`{pattern}` is not a strftime pattern of a date, such as %Y/%m/%d"));
        }
    }
    Ok(())
}

pub fn has_date(path: &str) -> bool {
    find_placeholders(path).next().is_some()
}

/// Replaces each placeholder with `date`. `path` must have passed [`check_placeholders`].
pub fn substitute_date(path: &str, date: NaiveDate) -> String {
    let mut result = String::new();
    let mut copied_length = 0;
    for placeholder in find_placeholders(path) {
        result += &path[copied_length..placeholder.range.start];
        result += &format_date(date, placeholder.pattern).unwrap_or_default();
        copied_length = placeholder.range.end;
    }
    result + &path[copied_length..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_are_substituted_and_globs_are_kept() {
        let path = "raw/{date:%Y/%m}/{a,b}/day={date}/[{]x[}]";
        assert_eq!(check_placeholders(path), Ok(()));
        assert_eq!(substitute_date(path, "2026-06-03".parse().unwrap()), "raw/2026/06/{a,b}/day=2026-06-03/[{]x[}]");
    }

    #[test]
    fn unknown_placeholders_and_patterns_are_rejected() {
        for path in ["{year}", "{Date}", "{{ ds }}", "{}", "{date:yyyy}", "{date:%H}", "{date:%!}"] {
            assert!(check_placeholders(path).is_err(), "{path}");
        }
    }
}
