//! Software prefetching.

pub const CACHE_LINE_BYTES: usize = 64;

/// Starts to load the cache line at `address`, which does not have to be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: a prefetch changes no register and no memory, and never faults.
    unsafe {
        cfg_select! {
            target_arch = "x86_64" => {
                use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
                _mm_prefetch::<_MM_HINT_T0>(address.cast());
            }
            target_arch = "aarch64" => {
                std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
            }
            _ => {
                let _ = address;
            }
        }
    }
}
