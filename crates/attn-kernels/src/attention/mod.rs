//! The algorithm, written once for every chip and case.

pub mod args;
mod merge;
mod output;
mod score;
mod softmax;
pub mod source;

use crate::arch::{self, tile::Smem};
use crate::blueprint::Blueprint;
use crate::schedule::Item;
use args::Args;
use cubecl::prelude::*;
use softmax::Softmax;

/// What a lane holds while its warp works on one item. For each key tile a pipeline calls
/// [`arch::scores`], [`Self::weigh`], [`Self::prepare_values`] and [`arch::values`].
#[derive(CubeType)]
pub struct Attention {
    pub scores: Array<f32>,
    pub weights: Array<u32>,
    pub sums: Array<f32>,
    softmax: Softmax,
}

#[cube]
impl Attention {
    pub fn new(#[comptime] bp: Blueprint) -> Attention {
        let fragment = bp.fragment();
        Attention {
            scores: Array::<f32>::new(fragment.registers(bp.tiles.keys)),
            weights: Array::<u32>::new(fragment.registers(bp.tiles.keys) / 2),
            sums: Array::<f32>::new(fragment.registers(bp.warp_columns())),
            softmax: Softmax::new(fragment, bp.arch),
        }
    }

    /// Turns the products of a tile into unnormalised probabilities. It leaves `weights` and `sums` alone,
    /// so the previous tile's values may still be accumulating.
    pub fn weigh(&mut self, item: &Item, tile: u32, args: &Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
        score::apply(&mut self.scores, item, tile, args, bp);
        self.softmax.absorb(&mut self.scores, args.scalars.log2_per_score, smem);
    }

    /// Rounds the probabilities into `weights` and brings `sums` to their scale.
    pub fn prepare_values(&mut self, #[comptime] bp: Blueprint) {
        #[unroll]
        for i in 0..self.weights.len() {
            self.weights[i] =
                arch::pair(self.scores[2 * i], self.scores[2 * i + 1], bp.compute_type(), bp.arch);
        }
        self.softmax.rescale(&mut self.sums);
    }

    /// Writes the item's rows, or its share of them if their keys were split.
    pub fn finish(&mut self, item: &Item, args: &mut Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
        score::check_mask(item, args, bp);
        let lse = self.softmax.normalise(&mut self.sums, args.scalars.v_scale, smem);
        if item.splits == 1 {
            output::write_rows(&self.sums, &lse, item, args, smem, bp);
        } else {
            output::write_partials(&self.sums, &lse, item, args, smem, bp);
            merge::merge_if_last(item, args, smem, bp);
        }
    }
}
