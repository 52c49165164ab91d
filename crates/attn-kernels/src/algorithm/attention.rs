//! The steps of attention, which a pipeline puts in order. For each key tile:
//!
//! | Step | Does |
//! | --- | --- |
//! | `qk` | `scores = Q K^T` |
//! | `update_softmax` | `scores = exp(scores - row_max)`, `row_sum += sum(scores)` |
//! | `round_probs` | `probs = scores`, in the values' type |
//! | `rescale` | `acc *= exp(old row_max - row_max)` |
//! | `pv` | `acc += probs V` |

use super::token_scales::{self, Gains};
use super::{bank, epilogue, relay, score, segments, softmax::Softmax, splits};
use crate::abi::{Args, Item, Scoring};
use crate::chip::{self, Block};
use crate::kv::{Cursor, split_pair};
use crate::layout::{RegisterTile, Smem, Tile, warp_row};
use attn_spec::DType;
use cubecl::prelude::*;

/// What a lane holds while its warp works on one item.
#[derive(CubeType)]
pub struct Attention {
    pub scores: RegisterTile,
    pub probs: Array<u32>,
    /// Where f32 is split, their low parts.
    pub low_probs: Array<u32>,
    pub acc: RegisterTile,
    pub softmax: Softmax,
    /// Where values have scales of their own.
    pub gains: Gains,
    #[cube(comptime)]
    block: Block,
}

#[cube]
impl Attention {
    pub fn new(args: &Args, #[comptime] block: Block) -> Attention {
        let fragment = block.warps.fragment;
        let bytes = comptime![if block.values.ty.terms() > 1 { 2 } else { block.values.ty.dtype.bytes() }];
        let words = fragment.registers(block.tiles.keys) * bytes / 4;
        Attention {
            scores: RegisterTile::zeros(block.score_fragment(), fragment.per_row(block.tiles.keys)),
            probs: Array::<u32>::new(words),
            low_probs: Array::<u32>::new(words),
            acc: RegisterTile::zeros(fragment, fragment.per_row(block.warps.columns)),
            softmax: Softmax::new(args.problem, fragment.rows, block.arch),
            gains: Gains::new(fragment.rows),
            block,
        }
    }

    /// Forgets all keys. It leaves `scores` alone, which may already be the next item's.
    pub fn reset(&mut self) {
        self.softmax.reset();
        self.gains.reset();
        self.acc.clear();
    }

    /// Whether this warp must take part. A decode in a batch of prefills has rows for one warp only.
    pub fn is_busy(&self, item: &Item) -> bool {
        let block = comptime![self.block];
        if block.arch.has_independent_warps && block.warps.down > 1 {
            chip::same_for_warp(warp_row(block.warps), block.arch) < item.rows
        } else {
            true.runtime()
        }
    }

    pub fn qk(&mut self, q: &Tile, k: &Tile, smem: &mut Smem) {
        let block = comptime![self.block];
        if block.shares_scores {
            let per_row = comptime![self.scores.per_row / block.warps.across as usize];
            let mut own = RegisterTile::zeros(block.warps.fragment, per_row);
            multiply_keys(&mut own, q, &k.after_rows(relay::first_key(block)), smem, block);
            relay::send(&own, smem, block);
        } else {
            multiply_keys(&mut self.scores, q, k, smem, block);
        }
    }

    /// For the item's `n`th tile, which was copied as the `step`th. It leaves `probs` and `acc` alone, so the previous tile's
    /// `pv` may still be running.
    pub fn update_softmax(&mut self, item: &Item, n: u32, step: u32, args: &Args, smem: &mut Smem) {
        let block = comptime![self.block];
        if block.shares_scores {
            relay::receive(&mut self.scores, smem, block);
        }
        // A decode fills few of its rows, and the time that the others would take is the expanders'.
        let skips_rows = block.widens_late() && block.has_spare_registers();
        if comptime![args.problem.scaled_by_token()[0]] {
            let has_rows = if skips_rows { epilogue::has_rows(0usize, item, block) } else { true.runtime() };
            if has_rows {
                token_scales::multiply(&mut self.scores, step, block.warps.fragment.rows, false, smem, block);
            }
        }
        score::apply(&mut self.scores, item, &Cursor::at(item, n, args, block), args, smem, block);
        if block.bank.is_some() {
            if bank::ends_run(n, block) {
                bank::close(&mut self.softmax, args.to_base_2(), n, smem, block);
                self.softmax.reset();
            }
        }
        let is_full = if skips_rows {
            epilogue::has_rows(1usize, item, block)
        } else if comptime![!block.arch.has_independent_warps && block.warps.fragment.rows > 1] {
            smem.item_rows > block.warps.fragment.row_stride()
        } else {
            true.runtime()
        };
        if is_full {
            self.weigh(block.warps.fragment.rows, step, args, smem);
        } else if epilogue::has_rows(0usize, item, block) {
            self.weigh(1usize, step, args, smem);
        } else {
            self.weigh(0usize, step, args, smem);
        }
    }

    /// Replaces the scores of a lane's first `rows` by the weights of their stored values.
    fn weigh(&mut self, #[comptime] rows: usize, step: u32, args: &Args, smem: &mut Smem) {
        self.softmax.absorb(&mut self.scores, args.to_base_2(), rows, smem);
        if comptime![args.problem.scaled_by_token()[1]] {
            token_scales::multiply(&mut self.scores, step, rows, true, smem, self.block);
            self.gains.apply(&mut self.scores, &mut self.softmax, rows, smem, self.block);
        }
    }

    pub fn round_probs(&mut self) {
        let (ty, arch) = comptime![(self.block.values.ty, self.block.arch)];
        let scores = &self.scores;
        #[unroll]
        for i in 0..self.probs.len() {
            if ty.terms() > 1 {
                let (high, low) = split_pair(scores.data[2 * i], scores.data[2 * i + 1], false, arch);
                self.probs[i] = high;
                self.low_probs[i] = low;
            } else if ty.dtype == DType::F32 {
                self.probs[i] = u32::reinterpret(scores.data[i]);
            } else if ty.dtype.is_fp8() {
                self.probs[i] = chip::fp8_probs(scores, i, arch);
            } else {
                self.probs[i] =
                    chip::pair_of_probs(scores.data[2 * i], scores.data[2 * i + 1], ty.dtype, arch);
            }
        }
    }

    /// Makes `acc` ready for the item's `n`th tile.
    pub fn rescale(&mut self, n: u32, smem: &mut Smem) {
        if comptime![self.block.bank.is_some()] {
            if bank::ends_run(n, self.block) {
                bank::settle(&mut self.acc, n, smem, true, self.block);
            }
        }
        self.softmax.rescale(&mut self.acc, smem, self.block);
    }

    pub fn pv(&mut self, v: &Tile, smem: &mut Smem) {
        if comptime![v.ty.terms() > 1] {
            chip::pv(&mut self.acc, &self.low_probs, &v.part(false), smem, self.block);
            chip::pv(&mut self.acc, &self.probs, &v.part(true), smem, self.block);
        }
        chip::pv(&mut self.acc, &self.probs, &v.part(false), smem, self.block);
    }

    /// Writes the item's rows, or its share of them if their keys were split, or keeps them for its next segment.
    pub fn finish(&mut self, item: &Item, args: &mut Args, smem: &mut Smem) {
        let (problem, block) = comptime![(args.problem, self.block)];
        chip::take_sums(&mut self.acc, smem, block);
        let outgrown = score::is_outgrown(item, args);
        let spoilt = item.spoilt | item.read_mark(smem.chunks.as_slice()) | outgrown;
        let scale = if problem.scoring == Scoring::Raw { args.scalars.scale } else { 1.0f32.runtime() };
        if block.bank.is_some() {
            if bank::is_used(item.tiles, block) {
                bank::close(&mut self.softmax, args.to_base_2(), item.tiles, smem, block);
                bank::settle(&mut self.acc, item.tiles, smem, false, block);
            }
        }
        let mut stats =
            self.softmax.normalise(&mut self.acc, scale, spoilt, smem, problem.stored_value_type());
        if problem.scaled_by_token()[1] {
            self.gains.remove(&mut self.acc);
        }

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

/// Where f32 is split, the small terms come first.
#[cube]
fn multiply_keys(scores: &mut RegisterTile, q: &Tile, k: &Tile, smem: &mut Smem, #[comptime] block: Block) {
    let terms = comptime![k.ty.terms()];
    #[unroll]
    for term in 0..terms {
        chip::qk(scores, &q.part(term + 3 == terms), &k.part(term + 2 == terms), smem, term > 0, block);
    }
}
