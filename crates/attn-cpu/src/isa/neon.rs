//! What 64-bit Arm has beyond portable vectors.

use super::Kernels;
use pulp::{aarch64::Neon, cast, f32x4};
use std::arch::aarch64::{uint16x4_t, vcvt_f32_f16, vreinterpret_f16_u16, vzip1q_f32, vzip2q_f32};

impl Kernels for Neon {
    type Simd = Self;
    const MAY_HAVE_UNIT: bool = true;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn zip(self, a: f32x4, b: f32x4) -> [f32x4; 2] {
        // SAFETY: a `Neon` exists only on a processor that has these instructions.
        cast(unsafe { [vzip1q_f32(cast(a), cast(b)), vzip2q_f32(cast(a), cast(b))] })
    }

    #[inline(always)]
    fn widen_f16(self, codes: [u16; 16]) -> [f32; 16] {
        let fours: [uint16x4_t; 4] = cast(codes);
        // SAFETY: a `Neon` exists only on a processor that has these instructions.
        cast(fours.map(|four| unsafe { vcvt_f32_f16(vreinterpret_f16_u16(four)) }))
    }
}
