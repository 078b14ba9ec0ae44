//! The file source log: for each source file, the version that was last committed and how far it was read.
//!
//! It is a few sorted segments. Each transaction adds one, merged with the newest while they are of a similar size.
//! So there are about log2(n) of them, and an entry is rewritten about as often. A segment is two files:
//!
//! ```text
//! <id>   .input   "CUPELIN" 2  entry…  crc32:u32
//!         entry   path_hash:u128  version_hash:u64  size:u64  fingerprint:u64  flags:u64
//! <id>   .files   for each entry, a line with its `FileState` as JSON, or an empty line; then crc32:u32
//! ```
//!
//! Every run loads the entries. The states are loaded only when a known file has changed, or for a merge.
//!
//! Version 1 has no states, and its entries end after `version_hash`. Its paths are absolute. A file that it landed
//! has three more entries, at the next path hashes, which hold the words of its [`RowDigest`].

use std::collections::BTreeMap;
use std::sync::OnceLock;

use bytes::Bytes;
use cupel_common::arrival::{Arrival, ArrivalRange};
use cupel_common::{Error, Result};
use cupel_decode::checksum::Checksum;
use cupel_decode::decoder::RowDigest;
use cupel_storage::{Storage, display_url, join, join_url, try_par_map};
use serde::{Deserialize, Serialize};
use url::Url;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::checkpoint::RESTART_ADVICE;

const MAGIC_V1: &[u8; 8] = b"CUPELIN\x01";
const MAGIC_V2: &[u8; 8] = b"CUPELIN\x02";
/// The fingerprints below this are markers.
const MIN_FINGERPRINT: u64 = 4;
const FROM_VERSION_1: u64 = 0;
const NO_FINGERPRINT: u64 = 1;
const TOMBSTONE: u64 = 2;
/// A batch was committed while the file was absent.
const MISSING_FLAG: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct PathHash([u64; 2]);

impl PathHash {
    pub fn new(path: &str) -> Self {
        Self(bytemuck::cast(xxh3_128(path.as_bytes())))
    }
}

#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Entry {
    pub path_hash: PathHash,
    /// See [`hash_version`].
    pub version_hash: u64,
    pub size: u64,
    fingerprint: u64,
    flags: u64,
}

/// `unreadable_under` is a hash of the settings under which the file could not be read. Other settings give another
/// version hash, so the file is tried again.
pub fn hash_version(version: &str, size: u64, unreadable_under: Option<u64>) -> u64 {
    let hash = xxh3_64(version.as_bytes()).wrapping_add(size.rotate_left(7));
    unreadable_under.map_or(hash & !1, |settings_hash| (hash ^ settings_hash) | 1)
}

/// The version hash of a file that was read only in part. No listed file has it, so the next batch looks at the file.
pub fn hash_partly_read_version(version: &str, size: u64) -> u64 {
    !hash_version(version, size, None) & !1
}

/// Combines a fingerprint of a file's content with the `name=value` directories of its path, which feed columns too.
pub fn qualify_fingerprint(fingerprint: u64, path: &str) -> u64 {
    let directories = path.rsplit('/').skip(1).filter(|directory| directory.contains('='));
    let hash = directories.fold(fingerprint, |hash, directory| hash.wrapping_add(xxh3_64(directory.as_bytes())));
    hash.max(MIN_FINGERPRINT)
}

impl Entry {
    pub fn new(path_hash: PathHash, version_hash: u64, size: u64, fingerprint: Option<u64>) -> Self {
        Self { path_hash, version_hash, size, fingerprint: fingerprint.unwrap_or(NO_FINGERPRINT), flags: 0 }
    }

    pub fn fingerprint(self) -> Option<u64> {
        (self.fingerprint >= MIN_FINGERPRINT).then_some(self.fingerprint)
    }

    pub fn is_from_version_1(self) -> bool {
        self.fingerprint == FROM_VERSION_1
    }

    /// A file that arrives later with the same content as a missing one is new input, and not that file renamed.
    pub fn is_missing(self) -> bool {
        self.flags & MISSING_FLAG != 0
    }

    pub fn with_missing(self, is_missing: bool) -> Self {
        Self { flags: if is_missing { self.flags | MISSING_FLAG } else { self.flags & !MISSING_FLAG }, ..self }
    }

    pub fn was_unreadable(self) -> bool {
        self.version_hash & 1 == 1
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FileState {
    /// Relative to the table if both are in one store, so that they can move together.
    pub path: String,
    /// `None` if no version was ever readable.
    pub progress: Option<ReadProgress>,
    /// The reads since then that found the file unreadable.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failed_reads: Vec<Arrival>,
}

/// How far a file was read. Offsets count in its decoded text.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReadProgress {
    pub end_offset: u64,
    /// It may stop short of `end_offset`: see [`cupel_decode::decoder::SplitCoverage::checksum`].
    pub checksum: Checksum,
    /// See [`cupel_decode::decoder::SplitCoverage::last_record`].
    pub last_record: Option<Checksum>,
    pub first_read: Arrival,
    pub last_batch_time: i64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provisional: Option<ProvisionalRecords>,
    /// Set for a Parquet file that was landed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub row_digest: Option<RowDigest>,
}

/// The records at the end of a file that its writer may not have finished.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProvisionalRecords {
    pub offset: u64,
    /// The reads that have seen them, oldest first.
    pub reads: Vec<ArrivalRange>,
}

#[derive(Clone)]
pub enum LogUpdate {
    Put(Entry, Box<FileState>),
    Remove(PathHash),
}

/// The id of the transaction that wrote a segment.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SegmentId(pub i64);

impl SegmentId {
    fn get_file_name(self, extension: &str) -> String {
        format!("{:016x}.{extension}", self.0)
    }
}

pub struct StoredLog {
    /// Oldest first.
    pub segments: Vec<SegmentId>,
    /// The files of the segments that were merged into the new one.
    pub superseded_files: Vec<String>,
}

/// A line of a new segment's states.
enum StateLine<'a> {
    Updated(&'a FileState),
    Stored(&'a [u8]),
}

struct Segment {
    id: SegmentId,
    entries: Vec<Entry>,
    /// `None` in version 1.
    states_url: Option<Url>,
    states: OnceLock<Result<Vec<Bytes>>>,
}

#[derive(Default)]
pub struct FileSourceLog {
    /// Oldest first.
    segments: Vec<Segment>,
}

fn strip_crc(bytes: &[u8]) -> Option<&[u8]> {
    let (body, crc) = bytes.split_last_chunk()?;
    (crc32fast::hash(body) == u32::from_le_bytes(*crc)).then_some(body)
}

fn build_corruption_error(url: &Url) -> Error {
    Error::failed(format!("{} is corrupt, or from a newer release. Delete it, and {RESTART_ADVICE}", display_url(url)))
}

impl Segment {
    fn load(storage: &Storage, directory: &Url, id: SegmentId) -> Result<Self> {
        let url = join_url(directory, &id.get_file_name("input"));
        let bytes = storage.get(&url)?;
        let body = bytes.split_first_chunk().and_then(|(magic, rest)| Some((magic, strip_crc(rest)?)));
        let (entries, states_url) = match body {
            Some((MAGIC_V2, body)) => {
                (bytemuck::pod_collect_to_vec(body), Some(join_url(directory, &id.get_file_name("files"))))
            }
            Some((MAGIC_V1, body)) => {
                let upgrade = |[low, high, version_hash]: [u64; 3]| Entry {
                    path_hash: PathHash([low, high]),
                    version_hash,
                    size: 0,
                    fingerprint: FROM_VERSION_1,
                    flags: 0,
                };
                (bytemuck::pod_collect_to_vec(body).into_iter().map(upgrade).collect(), None)
            }
            _ => return Err(build_corruption_error(&url)),
        };
        Ok(Self { id, entries, states_url, states: OnceLock::new() })
    }

    /// Returns the JSON of each entry's state, which may be empty.
    fn load_states(&self, storage: &Storage) -> Result<&[Bytes]> {
        let load = || {
            let Some(url) = &self.states_url else { return Ok(vec![Bytes::new(); self.entries.len()]) };
            let bytes = storage.get(url)?;
            let lines =
                strip_crc(&bytes).map(|body| body.split(|&byte| byte == b'\n').map(|line| bytes.slice_ref(line)));
            let states = lines.map(Vec::from_iter).filter(|states| states.len() == self.entries.len());
            states.ok_or_else(|| build_corruption_error(url))
        };
        self.states.get_or_init(load).as_deref().map_err(Error::clone)
    }
}

impl FileSourceLog {
    pub fn load(storage: &Storage, directory: &Url, segments: &[SegmentId]) -> Result<Self> {
        Ok(Self { segments: try_par_map(segments, |&id| Segment::load(storage, directory, id))? })
    }

    fn locate(&self, path_hash: PathHash) -> Option<(&Segment, usize)> {
        let (segment, index) = self.segments.iter().rev().find_map(|segment| {
            Some((segment, segment.entries.binary_search_by_key(&path_hash, |entry| entry.path_hash).ok()?))
        })?;
        (segment.entries[index].fingerprint != TOMBSTONE).then_some((segment, index))
    }

    pub fn find_entry(&self, path_hash: PathHash) -> Option<Entry> {
        self.locate(path_hash).map(|(segment, index)| segment.entries[index])
    }

    pub fn load_state(&self, storage: &Storage, path_hash: PathHash) -> Result<Option<FileState>> {
        let Some((segment, index)) = self.locate(path_hash) else { return Ok(None) };
        let json = &segment.load_states(storage)?[index];
        Ok((!json.is_empty()).then(|| serde_json::from_slice(json)).transpose()?)
    }

    /// Returns the update that sets whether the file of `entry` is missing.
    pub fn plan_missing_update(&self, storage: &Storage, entry: Entry, is_missing: bool) -> Result<LogUpdate> {
        let state = self.load_state(storage, entry.path_hash)?.unwrap_or_default();
        Ok(LogUpdate::Put(entry.with_missing(is_missing), Box::new(state)))
    }

    /// Returns the digest of a file that was landed under version 1.
    pub fn find_version_1_digest(&self, PathHash([low, high]): PathHash) -> Option<RowDigest> {
        let find_word = |index| Some(self.find_entry(PathHash([low, high.wrapping_add(index)]))?.version_hash);
        Some(RowDigest { sum: find_word(1)?, last_offset: find_word(2)?, last_hash: find_word(3)? })
    }

    /// An upper bound on the number of files.
    pub fn count_entries(&self) -> usize {
        self.segments.iter().map(|segment| segment.entries.len()).sum()
    }

    /// Returns the current entries that match `predicate`.
    pub fn filter_entries(&self, predicate: impl Fn(&Entry) -> bool) -> Vec<Entry> {
        let is_current = |entry: &&Entry| {
            self.locate(entry.path_hash).is_some_and(|(segment, index)| std::ptr::eq(&segment.entries[index], *entry))
        };
        let entries = self.segments.iter().flat_map(|segment| &segment.entries);
        entries.filter(|entry| predicate(entry)).filter(is_current).copied().collect()
    }

    /// Stores the log with `updates` applied, in a new segment `id`. A put overrides a removal of the same path.
    pub fn store(&self, storage: &Storage, directory: &Url, id: SegmentId, updates: &[LogUpdate]) -> Result<StoredLog> {
        let mut merged = BTreeMap::<PathHash, (Entry, StateLine<'_>)>::new();
        for update in updates {
            match update {
                LogUpdate::Put(entry, state) => {
                    merged.insert(entry.path_hash, (*entry, StateLine::Updated(state)));
                }
                &LogUpdate::Remove(path_hash) => {
                    let tombstone = Entry { path_hash, version_hash: 0, size: 0, fingerprint: TOMBSTONE, flags: 0 };
                    merged.entry(path_hash).or_insert((tombstone, StateLine::Stored(&[])));
                }
            }
        }
        let mut superseded_files = Vec::new();
        let mut kept_segments = &self.segments[..];
        while let Some((newest, older)) = kept_segments.split_last()
            && newest.entries.len() <= 2 * merged.len()
        {
            for (entry, json) in newest.entries.iter().zip(newest.load_states(storage)?) {
                merged.entry(entry.path_hash).or_insert((*entry, StateLine::Stored(json)));
            }
            superseded_files.extend(["input", "files"].map(|extension| newest.id.get_file_name(extension)));
            kept_segments = older;
        }
        if kept_segments.is_empty() {
            merged.retain(|_, (entry, _)| entry.fingerprint != TOMBSTONE);
        }
        let mut segments = Vec::from_iter(kept_segments.iter().map(|segment| segment.id));
        if merged.is_empty() {
            return Ok(StoredLog { segments, superseded_files });
        }

        segments.push(id);
        let mut entry_bytes = MAGIC_V2.to_vec();
        let mut state_bytes = Vec::new();
        for (entry, line) in merged.into_values() {
            entry_bytes.extend_from_slice(bytemuck::bytes_of(&entry));
            match line {
                StateLine::Updated(state) => serde_json::to_writer(&mut state_bytes, state)?,
                StateLine::Stored(json) => state_bytes.extend_from_slice(json),
            }
            state_bytes.push(b'\n');
        }
        // The last line has no terminator.
        state_bytes.pop();
        let put_file = |extension: &str, mut content: Vec<u8>, header_length: usize| {
            content.extend(crc32fast::hash(&content[header_length..]).to_le_bytes());
            storage.put(&join_url(directory, &id.get_file_name(extension)), content.into())
        };
        let (entries_result, states_result) =
            join(|| put_file("input", entry_bytes, MAGIC_V2.len()), || put_file("files", state_bytes, 0));
        entries_result.and(states_result)?;
        Ok(StoredLog { segments, superseded_files })
    }
}
