//! Narrow floats to and from f32, in integer arithmetic that is exact on every chip.

use attn_spec::DType;
use cubecl::prelude::*;

/// A float with a sign bit and fewer bits than f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Narrow {
    exponent: u32,
    mantissa: u32,
    /// The magnitude code that overflow rounds to: infinity, or the largest value where that saturates.
    ceiling: u32,
    /// The first magnitude code that is not finite.
    first_special: u32,
    /// The code that NaN becomes.
    nan: u32,
}

impl Narrow {
    /// NVFP4's element. It has no NaN; the cache format stores the `0 * inf` of a group of zeros as code 4.
    pub const E2M1: Self = Self { exponent: 2, mantissa: 1, ceiling: 7, first_special: 8, nan: 4 };

    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::BF16 => {
                Self { exponent: 8, mantissa: 7, ceiling: 0x7f80, first_special: 0x7f80, nan: 0x7fff }
            }
            DType::F16 => {
                Self { exponent: 5, mantissa: 10, ceiling: 0x7c00, first_special: 0x7c00, nan: 0x7fff }
            }
            DType::E4M3 => Self { exponent: 4, mantissa: 3, ceiling: 0x7e, first_special: 0x7f, nan: 0x7f },
            DType::E5M2 => Self { exponent: 5, mantissa: 2, ceiling: 0x7b, first_special: 0x7c, nan: 0x7f },
            _ => unreachable!("{dtype} is not a narrow float"),
        }
    }

    fn sign_bit(self) -> u32 {
        self.exponent + self.mantissa
    }

    /// The mantissa bits of an f32 that this format drops.
    fn dropped(self) -> u32 {
        23 - self.mantissa
    }

    /// What turns this format's exponent field into that of f32.
    fn rebias(self) -> u32 {
        128 - (1 << (self.exponent - 1))
    }

    /// The bits of the f32 whose last place is worth this format's smallest step.
    fn subnormal_anchor(self) -> u32 {
        (self.rebias() + 1 + self.dropped()) << 23
    }
}

/// The code nearest `x`, the even one on a tie.
#[cube]
pub fn encode(x: f32, #[comptime] to: Narrow) -> u32 {
    let bits = u32::reinterpret(x);
    let magnitude = bits & 0x7fff_ffff;
    let odd = (magnitude >> to.dropped()) & 1;
    let rounded = (magnitude + odd + ((1u32 << (to.dropped() - 1)) - 1)) >> to.dropped();
    let mut code = rounded - (to.rebias() << to.mantissa);
    if to.rebias() > 0 {
        // Adding the anchor makes the hardware round to a whole number of steps.
        let anchored = f32::reinterpret(magnitude) + comptime![f32::from_bits(to.subnormal_anchor())];
        let subnormal = u32::reinterpret(anchored) - to.subnormal_anchor();
        code = select(magnitude < (to.rebias() + 1) << 23, subnormal, code);
    }
    let signed = code.min(to.ceiling) | ((bits >> 31) << to.sign_bit());
    select(magnitude > 0x7f80_0000, to.nan, signed)
}

/// The value of the code in the low bits of `word`.
#[cube]
pub fn decode(word: u32, #[comptime] from: Narrow) -> f32 {
    if from.rebias() == 0 {
        f32::reinterpret(word << from.dropped())
    } else {
        let code = word & ((1u32 << from.sign_bit()) - 1);
        let normal = (code << from.dropped()) + (from.rebias() << 23);
        let anchor = from.subnormal_anchor();
        let subnormal = f32::reinterpret(code | anchor) - comptime![f32::from_bits(anchor)];
        let finite = select(code < 1u32 << from.mantissa, u32::reinterpret(subnormal), normal);
        let magnitude = select(code < from.first_special, finite, normal | 0x7f80_0000);
        f32::reinterpret(magnitude | ((word >> from.sign_bit()) << 31))
    }
}

/// Element `index` of a word of `dtype` elements.
#[cube]
pub fn element(word: u32, index: u32, #[comptime] dtype: DType) -> f32 {
    if dtype == DType::F32 {
        f32::reinterpret(word)
    } else {
        decode(word >> (index * (8 * dtype.bytes() as u32)), comptime![Narrow::of(dtype)])
    }
}

/// Two `dtype` elements in the low bits of a word.
#[cube]
pub fn pair(low: f32, high: f32, #[comptime] dtype: DType) -> u32 {
    let format = comptime![Narrow::of(dtype)];
    encode(low, format) | (encode(high, format) << (format.sign_bit() + 1))
}

/// The same in bf16, but NaN may become anything.
#[cube]
pub fn finite_bf16_pair(low: f32, high: f32) -> u32 {
    let (low, high) = (u32::reinterpret(low), u32::reinterpret(high));
    ((low + ((low >> 16) & 1) + 0x7fff) >> 16) | ((high + ((high >> 16) & 1) + 0x7fff) & 0xffff_0000u32)
}

/// Element `index` of some words.
#[cube]
pub fn element_of(words: &Array<u32>, #[comptime] index: usize, #[comptime] dtype: DType) -> f32 {
    let per_word = comptime![4 / dtype.bytes()];
    element(words[index / per_word], (index % per_word) as u32, dtype)
}
