//! Finds the files that have unread records.

use std::collections::{BTreeSet, HashMap, HashSet};

use chrono::{Days, NaiveDate};
use cupel_common::config::SourceFormat;
use cupel_common::summary::get_serde_name;
use cupel_common::{Error, Result};
use cupel_decode::checksum::Checksum;
use cupel_storage::{ObjectMeta, display_url, is_local, join_url, try_par_map};
use url::Url;
use xxhash_rust::xxh3::xxh3_64;

use super::glob::{PathListing, list_path};
use super::identity::{FileMatcher, Relation};
use super::input_file::{InputFile, Resume};
use super::listing_position::find_skippable_name;
use super::log_path::LogPaths;
use super::reader::FileReader;
use super::rename::RenameDetector;
use super::rotation::get_arrival_key;
use super::source_log::{Entry, FileSourceLog, LogUpdate, PathHash, hash_version};
use crate::source::{ReadOptions, ReadPurpose, SourceContext};
use crate::split::SourceSplit;

/// How many files, and how many bytes, one run checksums for entries that version 1 of the source log wrote.
const MAX_UPGRADED_FILES: usize = 1000;
const MAX_UPGRADED_BYTES: u64 = 256 << 20;
const MAX_LISTED_EXAMPLES: usize = 5;

#[derive(Default)]
pub struct Listing {
    /// In the order in which their records arrived.
    pub files: Vec<InputFile>,
    /// For files that have a new path or version, but no new records.
    pub log_updates: Vec<LogUpdate>,
    /// The entries whose files have disappeared, or have come back, since the last batch.
    pub presence_changes: Vec<Entry>,
    /// Whether the source's path names any file, read or not.
    pub has_match: bool,
    /// Under `source.incremental_listing`, the name after which the next listing can start.
    pub skippable_name: Option<String>,
}

pub struct FileLister<'a> {
    pub context: SourceContext<'a>,
    pub log: FileSourceLog,
    pub purpose: ReadPurpose,
    /// Of the settings under which the files are read. An unreadable file is tried again under other settings.
    pub settings_hash: u64,
    date: NaiveDate,
    /// The pipeline's first processing date, or `date` if that is earlier.
    first_date: NaiveDate,
    has_history: bool,
    reprocess: bool,
}

/// A listed file, and its entry in the source log.
struct ListedFile<'a> {
    base_url: &'a Url,
    object: &'a ObjectMeta,
    log_path: String,
    entry: Option<Entry>,
}

impl<'a> FileLister<'a> {
    pub fn new(context: SourceContext<'a>, log: FileSourceLog, options: &ReadOptions<'_>) -> Result<Self> {
        Ok(Self {
            context,
            log,
            purpose: options.purpose,
            settings_hash: xxh3_64(&serde_json::to_vec(&(&context.config.source, &context.config.columns))?),
            date: options.date,
            first_date: options.first_date.map_or(options.date, |first_date| first_date.min(options.date)),
            has_history: options.has_history,
            reprocess: options.reprocess,
        })
    }

    pub fn format(&self) -> SourceFormat {
        self.context.config.source.format
    }

    pub fn create_matcher(&self) -> Result<FileMatcher<'_>> {
        let SourceContext { storage, config, .. } = self.context;
        Ok(FileMatcher {
            storage,
            config,
            log: &self.log,
            paths: LogPaths::new(&config.silver_url()?),
            reader: FileReader { config: config.source.clone(), computes_row_digest: false },
        })
    }

    /// `had_match` tells whether the source's path has ever named a file. Names up to `start_after` are skipped.
    pub fn list_new_files(&self, had_match: bool, start_after: &str) -> Result<Listing> {
        let dates = if self.reprocess { vec![self.date] } else { self.list_window_dates() };
        let path_listings = self.list_dates(&dates, start_after)?;
        let has_match =
            path_listings.iter().any(|listing| listing.files.as_ref().is_some_and(|files| !files.is_empty()));
        if let Some(current) = path_listings.last() {
            self.check_source_exists(current, has_match || had_match)?;
        }
        let (listed_files, skipped_paths) = self.look_up_files(&path_listings)?;
        if !skipped_paths.is_empty() {
            let examples =
                Vec::from_iter(skipped_paths.iter().take(MAX_LISTED_EXAMPLES).map(String::as_str)).join(", ");
            self.context.warnings.warn(format!(
                "files skipped because their names are not those of {} ({}): {examples}. To read them, end \
                 source.path in a glob such as *.ext",
                get_serde_name(self.format()),
                skipped_paths.len()
            ));
        }
        let hidden_names = BTreeSet::from_iter(path_listings.iter().flat_map(|listing| &listing.hidden_names));
        if !hidden_names.is_empty() {
            let examples = Vec::from_iter(hidden_names.iter().take(MAX_LISTED_EXAMPLES).map(|name| name.as_str()));
            self.context.warnings.warn(format!(
                "files skipped because their names start with `_` or `.`: {}. To read them, end source.path in a glob \
                 that starts with that character, such as _*",
                examples.join(", ")
            ));
        }
        let mut skippable_name = None;
        if self.context.config.source.incremental_listing {
            let names = listed_files.iter().map(|file| (file.object.name.as_str(), self.is_unchanged(file)));
            skippable_name = find_skippable_name(names.collect());
        }
        Ok(Listing { has_match, skippable_name, ..self.select_new_files(listed_files, start_after.is_empty())? })
    }

    /// Returns the dates within `late_days`, in order. The last is the processing date.
    fn list_window_dates(&self) -> Vec<NaiveDate> {
        let source = &self.context.config.source;
        let late_days = if source.has_date_placeholder() { source.late_days() } else { 0 };
        let earliest =
            self.date.checked_sub_days(Days::new(late_days.into())).unwrap_or(self.date).max(self.first_date);
        earliest.iter_days().take_while(|&date| date < self.date).chain([self.date]).collect()
    }

    /// Dates that give one path, as under `{date:%Y/%m}`, are listed once.
    fn list_dates(&self, dates: &[NaiveDate], start_after: &str) -> Result<Vec<PathListing>> {
        let SourceContext { storage, config, .. } = self.context;
        let mut paths = Vec::from_iter(dates.iter().map(|&date| config.source.format_path(date)));
        paths.dedup();
        try_par_map(&paths, |path| list_path(storage, config, path, start_after))
    }

    /// `listing` is that of the processing date.
    fn check_source_exists(&self, listing: &PathListing, has_ever_matched: bool) -> Result<()> {
        let source = &self.context.config.source;
        let directory = display_url(&listing.base_url);
        // An object store has no empty directories, so a source that was read and then emptied has vanished too.
        let was_emptied = !is_local(&listing.base_url) && !source.has_date_placeholder() && self.has_history;
        if listing.files.is_none() && !was_emptied {
            return Err(Error::failed(format!(
                "the source {directory} doesn't exist; check its path{}. In a pipeline file, a relative one starts at \
                 that file's directory",
                if source.has_date_placeholder() { " and --date" } else { "" }
            )));
        }
        if listing.is_glob && !has_ever_matched {
            return Err(Error::failed(format!("the glob {} has never matched a file below {directory}", source.path)));
        }
        Ok(())
    }

    /// Returns the files of the source's format, and the paths of the others.
    fn look_up_files<'b>(&self, listings: &'b [PathListing]) -> Result<(Vec<ListedFile<'b>>, BTreeSet<String>)> {
        let log_paths = LogPaths::new(&self.context.config.silver_url()?);
        let mut listed_files = Vec::new();
        let mut skipped_paths = BTreeSet::new();
        for listing @ PathListing { base_url, files, .. } in listings {
            let directory = display_url(base_url);
            for object in files.iter().flatten() {
                let separator = if object.name.is_empty() { "" } else { "/" };
                let path = [directory.trim_end_matches('/'), separator, &object.name].concat();
                if !listing.is_input(self.format(), &object.name) {
                    skipped_paths.insert(path);
                    continue;
                }
                let log_path = log_paths.relativize(&path);
                let find_version_1_entry =
                    || self.log.find_entry(PathHash::new(&path)).filter(|entry| entry.is_from_version_1());
                let entry = self.log.find_entry(PathHash::new(&log_path)).or_else(find_version_1_entry);
                listed_files.push(ListedFile { base_url, object, log_path, entry });
            }
        }
        Ok((listed_files, skipped_paths))
    }

    fn is_unchanged(&self, file: &ListedFile<'_>) -> bool {
        file.entry.is_some_and(|entry| {
            let unreadable_under = entry.was_unreadable().then_some(self.settings_hash);
            entry.version_hash == hash_version(&file.object.version, file.object.size, unreadable_under)
        })
    }

    fn to_input_file(&self, file: ListedFile<'_>) -> Result<InputFile> {
        let previous = match file.entry {
            Some(entry) => Some((entry, self.log.load_state(self.context.storage, entry.path_hash)?.map(Box::new))),
            None => None,
        };
        let url = join_url(file.base_url, &file.object.name);
        let input_file = InputFile::new(url, file.object.size, file.object.version.clone());
        Ok(InputFile { log_path: file.log_path, previous, ..input_file })
    }

    /// Unless `is_full_listing`, a file that is not listed does not count as missing or renamed.
    fn select_new_files(&self, listed_files: Vec<ListedFile<'_>>, is_full_listing: bool) -> Result<Listing> {
        let mut files = Vec::new();
        let mut listing = Listing::default();
        let mut present_paths = HashSet::new();
        let mut upgraded_files = Vec::new();
        let mut upgraded_bytes = 0;
        for file in listed_files {
            let Some(entry) = file.entry.filter(|_| !self.reprocess && self.is_unchanged(&file)) else {
                files.push(self.to_input_file(file)?);
                continue;
            };
            present_paths.insert(entry.path_hash);
            if entry.is_missing() {
                listing.presence_changes.push(entry);
            }
            let is_within_limits = upgraded_files.len() < MAX_UPGRADED_FILES && upgraded_bytes < MAX_UPGRADED_BYTES;
            if entry.is_from_version_1() && !entry.was_unreadable() && is_within_limits {
                upgraded_bytes += file.object.size;
                upgraded_files.push(self.to_input_file(file)?);
            }
        }
        files.sort_by_cached_key(|file| get_arrival_key(&file.path));
        files.dedup_by(|left, right| left.path == right.path);

        let matcher = self.create_matcher()?;
        let (relations, missing_entries) = self.match_files(&matcher, &mut files, present_paths, is_full_listing)?;
        listing.presence_changes.extend(missing_entries);
        for (mut file, relation) in files.into_iter().zip(relations) {
            file.is_reread = file.previous.is_some() && (relation == Relation::Unrelated || self.reprocess);
            match relation {
                _ if self.reprocess => {
                    file.resume = Resume { prefix: Checksum::default(), skip_until: 0, ..file.resume };
                    listing.files.push(file);
                }
                Relation::Identical if file.previous_state().is_none() => upgraded_files.push(file),
                Relation::Identical if !file.was_unreadable() => listing.log_updates.extend(file.record_unchanged()),
                Relation::BeingRewritten => {}
                _ => listing.files.push(file),
            }
        }
        // The rest of a rotated file was written before the file that took its path.
        listing.files.sort_by_key(|file| !file.is_renamed());
        listing.log_updates.extend(try_par_map(&upgraded_files, |file| matcher.upgrade_entry(file))?.concat());
        Ok(listing)
    }

    /// Returns how each of `files` relates to what was read before, and the entries of the files that have disappeared.
    /// `present_paths` are those of the listed files that are unchanged.
    fn match_files(
        &self,
        matcher: &FileMatcher<'_>,
        files: &mut [InputFile],
        mut present_paths: HashSet<PathHash>,
        is_full_listing: bool,
    ) -> Result<(Vec<Relation>, Vec<Entry>)> {
        if files.is_empty() {
            return Ok(Default::default());
        }
        let get_path_hash = |file: &InputFile| Some(file.previous.as_ref()?.0.path_hash);
        let mut matches = try_par_map(files, |file| matcher.match_previous(file))?;
        if !is_full_listing {
            return Ok((matcher.plan_resumes(files, &matches)?, Vec::new()));
        }
        let continued_files = files.iter().zip(&matches).filter(|(_, prefix_match)| prefix_match.is_some());
        present_paths.extend(continued_files.filter_map(|(file, _)| get_path_hash(file)));
        let mut vacated_entries = self.log.filter_entries(|entry| {
            let is_identifiable = entry.fingerprint().is_some() || entry.is_from_version_1();
            is_identifiable && !entry.is_missing() && !present_paths.contains(&entry.path_hash)
        });
        if !vacated_entries.is_empty() {
            RenameDetector { matcher }.match_files(files, &mut matches, &vacated_entries)?;
        }
        present_paths.extend(files.iter().filter_map(get_path_hash));
        // `--reprocess` lists only one date.
        vacated_entries
            .retain(|entry| !self.reprocess && !entry.is_from_version_1() && !present_paths.contains(&entry.path_hash));
        Ok((matcher.plan_resumes(files, &matches)?, vacated_entries))
    }

    /// Returns the files with unread records under the dates from the pipeline's first up to the window of
    /// `late_days`, or `None` if there is no such date.
    pub fn find_late_files(&self) -> Result<Option<Vec<String>>> {
        let source = &self.context.config.source;
        let window_start = self.list_window_dates()[0];
        let earlier_dates = self.first_date.iter_days().take_while(|&date| date < window_start);
        let dates =
            Vec::from_iter(earlier_dates.filter(|&date| source.format_path(date) != source.format_path(window_start)));
        if dates.is_empty() {
            return Ok(None);
        }
        let path_listings = self.list_dates(&dates, "")?;
        let (mut listed_files, _) = self.look_up_files(&path_listings)?;
        listed_files.retain(|file| !self.is_unchanged(file) && file.object.size > 0);
        Ok(Some(self.select_new_files(listed_files, true)?.files.into_iter().map(|file| file.path).collect()))
    }

    /// Returns splits over what was read, before `batch`, of the files that have had new records since `since`.
    pub fn list_earlier_splits(&self, batch: &Listing, since: i64) -> Result<Vec<SourceSplit>> {
        let batch_files: HashMap<&str, &InputFile> =
            batch.files.iter().map(|file| (file.path.as_str(), file)).collect();
        let mut updated_states = HashMap::new();
        for update in &batch.log_updates {
            if let LogUpdate::Put(_, state) = update {
                updated_states.insert(state.path.as_str(), state);
            }
        }
        let path_listings = self.list_dates(&self.list_window_dates(), "")?;
        let mut splits = Vec::new();
        for listed_file in self.look_up_files(&path_listings)?.0 {
            let is_unchanged = self.is_unchanged(&listed_file);
            let file = self.to_input_file(listed_file)?;
            let batch_file = batch_files.get(file.path.as_str());
            let progress = match (batch_file, updated_states.get(file.log_path.as_str())) {
                (Some(batch_file), _) => batch_file.continued_progress(),
                (None, Some(state)) => state.progress.as_ref(),
                (None, None) => {
                    file.previous_state().and_then(|state| state.progress.as_ref()).filter(|_| is_unchanged)
                }
            };
            if let Some(progress) = progress.filter(|progress| progress.last_batch_time >= since) {
                let end_offset = progress.end_offset.min(batch_file.map_or(u64::MAX, |file| file.resume.skip_until));
                let split = file.encode_split(&file.create_earlier_split(0..end_offset))?;
                splits.push(SourceSplit { arrival: progress.first_read, ..split });
            }
        }
        splits.sort_by_key(|split| split.arrival);
        Ok(splits)
    }
}
