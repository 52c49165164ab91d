//! The prefetch instruction that suits the processor.

/// The cache that lines are fetched into.
#[derive(Clone, Copy)]
pub struct CacheLevel {
    /// The second level can await more lines than the first, and decode on Intel and Zen 4 is faster with it. On
    /// Zen 5 the first is as fast, and faster for AVX2 on rows that straddle lines.
    #[cfg(target_arch = "x86_64")]
    is_first: bool,
}

impl Default for CacheLevel {
    #[inline(always)]
    fn default() -> Self {
        Self {
            #[cfg(target_arch = "x86_64")]
            is_first: super::x86::is_zen5_or_later(),
        }
    }
}

impl CacheLevel {
    /// Asks for the line that lies `offset` bytes after each address.
    #[inline(always)]
    pub fn prefetch<const N: usize>(self, addresses: [usize; N], offset: usize) {
        for address in addresses {
            let _byte = std::ptr::without_provenance::<i8>(address + offset);
            #[cfg(target_arch = "x86_64")]
            // SAFETY: every x86-64 has SSE, and a prefetch of any address has no effect that a program can see.
            unsafe {
                use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
                if self.is_first {
                    _mm_prefetch::<_MM_HINT_T0>(_byte);
                } else {
                    _mm_prefetch::<_MM_HINT_T1>(_byte);
                }
            }
            #[cfg(target_arch = "aarch64")]
            // SAFETY: a prefetch of any address has no effect that a program can see.
            unsafe {
                std::arch::asm!("prfm pldl2keep, [{}]", in(reg) _byte, options(nostack, readonly, preserves_flags));
            }
        }
    }
}
