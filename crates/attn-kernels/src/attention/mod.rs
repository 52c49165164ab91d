//! The algorithm, written once for every chip and case.

pub mod args;
pub mod custom;
pub mod mass;
pub mod output;
pub mod piece;
mod place;
mod score;
mod segments;
pub mod softmax;
pub mod source;
pub mod splits;
mod tree;

use crate::arch::{self, tile::Smem};
use crate::blueprint::{Blueprint, Scoring, Side};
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
            softmax: Softmax::new(bp),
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
        score::apply(&mut self.scores, item, tile, args, bp);
        let factor = args.to_base_2(bp);
        // A decode fills few of its rows, and the time that the others would take is the expanders'.
        let skips_rows = bp.expands_late() && bp.has_spare_registers();
        let is_full = if skips_rows { output::has_rows(1usize, item, bp) } else { true.runtime() };
        if is_full {
            self.softmax.absorb(&mut self.scores, factor, bp.fragment().rows, smem);
        } else if output::has_rows(0usize, item, bp) {
            self.softmax.absorb(&mut self.scores, factor, 1usize, smem);
        } else {
            self.softmax.absorb(&mut self.scores, factor, 0usize, smem);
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

    /// Writes the item's rows, or its share of them if their keys were split, or keeps them for its next segment.
    pub fn finish(&mut self, item: &Item, args: &mut Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
        let outgrown =
            score::outgrows(item, args, Side::Mask, bp) | score::outgrows(item, args, Side::Bias, bp);
        let spoilt = item.spoilt | item.read_mark(smem.chunks.as_slice()) | outgrown;
        let scale = if bp.scoring == Scoring::Raw { args.scalars.scale } else { 1.0f32.runtime() };
        let mut masses = self.softmax.normalise(&mut self.sums, scale, spoilt, smem);

        // Batch-invariant segments fold one by one, so where blocks share them each leaves its own result.
        let carries = if bp.batch_invariant { item.whole == 1 } else { true.runtime() };
        if carries && item.resumes + item.later_tiles > 0 {
            segments::carry(&self.sums, &mut masses, item, args, smem, bp);
        } else {
            output::deliver(&mut self.sums, &masses, 0u32, item, args, smem, bp);
        }
        if bp.arch.shares_writes_among_blocks() {
            if item.whole == 0 && (item.later_tiles == 0 || !carries) {
                splits::merge_if_last(item, args, smem, bp);
            }
        }
    }
}
