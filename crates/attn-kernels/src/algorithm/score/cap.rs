//! The soft cap, `cap * tanh(score / cap)`. The hardware's `tanh` has 11 bits, too few once multiplied by a cap of 50.

use crate::abi::Args;
use crate::algorithm::stats::bounded;
use crate::chip::{self, Arch};
use crate::layout::RegisterTile;
use cubecl::prelude::*;
use std::f32::consts::LOG2_E;

/// `tanh(x) / x` in powers of `x^2` from the highest, interpolated at Chebyshev's nodes: within 2.3e-7 where `|x| < 1`.
const SERIES: [f32; 7] =
    [0.001_239_448_3, -0.006_776_574, 0.020_903_993, -0.053_755_023, 0.133_315_57, -0.333_333_1, 1.0];

/// Scores are seldom beyond the cap, and within it the series needs none of the scarce special functions.
#[cube]
pub fn apply(scores: &mut RegisterTile, args: &Args, #[comptime] arch: Arch) {
    let mut size = 0.0f32;
    #[unroll]
    for i in 0..scores.data.len() {
        size = size.max(scores.data[i].abs());
    }
    if chip::may_hold_in_warp(size * args.scalars.per_cap >= 1.0, arch) {
        #[unroll]
        for i in 0..scores.data.len() {
            let x = bounded(scores.data[i] * args.scalars.per_cap, 20u32, arch);
            let falling = chip::reciprocal(chip::exp2(x * (2.0 * LOG2_E), arch) + 1.0, arch);
            let beyond = fma(falling, -2.0f32, 1.0f32) * args.scalars.cap;
            scores.data[i] = select(x.abs() < 1.0, within(scores.data[i], x), beyond);
        }
    } else {
        #[unroll]
        for i in 0..scores.data.len() {
            scores.data[i] = within(scores.data[i], scores.data[i] * args.scalars.per_cap);
        }
    }
}

/// This holds even where `x` has vanished.
#[cube]
fn within(score: f32, x: f32) -> f32 {
    let mut ratio = comptime![SERIES[0]].runtime();
    #[unroll]
    for power in 1..comptime![SERIES.len()] {
        ratio = fma(ratio, x * x, comptime![SERIES[power]]);
    }
    fma(score, ratio, 0.0f32)
}
