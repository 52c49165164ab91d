//! The way of prefetching that suits the processor.

#[derive(Clone, Copy)]
pub struct Prefetching {
    /// The places in a tile to read from by turns, a power of two. Intel's own prefetcher runs only a little ahead
    /// in each page of memory, so it needs several.
    pub streams: usize,
    /// The second level of cache can await more lines than the first, and decode on Zen 4 is faster with it. On
    /// Zen 5 the first is as fast, and faster for AVX2 on rows that straddle lines.
    #[cfg(target_arch = "x86_64")]
    into_first_level: bool,
}

impl Prefetching {
    pub fn fastest() -> Self {
        cfg_select! {
            target_arch = "x86_64" => {
                use super::x86::{is_intel, is_zen5_or_later};
                Self { streams: if is_intel() { 4 } else { 1 }, into_first_level: is_zen5_or_later() }
            }
            _ => Self { streams: 1 },
        }
    }

    /// Asks for a byte's cache line.
    #[inline(always)]
    pub fn prefetch(self, _byte: *const u8) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 has SSE, and a prefetch of any address has no effect that a program can see.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
            if self.into_first_level {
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
