//! What 64-bit Arm has beyond portable vectors.

use super::Kernels;
use pulp::{aarch64::Neon, cast};
use std::arch::aarch64::{uint16x4_t, vcvt_f32_f16, vreinterpret_f16_u16};

impl Kernels for Neon {
    type Simd = Self;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn widen_f16(self, codes: [u16; 16]) -> [f32; 16] {
        let fours: [uint16x4_t; 4] = cast(codes);
        // SAFETY: a `Neon` exists only on a processor that has these instructions.
        cast(fours.map(|four| unsafe { vcvt_f32_f16(vreinterpret_f16_u16(four)) }))
    }
}
