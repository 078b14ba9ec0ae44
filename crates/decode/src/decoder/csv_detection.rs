//! The settings of a CSV that were detected rather than configured, for `cupel init` and `cupel land`.

use std::collections::BTreeSet;

use cupel_common::config::{NO_CHARACTER, SourceConfig};
use cupel_common::text::normalize_name;

use super::csv_splitter::Quoting;

const CONFLICTING_QUOTES: &str = "the files differ in their quoting; split them by source.path, and set source.quote";
const CONFLICTING_HEADERS: &str = "only some files have a header; split them by source.path, and set source.header";
pub(super) const HEADER_NOTE: &str =
    "the first row is read as the header, but could be data; if it is, set source.header to false (--header false)";
pub(super) const NO_HEADER_NOTE: &str =
    "the first row looks like data; if it is the header, set source.header to true (--header true)";
pub(super) const UNQUOTED_NOTE: &str =
    "quotes are read as text, which gives more whole rows; if they enclose cells, set source.quote (--quote)";
pub(super) const BACKSLASH_NOTE: &str =
    "`\\\\` is read as two backslashes; if it is an escaped one, set source.escape to a backslash (--escape)";

/// What the heads of one or more files have shown.
#[derive(Clone, Default)]
pub struct DetectedDialect {
    /// Each quoting for which a file had evidence.
    pub(super) quotings: BTreeSet<Quoting>,
    pub(super) has_headed_file: bool,
    pub(super) has_headerless_file: bool,
    /// The first byte of the lines among the rows that are not rows themselves.
    pub(super) comment: Option<u8>,
    pub(super) notes: BTreeSet<&'static str>,
    /// The names of the cells, in the order of the headers.
    pub column_names: Vec<String>,
}

impl DetectedDialect {
    pub fn merge(&mut self, other: Self) {
        self.quotings.extend(other.quotings);
        self.has_headed_file |= other.has_headed_file;
        self.has_headerless_file |= other.has_headerless_file;
        self.comment = self.comment.or(other.comment);
        self.notes.extend(other.notes);
        let known_names = BTreeSet::from_iter(self.column_names.iter().map(|name| normalize_name(name)));
        self.column_names
            .extend(other.column_names.into_iter().filter(|name| !known_names.contains(&normalize_name(name))));
    }

    /// Returns a message for each second reading of the text. It names the setting that selects that reading.
    pub fn list_notes(&self) -> Vec<&'static str> {
        let mut notes = self.notes.clone();
        if self.quotings.iter().any(|quoting| quoting.escape.is_some()) {
            notes.remove(BACKSLASH_NOTE);
        }
        Vec::from_iter(notes)
    }

    /// Sets the settings of `source` with which a run reads the files as they were sampled. Returns a message for each
    /// setting on which the files disagree.
    pub fn apply_to(&self, source: &mut SourceConfig) -> Vec<&'static str> {
        let to_setting = |byte: u8| char::from(byte).to_string();
        let mut conflicts = Vec::new();
        match Vec::from_iter(BTreeSet::from_iter(self.quotings.iter().map(|quoting| quoting.quote)))[..] {
            [] | [Some(b'"')] => {}
            [quote] => source.quote = Some(quote.map_or(NO_CHARACTER.to_owned(), to_setting)),
            _ => conflicts.push(CONFLICTING_QUOTES),
        }
        if let Some(escape) = self.quotings.iter().find_map(|quoting| quoting.escape) {
            source.escape = Some(to_setting(escape));
        }
        match (self.has_headerless_file, self.has_headed_file) {
            (true, false) => source.header = Some(false),
            (true, true) => conflicts.push(CONFLICTING_HEADERS),
            _ => {}
        }
        source.comment = source.comment.take().or(self.comment.map(to_setting));
        conflicts
    }
}
