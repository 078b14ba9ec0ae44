//! The paths under which the source log knows files: relative to the table, so that a project directory can be moved
//! or copied whole. A file in another store than the table keeps its absolute path.

use cupel_common::Result;
use cupel_common::config::resolve_url;
use cupel_storage::{display_url, is_local};
use url::Url;

pub struct LogPaths {
    table_url: Url,
    /// The table's directory and each above it in its store, with a final slash. The nearest is first.
    ancestors: Vec<String>,
}

impl LogPaths {
    pub fn new(table_url: &Url) -> Self {
        let table_path = format!("{}/", display_url(table_url).trim_end_matches('/'));
        // The slashes of `s3://` end no directory.
        let skipped_count = if is_local(table_url) { 0 } else { 2 };
        let slashes = table_path.match_indices('/').skip(skipped_count);
        let mut ancestors = Vec::from_iter(slashes.map(|(index, _)| table_path[..=index].to_owned()));
        ancestors.reverse();
        Self { table_url: table_url.clone(), ancestors }
    }

    pub fn relativize(&self, path: &str) -> String {
        let mut ancestors = self.ancestors.iter().enumerate();
        let found = ancestors.find_map(|(depth, ancestor)| Some((depth, path.strip_prefix(ancestor)?)));
        found.map_or_else(|| path.to_owned(), |(depth, rest)| "../".repeat(depth) + rest)
    }

    pub fn resolve(&self, log_path: &str) -> Result<Url> {
        resolve_url(&self.table_url, log_path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_relative_within_one_store_and_resolve_again() {
        for (table, path, expected) in [
            ("file:///data/project/lake/silver", "/data/project/raw/a 1.csv", "../../raw/a 1.csv"),
            ("s3://lake/silver", "s3://lake/raw/a.csv", "../raw/a.csv"),
            ("s3://lake/silver", "s3://lake2/a.csv", "s3://lake2/a.csv"),
            ("s3://lake/silver", "/raw/a.csv", "/raw/a.csv"),
        ] {
            let paths = LogPaths::new(&table.parse().unwrap());
            assert_eq!(paths.relativize(path), expected);
            assert_eq!(display_url(&paths.resolve(expected).unwrap()), path);
        }
    }
}
