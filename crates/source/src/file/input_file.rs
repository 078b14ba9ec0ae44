//! A file of a batch: where reading it resumes, and what the source log records once it has been read.

use cupel_storage::is_local;
use std::ops::Range;

use cupel_common::Result;
use cupel_common::arrival::{Arrival, ArrivalRange};
use cupel_common::config::SourceFormat;
use cupel_decode::checksum::Checksum;
use cupel_decode::decoder::{RowDigest, SplitCoverage, SplitRange, strip_compression_extension};
use cupel_storage::display_url;
use url::Url;

use super::reader::FileSplit;
use super::source_log::{
    Entry, FileState, LogUpdate, PathHash, ProvisionalRecords, ReadProgress, hash_partly_read_version, hash_version,
    qualify_fingerprint,
};
use crate::range_planner::{COMPRESSED_EXPANSION, InputRange};
use crate::split::{Opaque, SourceSplit, SplitContent};

/// The log keeps the first failed read and the latest ones, by which their dead letters are found.
const MAX_FAILED_READS: usize = 16;

#[derive(Clone)]
pub struct InputFile {
    pub url: Url,
    pub path: String,
    /// See [`FileState::path`].
    pub log_path: String,
    pub size: u64,
    pub version: String,
    pub arrival: Arrival,
    /// Records that an earlier run read may be read again, so the DLQ may hold them.
    pub is_reread: bool,
    /// If set, the records that start from this offset on are left for a later batch.
    pub max_start_offset: Option<u64>,
    /// What the source log has for its content, under this path or an earlier one.
    pub previous: Option<(Entry, Option<Box<FileState>>)>,
    pub resume: Resume,
}

/// Where reading starts in a file that begins with what was read before. The default reads all of it.
#[derive(Clone, Default)]
pub struct Resume {
    /// The checksum of the bytes before the first split, which starts at its length.
    pub prefix: Checksum,
    /// The offset of the first new record.
    pub skip_until: u64,
    /// Whether [`InputFile::previous`] describes the start of this content.
    pub is_continuation: bool,
    /// The offsets of provisional records that have turned out to be different.
    pub retracted: Option<Range<u64>>,
    /// The digest of all its records, if the file was matched by [`RowDigest`].
    pub row_digest: Option<RowDigest>,
}

impl InputFile {
    pub fn new(url: Url, size: u64, version: String) -> Self {
        Self {
            path: display_url(&url),
            url,
            log_path: String::new(),
            size,
            version,
            arrival: Arrival::default(),
            is_reread: false,
            max_start_offset: None,
            previous: None,
            resume: Resume::default(),
        }
    }

    /// Whether its name suggests that a task can start reading it in the middle. If its content does not allow that,
    /// the first split reads all of it.
    pub fn may_split(&self, format: SourceFormat) -> bool {
        strip_compression_extension(&self.path).is_none() && !matches!(format, SourceFormat::Json | SourceFormat::Avro)
    }

    pub fn to_input_range(&self, format: SourceFormat) -> InputRange {
        let is_compressed = strip_compression_extension(&self.path).is_some() || format.is_typed();
        InputRange {
            bytes: self.unread_bytes(),
            expansion: if is_compressed { COMPRESSED_EXPANSION } else { 1 },
            is_splittable: self.may_split(format),
            is_local: is_local(&self.url),
        }
    }

    pub fn unread_bytes(&self) -> Range<u64> {
        self.resume.prefix.length..self.max_start_offset.unwrap_or(self.size)
    }

    pub fn create_split(&self, bytes: Range<u64>) -> FileSplit {
        let is_aligned = bytes.start == self.resume.prefix.length;
        FileSplit {
            url: self.url.clone(),
            size: self.size,
            version: self.version.clone(),
            is_unpinned: false,
            range: SplitRange { is_aligned, skip_until: self.resume.skip_until, ..SplitRange::new(bytes) },
        }
    }

    pub fn encode_split(&self, split: &FileSplit) -> Result<SourceSplit> {
        Ok(SourceSplit {
            location: self.path.clone(),
            arrival: self.arrival,
            repeated_prefix: self.find_repeated_prefix(),
            is_reread: self.is_reread,
            bytes: split.range.bytes.clone(),
            content: SplitContent::Records(Opaque::new(split)?),
        })
    }

    /// See [`SourceSplit::repeated_prefix`].
    fn find_repeated_prefix(&self) -> Option<(u64, Arrival)> {
        let progress =
            self.continued_progress().filter(|progress| self.is_reread && progress.first_read.batch_time > 0)?;
        let has_grown = self.previous.as_ref().is_some_and(|(entry, _)| entry.size != self.size);
        // The offsets of a Parquet file are row numbers, but such a file cannot grow.
        let known_length = if has_grown { progress.checksum.length } else { u64::MAX };
        Some((self.resume.retracted.as_ref().map_or(known_length, |offsets| offsets.start), progress.first_read))
    }

    pub fn was_unreadable(&self) -> bool {
        self.previous.as_ref().is_some_and(|(entry, _)| entry.was_unreadable())
    }

    /// Returns one split over the records at `offsets`, as they were when the text ended at `offsets.end`.
    pub fn create_earlier_split(&self, offsets: Range<u64>) -> FileSplit {
        let start = self.resume.prefix.length.min(offsets.start);
        let mut split = self.create_split(start..self.size);
        split.is_unpinned = true;
        split.range.is_aligned = true;
        split.range.skip_until = offsets.start;
        split.range.truncate_at = Some(offsets.end);
        split
    }

    pub fn previous_state(&self) -> Option<&FileState> {
        self.previous.as_ref()?.1.as_deref()
    }

    /// The progress that this read continues.
    pub fn continued_progress(&self) -> Option<&ReadProgress> {
        self.previous_state()?.progress.as_ref().filter(|_| self.resume.is_continuation)
    }

    pub fn is_renamed(&self) -> bool {
        self.previous_state().is_some_and(|state| state.path != self.log_path)
    }

    /// The earlier reads of the provisional records that this read retracts.
    pub fn list_retracted_ranges(&self) -> Vec<ArrivalRange> {
        let provisional = self.continued_progress().and_then(|progress| progress.provisional.as_ref());
        let Some((provisional, retracted)) = provisional.zip(self.resume.retracted.as_ref()) else { return Vec::new() };
        let narrow =
            |read: &ArrivalRange| ArrivalRange { start_offset: read.start_offset.max(retracted.start), ..*read };
        provisional.reads.iter().map(narrow).collect()
    }

    fn build_updates(&self, version_hash: u64, fingerprint: Option<u64>, state: FileState) -> Vec<LogUpdate> {
        let path_hash = PathHash::new(&self.log_path);
        let entry = Entry::new(path_hash, version_hash, self.size, fingerprint);
        let mut updates = vec![LogUpdate::Put(entry, Box::new(FileState { path: self.log_path.clone(), ..state }))];
        if let Some((previous_entry, _)) = &self.previous
            && previous_entry.path_hash != path_hash
        {
            updates.push(LogUpdate::Remove(previous_entry.path_hash));
        }
        updates
    }

    /// Records that this version has the content that was read before.
    pub fn record_unchanged(&self) -> Vec<LogUpdate> {
        let fingerprint = self.previous.as_ref().and_then(|(entry, _)| entry.fingerprint());
        self.build_updates(
            hash_version(&self.version, self.size, None),
            fingerprint,
            self.previous_state().cloned().unwrap_or_default(),
        )
    }

    /// Keeps the earlier progress, which a later version may continue.
    pub fn record_unreadable(&self, settings_hash: u64) -> Vec<LogUpdate> {
        let mut state = self.previous_state().cloned().unwrap_or_default();
        if state.failed_reads.len() == MAX_FAILED_READS {
            state.failed_reads.remove(1);
        }
        state.failed_reads.push(self.arrival);
        let fingerprint = self.previous.as_ref().and_then(|(entry, _)| entry.fingerprint());
        self.build_updates(hash_version(&self.version, self.size, Some(settings_hash)), fingerprint, state)
    }

    /// `coverage` is that of all its splits, with [`Resume::prefix`] in its checksum.
    pub fn record_read(&self, coverage: &SplitCoverage, row_digest: Option<RowDigest>) -> Vec<LogUpdate> {
        let continued = self.continued_progress();
        let provisional = coverage.provisional_offset.map(|offset| {
            let earlier = continued.filter(|progress| offset < progress.end_offset);
            let earlier_reads =
                earlier.and_then(|progress| progress.provisional.as_ref()).map(|earlier| &earlier.reads);
            let mut reads = earlier_reads.cloned().unwrap_or_default();
            // The first read tells since when the records have been provisional. Retracted ones are of no more use.
            let retracted_start = self.resume.retracted.as_ref().map_or(u64::MAX, |retracted| retracted.start);
            reads.truncate(reads.iter().take_while(|read| read.start_offset < retracted_start).count().max(1));
            reads.push(ArrivalRange { arrival: self.arrival, start_offset: offset.max(self.resume.skip_until) });
            ProvisionalRecords { offset, reads }
        });
        let progress = ReadProgress {
            end_offset: coverage.end_offset,
            checksum: coverage.checksum,
            last_record: coverage.last_record,
            first_read: continued.map_or(self.arrival, |progress| progress.first_read),
            last_batch_time: self.arrival.batch_time.max(continued.map_or(0, |progress| progress.last_batch_time)),
            provisional,
            row_digest,
        };
        let fingerprint = coverage.fingerprint.map(|fingerprint| qualify_fingerprint(fingerprint, &self.log_path));
        let version_hash = if coverage.bytes.end < self.size {
            hash_partly_read_version(&self.version, self.size)
        } else {
            hash_version(&self.version, self.size, None)
        };
        self.build_updates(version_hash, fingerprint, FileState { progress: Some(progress), ..FileState::default() })
    }
}
