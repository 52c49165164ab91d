//! Prefetching, into the cache level that suits the processor.

/// The second level can await more lines than the first, and decode on Zen 4 is faster with it. On Zen 5 the
/// first is as fast, and faster for AVX2 on rows that straddle lines.
#[derive(Clone, Copy)]
pub struct CacheLevel {
    #[cfg(target_arch = "x86_64")]
    is_first: bool,
}

impl CacheLevel {
    pub fn fastest() -> Self {
        Self {
            #[cfg(target_arch = "x86_64")]
            is_first: super::x86::is_zen5_or_later(),
        }
    }

    /// Asks for a byte's cache line.
    #[inline(always)]
    pub fn prefetch(self, _byte: *const u8) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 has SSE, and a prefetch of any address has no effect that a program can see.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
            if self.is_first {
                _mm_prefetch::<_MM_HINT_T0>(_byte.cast());
            } else {
                _mm_prefetch::<_MM_HINT_T1>(_byte.cast());
            }
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a prefetch of any address has no effect that a program can see.
        unsafe {
            std::arch::asm!("prfm pldl2keep, [{}]", in(reg) _byte, options(nostack, readonly, preserves_flags));
        }
    }
}
