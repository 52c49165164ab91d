//! The steps of attention, which a pipeline puts in order. For each key tile:
//!
//! | Step | Does |
//! | --- | --- |
//! | `qk` | `scores = Q K^T` |
//! | `update_softmax` | `scores = exp(scores - row_max)`, `row_sum += sum(scores)` |
//! | `round_probs` | `probs = scores`, in the values' type |
//! | `rescale` | `acc *= exp(old row_max - row_max)` |
//! | `pv` | `acc += probs V` |

use super::{epilogue, score, segments, softmax::Softmax, splits};
use crate::abi::{Args, Item, Scoring};
use crate::chip::{self, Block};
use crate::kv::Cursor;
use crate::layout::{RegisterTile, Smem, Tile};
use attn_spec::DType;
use cubecl::prelude::*;

/// What a lane holds while its warp works on one item.
#[derive(CubeType)]
pub struct Attention {
    pub scores: RegisterTile,
    pub probs: Array<u32>,
    pub acc: RegisterTile,
    pub softmax: Softmax,
    #[cube(comptime)]
    block: Block,
}

#[cube]
impl Attention {
    pub fn new(args: &Args, #[comptime] block: Block) -> Attention {
        let fragment = block.warps.fragment;
        Attention {
            scores: RegisterTile::zeros(fragment, fragment.per_row(block.tiles.keys)),
            probs: Array::<u32>::new(
                fragment.registers(block.tiles.keys) * block.values.ty.dtype.bytes() / 4,
            ),
            acc: RegisterTile::zeros(fragment, fragment.per_row(block.warps.columns)),
            softmax: Softmax::new(args.problem, fragment.rows, block.arch),
            block,
        }
    }

    /// Forgets all keys. It leaves `scores` alone, which may already be the next item's.
    pub fn reset(&mut self) {
        self.softmax.reset();
        self.acc.clear();
    }

    pub fn qk(&mut self, q: &Tile, k: &Tile, smem: &Smem) {
        chip::qk(&mut self.scores, q, k, smem, self.block);
    }

    /// For the item's `n`th tile. It leaves `probs` and `acc` alone, so the previous tile's `pv` may still be running.
    pub fn update_softmax(&mut self, item: &Item, n: u32, args: &Args, smem: &mut Smem) {
        let block = comptime![self.block];
        score::apply(&mut self.scores, item, &Cursor::at(item, n, block), args, smem, block);
        let factor = args.to_base_2();
        // A decode fills few of its rows, and the time that the others would take is the expanders'.
        let skips_rows = block.expanders() > 0 && block.has_spare_registers();
        let is_full = if skips_rows { epilogue::has_rows(1usize, item, block) } else { true.runtime() };
        if is_full {
            self.softmax.absorb(&mut self.scores, factor, block.warps.fragment.rows, smem);
        } else if epilogue::has_rows(0usize, item, block) {
            self.softmax.absorb(&mut self.scores, factor, 1usize, smem);
        } else {
            self.softmax.absorb(&mut self.scores, factor, 0usize, smem);
        }
    }

    pub fn round_probs(&mut self) {
        let (dtype, arch) = comptime![(self.block.values.ty.dtype, self.block.arch)];
        #[unroll]
        for i in 0..self.probs.len() {
            self.probs[i] = if dtype == DType::F32 {
                u32::reinterpret(self.scores.data[i])
            } else {
                chip::pair(self.scores.data[2 * i], self.scores.data[2 * i + 1], dtype, arch)
            };
        }
    }

    pub fn rescale(&mut self) {
        self.softmax.rescale(&mut self.acc);
    }

    pub fn pv(&mut self, v: &Tile, smem: &mut Smem) {
        chip::pv(&mut self.acc, &self.probs, v, smem, self.block);
    }

    /// Writes the item's rows, or its share of them if their keys were split, or keeps them for its next segment.
    pub fn finish(&mut self, item: &Item, args: &mut Args, smem: &mut Smem) {
        let (problem, block) = comptime![(args.problem, self.block)];
        let outgrown = score::is_outgrown(item, args);
        let spoilt = item.spoilt | item.read_mark(smem.chunks.as_slice()) | outgrown;
        let scale = if problem.scoring == Scoring::Raw { args.scalars.scale } else { 1.0f32.runtime() };
        let mut stats = self.softmax.normalise(&mut self.acc, scale, spoilt, smem, problem.cache.dtype);

        // Batch-invariant segments fold one by one, so where blocks share them each leaves its own result.
        let carries = if problem.batch_invariant { item.whole == 1 } else { true.runtime() };
        if carries && item.resumes + item.later_tiles > 0 {
            segments::carry(&self.acc, &mut stats, item, args, smem, block);
        } else {
            epilogue::deliver(&mut self.acc, &stats, 0u32, item, args, smem, block);
        }
        if block.arch.shares_writes_among_blocks {
            if item.whole + args.scalars.merges_apart == 0 && (item.later_tiles == 0 || !carries) {
                splits::merge_if_last(item, args, smem, block);
            }
        }
    }
}
