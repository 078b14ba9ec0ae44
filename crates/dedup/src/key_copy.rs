//! A copy of one data file's keys, in which a row's key is one small read. In another writer's Parquet file, it would
//! cost the decompression of a whole page.
//!
//! ```text
//! file    header  group…
//! header  "CUPELKY" version:u8  identity:u128  packing:u8  slot_bytes:u8  template_bytes:u8  template  0…  crc32:u32
//! group   slot × 32  stored_rows:u32  crc32:u32
//! ```
//!
//! `stored_rows` has a bit for each slot. A key that the packing can't represent is left out, and is read from the
//! data file. A group's checksum covers its position and the identity.

use std::io::Write;
use std::ops::Range;

use bytes::Bytes;
use crc32fast::Hasher;
use cupel_common::{Error, Result};

use crate::key::Keys;

const MAGIC: &[u8; 8] = b"CUPELKY\x01";
const HEADER_BYTES: usize = 128;
const MAX_TEMPLATE_BYTES: usize = 96;
const CHECKSUM_BYTES: usize = size_of::<u32>();
const GROUP_ROWS: u64 = u32::BITS as u64;
/// With a segment's 10 bytes, this keeps the whole index under 32 bytes a key.
const MAX_SLOT_BYTES: usize = 21;
const SAMPLE_ROWS: usize = 256;
/// The count of groups that are requested at once.
const MAX_READ_GROUPS: usize = 1024;
const HEX_DIGITS: [&[u8; 16]; 2] = [b"0123456789abcdef", b"0123456789ABCDEF"];
/// For each of [`HEX_DIGITS`], the value of each byte, or `u8::MAX`.
const HEX_VALUES: [[u8; 256]; 2] = [invert_digits(HEX_DIGITS[0]), invert_digits(HEX_DIGITS[1])];
/// The packing of a length byte and the key's bytes. The others are indexes into [`HEX_DIGITS`].
const RAW_PACKING: u8 = 2;

const fn invert_digits(digits: &[u8; 16]) -> [u8; 256] {
    let mut values = [u8::MAX; 256];
    let mut value = 0;
    while value < digits.len() {
        values[digits[value] as usize] = value as u8;
        value += 1;
    }
    values
}

/// Stores keys in slots of one size. A hexadecimal packing takes the keys that differ from `template` only in its
/// digits, as UUIDs do, and stores two digits in a byte.
#[derive(Default)]
struct KeyPacker {
    packing: u8,
    /// Is 0 if no key is stored.
    slot_bytes: usize,
    template: Vec<u8>,
}

impl KeyPacker {
    /// Returns the packer that stores most of `sample`, and then in the fewest bytes.
    fn choose(sample: &[&[u8]]) -> Self {
        let max_length = sample.iter().map(|key| key.len()).filter(|&length| length < MAX_SLOT_BYTES).max();
        let mut packers =
            vec![Self { packing: RAW_PACKING, slot_bytes: max_length.unwrap_or(0) + 1, template: vec![] }];
        if let Some(template) = sample.first().filter(|key| key.len() <= MAX_TEMPLATE_BYTES) {
            for (packing, values) in (0..).zip(&HEX_VALUES) {
                let digit_count = template.iter().filter(|&&byte| values[usize::from(byte)] != u8::MAX).count();
                packers.push(Self { packing, slot_bytes: digit_count.div_ceil(2), template: template.to_vec() });
            }
        }
        packers.retain(|packer| (1..=MAX_SLOT_BYTES).contains(&packer.slot_bytes));
        let count_rejected = |packer: &Self| {
            sample.iter().filter(|key| !packer.pack_key(key, &mut [0; MAX_SLOT_BYTES][..packer.slot_bytes])).count()
        };
        let best_packer = packers.into_iter().min_by_key(|packer| (count_rejected(packer), packer.slot_bytes));
        best_packer.filter(|packer| count_rejected(packer) * 2 < sample.len()).unwrap_or_default()
    }

    /// `slot` has to be zeroed. Returns false if `key` can't be stored.
    #[inline]
    fn pack_key(&self, key: &[u8], slot: &mut [u8]) -> bool {
        let Some(values) = HEX_VALUES.get(usize::from(self.packing)) else {
            let Some(destination) = slot.get_mut(1..=key.len()) else { return false };
            destination.copy_from_slice(key);
            slot[0] = key.len() as u8;
            return true;
        };
        let mut digit_count = 0;
        for (&byte, &template_byte) in key.iter().zip(&self.template) {
            match (values[usize::from(template_byte)], values[usize::from(byte)]) {
                (u8::MAX, _) if byte == template_byte => {}
                (u8::MAX, _) | (_, u8::MAX) => return false,
                (_, value) => {
                    slot[digit_count / 2] |= value << (digit_count % 2 * 4);
                    digit_count += 1;
                }
            }
        }
        key.len() == self.template.len()
    }

    #[inline]
    fn unpack_key(&self, slot: &[u8], key: &mut Vec<u8>) {
        key.clear();
        let Some(digits) = HEX_DIGITS.get(usize::from(self.packing)) else {
            return key.extend(slot[1..].iter().take(slot[0].into()));
        };
        let mut slot_digits =
            slot.iter().flat_map(|byte| [byte & 0xf, byte >> 4]).map(|value| digits[usize::from(value)]);
        let values = &HEX_VALUES[usize::from(self.packing)];
        for &byte in &self.template {
            key.push(if values[usize::from(byte)] == u8::MAX { byte } else { slot_digits.next().unwrap_or(byte) });
        }
    }

    fn count_group_bytes(&self) -> usize {
        self.slot_bytes * GROUP_ROWS as usize + size_of::<u32>() + CHECKSUM_BYTES
    }

    fn encode_header(&self, identity: u128) -> Vec<u8> {
        let sizes = [self.packing, self.slot_bytes as u8, self.template.len() as u8];
        let mut header = [&MAGIC[..], &identity.to_le_bytes(), &sizes, &self.template].concat();
        header.resize(HEADER_BYTES - CHECKSUM_BYTES, 0);
        append_checksum(&mut header, 0);
        header
    }

    fn decode_header(header: &[u8], identity: u128) -> Option<Self> {
        let content = strip_checksum(header, 0)?.strip_prefix(MAGIC)?.strip_prefix(&identity.to_le_bytes())?;
        let (&[packing, slot_bytes, template_bytes], template) = content.split_first_chunk()?;
        Some(Self { packing, slot_bytes: slot_bytes.into(), template: template.get(..template_bytes.into())?.to_vec() })
    }
}

fn compute_checksum(bytes: &[u8], seed: u32) -> [u8; CHECKSUM_BYTES] {
    let mut hasher = Hasher::new_with_initial(seed);
    hasher.update(bytes);
    hasher.finalize().to_le_bytes()
}

fn append_checksum(bytes: &mut Vec<u8>, seed: u32) {
    bytes.extend(compute_checksum(bytes, seed));
}

fn strip_checksum(bytes: &[u8], seed: u32) -> Option<&[u8]> {
    let (content, checksum) = bytes.split_last_chunk()?;
    (compute_checksum(content, seed) == *checksum).then_some(content)
}

fn compute_group_seed(identity: u128, group_index: u64) -> u32 {
    identity as u32 ^ group_index as u32
}

pub struct KeyCopyWriter<W> {
    output: W,
    identity: u128,
    packer: KeyPacker,
    /// The slots of the pending group.
    group: Vec<u8>,
    stored_rows: u32,
    row_count: u64,
}

impl<W: Write> KeyCopyWriter<W> {
    /// `first_keys` choose the packing, and still have to be pushed.
    pub fn new(mut output: W, identity: u128, first_keys: &Keys) -> Result<Self> {
        let packer = KeyPacker::choose(&Vec::from_iter(first_keys.iter().take(SAMPLE_ROWS)));
        output.write_all(&packer.encode_header(identity))?;
        let group = vec![0; packer.slot_bytes * GROUP_ROWS as usize];
        Ok(Self { output, identity, packer, group, stored_rows: 0, row_count: 0 })
    }

    /// Is false if the keys are too long. The file then has only its header, which records that.
    pub fn stores_keys(&self) -> bool {
        self.packer.slot_bytes > 0
    }

    pub fn push(&mut self, keys: &Keys) -> Result<()> {
        if !self.stores_keys() {
            return Ok(());
        }
        let slot_bytes = self.packer.slot_bytes;
        for key in keys.iter() {
            let slot_index = (self.row_count % GROUP_ROWS) as usize;
            let slot = &mut self.group[slot_index * slot_bytes..][..slot_bytes];
            self.stored_rows |= u32::from(self.packer.pack_key(key, slot)) << slot_index;
            self.row_count += 1;
            if self.row_count.is_multiple_of(GROUP_ROWS) {
                self.write_group()?;
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<W> {
        if !self.row_count.is_multiple_of(GROUP_ROWS) {
            self.write_group()?;
        }
        Ok(self.output)
    }

    fn write_group(&mut self) -> Result<()> {
        let slots_length = self.group.len();
        self.group.extend(std::mem::take(&mut self.stored_rows).to_le_bytes());
        append_checksum(&mut self.group, compute_group_seed(self.identity, (self.row_count - 1) / GROUP_ROWS));
        self.output.write_all(&self.group)?;
        self.group.clear();
        self.group.resize(slots_length, 0);
        Ok(())
    }
}

/// Passes each of the sorted `rows` whose key is stored to `on_key`, in order. An invalid copy, or one with another
/// `identity`, gives an error of the kind `Corrupt`, and no wrong key.
pub fn read_copied_keys(
    read_ranges: impl Fn(&[Range<u64>]) -> Result<Vec<Bytes>>,
    identity: u128,
    rows: &[u64],
    mut on_key: impl FnMut(u64, &[u8]),
) -> Result<()> {
    let create_error = || Error::corrupt("the copy of a data file's keys is invalid");
    let header = read_ranges(&Vec::from_iter(Some(0..HEADER_BYTES as u64)))?.concat();
    let packer = KeyPacker::decode_header(&header, identity).ok_or_else(create_error)?;
    if packer.slot_bytes == 0 {
        return Ok(());
    }
    let group_bytes = packer.count_group_bytes();
    let get_byte_range = |group_rows: &&[u64]| {
        let start = HEADER_BYTES as u64 + group_rows[0] / GROUP_ROWS * group_bytes as u64;
        start..start + group_bytes as u64
    };
    let mut key = Vec::new();
    let row_groups = Vec::from_iter(rows.chunk_by(|left, right| left / GROUP_ROWS == right / GROUP_ROWS));
    for row_groups in row_groups.chunks(MAX_READ_GROUPS) {
        let groups = read_ranges(&Vec::from_iter(row_groups.iter().map(get_byte_range)))?;
        for (group_rows, group) in row_groups.iter().zip(groups) {
            let content = strip_checksum(&group, compute_group_seed(identity, group_rows[0] / GROUP_ROWS));
            let content = content.filter(|_| group.len() == group_bytes).and_then(<[u8]>::split_last_chunk);
            let (slots, stored_rows) = content.ok_or_else(create_error)?;
            for &row in *group_rows {
                let slot_index = (row % GROUP_ROWS) as usize;
                if u32::from_le_bytes(*stored_rows) >> slot_index & 1 == 1 {
                    packer.unpack_key(&slots[slot_index * packer.slot_bytes..][..packer.slot_bytes], &mut key);
                    on_key(row, &key);
                }
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::StringArray;
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn write_copy(texts: &[String]) -> Bytes {
        let keys = Keys::new(&[Arc::new(StringArray::from_iter_values(texts))], true);
        let mut writer = KeyCopyWriter::new(Vec::new(), 9, &keys).unwrap();
        writer.push(&keys).unwrap();
        writer.finish().unwrap().into()
    }

    fn read_copy(file: &Bytes, identity: u128, row_count: usize) -> Result<Vec<(u64, Vec<u8>)>> {
        let slice = |range: &Range<u64>| file.slice(range.start as usize..range.end as usize);
        let mut keys = Vec::new();
        let rows = Vec::from_iter(0..row_count as u64);
        let read_ranges = |ranges: &[Range<u64>]| Ok(ranges.iter().map(slice).collect());
        read_copied_keys(read_ranges, identity, &rows, |row, key| keys.push((row, key.to_vec())))?;
        Ok(keys)
    }

    #[test]
    fn stored_keys_are_exact_and_others_are_left_out() {
        let formats: [fn(u64) -> String; 5] = [
            |n| format!("{:08x}-{n:016x}-{:08x}", n as u32, n >> 32),
            |n| format!("ID:{n:016X}{n:016X}"),
            |n| format!("user-{}", n >> 40),
            |n| format!("{n}{n}/{n}xyz{n}"),
            |n| "é".repeat(n as usize % 4),
        ];
        let mut rng = StdRng::seed_from_u64(0);
        for (index, format_key) in formats.iter().enumerate() {
            let mut texts = Vec::from_iter((0..1000).map(|_| format_key(rng.random())));
            for _ in 0..50 {
                texts[rng.random_range(1..1000)] = formats[rng.random_range(0..5)](rng.random());
            }
            let file = write_copy(&texts);
            let keys = read_copy(&file, 9, texts.len()).unwrap();
            assert!(keys.iter().all(|(row, key)| key == texts[*row as usize].as_bytes()), "format {index}");
            assert!(if index == 3 { keys.is_empty() } else { keys.len() > 900 }, "format {index}: {}", keys.len());
            assert!(file.len() < 22 * texts.len());
        }
    }

    #[test]
    fn damage_or_another_identity_is_detected() {
        let file = write_copy(&Vec::from_iter((0..40).map(|n| format!("k{n}"))));
        assert!(read_copy(&file, 10, 40).is_err());
        for offset in 0..file.len() {
            let mut bytes = file.to_vec();
            bytes[offset] ^= 4;
            assert!(read_copy(&bytes.into(), 9, 40).is_err(), "offset {offset}");
        }
    }
}
