//! Recognizes known files under new paths.
//!
//! A file is a known one, renamed, if it starts with the bytes that were read from that one, and the old path has lost
//! those bytes since the last batch. So renaming, rotating or compressing a file adds no records. A copy is new input.

use std::collections::{HashMap, HashSet};
use std::io;
use std::io::Read;

use cupel_common::Result;
use cupel_decode::checksum::Checksum;
use cupel_storage::{is_local, try_par_map};

use super::identity::{FileMatcher, PrefixMatch, ignore_unreadable};
use super::input_file::InputFile;
use super::source_log::{Entry, PathHash, ReadProgress, hash_version};

pub struct RenameDetector<'a> {
    pub matcher: &'a FileMatcher<'a>,
}

impl RenameDetector<'_> {
    /// Matches `files` to `vacated_entries`, each at most once, and updates their `previous` and `matches`. The longest
    /// known prefix wins.
    pub fn match_files(
        &self,
        files: &mut [InputFile],
        matches: &mut [Option<PrefixMatch>],
        vacated_entries: &[Entry],
    ) -> Result<()> {
        let mut entries_by_key = HashMap::<u64, Vec<Entry>>::new();
        for entry in vacated_entries {
            // Version 1 has no fingerprints, but a local file keeps its version when it is renamed.
            entries_by_key.entry(entry.fingerprint().unwrap_or(entry.version_hash)).or_default().push(*entry);
        }
        let has_fingerprint = vacated_entries.iter().any(|entry| entry.fingerprint().is_some());
        let keys_by_file = try_par_map(&Vec::from_iter(files.iter().zip(&*matches)), |(file, prefix_match)| {
            let is_identical = prefix_match.as_ref().is_some_and(|prefix_match| prefix_match.is_identical);
            let mut keys =
                if has_fingerprint && !is_identical { self.matcher.compute_fingerprints(file)? } else { Vec::new() };
            if file.previous.is_none() && is_local(&file.url) {
                keys.push(hash_version(&file.version, file.size, None));
            }
            Ok(keys)
        })?;

        let mut renamed_paths = HashSet::new();
        for ((file, prefix_match), keys) in files.iter_mut().zip(&mut *matches).zip(keys_by_file) {
            let entries = keys.iter().filter_map(|key| entries_by_key.get(key)).flatten();
            let entries = Vec::from_iter(entries.filter(|entry| !renamed_paths.contains(&entry.path_hash)).copied());
            if let Some(entry) = self.select_renamed_entry(file, prefix_match, entries)? {
                renamed_paths.insert(entry.path_hash);
            }
        }
        // A file that has taken the path of a renamed one is new.
        for (file, _) in files.iter_mut().zip(matches).filter(|(_, prefix_match)| prefix_match.is_none()) {
            let path_hash = PathHash::new(&file.log_path);
            file.previous.take_if(|(entry, _)| entry.path_hash == path_hash && renamed_paths.contains(&path_hash));
        }
        Ok(())
    }

    /// Makes the best of `entries` the file's `previous`, if it matches more than `prefix_match` does, and returns it.
    fn select_renamed_entry(
        &self,
        file: &mut InputFile,
        prefix_match: &mut Option<PrefixMatch>,
        entries: Vec<Entry>,
    ) -> Result<Option<Entry>> {
        let own_progress = file.previous_state().and_then(|state| state.progress.as_ref());
        let matched_length =
            own_progress.filter(|_| prefix_match.is_some()).map_or(0, |progress| progress.checksum.length);
        let mut candidates = Vec::new();
        for entry in entries {
            let Some(state) = self.matcher.log.load_state(self.matcher.storage, entry.path_hash)? else {
                file.previous = Some((entry, None));
                return Ok(Some(entry));
            };
            if let Some(progress) = state.progress.clone().filter(|progress| progress.checksum.length > matched_length)
            {
                candidates.push((entry, state, progress));
            }
        }
        if candidates.is_empty() {
            return Ok(None);
        }
        candidates.sort_by_key(|(_, _, progress)| progress.checksum.length);
        // Small files with a long header share their fingerprint, so one pass rules most candidates out.
        if candidates.len() > 1 {
            let lengths = candidates.iter().map(|(_, _, progress)| progress.checksum.length);
            let checksums = ignore_unreadable(self.compute_prefix_checksums(file, lengths))?.unwrap_or_default();
            let mut checksums = checksums.into_iter();
            candidates.retain(|(_, _, progress)| checksums.next() == Some(progress.checksum));
        }
        for (entry, state, progress) in candidates.into_iter().rev() {
            if let Some(new_match) = self.matcher.match_prefix(file, entry, &progress)?
                && !self.is_still_stored(&state.path, entry, &progress, file)?
            {
                *prefix_match = Some(new_match);
                file.previous = Some((entry, Some(Box::new(state))));
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }

    /// `lengths` are in ascending order.
    fn compute_prefix_checksums(&self, file: &InputFile, lengths: impl Iterator<Item = u64>) -> Result<Vec<Checksum>> {
        let mut reader = self.matcher.open_content(file, file.size)?.reader;
        let mut checksum = Checksum::default();
        let mut checksums = Vec::new();
        for length in lengths {
            if length > checksum.length {
                io::copy(&mut reader.by_ref().take(length - checksum.length), &mut checksum)?;
            }
            checksums.push(checksum);
        }
        Ok(checksums)
    }

    /// Returns whether the content of `entry` is still at `log_path`, as a file other than `file`.
    fn is_still_stored(&self, log_path: &str, entry: Entry, progress: &ReadProgress, file: &InputFile) -> Result<bool> {
        let url = self.matcher.paths.resolve(log_path)?;
        if url == file.url || self.matcher.storage.allowed_roots().check_allowed(&url).is_err() {
            return Ok(false);
        }
        let Some(stored) = self.matcher.storage.head(&url)? else { return Ok(false) };
        Ok(self.matcher.match_prefix(&InputFile::new(url, stored.size, stored.version), entry, progress)?.is_some())
    }
}
