//! The soft cap.

use crate::abi::Args;
use crate::algorithm::stats::bounded;
use crate::chip::{self, Arch};
use cubecl::prelude::*;
use std::f32::consts::LOG2_E;

/// `cap * tanh(score / cap)`. The hardware's `tanh` has 11 bits, too few once multiplied by a cap of 50.
#[cube]
pub fn soft_cap(score: f32, args: &Args, #[comptime] arch: Arch) -> f32 {
    let x = bounded(score * args.scalars.per_cap, 20u32, arch);
    let falling = chip::reciprocal(chip::exp2(x * (2.0 * LOG2_E), arch) + 1.0, arch);
    // Near zero that difference cancels, and the series is exact to f32 even where `x` has vanished.
    let square = x * x;
    let near = fma(score * square, fma(square, 2.0f32 / 15.0, -1.0f32 / 3.0), score);
    select(square < 0.01, near, fma(falling, -2.0f32, 1.0f32) * args.scalars.cap)
}
