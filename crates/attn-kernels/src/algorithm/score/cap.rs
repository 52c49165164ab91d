//! The soft cap, `cap * tanh(score / cap)`. The hardware's `tanh` has 11 bits, too few once multiplied by a cap of 50.

use crate::abi::Args;
use crate::algorithm::stats::bounded;
use crate::chip::{self, Arch};
use crate::layout::RegisterTile;
use cubecl::prelude::*;
use std::f32::consts::LOG2_E;

/// Independent chains of comparisons.
const CHAINS: usize = 4;
/// The sizes of `x` below which [`SERIES`] serves.
const NEAR: f32 = 0.4;
/// `tanh(x) / x` in powers of `x^2` from the highest, interpolated at Chebyshev's nodes: within 4e-7 of it.
const SERIES: [f32; 4] = [-0.049_079, 0.133_046, -0.333_331, 1.0];

/// Also multiplies the scores by `scale` first. They are seldom near the cap, and the series needs none of the scarce
/// special functions.
#[cube]
pub fn apply(scores: &mut RegisterTile, scale: f32, args: &Args, #[comptime] arch: Arch) {
    let per_product = scale * args.scalars.per_cap;
    let mut sizes = Array::<f32>::new(CHAINS);
    #[unroll]
    for i in 0..scores.data.len() {
        sizes[i % CHAINS] = sizes[i % CHAINS].max(scores.data[i].abs());
    }
    let size = sizes[0].max(sizes[1]).max(sizes[2].max(sizes[3]));
    let are_near = (size * per_product).abs() < NEAR;
    if chip::may_hold_in_warp(!are_near, arch) {
        #[unroll]
        for i in 0..scores.data.len() {
            let (near, x) = (
                bounded(scores.data[i] * per_product, 1u32, arch),
                bounded(scores.data[i] * scale * args.scalars.per_cap, 20u32, arch),
            );
            let falling = chip::reciprocal(chip::exp2(x * (2.0 * LOG2_E), arch) + 1.0, arch);
            let far = fma(falling, -2.0f32, 1.0f32) * args.scalars.cap;
            scores.data[i] = select(near.abs() < NEAR, by_series(scores.data[i], near, scale), far);
        }
    } else {
        #[unroll]
        for i in 0..scores.data.len() {
            scores.data[i] = by_series(scores.data[i], scores.data[i] * per_product, scale);
        }
    }
}

/// This holds even where `x` has vanished.
#[cube]
fn by_series(product: f32, x: f32, scale: f32) -> f32 {
    let mut factor = scale * comptime![SERIES[0]];
    #[unroll]
    for power in 1..comptime![SERIES.len()] {
        factor = fma(factor, x * x, scale * comptime![SERIES[power]]);
    }
    fma(product, factor, 0.0f32)
}
