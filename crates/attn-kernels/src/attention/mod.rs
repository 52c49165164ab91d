//! The algorithm, written once for every chip and case.

pub mod args;
pub mod custom;
pub mod output;
pub mod piece;
mod place;
mod score;
pub mod softmax;
pub mod source;
mod splits;

use crate::arch::{self, fragment::lane_row, tile::Smem};
use crate::blueprint::{Blueprint, Side};
use crate::schedule::Item;
use args::Args;
use attn_spec::DType;
use cubecl::prelude::*;
use softmax::Softmax;

/// What a lane holds while its warp works on one item. For each key tile a pipeline calls
/// [`arch::scores`], [`Self::weigh`], [`Self::round_weights`], [`Self::rescale`] and [`arch::values`].
#[derive(CubeType)]
pub struct Attention {
    pub scores: Array<f32>,
    pub weights: Array<u32>,
    pub sums: Array<f32>,
    pub softmax: Softmax,
}

#[cube]
impl Attention {
    pub fn new(#[comptime] bp: Blueprint) -> Attention {
        let fragment = bp.fragment();
        Attention {
            scores: Array::<f32>::new(fragment.registers(bp.tiles.keys)),
            weights: Array::<u32>::new(fragment.registers(bp.tiles.keys) * bp.values().dtype.bytes() / 4),
            sums: Array::<f32>::new(fragment.registers(bp.warp_columns())),
            softmax: Softmax::new(fragment, bp.arch),
        }
    }

    /// Forgets all keys. It leaves `scores` alone, which may already be the next item's.
    pub fn reset(&mut self) {
        self.softmax.reset();
        #[unroll]
        for i in 0..self.sums.len() {
            self.sums[i] = 0.0;
        }
    }

    /// Turns the products of a tile into unnormalised probabilities. It leaves `weights` and `sums` alone,
    /// so the previous tile's values may still be accumulating.
    pub fn weigh(&mut self, item: &Item, tile: u32, args: &Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
        let factor = score::apply(&mut self.scores, item, tile, args, bp);
        // A decode fills few of its rows, and the time that the others would take is the expanders'.
        let skips_rows = bp.expands_late() && bp.has_spare_registers();
        let is_full = if skips_rows { output::has_rows(1usize, item, bp) } else { true.runtime() };
        if is_full {
            self.softmax.absorb(&mut self.scores, factor, smem);
        } else if output::has_rows(0usize, item, bp) {
            self.softmax.absorb_rows(&mut self.scores, factor, 1usize, smem);
        } else {
            self.softmax.absorb_rows(&mut self.scores, factor, 0usize, smem);
        }
    }

    pub fn round_weights(&mut self, #[comptime] bp: Blueprint) {
        #[unroll]
        for i in 0..self.weights.len() {
            self.weights[i] = if bp.values().dtype == DType::F32 {
                u32::reinterpret(self.scores[i])
            } else {
                arch::pair(self.scores[2 * i], self.scores[2 * i + 1], bp.values().dtype, bp.arch)
            };
        }
    }

    /// Brings `sums` to the scale of the latest weights.
    pub fn rescale(&mut self) {
        self.softmax.rescale(&mut self.sums);
    }

    /// Writes the item's rows, or its share of them if their keys were split.
    pub fn finish(&mut self, item: &Item, args: &mut Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
        score::check_cover(item, args, Side::Mask, bp);
        score::check_cover(item, args, Side::Bias, bp);
        let v_scale = args.scaled(args.scalars.v_scale, item.kv_head, Side::ValueScale, bp);
        let mut lse = self.softmax.normalise(&mut self.sums, v_scale, smem);
        if item.whole == 0 {
            output::write_partials(&self.sums, &lse, item, args, smem, bp);
            splits::merge_if_last(item, args, smem, bp);
        } else {
            if bp.segment_tiles.is_some() {
                if item.splits > 1 {
                    splits::carry(&mut self.sums, &mut lse, item, args, smem, bp);
                }
            }
            if item.later_tiles == 0 {
                splits::conclude(
                    &mut self.sums,
                    &mut lse,
                    item,
                    lane_row(0usize, bp),
                    bp.fragment(),
                    args,
                    smem,
                    bp,
                );
                output::write_rows(&self.sums, &lse, item, args, smem, bp);
            }
        }
    }
}
