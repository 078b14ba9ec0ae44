//! Looks up names in constant time, for loops over the columns of a wide table.

use std::collections::HashMap;

use crate::text::normalize_name;

/// The index of each name in a list. Of equal names, the first counts.
#[derive(Default)]
pub struct NameIndex {
    exact_indexes: HashMap<String, usize>,
    normalized_indexes: HashMap<String, usize>,
    name_count: usize,
}

impl NameIndex {
    pub fn new(names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut index = Self::default();
        for name in names {
            index.push(name.as_ref());
        }
        index
    }

    pub fn push(&mut self, name: &str) {
        self.exact_indexes.entry(name.to_owned()).or_insert(self.name_count);
        self.normalized_indexes.entry(normalize_name(name)).or_insert(self.name_count);
        self.name_count += 1;
    }

    /// An exact match takes precedence over a case-insensitive one.
    pub fn find(&self, name: &str) -> Option<usize> {
        self.find_exact(name).or_else(|| self.normalized_indexes.get(&normalize_name(name)).copied())
    }

    pub fn find_exact(&self, name: &str) -> Option<usize> {
        self.exact_indexes.get(name).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exact_match_precedes_the_first_normalized_match() {
        let index = NameIndex::new(["Id", "id", "Id", "Name"]);
        let actual = ["id", "Id", "ID", " name ", "other"].map(|name| index.find(name));
        assert_eq!(actual, [Some(1), Some(0), Some(0), Some(3), None]);
        assert_eq!(index.find_exact("name"), None);
    }
}
