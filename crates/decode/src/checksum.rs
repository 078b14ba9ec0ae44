//! Checksums that identify the content of a source file, whatever its path or modification time.

use std::io::{self, Write};

use crc_fast::CrcAlgorithm::Crc64Nvme;
use serde::{Deserialize, Serialize};

/// The longest prefix that a fingerprint covers.
pub const MAX_FINGERPRINT_BYTES: usize = 64 << 10;

/// The length and CRC-64/NVME of a byte range. Checksums of adjacent ranges concatenate, so each task computes only
/// the checksum of its own split.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checksum {
    pub length: u64,
    pub crc: u64,
}

impl Checksum {
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let mut checksum = Self::default();
        checksum.update(bytes);
        checksum
    }

    pub fn update(&mut self, bytes: &[u8]) {
        // The CRC's final step inverts its state.
        let mut digest = crc_fast::Digest::new_with_init_state(Crc64Nvme, !self.crc);
        digest.update(bytes);
        self.crc = digest.finalize();
        self.length += bytes.len() as u64;
    }

    /// Returns the checksum of this range followed by `next`.
    pub fn concat(self, next: Self) -> Self {
        if self.length == 0 {
            return next;
        }
        let crc = crc_fast::checksum_combine(Crc64Nvme, self.crc, next.crc, next.length);
        Self { length: self.length + next.length, crc }
    }
}

impl Write for Checksum {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Returns the CRC of each prefix of `head` whose length is a power of two, shortest first.
///
/// The last one is a file's fingerprint. A file that has grown since still has that value in this list.
pub fn compute_prefix_fingerprints(head: &[u8]) -> Vec<u64> {
    let mut checksum = Checksum::default();
    let mut fingerprints = Vec::new();
    let mut prefix_length = 1;
    while prefix_length <= head.len().min(MAX_FINGERPRINT_BYTES) {
        checksum.update(&head[checksum.length as usize..prefix_length]);
        fingerprints.push(checksum.crc);
        prefix_length *= 2;
    }
    fingerprints
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn updates_and_concatenation_give_the_published_check_value() {
        let input = b"123456789";
        let expected = Checksum { length: 9, crc: 0xae8b_1486_0a79_9888 };
        for index in 0..=input.len() {
            let (left, right) = input.split_at(index);
            let mut updated = Checksum::from_bytes(left);
            updated.update(right);
            assert_eq!(updated, expected);
            assert_eq!(Checksum::from_bytes(left).concat(Checksum::from_bytes(right)), expected);
        }
    }

    #[test]
    fn appended_file_keeps_its_earlier_fingerprint() {
        let content = Vec::from_iter((0..200_000u32).map(|index| (index % 251) as u8));
        let fingerprints = compute_prefix_fingerprints(&content);
        for length in [1, 3, 4096, 70_000] {
            let earlier = compute_prefix_fingerprints(&content[..length]).pop().unwrap();
            assert!(fingerprints.contains(&earlier), "length {length}");
        }
    }
}
