//! Orders files by path, but rotated logs by age.

use std::cmp::Reverse;

use cupel_decode::decoder::strip_compression_extension;

/// A rotation counter has at most this many digits. A longer number is a date or a time.
const MAX_COUNTER_DIGITS: usize = 3;

/// Oldest first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Generation {
    /// As in `app.log-20260630`.
    Ascending,
    /// As in `app.log.2`, which is older than `app.log.1`.
    Counter(Reverse<u32>),
    Current,
}

/// Splits `path` into the path of the log that it was rotated from, and the suffix. Both exclude a compression suffix.
pub fn split_rotation_suffix(path: &str) -> (&str, &str) {
    let path = strip_compression_extension(path).unwrap_or(path);
    let stem = path.trim_end_matches(|character: char| character.is_ascii_digit() || ".-_".contains(character));
    let has_extension = stem.rsplit('/').next().is_some_and(|name| name.contains('.'));
    path.split_at(if has_extension { stem.len() } else { path.len() })
}

/// Returns the key by which files are sorted into their order of arrival.
pub fn get_arrival_key(path: &str) -> impl Ord + use<> {
    let (stem, suffix) = split_rotation_suffix(path);
    // A zero-padded number counts the parts of a split file, upwards.
    let digits = suffix
        .strip_prefix('.')
        .filter(|digits| digits.len() <= MAX_COUNTER_DIGITS && (*digits == "0" || !digits.starts_with('0')));
    let generation = match digits.and_then(|digits| digits.parse().ok()) {
        Some(counter) => Generation::Counter(Reverse(counter)),
        None if suffix.is_empty() => Generation::Current,
        None => Generation::Ascending,
    };
    (stem.to_owned(), generation, path.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rotated_logs_are_ordered_by_age_and_other_files_by_path() {
        let expected = [
            "1.csv",
            "2.csv.gz",
            "a.csv.001",
            "a.csv.002",
            "app.log.10.gz",
            "app.log.2.gz",
            "app.log.1",
            "app.log",
            "part-1",
            "part-2",
            "web.log-20260629.gz",
            "web.log-20260630",
            "web.log",
        ];
        let mut paths = expected;
        paths.reverse();
        paths.sort_by_cached_key(|path| get_arrival_key(path));
        assert_eq!(paths, expected);
    }
}
