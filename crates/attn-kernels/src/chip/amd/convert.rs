//! Narrow floats, widened two at a time by way of f16.
//!
//! RDNA 3 has no conversions of fp8. Those of gfx942 are for FNUZ: they would take a cache's minus zero for NaN, and its NaN
//! for a number.

use super::round_pair;
use crate::abi::number;
use crate::chip::{arch::Arch, native::native};
use attn_spec::DType;
use cubecl::prelude::*;

const SIGNS: u32 = 0x8000_8000;
/// Pairs of f16 that make up for the lower bias of an e4m3's exponent, and of an e2m1's: 2^8 and 2^14.
const E4M3_REBIAS: u32 = 0x5c00_5c00;
const E2M1_REBIAS: u32 = 0x7400_7400;

native! {
    /// Each byte of `choice` names one: from 0 in `low`, from 4 in `high`, or 12 for a zero.
    pub(super) PureCpp fn pick_bytes(low: u32, high: u32; choice: u32) -> u32 {
        format!("$out = __builtin_amdgcn_perm($high, $low, {choice:#x}u);")
    }

    /// The products of two pairs of f16.
    PureCpp fn multiply(a: u32, b: u32) -> u32 {
        "{ _Float16 __attribute__((ext_vector_type(2))) a, b; __builtin_memcpy(&a, &$a, 4); __builtin_memcpy(&b, &$b, 4); \
         a *= b; __builtin_memcpy(&$out, &a, 4); }"
    }

    /// The bits of one f16 of a pair, as an f32.
    PureCpp fn f32_bits(pair: u32; half: u32) -> u32 {
        format!("$out = __builtin_bit_cast(unsigned, (float)__builtin_bit_cast(_Float16, (unsigned short)($pair >> {})));", 16 * half)
    }
}

/// The low or the high `half` of each of two words.
#[cube]
pub fn halves(first: u32, second: u32, #[comptime] half: u32) -> u32 {
    pick_bytes(first, second, 0x0504_0100 + half * 0x0202_0202)
}

/// A pair of f16 in a type that holds them exactly.
#[cube]
fn retyped(pair: u32, #[comptime] to: DType) -> u32 {
    if to == DType::F16 { pair } else { halves(f32_bits(pair, 0u32), f32_bits(pair, 1u32), 1u32) }
}

#[cube]
pub fn pair(low: f32, high: f32, #[comptime] dtype: DType, #[comptime] _arch: Arch) -> u32 {
    if dtype.is_fp8() { number::pair(low, high, dtype) } else { round_pair(low, high, dtype) }
}

#[cube]
pub fn widen(
    word: u32,
    #[comptime] half: u32,
    #[comptime] from: DType,
    #[comptime] to: DType,
    #[comptime] _arch: Arch,
) -> u32 {
    // An e5m2 is the high byte of an f16.
    let mut pair = pick_bytes(word, word, 0x010c_000c + half * 0x0200_0200);
    if from == DType::E4M3 {
        let sizes = (pair >> 1) & 0x3f80_3f80;
        // Only NaN's code carries into the exponent's fifth bit.
        let nans = (sizes + 0x0080_0080) & 0x4000_4000;
        pair = multiply((pair & SIGNS) | sizes | nans, E4M3_REBIAS);
    }
    retyped(pair, to)
}

#[cube]
pub fn widen_fp4(
    word: u32,
    #[comptime] byte: u32,
    scale: u32,
    #[comptime] to: DType,
    #[comptime] arch: Arch,
) -> u32 {
    // Each code is at the top of its half.
    let codes = pick_bytes(word << 4, word, 0x040c_000c + byte * 0x0100_0100);
    let values = multiply((codes & SIGNS) | ((codes >> 3) & 0x0e00_0e00), E2M1_REBIAS);
    retyped(multiply(values, widen(scale * 0x101, 0u32, DType::E4M3, DType::F16, arch)), to)
}
