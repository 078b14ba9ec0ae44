//! Finds out what a file has in common with the version of it that was read before.
//!
//! A file is identified by its content. It continues a known file if it starts with the bytes that were read from that
//! file. So touching a file adds no records, and appending to it adds only the new ones.

use std::io;
use std::io::Read;
use std::ops::Range;

use cupel_common::config::{PipelineFile, SourceFormat};
use cupel_common::{ErrorKind, Result};
use cupel_decode::checksum::{Checksum, MAX_FINGERPRINT_BYTES, compute_prefix_fingerprints};
use cupel_decode::decoder::{
    AppendDetector, DecodedBatch, Decoder, RawRecords, RowDigest, strip_compression_extension,
};
use cupel_storage::{Storage, display_url, try_par_map};
use xxhash_rust::xxh3::xxh3_64;

use super::input_file::{InputFile, Resume};
use super::log_path::LogPaths;
use super::reader::{FileContent, FileRead, FileReader, FileSplit};
use super::source_log::{
    Entry, FileSourceLog, LogUpdate, PathHash, ReadProgress, hash_partly_read_version, hash_version,
    qualify_fingerprint,
};

const MAX_HEADER_BYTES: u64 = 1 << 20;

pub struct FileMatcher<'a> {
    pub storage: &'a Storage,
    pub config: &'a PipelineFile,
    pub log: &'a FileSourceLog,
    pub paths: LogPaths,
    pub reader: FileReader,
}

/// How a file relates to the content that was read under its `previous` entry.
#[derive(Clone, Copy, PartialEq)]
pub enum Relation {
    Unrelated,
    Identical,
    /// It has more, and its `resume` says where that starts.
    Extended,
    /// It is being copied or compressed from a known file, so it is too early to tell.
    BeingRewritten,
}

/// A file starts with content that was read before.
pub struct PrefixMatch {
    /// The checksum of the text before the provisional records, if reading can resume there.
    resume_prefix: Checksum,
    pub is_identical: bool,
}

/// Returns `None` instead of an error for a file that is gone or unreadable. The scan reports those.
pub fn ignore_unreadable<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Corrupt) => Ok(None),
        other => other.map(Some),
    }
}

impl FileMatcher<'_> {
    /// Returns how each file relates to what was read, and sets its `resume`. `matches` has each file's prefix match.
    pub fn plan_resumes(&self, files: &mut [InputFile], matches: &[Option<PrefixMatch>]) -> Result<Vec<Relation>> {
        let pairs = Vec::from_iter(files.iter().zip(matches));
        let results = try_par_map(&pairs, |(file, prefix_match)| self.plan_resume(file, prefix_match.as_ref()))?;
        let mut relations = Vec::new();
        for (file, (relation, resume)) in files.iter_mut().zip(results) {
            file.resume = resume;
            relations.push(relation);
        }
        Ok(relations)
    }

    fn create_decoder(&self) -> Result<Decoder> {
        match self.config.columns.is_empty() {
            true => Decoder::for_landing(&[], &self.config.source),
            false => Decoder::new(&self.config.columns, |_| true, &self.config.source),
        }
    }

    pub fn open_content(&self, file: &InputFile, prefetch_bytes: u64) -> Result<FileContent> {
        self.reader.open_content(
            &file.create_split(0..file.size),
            self.storage,
            &self.create_decoder()?,
            prefetch_bytes,
        )
    }

    /// Returns the checksum of the first `length` bytes of the content that the file has now, unless it has none.
    pub fn compute_checksum(&self, file: &InputFile, length: u64) -> Result<Option<Checksum>> {
        let mut checksum = Checksum::default();
        let mut read = || Ok(io::copy(&mut self.open_content(file, length)?.reader.take(length), &mut checksum)?);
        Ok(ignore_unreadable(read())?.map(|_| checksum))
    }

    pub fn match_previous(&self, file: &InputFile) -> Result<Option<PrefixMatch>> {
        match file.previous.as_ref().zip(file.previous_state().and_then(|state| state.progress.as_ref())) {
            Some(((entry, _), progress)) => self.match_prefix(file, *entry, progress),
            None => Ok(None),
        }
    }

    pub fn match_prefix(&self, file: &InputFile, entry: Entry, progress: &ReadProgress) -> Result<Option<PrefixMatch>> {
        if entry.version_hash == hash_version(&file.version, file.size, None) {
            return Ok(Some(PrefixMatch { resume_prefix: Checksum::default(), is_identical: true }));
        }
        // The file is as it was when an earlier batch stopped in the middle of it.
        if entry.version_hash == hash_partly_read_version(&file.version, file.size) && progress.provisional.is_none() {
            return Ok(Some(PrefixMatch { resume_prefix: progress.checksum, is_identical: false }));
        }
        let known_length = progress.checksum.length;
        let resume_offset =
            progress.provisional.as_ref().map_or(known_length, |records| records.offset.min(known_length));
        let read = || {
            let FileContent { mut reader, is_splittable } = self.open_content(file, known_length)?;
            let mut checksum = Checksum::default();
            io::copy(&mut reader.by_ref().take(resume_offset), &mut checksum)?;
            let resume_prefix = if is_splittable { checksum } else { Checksum::default() };
            io::copy(&mut reader.by_ref().take(known_length - resume_offset), &mut checksum)?;
            let suffix_length = progress.end_offset - known_length;
            let is_identical = io::copy(&mut reader.take(suffix_length + 1), &mut io::sink())? == suffix_length;
            // No bytes can be appended to a Parquet file.
            let is_match = checksum == progress.checksum && (is_identical || !self.config.source.format.is_typed());
            Ok(is_match.then_some(PrefixMatch { resume_prefix, is_identical }))
        };
        Ok(ignore_unreadable(read())?.flatten())
    }

    pub fn compute_fingerprints(&self, file: &InputFile) -> Result<Vec<u64>> {
        let limit = MAX_FINGERPRINT_BYTES as u64;
        let mut head = Vec::new();
        let mut read = || Ok(self.open_content(file, limit)?.reader.take(limit).read_to_end(&mut head)?);
        ignore_unreadable(read())?;
        let fingerprints = compute_prefix_fingerprints(&head).into_iter();
        Ok(fingerprints.map(|fingerprint| qualify_fingerprint(fingerprint, &file.log_path)).collect())
    }

    fn plan_resume(&self, file: &InputFile, found: Option<&PrefixMatch>) -> Result<(Relation, Resume)> {
        let progress = file.previous_state().and_then(|state| state.progress.as_ref());
        let Some((found, progress)) = found.zip(progress) else { return self.match_changed_file(file) };
        let known_length = progress.checksum.length;
        let mut resume = Resume {
            prefix: found.resume_prefix,
            skip_until: known_length,
            is_continuation: true,
            ..Resume::default()
        };
        if found.is_identical {
            return Ok((Relation::Identical, resume));
        }
        if let Some(provisional) = &progress.provisional {
            let resumed_file = InputFile { resume: resume.clone(), ..file.clone() };
            if let Some(offset) =
                self.find_first_changed_record(&resumed_file, provisional.offset..known_length, progress.end_offset)?
            {
                resume.skip_until = offset;
                resume.retracted = Some(offset..known_length);
            }
        }
        Ok((Relation::Extended, resume))
    }

    /// For a file that does not start with all that was read under its path.
    fn match_changed_file(&self, file: &InputFile) -> Result<(Relation, Resume)> {
        if self.is_being_rewritten(file)? || self.is_being_compressed(file)? {
            return Ok((Relation::BeingRewritten, Resume::default()));
        }
        // A writer may replace or remove its last record, such as a trailer or a torn write.
        if let Some(progress) = file.previous_state().and_then(|state| state.progress.as_ref())
            && let Some(last_record) = progress.last_record
            && let offset @ 1.. = progress.checksum.length - last_record.length
            && self
                .compute_checksum(file, offset)?
                .is_some_and(|prefix| prefix.concat(last_record) == progress.checksum)
        {
            let has_more = self.compute_checksum(file, offset + 1)?.is_some_and(|checksum| checksum.length > offset);
            let resume = Resume { skip_until: offset, is_continuation: true, ..Resume::default() };
            return Ok((if has_more { Relation::Extended } else { Relation::Identical }, resume));
        }
        self.match_by_digest(file)
    }

    /// Returns whether the file has lost all its records, or is shorter than it was, has the same head, and is still being written.
    fn is_being_rewritten(&self, file: &InputFile) -> Result<bool> {
        let Some((entry, _)) = file.previous.as_ref().filter(|(entry, _)| !entry.was_unreadable()) else {
            return Ok(false);
        };
        if file.size == 0 || (file.size < entry.size && self.has_only_header(file)?) {
            return Ok(true);
        }
        let Some(fingerprint) = entry.fingerprint().filter(|_| file.size < entry.size) else { return Ok(false) };
        Ok(self.compute_fingerprints(file)?.contains(&fingerprint)
            && self.storage.head(&file.url)?.is_some_and(|stored| stored.version != file.version))
    }

    fn has_only_header(&self, file: &InputFile) -> Result<bool> {
        if self.config.source.format != SourceFormat::Csv || file.size > MAX_HEADER_BYTES {
            return Ok(false);
        }
        let mut has_records = false;
        let read = self.read_split(&file.create_split(0..file.size), |_, _| {
            has_records = true;
            Ok(())
        })?;
        Ok(read.is_some() && !has_records)
    }

    /// Returns whether the file is the output of a compressor whose input, a known file, has not been deleted yet.
    fn is_being_compressed(&self, file: &InputFile) -> Result<bool> {
        let Some(original_path) = strip_compression_extension(&file.log_path).filter(|_| file.previous.is_none())
        else {
            return Ok(false);
        };
        let Some(entry) = self.log.find_entry(PathHash::new(original_path)) else { return Ok(false) };
        let Some(progress) = self.log.load_state(self.storage, entry.path_hash)?.and_then(|state| state.progress)
        else {
            return Ok(false);
        };
        if self.storage.head(&self.paths.resolve(original_path)?)?.is_none() {
            return Ok(false);
        }
        let is_truncated = self.compute_checksum(file, progress.end_offset + 1)?.is_none();
        Ok(is_truncated || self.match_prefix(file, entry, &progress)?.is_some_and(|found| found.is_identical))
    }

    /// Compares the records that start from `offsets.start` to `end_offset` with those that a text ending at
    /// `offsets.end` has there. Returns the offset of the first difference.
    fn find_first_changed_record(&self, file: &InputFile, offsets: Range<u64>, end_offset: u64) -> Result<Option<u64>> {
        let mut split = file.create_earlier_split(offsets);
        let old_records = self.hash_records(&split)?;
        split.range.truncate_at = None;
        split.range.stop_at = Some(end_offset);
        let new_records = self.hash_records(&split)?;
        let common_count = old_records.iter().zip(&new_records).take_while(|(old, new)| old == new).count();
        let first_differences = [old_records.get(common_count), new_records.get(common_count)];
        Ok(first_differences.into_iter().flatten().map(|(offset, _)| *offset).min())
    }

    /// Returns the offset and a hash of each record.
    fn hash_records(&self, split: &FileSplit) -> Result<Vec<(u64, u64)>> {
        let mut records = Vec::new();
        self.read_split(split, |decoded, raw_records| {
            records.extend(
                (0..decoded.rescued.len()).map(|row| (raw_records.offset(row), xxh3_64(&raw_records.bytes(row)))),
            );
            Ok(())
        })?;
        Ok(records)
    }

    /// Returns `None` if the file is unreadable or has changed.
    fn read_split(
        &self,
        split: &FileSplit,
        mut sink: impl FnMut(DecodedBatch, &dyn RawRecords) -> Result<()>,
    ) -> Result<Option<FileRead>> {
        let mut decoder = self.create_decoder()?;
        decoder.set_partition_values(&display_url(&split.url));
        ignore_unreadable(self.reader.read_file(split, self.storage, &mut decoder, &mut sink))
    }

    /// Matches a landed file by its records, where its bytes have changed. See [`RowDigest`].
    fn match_by_digest(&self, file: &InputFile) -> Result<(Relation, Resume)> {
        let unrelated = (Relation::Unrelated, Resume::default());
        let digest: Option<RowDigest> = match &file.previous {
            Some((entry, None)) if entry.version_hash == hash_version(&file.version, file.size, None) => {
                return Ok((Relation::Identical, Resume::default()));
            }
            Some((entry, None)) => self.log.find_version_1_digest(entry.path_hash),
            _ => file.previous_state().and_then(|state| state.progress.as_ref()?.row_digest),
        };
        let Some(digest) = digest else { return Ok(unrelated) };
        let mut detector = AppendDetector::default();
        let mut skip_until = 0;
        let read = self.read_split(&file.create_split(0..file.size), |decoded, raw_records| {
            let known_count =
                detector.observe(raw_records, decoded.rescued.len(), &self.config.source, Some(digest))?;
            if known_count > 0 {
                skip_until = raw_records.offset(known_count - 1) + 1;
            }
            Ok(())
        })?;
        if read.is_none() || !detector.is_append_of(digest) {
            return Ok(unrelated);
        }
        Ok((Relation::Extended, Resume { skip_until, row_digest: Some(detector.digest()), ..Resume::default() }))
    }

    /// Gives a file that was read under version 1 of the log the state that it lacks.
    pub fn upgrade_entry(&self, file: &InputFile) -> Result<Vec<LogUpdate>> {
        let mut split = file.create_split(0..file.size);
        split.range.skip_until = u64::MAX;
        let Some(FileRead { coverage, may_have_changed: false, .. }) = self.read_split(&split, |_, _| Ok(()))? else {
            return Ok(Vec::new());
        };
        let digest = file.previous.as_ref().and_then(|(entry, _)| self.log.find_version_1_digest(entry.path_hash));
        Ok(file.record_read(&coverage, digest))
    }
}
