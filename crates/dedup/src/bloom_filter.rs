//! A split-block Bloom filter.
//!
//! A key sets one bit in each of the eight words of one block, so a probe is one cache line and one
//! vector test. The top bits of the hash select the block. A range of hashes is therefore a range of
//! blocks, and partial filters merge by concatenation.

use bytemuck::{Pod, Zeroable};
use cupel_common::options::HASH_MASK;

use crate::prefetch::prefetch;

/// Arbitrary odd multipliers, one for each word of a block.
const SALTS: [u32; 8] =
    [0x9e37_79b1, 0x85eb_ca77, 0xc2b2_ae3d, 0x27d4_eb2f, 0x1656_67b1, 0xd3a2_646d, 0xfd70_46c5, 0xb55a_4f09];
/// Keeps the top five bits of a 32-bit product, which select one bit of a word.
const BIT_INDEX_SHIFT: i32 = 27;
/// Above this mean number of keys in a block, the false-positive rate is taken to be 1.
const SATURATED_LOAD: f64 = 500.0;
/// The number of terms of the Poisson sum beyond twice the mean.
const POISSON_TAIL_TERMS: i32 = 40;
/// The number of items by which a prefetch precedes its probe.
const PREFETCH_DISTANCE: usize = 24;
const BLOCKS_PER_CACHE_LINE: usize = 2;
pub const BLOCK_BYTES: u64 = size_of::<Block>() as u64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(32))]
struct Block([u32; 8]);

/// A complete filter, or the partial filter for one range of hashes.
pub struct BloomFilter {
    blocks: Vec<Block>,
    first_block_index: u64,
    total_block_count: u64,
}

/// Returns the smallest block count that gives `key_count` keys a false-positive rate of at most `fpp`. The count is a
/// multiple of `partition_count`, and is limited by `max_bytes`.
pub fn compute_block_count(key_count: u64, fpp: f64, max_bytes: u64, partition_count: u64) -> u64 {
    let mut low = 1;
    let mut high = (max_bytes / BLOCK_BYTES / partition_count).max(1);
    while low < high {
        let middle = low.midpoint(high);
        if compute_expected_fpr(key_count, middle * partition_count) <= fpp { high = middle } else { low = middle + 1 }
    }
    low * partition_count
}

/// Returns the expected false-positive rate: a block's rate, averaged over the Poisson distribution of its key count.
pub fn compute_expected_fpr(key_count: u64, block_count: u64) -> f64 {
    let mean_load = key_count as f64 / block_count as f64;
    if mean_load > SATURATED_LOAD {
        return 1.0;
    }
    let load_limit = (mean_load * 2.0) as i32 + POISSON_TAIL_TERMS;
    let mut load_probability = (-mean_load).exp();
    let mut rate = 0.0;
    for load in 1..load_limit {
        load_probability *= mean_load / f64::from(load);
        // Each key leaves 31 of a word's 32 bits unchanged, and a false positive needs a set bit in all 8 words.
        rate += load_probability * (1.0 - (31.0f64 / 32.0).powi(load)).powi(8);
    }
    rate
}

#[inline(always)]
fn get_block_index(hash: u64, block_count: u64) -> usize {
    ((u128::from(hash) * u128::from(block_count)) >> u64::BITS) as usize
}

/// Returns the lowest 32 significant bits of `hash`.
#[inline(always)]
fn get_seed(hash: u64) -> u32 {
    (hash >> HASH_MASK.trailing_zeros()) as u32
}

#[inline(always)]
fn compute_bit_masks(hash: u64) -> [u32; 8] {
    SALTS.map(|salt| 1 << (get_seed(hash).wrapping_mul(salt) >> BIT_INDEX_SHIFT))
}

impl BloomFilter {
    pub fn new(block_count: u64) -> Self {
        Self::new_partial(block_count, 0, 1)
    }

    /// Returns an empty partial filter for the hashes in range `partition_index` of `partition_count` equal ranges.
    pub fn new_partial(total_block_count: u64, partition_index: u64, partition_count: u64) -> Self {
        let block_count = total_block_count / partition_count;
        Self {
            blocks: bytemuck::zeroed_vec((block_count as usize).max(1)),
            first_block_index: partition_index * block_count,
            total_block_count,
        }
    }

    /// Returns a filter that every hash passes.
    pub fn new_saturated() -> Self {
        Self { blocks: vec![Block([!0; 8])], first_block_index: 0, total_block_count: 1 }
    }

    pub fn words(&self) -> &[u64] {
        bytemuck::cast_slice(&self.blocks)
    }

    pub fn words_mut(&mut self) -> &mut [u64] {
        bytemuck::cast_slice_mut(&mut self.blocks)
    }

    pub fn insert(&mut self, hashes: impl Iterator<Item = u64>) {
        for hash in hashes {
            let block =
                &mut self.blocks[get_block_index(hash, self.total_block_count) - self.first_block_index as usize];
            for (word, mask) in block.0.iter_mut().zip(compute_bit_masks(hash)) {
                *word |= mask;
            }
        }
    }

    /// Calls `on_match` with the index of each item whose hash may be in the filter. `get_hash` must be monotonic.
    #[inline]
    pub fn probe(&self, items: &[u64], get_hash: impl Fn(u64) -> u64, on_match: impl FnMut(usize)) {
        assert!(
            self.blocks.len() as u64 == self.total_block_count && self.total_block_count > 0,
            "a partial or empty filter can't be probed"
        );
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has AVX2.
            return unsafe { self.probe_avx2(items, get_hash, on_match) };
        }
        #[cfg(target_arch = "aarch64")]
        if std::arch::is_aarch64_feature_detected!("neon") {
            // SAFETY: the processor has NEON.
            return unsafe { self.probe_neon(items, get_hash, on_match) };
        }
        self.probe_portable(items, get_hash, on_match);
    }

    /// Implements [`Self::probe`] without SIMD instructions.
    pub fn probe_portable(&self, items: &[u64], get_hash: impl Fn(u64) -> u64, on_match: impl FnMut(usize)) {
        let contains_hash = |block: &Block, hash| {
            block
                .0
                .iter()
                .zip(compute_bit_masks(hash))
                .fold(0, |missing_bits, (word, mask)| missing_bits | (mask & !word))
                == 0
        };
        self.probe_blocks(items, get_hash, on_match, contains_hash);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn probe_avx2(&self, items: &[u64], get_hash: impl Fn(u64) -> u64, on_match: impl FnMut(usize)) {
        use std::arch::x86_64::*;
        self.probe_blocks(items, get_hash, on_match, |block, hash| {
            let products = _mm256_mullo_epi32(_mm256_set1_epi32(get_seed(hash) as i32), bytemuck::cast(SALTS));
            let bits = _mm256_sllv_epi32(_mm256_set1_epi32(1), _mm256_srli_epi32::<BIT_INDEX_SHIFT>(products));
            _mm256_testc_si256(bytemuck::cast(*block), bits) != 0
        });
    }

    #[cfg(target_arch = "aarch64")]
    #[target_feature(enable = "neon")]
    fn probe_neon(&self, items: &[u64], get_hash: impl Fn(u64) -> u64, on_match: impl FnMut(usize)) {
        use std::arch::aarch64::*;
        self.probe_blocks(items, get_hash, on_match, |block, hash| {
            // SAFETY: eight words are two vectors of four, and any bits are valid in either.
            let [salts, words] =
                [SALTS, block.0].map(|lanes| unsafe { std::mem::transmute::<[u32; 8], [uint32x4_t; 2]>(lanes) });
            let get_missing_bits = |half: usize| {
                let shifts = vshrq_n_u32::<BIT_INDEX_SHIFT>(vmulq_n_u32(salts[half], get_seed(hash)));
                vbicq_u32(vshlq_u32(vdupq_n_u32(1), vreinterpretq_s32_u32(shifts)), words[half])
            };
            vmaxvq_u32(vorrq_u32(get_missing_bits(0), get_missing_bits(1))) == 0
        });
    }

    #[inline(always)]
    fn probe_blocks(
        &self,
        items: &[u64],
        get_hash: impl Fn(u64) -> u64,
        mut on_match: impl FnMut(usize),
        contains_hash: impl Fn(&Block, u64) -> bool,
    ) {
        let blocks = &self.blocks[..];
        // SAFETY: `get_block_index` is below the count that it is given, and a filter has at least one block.
        let get_block = |hash| unsafe { blocks.get_unchecked(get_block_index(hash, blocks.len() as u64)) };
        // The items of one index bucket map to a contiguous range of blocks. If that range is short, all of it is
        // prefetched.
        let reachable_blocks = &blocks
            [get_block_index(get_hash(0), blocks.len() as u64)..=get_block_index(get_hash(!0), blocks.len() as u64)];
        let is_dense = reachable_blocks.len() <= items.len();
        if is_dense {
            for block in reachable_blocks.iter().step_by(BLOCKS_PER_CACHE_LINE) {
                prefetch(block);
            }
        }
        for (index, &item) in items.iter().enumerate() {
            if !is_dense && let Some(&later_item) = items.get(index + PREFETCH_DISTANCE) {
                prefetch(get_block(get_hash(later_item)));
            }
            let hash = get_hash(item);
            if contains_hash(get_block(hash), hash) {
                std::hint::cold_path();
                on_match(index);
            }
        }
    }
}
